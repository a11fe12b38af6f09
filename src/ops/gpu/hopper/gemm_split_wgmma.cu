/* Keeps the SMs busy when a tiled product has few tiles: with narrower ones, or by splitting the inputs
 * among several blocks, whose partial sums are added in order. */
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

enum splitting { SPLITS_NONE, SPLITS_JOINED, SPLITS_ANY };

/* As add_splits() needs. */
bool has_whole_quads(const gemm &product)
{
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++)
        if ((part->weight.arena.n_out | part->out_stride) % THREAD_COLUMNS != 0)
            return false;
    return true;
}

int most_splits(const gemm &product, int half, splitting allowed)
{
    if (allowed == SPLITS_NONE || product.n_experts)
        return 1;
    int most = allowed == SPLITS_ANY && has_whole_quads(product) ? MAX_SPLITS
               : gemm_shape{half, 2}.joins_splits()              ? 2
                                                                 : 1;
    for (const gemm_part *part = product.parts; part < product.parts + product.n_parts; part++)
        most = MIN(most, count_steps(*part) / LEAST_SPLIT_STEPS);
    return MAX(most, 1);
}

/* The estimates are fitted to an H200's times. A step waits for its products, or for weights at one SM's
 * rate. */
double step_nanoseconds(const gemm &product, int half)
{
    const double SM_BYTES_PER_NS = 43;
    bool is_fp8 = product.parts[0].weight.arena.format == FORMAT_FP8_BLOCK;
    double busy_rows = product.n_rows <= GEMM_TILE_ROWS / 2 ? 0.5 : 1;
    double products_ns = is_fp8 ? MAX(300, 105 + 4.5 * busy_rows * half) : 80 + 4.1 * busy_rows * half;
    return MAX(products_ns, product.n_rows <= GEMM_TILE_ROWS ? 2 * half * STEP_BYTES / SM_BYTES_PER_NS : 0);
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
        partial_bytes += (double)shape.n_splits * product.n_rows * weight.n_out * sizeof(float);
        weight_bytes += (double)matrix_row_bytes(weight) * weight.n_out;
    }
    double input_bytes = (double)n_tiles * n_steps * MIN(product.n_rows, GEMM_TILE_ROWS) * STEP_BYTES;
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
             n <= most_splits(product, half, allowed) && (n == 1 || n * count_tiles(product, half) <= n_sms);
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
    int n_rows = team_rows(product);
    int n_row_tiles = product.n_experts ? product.groups.max_tiles : CEIL_DIV(product.n_rows, n_rows);
    return CEIL_DIV(n_rows, GEMM_TILE_ROWS) * n_row_tiles *
           count_column_tiles(product, product.n_parts, half);
}

/* Only the splits show in the sums. A prompt has none, and generated rows have those that suit a few. */
gemm_shape choose_gemm_shape(const gemm &product, bool has_partials, const op_context *context)
{
    const int FEW_ROWS = 16;
    int n_sms = context->device->n_cores;
    splitting allowed = has_partials ? SPLITS_ANY : SPLITS_JOINED;
    if (context->role == NO_ROLE)
        return fastest_shape(product, allowed, n_sms);
    gemm few = product;
    few.n_rows = FEW_ROWS;
    bool may_split = context->role == ROLE_GENERATED && (!has_partials || has_whole_quads(product));
    gemm_shape shape = may_split ? fastest_shape(few, allowed, n_sms) : gemm_shape{WIDE_HALF, 1};
    if (shape.n_splits == 1)
        return fastest_shape(product, SPLITS_NONE, n_sms);
    /* A cluster joins only one tile, so add_splits() stands in for it. */
    INVARIANT(has_partials || product.n_rows <= GEMM_TILE_ROWS);
    return product.n_rows > GEMM_TILE_ROWS ? gemm_shape{WIDE_HALF, shape.n_splits} : shape;
}

/* A split product has at most one tile for each SM, or with generated rows as many for each tile of rows. */
size_t gemm_partials_count(int n_rows, const op_context *context)
{
    int n_tiled_rows = context->role == ROLE_GENERATED ? ROUND_UP(n_rows, GEMM_TILE_ROWS) : GEMM_TILE_ROWS;
    return (size_t)context->device->n_cores * n_tiled_rows * 2 * WIDE_HALF;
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
        partials += product.n_rows * part.out_stride;
        widest = MAX(widest, part.weight.arena.n_out);
    }
    run_gemm(split, shape, context);
    launch(add_splits,
           {dim3(CEIL_DIV(product.n_rows * widest, THREADS * THREAD_COLUMNS), product.n_parts), THREADS}, p,
           context);
}
