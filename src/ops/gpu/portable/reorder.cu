/* Repacks quantised rows as they are uploaded. A block takes one row through shared memory, where its odd
 * offsets cost little. Bound by those accesses, of a byte each. */
#include "ops/gpu/math.cuh"
#include "weights/repack.h"

namespace
{

constexpr int MAX_THREADS = 256;

template <weight_format FORMAT>
__global__ void __launch_bounds__(MAX_THREADS) reorder_row(reorder_args args)
{
    pdl_wait();
    row_layout layout = row_layout_of(args.format, args.n_in);
    int n_vectors = layout.row_bytes / sizeof(uint4);
    uint4 *row = static_cast<uint4 *>(args.rows) + (int64_t)blockIdx.x * n_vectors;
    uint4 *from = shared_memory<uint4>(), *to = from + n_vectors;
    for (int i = threadIdx.x; i < n_vectors; i += blockDim.x)
        from[i] = to[i] = row[i];
    __syncthreads();
    for (int run = threadIdx.x; run < args.n_in / RUN_VALUES; run += blockDim.x)
        repack_run(FORMAT, &layout, reinterpret_cast<uint8_t *>(to), reinterpret_cast<uint8_t *>(from), run);
    __syncthreads();
    for (int i = threadIdx.x; i < n_vectors; i += blockDim.x)
        row[i] = to[i];
}

size_t shared_bytes(const reorder_args &args)
{
    return 2 * format_row_bytes(args.format, args.n_in);
}

const char *unsupported_reason(const void *args, const op_context *)
{
    bool fits = shared_bytes(*static_cast<const reorder_args *>(args)) <= PORTABLE_SHARED_BYTES;
    return fits ? nullptr : "a row must fit shared memory twice";
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const reorder_args *>(untyped);
    int n_threads = MIN(ROUND_UP(args.n_in / RUN_VALUES, LANES), MAX_THREADS);
#define LAUNCH(ID, ...)                                                                                      \
    if (args.format == FORMAT_##ID)                                                                          \
        launch(reorder_row<FORMAT_##ID>, {dim3(args.n_rows), n_threads, shared_bytes(args)}, args, context);
    FOR_EACH_QUANTISED_ROW(LAUNCH)
#undef LAUNCH
}

} // namespace

extern const kernel portable_reorder = {OP_REORDER, "portable/reorder", 0, unsupported_reason, nullptr, run};
