/* `place`, `fetch` and `collect`: the GPU's side of expert offloading. `fetch` is bound by PCIe's bandwidth,
 * and the other two by latency. */
#include "ops/gpu/math.cuh"

namespace
{

constexpr int THREADS = 256, MAX_OFFLOADED = 1024;

/* Clang for AMD keeps a vector on the stack if it is only ever copied whole, so this names its words. */
DEVICE uint4 in_registers(uint4 v)
{
    return make_uint4(v.x, v.y, v.z, v.w);
}

DEVICE uint32_t in_registers(uint32_t word)
{
    return word;
}

/* Copies items first, first + stride and so on. Several loads precede their stores, to hide latency. */
template <typename T>
DEVICE void copy_strided(T *to, const T *from, int64_t count, int64_t first, int64_t stride)
{
    int64_t at = first;
    for (; at + 3 * stride < count; at += 4 * stride) {
        T a = from[at], b = from[at + stride], c = from[at + 2 * stride], d = from[at + 3 * stride];
        to[at] = in_registers(a);
        to[at + stride] = in_registers(b);
        to[at + 2 * stride] = in_registers(c);
        to[at + 3 * stride] = in_registers(d);
    }
    for (; at < count; at += stride)
        to[at] = from[at];
}

/* Counts the tokens that chose each expert. The whole block calls it. */
DEVICE void count_expert_tokens(int32_t *counts, int n_experts, const int32_t *ids, int n_pairs)
{
    for (int i = threadIdx.x; i < n_experts; i += THREADS)
        counts[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < n_pairs; i += THREADS)
        if (int id = ids[i]; id != NO_EXPERT)
            atomicAdd(&counts[id], 1);
    __syncthreads();
}

/* Moves the CPU's share of the misses into a request. The grid has only one block. */
DEVICE void request_cpu_moe(const place_args &args)
{
    __shared__ int32_t token_counts[MAX_OFFLOADED];
    __shared__ bool is_on_cpu[MAX_OFFLOADED];
    __shared__ int n_cpu_experts;
    int n_pairs = args.n_tokens * args.top_k;
    if (threadIdx.x == 0)
        n_cpu_experts = 0;
    count_expert_tokens(token_counts, args.n_offloaded, args.offloaded_ids, n_pairs);
    for (int expert = threadIdx.x; expert < args.n_offloaded; expert += THREADS) {
        is_on_cpu[expert] = is_run_by_cpu(&args, token_counts, expert);
        if (is_on_cpu[expert])
            atomicAdd(&n_cpu_experts, 1);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < n_pairs && n_cpu_experts > 0; i += THREADS) {
        int id = args.offloaded_ids[i];
        bool goes = id != NO_EXPERT && is_on_cpu[id];
        args.cpu_moe.ids[i] = goes ? id : NO_EXPERT;
        args.cpu_moe.topk_weights[i] = args.topk_weights[i];
        args.offloaded_ids[i] = goes ? NO_EXPERT : id;
    }
    if (n_cpu_experts > 0)
        copy_strided(static_cast<uint4 *>(args.cpu_moe.x), static_cast<const uint4 *>(args.x),
                     args.n_tokens * args.cpu_moe.width / 8, threadIdx.x, THREADS);
    volatile cpu_moe_mailbox *mailbox = args.cpu_moe.mailbox;
    if (threadIdx.x == 0) {
        mailbox->layer = args.layer;
        mailbox->n_tokens = args.n_tokens;
    }
    if (n_cpu_experts > 0)
        __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0)
        mailbox->state = n_cpu_experts > 0 ? CPU_MOE_REQUESTED : CPU_MOE_IDLE;
}

__global__ void __launch_bounds__(THREADS) place_pairs(const __grid_constant__ place_args args)
{
    pdl_launch_dependents();
    pdl_wait();
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.n_tokens * args.top_k;
         i += gridDim.x * THREADS) {
        int place = place_of_expert(&args, args.ids[i]);
        args.resident_ids[i] = place < args.n_resident ? place : NO_EXPERT;
        if (args.n_offloaded == 0)
            continue;
        args.offloaded_ids[i] = place < args.n_resident ? NO_EXPERT : place - args.n_resident;
        if (place != NO_EXPERT)
            atomicAdd(&args.uses[args.ids[i] - args.first_expert], 1U);
        if (place >= args.n_resident)
            atomicAdd(&args.uses[args.n_resident + args.n_offloaded], 1U);
    }
    if (args.cpu_moe.mailbox)
        request_cpu_moe(args);
}

__global__ void __launch_bounds__(THREADS) fetch_experts(const __grid_constant__ fetch_args args)
{
    __shared__ int32_t token_counts[MAX_OFFLOADED];
    pdl_wait();
    count_expert_tokens(token_counts, args.n_experts, args.ids, args.n_tokens * args.top_k);
    int64_t first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
    for (int expert = 0; expert < args.n_experts; expert++) {
        for (int i = 0; i < args.n_arrays && token_counts[expert] > 0; i++) {
            int64_t n_bytes = args.arrays[i].expert_bytes;
            void *to = static_cast<uint8_t *>(args.arrays[i].to) + expert * n_bytes;
            const void *from = static_cast<const uint8_t *>(args.arrays[i].from) + expert * n_bytes;
            if (n_bytes % 16 == 0)
                copy_strided(static_cast<uint4 *>(to), static_cast<const uint4 *>(from), n_bytes / 16, first,
                             stride);
            else
                copy_strided(static_cast<uint32_t *>(to), static_cast<const uint32_t *>(from), n_bytes / 4,
                             first, stride);
        }
    }
}

__global__ void __launch_bounds__(THREADS) collect_cpu_moe(collect_args args)
{
    __shared__ int state;
    pdl_launch_dependents();
    pdl_wait();
    if (threadIdx.x == 0) {
        int seen;
        do
            seen = static_cast<volatile cpu_moe_mailbox *>(args.cpu_moe.mailbox)->state;
        while (seen == CPU_MOE_REQUESTED);
        state = seen;
        __threadfence_system();
    }
    __syncthreads();
    int n_vectors = state == CPU_MOE_DONE ? args.n_tokens * args.cpu_moe.width / 8 : 0;
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < n_vectors; i += gridDim.x * THREADS) {
        auto theirs = static_cast<const volatile uint64_t *>(args.cpu_moe.out) + 2 * i;
        uint64_t low = theirs[0], high = theirs[1];
        bf16 *out = static_cast<bf16 *>(args.out) + 8 * i;
        float sum[8];
        load_bf16x8(out, sum);
        add_bf16x8(sum, 1,
                   make_uint4((uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32)));
        store_bf16x8(out, sum);
    }
}

const char *unsupported_request(const cpu_moe_view &cpu_moe, const op_context *context)
{
    return context->activations == DTYPE_BF16 && cpu_moe.width % 8 == 0
               ? nullptr
               : "it needs BF16 rows of a multiple of 8 values";
}

const char *unsupported_place(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const place_args *>(untyped);
    return args.n_offloaded > MAX_OFFLOADED ? "it takes up to 1,024 offloaded experts"
                                            : unsupported_request(args.cpu_moe, context);
}

void run_place(const void *untyped, const op_context *context)
{
    const auto &args = *static_cast<const place_args *>(untyped);
    launch(place_pairs,
           {dim3(args.cpu_moe.mailbox ? 1 : CEIL_DIV(args.n_tokens * args.top_k, THREADS)), THREADS}, args,
           context);
}

const char *unsupported_fetch(const void *args, const op_context *)
{
    return static_cast<const fetch_args *>(args)->n_experts > MAX_OFFLOADED
               ? "it takes up to 1,024 offloaded experts"
               : nullptr;
}

void run_fetch(const void *args, const op_context *context)
{
    /* 64 blocks keep 1 MB in flight, which is several times PCIe's bandwidth-delay product. */
    launch(fetch_experts, {dim3(MIN(64, context->device->n_sms)), THREADS},
           *static_cast<const fetch_args *>(args), context);
}

const char *unsupported_collect(const void *args, const op_context *context)
{
    return unsupported_request(static_cast<const collect_args *>(args)->cpu_moe, context);
}

void run_collect(const void *untyped, const op_context *context)
{
    const int MAX_POLLING_BLOCKS = 16;
    const auto &args = *static_cast<const collect_args *>(untyped);
    int n_blocks = MIN(CEIL_DIV(args.n_tokens * args.cpu_moe.width, 8 * THREADS), MAX_POLLING_BLOCKS);
    launch(collect_cpu_moe, {dim3(n_blocks), THREADS}, args, context);
}

} // namespace

extern const kernel portable_place = {OP_PLACE, "portable/place", 0, unsupported_place, nullptr, run_place};
extern const kernel portable_fetch = {OP_FETCH, "portable/fetch", 0, unsupported_fetch, nullptr, run_fetch};
extern const kernel portable_collect = {OP_COLLECT, "portable/collect", 0, unsupported_collect,
                                        nullptr,    run_collect};
