/* `sum_mix`: the one-shot all-reduce, and the residual add and norm after it. Bound by the links' latency.
 *
 * A block that waits for other ranks keeps its SM. If other blocks were waiting for that SM before they could
 * post their terms, ranks that started their blocks in different orders would deadlock. So no launch here has
 * more blocks than the GPU has SMs. One residual stream takes one launch, with a block for each token, where
 * that allows it. Otherwise the all-reduce has a launch of its own, and the usual kernel of `mix` follows. */
#include "ops/gpu/one_shot_all_reduce.cuh"

#include "ops/gpu/portable/register_row.cuh"

extern const kernel portable_mix, portable_mix_streams;

namespace
{

constexpr int THREADS = 256;

HOST_DEVICE int count_vectors(const mix_args &args)
{
    return args.n_tokens * args.residual.width / VECTOR;
}

__global__ void __launch_bounds__(THREADS) sum_outputs(const __grid_constant__ sum_mix_args args)
{
    pdl_launch_dependents();
    auto *output = static_cast<lamport_vector *>(const_cast<void *>(args.mix.residual.output));
    int first = (int)(blockIdx.x * THREADS + threadIdx.x), stride = (int)gridDim.x * THREADS;
    int n_vectors = count_vectors(args.mix);
    pdl_wait();

    lamport_send_all(&args.ranks, output, first, stride, n_vectors);
    for (int index = first; index < n_vectors; index += stride)
        reinterpret_cast<uint4 *>(output)[index] =
            sum_over_ranks(args.ranks, index, *lamport_phase(&args.ranks, index), output[index]);
}

__global__ void __launch_bounds__(MAX_THREADS / 2) sum_add_and_norm(const __grid_constant__ sum_mix_args all)
{
    pdl_launch_dependents();
    const mix_args &args = all.mix;
    int width = args.residual.width;
    auto index_of = [&](int v) {
        return (int)(blockIdx.x * width + min(column_of(v), width - VECTOR)) / VECTOR;
    };
    register_row norm = load_norm(args.norm, width), sum = {};
    pdl_wait();

    uint8_t phases[VECTORS_PER_THREAD] = {};
    uint4 own[VECTORS_PER_THREAD];
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++) {
        if (column_of(v) < width)
            phases[v] = *lamport_phase(&all.ranks, index_of(v));
        own[v] = static_cast<const uint4 *>(args.residual.output)[index_of(v)];
    }
    lamport_vector posted[VECTORS_PER_THREAD] = {};
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
        if (column_of(v) < width)
            posted[v] = post_term(all.ranks, index_of(v), phases[v], own[v]);
    add_row(sum, 1.0F, args.residual.streams, blockIdx.x, width);
#pragma unroll
    for (int v = 0; v < VECTORS_PER_THREAD; v++)
        if (column_of(v) < width)
            add_bf16x8(sum.values[v], 1.0F, sum_over_ranks(all.ranks, index_of(v), phases[v], posted[v]));
    store_row(args.residual.streams, blockIdx.x, width, sum);
    normalise(sum, norm, width, args.norm_eps);
    store_row(args.x, blockIdx.x, width, sum);
}

const kernel &mix_kernel_for(const mix_args &args)
{
    return args.residual.n_streams == 1 ? portable_mix : portable_mix_streams;
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const sum_mix_args *>(untyped);
    const char *reason = mix_kernel_for(args.mix).unsupported_reason(&args.mix, context);
    return reason ? reason : require_lamport_room(&args, context->activations);
}

size_t scratch_bytes(const void *untyped, const op_context *context)
{
    const mix_args &args = static_cast<const sum_mix_args *>(untyped)->mix;
    const kernel &mix = mix_kernel_for(args);
    return mix.scratch_bytes ? mix.scratch_bytes(&args, context) : 0;
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const sum_mix_args *>(untyped);
    const residual_view &residual = args.mix.residual;
    if (residual.n_streams == 1 && residual.width <= MAX_WIDTH / 2 &&
        args.mix.n_tokens <= context->device->n_sms) {
        launch(sum_add_and_norm, block_per_row(args.mix.n_tokens, residual.width), args, context);
        return;
    }
    launch_one_shot_all_reduce(args, context);
    mix_kernel_for(args.mix).run(&args.mix, context);
}

} // namespace

void launch_one_shot_all_reduce(const sum_mix_args &args, const op_context *context)
{
    int n_blocks = MIN(CEIL_DIV(count_vectors(args.mix), THREADS), context->device->n_sms);
    launch(sum_outputs, {dim3(n_blocks), THREADS}, args, context);
}

extern const kernel portable_sum_mix = {OP_SUM_MIX,         "portable/one_shot", 0,
                                        unsupported_reason, scratch_bytes,       run};
