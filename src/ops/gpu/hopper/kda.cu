/* Sends a batch's generated tokens to the recurrent kernel and its prompts to the chunked pair. */
#include "ops/gpu/hopper/kda.cuh"

namespace
{

const char *unfit(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.head_dim != HEAD_DIM || args.n_taps != TAPS)
        return "it needs heads of 128 channels and a convolution of 4 taps";
    if (!(args.gate_bound >= LOWEST_GATE && args.gate_bound <= 0.0F))
        return "it needs a gate bound between -5 and 0";
    return unless_hopper(context);
}

size_t scratch_bytes(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    return is_round(&args.batch) ? 0
                                 : (size_t)count_chunks(args.batch) * args.n_heads * sizeof(prepared_chunk);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const kda_args *>(untyped);
    if (args.batch.n_generating > 0)
        launch_kda_step(args, context);
    if (args.batch.n_seqs > args.batch.n_generating) {
        prompt_params params = {args, static_cast<prepared_chunk *>(context->scratch)};
        launch_kda_prepare(params, context);
        launch_kda_scan(params, context);
    }
}

} // namespace

extern const kernel hopper_kda = {OP_KDA, "hopper/chunked", 10, unfit, scratch_bytes, run};
