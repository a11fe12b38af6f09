/* The indexer, whose operation is `select`: it computes the logits of every key (indexer_logits.cu), and then
 * their top-k (topk.cu).
 *
 * Tokens go through a bounded workspace, in as many passes as the batch's bound on length requires. */
#include "ops/gpu/listed_logits.cuh"
#include "ops/gpu/portable/indexer.cuh"
#include "ops/gpu/scratch.cuh"

namespace
{

using namespace portable;

constexpr size_t MAX_SCORES = 60 << 20;

/* Lays out the first pass, with as many tokens as there is room for. */
select_pass lay_out(const select_args &args, scratch_carver &scratch)
{
    select_pass pass = {.args = args,
                        .n_tokens = args.batch.n_tokens,
                        .pool_shift = __builtin_ctz(args.pool),
                        .page_shift = __builtin_ffs(args.cache.rows_per_page) - 1,
                        .n_best = args.top_k / args.pool};
    int n_keys = args.batch.max_length / args.pool;
    if (pass.n_best == 0 || n_keys <= max_unscored_keys(args))
        return pass;
    pass.max_keys = ROUND_UP(n_keys, TILE);
    size_t n_scores = MIN((size_t)pass.n_tokens * pass.max_keys, MAX(MAX_SCORES, (size_t)pass.max_keys));
    size_t n_shortlisted = MIN((size_t)MAX_SHORTLISTS * pass.n_best, n_scores) + 4 * MAX_SHORTLISTS;
    pass.n_tokens = (int32_t)(n_scores / pass.max_keys);
    pass.scores = scratch.take<float>(n_scores);
    pass.shortlisted_scores = scratch.take<float>(n_shortlisted);
    pass.shortlisted_keys = scratch.take<int32_t>(n_shortlisted);
    return pass;
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.width > MAX_KEY_WIDTH || args.width % (args.cache.is_fp8 ? 16 : 8) != 0)
        return "it needs keys up to 128 wide, a multiple of 8, or of 16 in an FP8 cache";
    return args.pool < 1 || PAGE_TOKENS % args.pool != 0 ? "it needs pools that divide a page" : nullptr;
}

size_t scratch_bytes(const void *untyped, const op_context *)
{
    scratch_carver scratch;
    lay_out(*static_cast<const select_args *>(untyped), scratch);
    return scratch.n_bytes;
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    scratch_carver scratch = {context->scratch};
    for (select_pass pass = lay_out(args, scratch); pass.n_tokens > 0;) {
        int n_decode_tokens = MAX(0, MIN(args.batch.n_decode_tokens - pass.first_row, pass.n_tokens));
        select_pass scored = pass;
        scored.n_best = max_unscored_keys(args);
        if (pass.max_keys > 0 && n_decode_tokens > 0)
            launch_decode_logits(scored.part(0, n_decode_tokens), context);
        if (pass.max_keys > 0 && n_decode_tokens < pass.n_tokens)
            launch_prefill_logits(scored.part(n_decode_tokens, pass.n_tokens - n_decode_tokens), context);
        list_best(pass, context);
        report_logits(pass, context);
        pass.first_row += pass.n_tokens;
        pass.n_tokens = MIN(pass.n_tokens, args.batch.n_tokens - pass.first_row);
    }
}

} // namespace

extern const kernel portable_select = {OP_SELECT,          "portable/select", 0,
                                       unsupported_reason, scratch_bytes,     run};
