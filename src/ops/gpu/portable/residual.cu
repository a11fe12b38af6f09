/* `mix` for one stream, `read_out`, `tap` and `join`: a weighted sum of rows, which all but `tap` normalise.
 *
 * Bound by latency for a few rows and by bandwidth for many. A block holds one row in registers between the
 * sum and the norm, so every value is read once, and the norm's weights are loaded before pdl_wait(). */
#include "ops/gpu/mhc_streams.cuh"
#include "ops/gpu/portable/register_row.cuh"

namespace
{

__global__ void __launch_bounds__(MAX_THREADS) add_and_norm(mix_args args)
{
    pdl_launch_dependents();
    const residual_view &residual = args.residual;
    register_row norm = load_norm(args.norm, residual.width), sum = {};
    pdl_wait();

    if (residual.output) {
        add_row(sum, 1.0F, residual.streams, blockIdx.x, residual.width);
        add_row(sum, 1.0F, residual.output, blockIdx.x, residual.width);
        store_row(residual.streams, blockIdx.x, residual.width, sum);
    } else {
        add_row(sum, 1.0F, residual.streams, blockIdx.x, residual.width);
    }
    normalise(sum, norm, residual.width, args.norm_eps);
    store_row(args.x, blockIdx.x, residual.width, sum);
}

/* The mean of the updated streams is itself a weighted sum of the old ones and the output. */
template <int N_STREAMS>
DEVICE register_row mean_of_streams(const residual_view &residual, int64_t row)
{
    float of_output = 1.0F, of_stream[STREAMS] = {1.0F, 1.0F, 1.0F, 1.0F};
    if (N_STREAMS > 1 && residual.output) {
        stream_weights weights = weigh_streams(load_mix_logits(residual, row), residual);
        of_output = weights.post[0] + weights.post[1] + weights.post[2] + weights.post[3];
#pragma unroll
        for (int i = 0; i < STREAMS; i++)
            of_stream[i] = weights.comb[i][0] + weights.comb[i][1] + weights.comb[i][2] + weights.comb[i][3];
    }

    register_row mean = {};
#pragma unroll
    for (int i = 0; i < N_STREAMS; i++)
        add_row(mean, of_stream[i] / N_STREAMS, residual.streams, row * N_STREAMS + i, residual.width);
    if (residual.output)
        add_row(mean, of_output / N_STREAMS, residual.output, row, residual.width);
    return mean;
}

template <int N_STREAMS>
__global__ void __launch_bounds__(MAX_THREADS) average_and_norm(read_out_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    int width = args.residual.width;
    register_row mean = mean_of_streams<N_STREAMS>(args.residual, args.rows[blockIdx.x]);
    normalise(mean, load_norm(args.norm, width), width, args.norm_eps);
    store_row(args.x, blockIdx.x, width, mean);
}

template <int N_STREAMS>
__global__ void __launch_bounds__(MAX_THREADS) average(tap_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    register_row mean = mean_of_streams<N_STREAMS>(args.residual, blockIdx.x);
    store_row(static_cast<bf16 *>(args.out) + (int64_t)blockIdx.x * args.out_stride, 0, args.residual.width,
              mean);
}

/* A block makes one half of a row. */
__global__ void __launch_bounds__(MAX_THREADS) norm_halves(join_args args)
{
    pdl_launch_dependents();
    int row = (int)blockIdx.x / 2;
    bool is_hidden = blockIdx.x % 2 != 0;
    register_row norm = load_norm(is_hidden ? args.hidden_norm : args.token_norm, args.width), half = {};
    pdl_wait();

    add_row(half, 1.0F, is_hidden ? args.hidden : args.embeddings, is_hidden ? args.hidden_rows[row] : row,
            args.width);
    normalise(half, norm, args.width, args.norm_eps);
    store_row(args.out, blockIdx.x, args.width, half);
}

const char *unsupported_mix(const void *untyped, const op_context *context)
{
    const residual_view &residual = static_cast<const mix_args *>(untyped)->residual;
    return residual.n_streams != 1 ? "it needs one stream" : unsupported_rows(residual.width, context);
}

void run_mix(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const mix_args *>(untyped);
    launch(add_and_norm, block_per_row(args.n_tokens, args.residual.width), args, context);
}

template <typename Args>
const char *unsupported_mean(const void *untyped, const op_context *context)
{
    const residual_view &residual = static_cast<const Args *>(untyped)->residual;
    if (residual.n_streams != 1 && residual.n_streams != STREAMS)
        return "it needs one stream or four";
    return unsupported_rows(residual.width, context);
}

void run_read_out(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const read_out_args *>(untyped);
    launch(args.residual.n_streams == 1 ? average_and_norm<1> : average_and_norm<STREAMS>,
           block_per_row(args.n_tokens, args.residual.width), args, context);
}

void run_tap(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const tap_args *>(untyped);
    launch(args.residual.n_streams == 1 ? average<1> : average<STREAMS>,
           block_per_row(args.n_tokens, args.residual.width), args, context);
}

const char *unsupported_join(const void *untyped, const op_context *context)
{
    return unsupported_rows(static_cast<const join_args *>(untyped)->width, context);
}

void run_join(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const join_args *>(untyped);
    launch(norm_halves, block_per_row(2 * args.n_tokens, args.width), args, context);
}

} // namespace

extern const kernel portable_mix = {OP_MIX, "portable/add_norm", 0, unsupported_mix, nullptr, run_mix};
extern const kernel portable_read_out = {OP_READ_OUT, "portable/read_out", 0, unsupported_mean<read_out_args>,
                                         nullptr,     run_read_out};
extern const kernel portable_tap = {OP_TAP, "portable/tap", 0, unsupported_mean<tap_args>, nullptr, run_tap};
extern const kernel portable_join = {OP_JOIN, "portable/join", 0, unsupported_join, nullptr, run_join};
