/* Selection of the positions to attend to: scoring (select_score.cuh), then listing (select_list.cu).
 *
 * Scores for every row and key would grow as rows x context, so the rows go through a bounded workspace
 * in as many passes as the batch's bound on length requires. Launch shapes depend on that bound alone,
 * and the kernels divide their work by the true lengths. */
#include "ops/gpu/hopper/select.cuh"

namespace
{

constexpr size_t WORKSPACE_BYTES = (size_t)256 << 20;
constexpr int MAX_POOL = 16;

int max_keys_to_score(const select_args &args)
{
    int n_keys = args.batch.max_length / args.pool;
    int n_best = args.top_k / args.pool;
    return n_best > 0 && n_keys > n_best ? ROUND_UP(n_keys, CHUNK_KEYS) : 0;
}

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.width != KEY_WIDTH)
        return "it needs keys 128 wide";
    if (args.pool < 1 || MAX_POOL % args.pool != 0)
        return "it needs pools of 1, 2, 4, 8 or 16";
    return unless_hopper(context);
}

size_t scratch_bytes(const void *untyped, const op_context * /*context*/)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    size_t row_bytes = max_keys_to_score(args) * sizeof(uint32_t);
    return MIN(args.batch.n_rows * row_bytes, MAX(WORKSPACE_BYTES, row_bytes));
}

void score(const select_pass &pass, int n_generating, const op_context *context)
{
#ifdef GLIM_EMULATED /* which has no wgmma */
    n_generating = pass.n_rows;
#else
    if (n_generating < pass.n_rows)
        score_prompt_rows(pass.part(n_generating, pass.n_rows - n_generating), context);
#endif
    if (n_generating > 0)
        score_generating_rows(pass.part(0, n_generating), context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const select_args *>(untyped);
    const select_pass all = {.args = args,
                             .first_row = 0,
                             .n_rows = args.batch.n_rows,
                             .pool_shift = __builtin_ctz(args.pool),
                             .page_shift = __builtin_ffs(args.cache.rows_per_page) - 1,
                             .n_best = args.top_k / args.pool,
                             .max_keys = max_keys_to_score(args),
                             .merits = static_cast<uint32_t *>(context->scratch)};
    if (all.max_keys == 0) {
        list_best(all, context);
        return;
    }

    int rows_per_pass = (int)(scratch_bytes(untyped, context) / sizeof(uint32_t) / all.max_keys);
    for (int first = 0; first < all.n_rows; first += rows_per_pass) {
        select_pass pass = all;
        pass.first_row = first;
        pass.n_rows = MIN(rows_per_pass, all.n_rows - first);
        score(pass, MAX(0, MIN(args.batch.n_generating - first, pass.n_rows)), context);
        list_best(pass, context);
    }
}

} // namespace

extern const kernel hopper_select = {OP_SELECT, "hopper/select", 10, unfit, scratch_bytes, run};
