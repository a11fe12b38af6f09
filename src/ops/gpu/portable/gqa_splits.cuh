/* What the kernels of grouped-query attention share: when their tiles of queries are too few to fill the GPU,
 * several blocks split each tile's keys, and a second kernel merges their results (flash-decoding). */
#pragma once

#include "ops/gpu/math.cuh"

namespace
{

constexpr int BLOCKS_PER_SM = 4, MAX_SPLITS = 32;

/* Finite, so that a query that has met no key yet rescales by exp(0). */
constexpr float NO_SCORE = -1e30F;

/* Some consecutive tokens. A tile is up to tile_rows of them, with up to tile_heads heads of one group. */
struct gqa_pass {
    gqa_args args;
    int32_t first_row, n_tokens;
    int32_t tile_rows, tile_heads, n_splits;
    /* [n_tokens, n_heads, n_splits, head_dim + 2]: each split's sums, greatest score and mass */
    float *partials;
};

DEVICE float *partials_of(const gqa_pass &p, int64_t index, int split)
{
    return p.partials +
           ((index - (int64_t)p.first_row * p.args.n_heads) * p.n_splits + split) * (p.args.head_dim + 2);
}

/* Divides by the softmax denominator, which is zero only for padding. */
DEVICE float over_mass(float sum, float mass)
{
    return mass == 0.0F ? 0.0F : sum / mass;
}

/* A block for each head of each row, and a thread for each channel. */
__global__ void merge_splits(gqa_pass p)
{
    pdl_launch_dependents();
    int width = p.args.head_dim;
    int64_t index = (int64_t)p.first_row * p.args.n_heads + blockIdx.x;
    pdl_wait();

    float greatest = NO_SCORE, sum = 0.0F, mass = 0.0F;
    for (int split = 0; split < p.n_splits; split++)
        greatest = fmaxf(greatest, partials_of(p, index, split)[width]);
    for (int split = 0; split < p.n_splits; split++) {
        const float *partial = partials_of(p, index, split);
        float weight = __expf(partial[width] - greatest);
        sum += weight * partial[threadIdx.x];
        mass += weight * partial[width + 1];
    }
    static_cast<bf16 *>(p.args.out)[index * width + threadIdx.x] = to_bf16(over_mass(sum, mass));
}

/* Tiles times splits never exceeds BLOCKS_PER_SM * n_sms unless there is one split, which bounds the scratch.
 */
inline int count_splits(int n_row_tiles, int n_head_tiles, int max_keys, const op_context *context)
{
    int to_fill = BLOCKS_PER_SM * context->device->n_sms / n_row_tiles / n_head_tiles;
    return MAX(1, MIN(MIN(to_fill, MAX_SPLITS), CEIL_DIV(max_keys, PAGE_TOKENS)));
}

inline size_t partials_bytes(int tile_queries, int head_dim, const op_context *context)
{
    return (size_t)BLOCKS_PER_SM * context->device->n_sms * tile_queries * (head_dim + 2) * sizeof(float);
}

/* The number of splits depends on the batch, so no kernel that splits is deterministic. */
inline const char *unsupported_heads(int head_dim, const op_context *context)
{
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    return head_dim == 64 || head_dim == 128 ? require_nondeterministic(context)
                                             : "it needs heads 64 or 128 wide";
}

} // namespace
