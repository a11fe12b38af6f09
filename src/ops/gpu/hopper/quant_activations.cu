/* Converts activations for the quantised GEMMs. Limit: latency for a few tokens, and memory bandwidth for
 * many. A block takes one token, and reads it twice: the second time from L1. */
#include "ops/gpu/hopper/quant_activations.cuh"

#include "ops/gpu/portable/expert_groups.cuh"

namespace
{

constexpr int MAX_THREADS = 1024, OCTET_VALUES = 8;

struct convert_params {
    f16_rows to;
    bf16_rows from;
    interleaving order;
};

__global__ void __launch_bounds__(MAX_THREADS) convert_rows(const __grid_constant__ convert_params p)
{
    __shared__ uint32_t warp_greatest[MAX_THREADS / LANES];
    __shared__ int places[MAX_ACTIVATION_COPIES];
    pdl_launch_dependents();
    pdl_wait();
    int64_t token = blockIdx.x;
    const bf16 *row = static_cast<const bf16 *>(p.from.data) + token * p.from.stride;
    int n_octets = p.from.width / OCTET_VALUES, lane = threadIdx.x % LANES;

    int own_place = NO_PLACE;
    if ((int)threadIdx.x < p.from.n_copies)
        own_place = p.from.places ? p.from.places[token * p.from.n_copies + threadIdx.x] : (int)token;
    uint32_t greatest = 0;
    for (int octet = threadIdx.x; octet < n_octets; octet += blockDim.x)
        greatest = greatest_magnitude(greatest, reinterpret_cast<const uint4 *>(row)[octet]);
    warp_greatest[threadIdx.x / LANES] = warp_max(greatest);
    if (threadIdx.x < MAX_ACTIVATION_COPIES)
        places[threadIdx.x] = own_place;
    __syncthreads();
    float scale = f16_scale_for(warp_max(lane < (int)blockDim.x / LANES ? warp_greatest[lane] : 0));
    if (own_place != NO_PLACE)
        p.to.scales[own_place] = scale;

    for (int octet = threadIdx.x; octet < n_octets; octet += blockDim.x) {
        uint4 values;
        if (p.order == interleaving::PAIRS) {
            auto *pair =
                reinterpret_cast<const uint32_t *>(row + pair_interleaved_source(octet * OCTET_VALUES));
            values = make_uint4(pair[0], pair[RUN_VALUES / 2], pair[RUN_VALUES], pair[3 * RUN_VALUES / 2]);
        } else {
            values = reinterpret_cast<const uint4 *>(row)[octet];
        }
        values = octet_to_f16(values, scale);
        int position = p.order == interleaving::PAIRS ? octet : interleaved_octet(octet);
        for (int copy = 0; copy < p.from.n_copies; copy++)
            if (int64_t place = places[copy]; place != NO_PLACE)
                reinterpret_cast<uint4 *>(p.to.data + place * p.to.stride)[position] = values;
    }
}

} // namespace

void convert_activations(const f16_rows &to, const bf16_rows &from, interleaving order,
                         const op_context *context)
{
    /* With many tokens, smaller blocks keep more loads in flight on each SM. */
    int thread_octets = from.n_rows > 4 * context->device->n_sms ? 4 : 1;
    int n_threads = MIN(ROUND_UP(CEIL_DIV(from.width / OCTET_VALUES, thread_octets), LANES), MAX_THREADS);
    launch(convert_rows, {dim3(from.n_rows), n_threads}, convert_params{to, from, order}, context);
}
