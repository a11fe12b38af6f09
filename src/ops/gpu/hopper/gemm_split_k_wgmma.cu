/* Keeps the SMs busy when a GEMM has few tiles, either with narrower tiles or by split-K: several blocks each
 * take part of the inputs, and their partial sums are added in a fixed order. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

#include <initializer_list>

namespace
{

constexpr int THREADS = 256, THREAD_COLUMNS = 4;
constexpr int MAX_SPLITS = 8, MIN_SPLIT_STEPS = 4;

struct sum_params {
    gemm product;
    const float *partials[MAX_PROJECTIONS]; /* [n_tokens, n_splits, n_out] */
    int n_splits;
};

__global__ void __launch_bounds__(THREADS) add_splits(const __grid_constant__ sum_params p)
{
    pdl_launch_dependents();
    pdl_wait();
    const gemm_part &part = p.product.parts[blockIdx.y];
    int n_out = part.weight.arena.n_out, index = (blockIdx.x * THREADS + threadIdx.x) * THREAD_COLUMNS;
    int row = index / n_out, column = index % n_out;
    if (row >= p.product.n_tokens)
        return;
    const float *first = p.partials[blockIdx.y] + row * p.n_splits * n_out + column;
    float4 terms[MAX_SPLITS] = {}, sum = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; split++)
        if (split < p.n_splits)
            terms[split] = *reinterpret_cast<const float4 *>(first + split * n_out);
#pragma unroll
    for (float4 term : terms)
        sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
    int64_t at = row * part.out_stride + column;
    if (part.out_is_f32)
        *reinterpret_cast<float4 *>(static_cast<float *>(part.out) + at) = sum;
    else
        *reinterpret_cast<uint2 *>(static_cast<bf16 *>(part.out) + at) =
            make_uint2(pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w));
}

enum splitting { SPLITS_NONE, SPLITS_JOINED, SPLITS_ANY };

/* Whether every part's results come in aligned groups of four, as add_splits() needs. */
bool has_whole_quads(const gemm &product)
{
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++)
        if ((part->weight.arena.n_out | part->out_stride) % THREAD_COLUMNS != 0)
            return false;
    return true;
}

int splits_limit(const gemm &product, int half, splitting allowed)
{
    if (allowed == SPLITS_NONE || product.n_experts)
        return 1;
    int most = allowed == SPLITS_ANY && has_whole_quads(product) ? MAX_SPLITS
               : gemm_shape{half, 2}.joins_splits()              ? 2
                                                                 : 1;
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++)
        most = MIN(most, count_steps(*part) / MIN_SPLIT_STEPS);
    return MAX(most, 1);
}

/* The estimates are fitted to an H200's times. A step waits either for its wgmmas, or for weights at one SM's
 * bandwidth. */
double step_nanoseconds(const gemm &product, int half)
{
    const double SM_BYTES_PER_NS = 43;
    bool is_fp8 = product.parts[0].weight.arena.format == FORMAT_FP8_BLOCK;
    double busy_rows = product.n_tokens <= GEMM_TILE_ROWS / 2 ? 0.5 : 1;
    double products_ns = is_fp8 ? MAX(300, 105 + 4.5 * busy_rows * half) : 80 + 4.1 * busy_rows * half;
    return MAX(products_ns, product.n_tokens <= GEMM_TILE_ROWS ? 2 * half * STEP_BYTES / SM_BYTES_PER_NS : 0);
}

double estimate_nanoseconds(const gemm &product, gemm_shape shape, int n_sms)
{
    const double WEIGHT_BYTES_PER_NS = 4400, INPUT_BYTES_PER_NS = 60000, PARTIAL_BYTES_PER_NS = 1200;
    const double STORE_NS = 6.0 * shape.half, JOIN_NS = 500 + 0.3 * shape.half * shape.half, LAUNCH_NS = 1500;
    int n_steps = 0, n_tiles = shape.n_splits * count_tiles(product, shape.half);
    double partial_bytes = 0, weight_bytes = 0;
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++) {
        const matrix &weight = part->weight.arena;
        n_steps = MAX(n_steps, CEIL_DIV(count_steps(*part), shape.n_splits));
        partial_bytes += (double)shape.n_splits * product.n_tokens * weight.n_out * sizeof(float);
        weight_bytes += (double)matrix_row_bytes(weight) * weight.n_out;
    }
    double input_bytes = (double)n_tiles * n_steps * MIN(product.n_tokens, GEMM_TILE_ROWS) * STEP_BYTES;
    double tiles_ns = CEIL_DIV(n_tiles, n_sms) * (STORE_NS + n_steps * step_nanoseconds(product, shape.half));
    double ns =
        MAX(tiles_ns, STORE_NS + weight_bytes / WEIGHT_BYTES_PER_NS) + input_bytes / INPUT_BYTES_PER_NS;
    if (shape.n_splits == 1)
        return ns;
    return ns + (shape.joins_splits() ? JOIN_NS : LAUNCH_NS + partial_bytes / PARTIAL_BYTES_PER_NS);
}

gemm_shape fastest_shape(const gemm &product, splitting allowed, int n_sms)
{
    gemm_shape best = {WIDE_HALF, 1};
    bool is_plain_bf16 = !product.is_gated && product.parts[0].weight.arena.format == FORMAT_BF16;
    for (int half : {WIDE_HALF, is_plain_bf16 ? UNEVEN_HALF : WIDE_HALF, MIDDLE_HALF, NARROW_HALF})
        for (int n = 1;
             n <= splits_limit(product, half, allowed) && (n == 1 || n * count_tiles(product, half) <= n_sms);
             n++)
            if (estimate_nanoseconds(product, {half, n}, n_sms) < estimate_nanoseconds(product, best, n_sms))
                best = {half, n};
    return best;
}

} // namespace

int count_column_tiles(const gemm &product, int n_parts, int half)
{
    int count = 0;
    for (int i = 0; i < n_parts; i++)
        count += product.parts[i].n_groups *
                 CEIL_DIV(group_columns(product.parts[i]), tile_columns(product, half));
    return count;
}

int count_tiles(const gemm &product, int half)
{
    int tile_rows = cluster_tile_rows(product);
    int n_row_tiles = product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_tokens, tile_rows);
    return CEIL_DIV(tile_rows, GEMM_TILE_ROWS) * n_row_tiles *
           count_column_tiles(product, product.n_parts, half);
}

/* Of a shape's choices, only split-K changes the rounding. So in deterministic mode prefill is never split,
 * and decode always has the splits that suit a few tokens. */
gemm_shape choose_gemm_shape(const gemm &product, bool has_partials, const op_context *context)
{
    const int FEW_ROWS = 16;
    int n_sms = context->device->n_sms;
    splitting allowed = has_partials ? SPLITS_ANY : SPLITS_JOINED;
    if (context->role == NO_ROLE)
        return fastest_shape(product, allowed, n_sms);
    gemm few = product;
    few.n_tokens = FEW_ROWS;
    bool may_split = context->role == ROLE_DECODE && (!has_partials || has_whole_quads(product));
    gemm_shape shape = may_split ? fastest_shape(few, allowed, n_sms) : gemm_shape{WIDE_HALF, 1};
    if (shape.n_splits == 1)
        return fastest_shape(product, SPLITS_NONE, n_sms);
    /* A cluster can add up the splits of only one tile, so add_splits() does it instead. */
    INVARIANT(has_partials || product.n_tokens <= GEMM_TILE_ROWS);
    return product.n_tokens > GEMM_TILE_ROWS ? gemm_shape{WIDE_HALF, shape.n_splits} : shape;
}

/* A split GEMM has at most one tile for each SM. In deterministic decode it has that many for each tile of
 * tokens. */
size_t gemm_partials_count(int n_tokens, const op_context *context)
{
    int n_tiled_rows = context->role == ROLE_DECODE ? ROUND_UP(n_tokens, GEMM_TILE_ROWS) : GEMM_TILE_ROWS;
    return (size_t)context->device->n_sms * n_tiled_rows * 2 * WIDE_HALF;
}

void run_dense_gemm(const gemm &product, float *partials, const op_context *context)
{
    gemm_shape shape = choose_gemm_shape(product, true, context);
    if (shape.n_splits == 1 || shape.joins_splits())
        return run_gemm(product, shape, context);

    gemm split = product;
    sum_params p = {.product = product, .n_splits = shape.n_splits};
    int widest = 0;
    for (int i = 0; i < product.n_parts; i++) {
        gemm_part &part = split.parts[i];
        p.partials[i] = partials;
        part.out = partials, part.out_is_f32 = true,
        part.out_stride = shape.n_splits * part.weight.arena.n_out;
        partials += product.n_tokens * part.out_stride;
        widest = MAX(widest, part.weight.arena.n_out);
    }
    run_gemm(split, shape, context);
    launch(add_splits,
           {dim3(CEIL_DIV(product.n_tokens * widest, THREADS * THREAD_COLUMNS), product.n_parts), THREADS}, p,
           context);
}
