/* Looks up embeddings in a table of F16 or quantised rows. Bound by latency: a thread dequantises one run. */
#include "ops/gpu/portable/dequant_bf16.cuh"

namespace
{

constexpr int THREADS = 128;

template <weight_format FAMILY>
__global__ void __launch_bounds__(THREADS) dequantise_rows(embed_args args)
{
    pdl_launch_dependents();
    int64_t row = blockIdx.x;
    int width = args.table.n_in, run = (int)(blockIdx.y * THREADS + threadIdx.x);
    int32_t slot = args.batch.token_info[row].slot;
    pdl_wait();

    int32_t token = args.tokens[row];
    if (token == TOKEN_FROM_SLOT)
        token = slot == NO_SLOT ? 0 : args.slot_tokens[slot];
    row_layout layout = row_layout_of(args.table.format, width);
    weight_run<FAMILY> values;
    values.load(row_of(args.table, layout, token), layout, run, width);
    bf16 *streams = static_cast<bf16 *>(args.streams) + row * args.n_streams * width;
#pragma unroll
    for (int i = 0; i < RUN_OCTETS; i++) {
        int column = run * RUN_VALUES + i * OCTET;
        for (int stream = 0; column < width && stream < args.n_streams; stream++)
            *reinterpret_cast<uint4 *>(streams + stream * width + column) =
                values.template octet<true>(layout, i, code_book(FAMILY));
    }
}

const char *unsupported_reason(const void *untyped, const op_context *context)
{
    const matrix &table = static_cast<const embed_args *>(untyped)->table;
    return table.format < FORMAT_F16 ? "it takes F16 and quantised tables"
                                     : unsupported_weights(table, context);
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const embed_args *>(untyped);
    launch_shape shape = {dim3(args.batch.n_tokens, CEIL_DIV(args.table.n_in, RUN_VALUES * THREADS)),
                          THREADS};
    with_family(args.table.format, [&]<weight_format FAMILY>() {
        if constexpr (FAMILY >= FORMAT_F16)
            launch(dequantise_rows<FAMILY>, shape, args, context);
    });
}

} // namespace

extern const kernel portable_embed_dequant = {OP_EMBED, "portable/decoded", 0, unsupported_reason, nullptr,
                                              run};
