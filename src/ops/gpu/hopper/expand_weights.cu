/* Dequantises whole matrices to BF16. Limit: memory bandwidth. A thread dequantises one run, and a warp's
 * results pass through shared memory, so that it stores whole cache lines. */
#include "ops/gpu/hopper/expand_weights.cuh"

#include "ops/gpu/hopper/quant_operand.cuh"

namespace
{

constexpr int THREADS = 256;

struct expand_params {
    expansion_list list;
    row_layout layouts[MAX_PROJECTIONS];
};

__global__ void __launch_bounds__(THREADS) expand_runs(const __grid_constant__ expand_params p)
{
    /* The padding spreads the lanes' runs over the banks. */
    __shared__ uint4 octets[THREADS / LANES][LANES][RUN_OCTETS + 1];
    pdl_launch_dependents();
    const matrix &weight = p.list.from[blockIdx.y];
    const row_layout &layout = p.layouts[blockIdx.y];
    uint32_t index = blockIdx.x * THREADS + threadIdx.x, lane = threadIdx.x % LANES,
             row_runs = weight.n_in / RUN_VALUES;
    auto &own = octets[threadIdx.x / LANES];
    auto expand = [&]<weight_format FAMILY>() {
        weight_run<FAMILY> values;
        values.load(row_of(weight, layout, min((int)(index / row_runs), weight.n_out - 1)), layout,
                    (int)(index % row_runs), weight.n_in);
#pragma unroll
        for (int i = 0; i < RUN_OCTETS; i++)
            own[lane][i] = values.octet(layout, i, code_book(FAMILY));
    };
    if (weight.format == FORMAT_F16)
        expand.operator()<FORMAT_F16>();
    else if (weight.format == FORMAT_F32)
        expand.operator()<FORMAT_F32>();
    else
        with_quantised_family(format_family(weight.format), expand);
    warp_barrier();
    pdl_wait();
#pragma unroll
    for (uint32_t i = lane; i < LANES * RUN_OCTETS; i += LANES)
        if (uint32_t octet = (index - lane) * RUN_OCTETS + i; octet < weight.n_out * row_runs * RUN_OCTETS)
            reinterpret_cast<uint4 *>(p.list.to[blockIdx.y])[octet] = own[i / RUN_OCTETS][i % RUN_OCTETS];
}

/* No later kernel can start before this one has waited. */
__global__ void wait_for_earlier_kernels(int)
{
    pdl_wait();
}

} // namespace

void expand_weights(const expansion_list &list, const op_context *context)
{
    if (list.count == 0)
        return;
    expand_params p = {.list = list};
    int64_t max_runs = 0;
    for (int i = 0; i < list.count; i++) {
        const matrix &weight = list.from[i];
        p.layouts[i] = row_layout_of(weight.format, weight.n_in);
        max_runs = MAX(max_runs, (int64_t)weight.n_out * weight.n_in / RUN_VALUES);
    }
    launch(expand_runs, {dim3(CEIL_DIV(max_runs, THREADS), list.count), THREADS}, p, context);
    launch(wait_for_earlier_kernels, {dim3(1), LANES}, 0, context);
}
