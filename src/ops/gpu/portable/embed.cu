/* Looks up embeddings. Bound by latency: a thread moves one vector of eight values. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 128;

DEVICE uint4 load_vector(const matrix &table, int32_t token, int column)
{
    int64_t start = (int64_t)token * table.n_in + column;
    if (table.format == FORMAT_BF16)
        return load_once(static_cast<const bf16 *>(table.data) + start);
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        values[i] = static_cast<const float *>(table.data)[start + i];
    return pack_bf16x8(values);
}

__global__ void __launch_bounds__(THREADS) embed_rows(embed_args args)
{
    pdl_launch_dependents();
    int64_t row = blockIdx.x;
    int width = args.table.n_in, column = 8 * (int)(blockIdx.y * THREADS + threadIdx.x);
    int32_t slot = args.batch.token_info[row].slot;
    pdl_wait();
    if (column >= width)
        return;

    int32_t token = args.tokens[row];
    if (token == TOKEN_FROM_SLOT)
        token = slot == NO_SLOT ? 0 : args.slot_tokens[slot];
    uint4 vector = load_vector(args.table, token, column);
    bf16 *streams = static_cast<bf16 *>(args.streams) + row * args.n_streams * width;
    for (int i = 0; i < args.n_streams; i++)
        *reinterpret_cast<uint4 *>(streams + i * width + column) = vector;
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const embed_args *>(untyped);
    if (context->activations != DTYPE_BF16)
        return "it needs BF16 activations";
    if (args.table.format != FORMAT_BF16 && args.table.format != FORMAT_F32)
        return "it takes BF16 and F32 tables";
    return args.table.n_in % 8 == 0 ? nullptr : "it needs a width that is a multiple of 8";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const embed_args *>(untyped);
    launch(embed_rows, {dim3(args.batch.n_tokens, CEIL_DIV(args.table.n_in, 8 * THREADS)), THREADS}, args,
           context);
}

} // namespace

extern const kernel portable_embed = {OP_EMBED, "portable/embed", 0, unsupported_reason, nullptr, run};
