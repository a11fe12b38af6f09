/* Gathers KV cache pages for a copy to host memory, or scatters them after one from there. It is limited by
 * memory bandwidth. A block copies one component of one page, which is a few kilobytes or tens of them. */
#include "ops/gpu/simt.cuh"

namespace
{

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) copy_components(const __grid_constant__ copy_pages_args args)
{
    pdl_wait();
    page_component_copy copy =
        copy_of_component(&args, (int)blockIdx.x / args.n_components, (int)blockIdx.x % args.n_components);
    auto *to = reinterpret_cast<uint4 *>(copy.to);
    const auto *from = reinterpret_cast<const uint4 *>(copy.from);
    for (int64_t i = threadIdx.x; i < copy.n_bytes / (int64_t)sizeof(uint4); i += THREADS)
        to[i] = from[i];
}

void run(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const copy_pages_args *>(untyped);
    launch(copy_components, {dim3(args.n_pages * args.n_components), THREADS}, args, context);
}

} // namespace

extern const kernel portable_copy_pages = {OP_COPY_PAGES, "portable/copy_pages", 0, nullptr, nullptr, run};
