/* Keeps the SMs busy when a tiled product has few tiles: with narrower ones, or by splitting the inputs
 * among several blocks, whose partial sums a second launch adds in order. */
#include "ops/gpu/hopper/gemm_wgmma.cuh"

#include <initializer_list>

namespace
{

constexpr int THREADS = 256, THREAD_COLUMNS = 4;
constexpr int MAX_SPLITS = 8, LEAST_SPLIT_STEPS = 4;

struct sum_params {
    gemm product;
    const float *partials[MAX_PROJECTIONS]; /* [n_rows, n_splits, n_out] */
    int n_splits;
};

__global__ void __launch_bounds__(THREADS) add_splits(const __grid_constant__ sum_params p)
{
    release_next();
    await_inputs();
    const gemm_part &part = p.product.parts[blockIdx.y];
    int n_out = part.weight.arena.n_out, index = (blockIdx.x * THREADS + threadIdx.x) * THREAD_COLUMNS;
    int row = index / n_out, column = index % n_out;
    if (row >= p.product.n_rows)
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

int most_splits(const gemm &product)
{
    int most = MAX_SPLITS;
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++) {
        if ((part->weight.arena.n_out | part->out_stride) % THREAD_COLUMNS != 0)
            return 1;
        most = MIN(most, count_steps(*part) / LEAST_SPLIT_STEPS);
    }
    return MAX(most, 1);
}

/* Fitted to an H200's times. A step waits for the tensor cores, or for its SM's share of L2's bandwidth. */
double estimate_nanoseconds(const gemm &product, gemm_shape shape, int n_sms)
{
    const double TILE_NS = 1000, SPLIT_NS = 2500, PARTIAL_BYTES_PER_NS = 2000;
    int n_steps = 0;
    int64_t n_outputs = 0;
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++) {
        n_steps = MAX(n_steps, CEIL_DIV(count_steps(*part), shape.n_splits));
        n_outputs += (int64_t)product.n_rows * part->weight.arena.n_out;
    }
    double step_ns = shape.half == WIDE_HALF ? 600 : shape.half == MIDDLE_HALF ? 380 : 267;
    double ns =
        CEIL_DIV(shape.n_splits * count_tiles(product, shape.half), n_sms) * (TILE_NS + n_steps * step_ns);
    if (shape.n_splits > 1)
        ns += SPLIT_NS + (double)(shape.n_splits * n_outputs * sizeof(float)) / PARTIAL_BYTES_PER_NS;
    return ns;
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
    int n_rows = team_rows(product);
    int n_row_tiles = product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_rows, n_rows);
    return n_rows / GEMM_TILE_ROWS * n_row_tiles * count_column_tiles(product, product.n_parts, half);
}

gemm_shape choose_gemm_shape(const gemm &product, bool may_split, const op_context *context)
{
    int n_sms = context->device->n_cores, most = may_split ? most_splits(product) : 1;
    gemm_shape best = {WIDE_HALF, 1};
    for (int half : {WIDE_HALF, MIDDLE_HALF, NARROW_HALF})
        for (int n = 1; n <= most && (n == 1 || n * count_tiles(product, half) <= n_sms); n++)
            if (estimate_nanoseconds(product, {half, n}, n_sms) < estimate_nanoseconds(product, best, n_sms))
                best = {half, n};
    return best;
}

/* A split product has at most one tile for each SM. */
size_t gemm_partials_count(const op_context *context)
{
    return (size_t)context->device->n_cores * GEMM_TILE_ROWS * 2 * WIDE_HALF;
}

void run_dense_gemm(const gemm &product, float *partials, const op_context *context)
{
    gemm_shape shape = choose_gemm_shape(product, true, context);
    if (shape.n_splits == 1)
        return run_gemm(product, shape, context);

    gemm split = product;
    sum_params p = {.product = product, .n_splits = shape.n_splits};
    int widest = 0;
    for (int i = 0; i < product.n_parts; i++) {
        gemm_part &part = split.parts[i];
        p.partials[i] = partials;
        part.out = partials, part.out_is_f32 = true,
        part.out_stride = shape.n_splits * part.weight.arena.n_out;
        partials += product.n_rows * part.out_stride;
        widest = MAX(widest, part.weight.arena.n_out);
    }
    run_gemm(split, shape, context);
    launch(add_splits,
           {dim3(CEIL_DIV(product.n_rows * widest, THREADS * THREAD_COLUMNS), product.n_parts), THREADS}, p,
           context);
}
