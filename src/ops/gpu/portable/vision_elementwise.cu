/* The vision encoder's operations on single rows: `patches`, `add_norm`, `bias` and `norm_gelu`. Limit:
 * bandwidth. */
#include "ops/gpu/portable/register_row.cuh"

namespace
{

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) cut_patches(patches_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    patch_place place = place_of_patch(args.order, (int32_t)blockIdx.x);
    int side = args.side, channel_values = args.n_frames * side * side;
    int64_t image_width = side * args.order.columns * args.order.merge;
    const uint8_t *corner = args.pixels + 3 * side * (place.y * image_width + place.x);
    bf16 *out = static_cast<bf16 *>(args.out) + (int64_t)blockIdx.x * args.out_stride;
    auto cut = [&](int channel, float mean, float deviation) {
        for (int i = threadIdx.x; i < channel_values; i += THREADS) {
            float level = corner[3 * (i / side % side * image_width + i % side) + channel];
            out[channel * channel_values + i] = to_bf16((level - mean) / deviation);
        }
    };
    cut(0, args.mean[0], args.deviation[0]);
    cut(1, args.mean[1], args.deviation[1]);
    cut(2, args.mean[2], args.deviation[2]);
    for (int i = 3 * channel_values + threadIdx.x; i < args.out_stride; i += THREADS)
        out[i] = 0;
}

DEVICE register_row load_biased(const void *rows, const float *bias, int width)
{
    register_row sum = load_norm(bias, bias ? width : 0);
    add_row(sum, 1.0F, rows, blockIdx.x, width);
    return sum;
}

template <typename Visit>
DEVICE void for_each_value(int width, Visit visit)
{
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
#pragma unroll
        for (int i = 0; i < VECTOR; i++)
            if (column_of(v) < width)
                visit(v, i);
}

DEVICE register_row load_biased(const float *rows, const float *bias, int width)
{
    register_row sum = load_norm(rows + (int64_t)blockIdx.x * width, width),
                 term = load_norm(bias, bias ? width : 0);
    for_each_value(width, [&](int v, int i) { sum.values[v][i] += term.values[v][i]; });
    return sum;
}

__global__ void __launch_bounds__(MAX_THREADS) add_and_norm_patches(add_norm_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int width = args.width, n = args.n_interleaved;
    register_row sum = load_biased(args.output, args.bias, width);
    float *residual = args.residual + (int64_t)blockIdx.x * width;
    register_row earlier = load_norm(residual, args.is_first ? 0 : width);
    for_each_value(width, [&](int v, int i) {
        float *values = sum.values[v];
        values[i] += earlier.values[v][i];
        if (i % 4 == 3)
            *reinterpret_cast<float4 *>(residual + column_of(v) + i - 3) =
                make_float4(values[i - 3], values[i - 2], values[i - 1], values[i]);
    });
    normalise(sum, load_norm(args.norm, width), width, args.norm_eps);
    if (n == 1)
        return store_row(args.x, blockIdx.x, width, sum);
    bf16 *x = static_cast<bf16 *>(args.x) + (int64_t)(blockIdx.x / n) * width * n + blockIdx.x % n;
    for_each_value(width, [&](int v, int i) { x[(column_of(v) + i) * n] = to_bf16(sum.values[v][i]); });
}

__global__ void __launch_bounds__(MAX_THREADS) add_biases(bias_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    register_row x =
        args.up ? load_biased(args.x, args.bias, args.width) : load_biased(args.sums, args.bias, args.width);
    if (args.up) {
        register_row up = load_biased(args.up, args.up_bias, args.width);
        for_each_value(args.width, [&](int v, int i) {
            x.values[v][i] = swiglu(x.values[v][i], up.values[v][i], args.limit);
        });
    }
    store_row(args.x, blockIdx.x, args.width, x);
}

/* Abramowitz and Stegun's 7.1.26, which errs by 1.5e-7. AMD's build has no library to supply erff(). */
DEVICE float error_function(float x)
{
    float t = 1.0F / (1.0F + 0.3275911F * fabsf(x));
    float series = t * (0.254829592F +
                        t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    float magnitude = 1.0F - series * __expf(-x * x);
    return x < 0.0F ? -magnitude : magnitude;
}

__global__ void __launch_bounds__(MAX_THREADS) norm_and_gelu(norm_gelu_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int width = args.width;
    register_row x = load_biased(args.sums, nullptr, width);
    float sum = 0.0F;
    for_each_value(width, [&](int v, int i) { sum += x.values[v][i]; });
    float mean = block_sum(sum, shared_memory<float>()) / (float)width;
    __syncthreads();
    for_each_value(width, [&](int v, int i) { x.values[v][i] -= mean; });
    normalise(x, load_norm(args.norm, width), width, args.norm_eps);
    for_each_value(width, [&](int v, int i) {
        float normed = x.values[v][i] + args.norm_bias[column_of(v) + i];
        x.values[v][i] = 0.5F * normed * (1.0F + error_function(normed * (float)M_SQRT1_2));
    });
    store_row(args.x, blockIdx.x, width, x);
}

void run_patches(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const patches_args *>(untyped);
    launch(cut_patches, {dim3(args.n_tokens), THREADS}, args, context);
}

const char *unsupported_patches(const void *, const op_context *context)
{
    return unsupported_rows(VECTOR, context);
}

template <typename Args>
const char *unsupported_reason(const void *args, const op_context *context)
{
    return unsupported_rows(static_cast<const Args *>(args)->width, context);
}

template <typename Args, void (*FUNCTION)(Args)>
void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const Args *>(untyped);
    launch(FUNCTION, block_per_row(args.n_tokens, args.width), args, context);
}

} // namespace

extern const kernel portable_patches = {OP_PATCHES, "portable/patches", 0, unsupported_patches,
                                        nullptr,    run_patches};
extern const kernel portable_add_norm = {OP_ADD_NORM, "portable/rows",
                                         0,           unsupported_reason<add_norm_args>,
                                         nullptr,     run<add_norm_args, add_and_norm_patches>};
extern const kernel portable_bias = {OP_BIAS, "portable/rows",           0, unsupported_reason<bias_args>,
                                     nullptr, run<bias_args, add_biases>};
extern const kernel portable_norm_gelu = {OP_NORM_GELU,
                                          "portable/rows",
                                          0,
                                          unsupported_reason<norm_gelu_args>,
                                          nullptr,
                                          run<norm_gelu_args, norm_and_gelu>};
