/* The indexer, whose operation is `select`: it computes the logits of every key (indexer_logits.cuh), and
 * then their top-k (topk.cu).
 *
 * Logits for every token and key would grow as tokens x context, so the tokens go through a bounded
 * workspace, in as many passes as the batch's bound on length requires. Launch shapes depend on that bound
 * alone, and the kernels divide their work by the true lengths. */
#include "ops/gpu/hopper/indexer.cuh"
#include "ops/gpu/listed_logits.cuh"

namespace
{

constexpr size_t WORKSPACE_BYTES = (size_t)256 << 20;
constexpr int MAX_POOL = 16;

int max_keys_to_score(const select_args &args)
{
    int n_keys = args.batch.max_length / args.pool;
    int n_best = args.top_k / args.pool;
    return n_best > 0 && n_keys > max_unscored_keys(args) ? ROUND_UP(n_keys, CHUNK_KEYS) : 0;
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.width != KEY_WIDTH)
        return "it needs keys 128 wide";
    if (args.pool < 1 || MAX_POOL % args.pool != 0)
        return "it needs pools of 1, 2, 4, 8 or 16";
    return require_mma_sync(context);
}

size_t scratch_bytes(const void *untyped, const op_context * /*context*/)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    size_t row_bytes = max_keys_to_score(args) * sizeof(uint32_t);
    return MIN(args.batch.n_tokens * row_bytes, MAX(WORKSPACE_BYTES, row_bytes));
}

void score(select_pass pass, int n_decode_tokens, const op_context *context)
{
    pass.n_best = max_unscored_keys(pass.args);
    if (!capabilities_of(context).has_wgmma)
        n_decode_tokens = pass.n_tokens;
#ifndef GLIM_EMULATED
    if (n_decode_tokens < pass.n_tokens)
        launch_prefill_logits(pass.part(n_decode_tokens, pass.n_tokens - n_decode_tokens), context);
#endif
    if (n_decode_tokens > 0)
        launch_decode_logits(pass.part(0, n_decode_tokens), context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    const select_pass all = {.args = args,
                             .first_row = 0,
                             .n_tokens = args.batch.n_tokens,
                             .pool_shift = __builtin_ctz(args.pool),
                             .page_shift = __builtin_ffs(args.cache.rows_per_page) - 1,
                             .n_best = args.top_k / args.pool,
                             .max_keys = max_keys_to_score(args),
                             .sort_keys = static_cast<uint32_t *>(context->scratch)};
    if (all.max_keys == 0) {
        list_best(all, context);
        report_logits(all, context);
        return;
    }

    int rows_per_pass = (int)(scratch_bytes(untyped, context) / sizeof(uint32_t) / all.max_keys);
    for (int first = 0; first < all.n_tokens; first += rows_per_pass) {
        select_pass pass = all;
        pass.first_row = first;
        pass.n_tokens = MIN(rows_per_pass, all.n_tokens - first);
        score(pass, MAX(0, MIN(args.batch.n_decode_tokens - first, pass.n_tokens)), context);
        list_best(pass, context);
        report_logits(pass, context);
    }
}

} // namespace

extern const kernel hopper_select = {OP_SELECT, "hopper/select", 10, unsupported_reason, scratch_bytes, run};
