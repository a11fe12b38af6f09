/* `place` and `collect`. Both are bound by latency, and with an errand by that of PCIe. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256, MOST_ABSENT = 1024;

/* By the only block. */
DEVICE void ask_errand(const place_args &args)
{
    __shared__ uint32_t missed[MOST_ABSENT / 32];
    __shared__ int n_missed_pairs;
    int n_pairs = args.n_rows * args.top_k;
    if (threadIdx.x < MOST_ABSENT / 32)
        missed[threadIdx.x] = 0, n_missed_pairs = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < n_pairs; i += THREADS)
        if (int id = args.absent_ids[i]; id != NO_EXPERT)
            atomicOr(&missed[id / 32], 1U << id % 32), atomicAdd(&n_missed_pairs, 1);
    __syncthreads();
    auto count_before = [&](int id) {
        int count = 0;
        for (int first = 0; first < id; first += 32)
            count += __popc(missed[first / 32] << max(first + 32 - id, 0));
        return count;
    };
    int n_errands = count_errands(&args, count_before(args.n_absent), n_missed_pairs);
    for (int i = threadIdx.x; i < n_pairs && n_errands > 0; i += THREADS) {
        int id = args.absent_ids[i];
        bool goes = id != NO_EXPERT && count_before(id) < n_errands;
        args.errand.ids[i] = goes ? id : NO_EXPERT;
        args.errand.shares[i] = args.shares[i];
        args.absent_ids[i] = goes ? NO_EXPERT : id;
    }
    for (int i = threadIdx.x; i < args.n_rows * args.errand.width / 8 && n_errands > 0; i += THREADS)
        static_cast<uint4 *>(args.errand.x)[i] = static_cast<const uint4 *>(args.x)[i];
    volatile errand_note *note = args.errand.note;
    if (threadIdx.x == 0) {
        note->layer = args.layer;
        note->n_rows = args.n_rows;
    }
    if (n_errands > 0)
        __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0)
        note->state = n_errands > 0 ? ERRAND_ASKED : ERRAND_NONE;
}

__global__ void __launch_bounds__(THREADS) place_pairs(const __grid_constant__ place_args args)
{
    release_next();
    await_inputs();
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.n_rows * args.top_k; i += gridDim.x * THREADS) {
        int place = place_of_expert(&args, args.ids[i]);
        args.resident_ids[i] = place < args.n_resident ? place : NO_EXPERT;
        if (args.n_absent == 0)
            continue;
        args.absent_ids[i] = place < args.n_resident ? NO_EXPERT : place - args.n_resident;
        if (place != NO_EXPERT)
            atomicAdd(&args.uses[args.ids[i] - args.first_expert], 1U);
        if (place >= args.n_resident)
            atomicAdd(&args.uses[args.n_resident + args.n_absent], 1U);
    }
    if (args.errand.note)
        ask_errand(args);
}

__global__ void __launch_bounds__(THREADS) collect_errand(collect_args args)
{
    __shared__ int state;
    release_next();
    await_inputs();
    if (threadIdx.x == 0) {
        int seen;
        do
            seen = static_cast<volatile errand_note *>(args.errand.note)->state;
        while (seen == ERRAND_ASKED);
        state = seen;
        __threadfence_system();
    }
    __syncthreads();
    int n_vectors = state == ERRAND_DONE ? args.n_rows * args.errand.width / 8 : 0;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < n_vectors; i += gridDim.x * THREADS) {
        auto theirs = static_cast<const volatile uint64_t *>(args.errand.out) + 2 * i;
        uint64_t low = theirs[0], high = theirs[1];
        bf16 *out = static_cast<bf16 *>(args.out) + 8 * i;
        float sum[8];
        load_bf16x8(out, sum);
        add_bf16x8(sum, 1,
                   make_uint4((uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)));
        store_bf16x8(out, sum);
    }
}

const char *unfit_errand(const errand_view &errand, const op_context *context)
{
    return context->activations == DTYPE_BF16 && errand.width % 8 == 0
               ? nullptr
               : "it needs BF16 rows of whole vectors";
}

const char *unfit_place(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const place_args *>(untyped);
    return args.n_absent > MOST_ABSENT ? "it takes up to 1,024 absent experts"
                                       : unfit_errand(args.errand, context);
}

void run_place(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const place_args *>(untyped);
    launch(place_pairs, {dim3(args.errand.note ? 1 : CEIL_DIV(args.n_rows * args.top_k, THREADS)), THREADS},
           args, context);
}

const char *unfit_collect(const void *args, const op_context *context)
{
    return unfit_errand(static_cast<const collect_args *>(args)->errand, context);
}

void run_collect(const void *untyped, const op_context *context)
{
    const int MOST_POLLING_BLOCKS = 16;
    const auto &args = *static_cast<const collect_args *>(untyped);
    int n_blocks = MIN(CEIL_DIV(args.n_rows * args.errand.width, 8 * THREADS), MOST_POLLING_BLOCKS);
    launch(collect_errand, {dim3(n_blocks), THREADS}, args, context);
}

} // namespace

extern const kernel portable_place = {OP_PLACE, "portable/place", 0, unfit_place, nullptr, run_place};
extern const kernel portable_collect = {OP_COLLECT, "portable/collect", 0, unfit_collect,
                                        nullptr,    run_collect};
