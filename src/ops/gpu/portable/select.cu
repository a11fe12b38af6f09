/* Selection of the positions to attend to: scoring (select_score.cu), then listing (select_list.cu).
 *
 * Rows go through a bounded workspace, in as many passes as the batch's bound on length requires. */
#include "ops/gpu/portable/select.cuh"
#include "ops/gpu/scratch.cuh"

namespace
{

using namespace portable;

constexpr size_t MAX_SCORES = 60 << 20;

/* The first pass, with as many rows as there is room for. */
select_pass lay_out(const select_args &args, scratch_carver &scratch)
{
    select_pass pass = {.args = args,
                        .n_rows = args.batch.n_rows,
                        .pool_shift = __builtin_ctz(args.pool),
                        .page_shift = __builtin_ffs(args.cache.rows_per_page) - 1,
                        .n_best = args.top_k / args.pool};
    int n_keys = args.batch.max_length / args.pool;
    if (pass.n_best == 0 || n_keys <= pass.n_best)
        return pass;
    pass.max_keys = ROUND_UP(n_keys, TILE);
    size_t n_scores = MIN((size_t)pass.n_rows * pass.max_keys, MAX(MAX_SCORES, (size_t)pass.max_keys));
    size_t n_shortlisted = MIN((size_t)MAX_SHORTLISTS * pass.n_best, n_scores) + 4 * MAX_SHORTLISTS;
    pass.n_rows = (int32_t)(n_scores / pass.max_keys);
    pass.scores = scratch.take<float>(n_scores);
    pass.shortlisted_scores = scratch.take<float>(n_shortlisted);
    pass.shortlisted_keys = scratch.take<int32_t>(n_shortlisted);
    return pass;
}

const char *unfit(const void *untyped, const op_context *context)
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
    for (select_pass pass = lay_out(args, scratch); pass.n_rows > 0;) {
        int n_generating = MAX(0, MIN(args.batch.n_generating - pass.first_row, pass.n_rows));
        if (pass.max_keys > 0 && n_generating > 0)
            score_generating_rows(pass.part(0, n_generating), context);
        if (pass.max_keys > 0 && n_generating < pass.n_rows)
            score_prompt_rows(pass.part(n_generating, pass.n_rows - n_generating), context);
        list_best(pass, context);
        pass.first_row += pass.n_rows;
        pass.n_rows = MIN(pass.n_rows, args.batch.n_rows - pass.first_row);
    }
}

} // namespace

extern const kernel portable_select = {OP_SELECT, "portable/select", 0, unfit, scratch_bytes, run};
