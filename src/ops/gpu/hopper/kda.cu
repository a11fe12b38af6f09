/* Sends a batch's decode and verify tokens to the recurrent KDA kernel, and its prefill chunks to the two
 * chunked kernels. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.head_dim != HEAD_DIM || args.conv_kernel_size != TAPS)
        return "it needs heads of 128 channels and a convolution of 4 taps";
    if (!(args.gate_bound >= LOWEST_GATE && args.gate_bound <= 0.0F))
        return "it needs a gate bound between -5 and 0";
    return require_mma_sync(context);
}

size_t scratch_bytes(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    return is_verify_step(&args.batch)
               ? 0
               : (size_t)count_chunks(args.batch) * args.n_heads * sizeof(prepared_chunk);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    if (args.batch.n_decode_tokens > 0)
        launch_kda_decode(args, context);
    if (args.batch.n_seqs > args.batch.n_decode_tokens) {
        prefill_params params = {args, static_cast<prepared_chunk *>(context->scratch)};
        launch_kda_prepare(params, context);
        launch_kda_scan(params, context);
    }
}

} // namespace

extern const kernel hopper_kda = {OP_KDA, "hopper/chunked", 10, unsupported_reason, scratch_bytes, run};
