/* The CPU references of `place`, `fetch` and `collect`. */
#include "base/backoff.h"
#include "ops/cpu/rows.h"
#include "ops/kernel.h"

static void request_cpu_moe(const place_args *a, const op_context *context)
{
    int32_t n_pairs = a->n_tokens * a->top_k, n_cpu_experts = 0;
    int32_t *token_counts = memset(context->scratch, 0, (size_t)a->n_offloaded * sizeof *token_counts);
    bool *is_on_cpu = (bool *)(token_counts + a->n_offloaded);
    for (int32_t i = 0; i < n_pairs; i++)
        if (a->offloaded_ids[i] != NO_EXPERT)
            token_counts[a->offloaded_ids[i]]++;
    for (int32_t expert = 0; expert < a->n_offloaded; expert++) {
        is_on_cpu[expert] = is_run_by_cpu(a, token_counts, expert);
        n_cpu_experts += is_on_cpu[expert];
    }
    for (int32_t i = 0; i < n_pairs && n_cpu_experts > 0; i++) {
        bool goes = a->offloaded_ids[i] != NO_EXPERT && is_on_cpu[a->offloaded_ids[i]];
        a->cpu_moe.ids[i] = goes ? a->offloaded_ids[i] : NO_EXPERT;
        a->cpu_moe.topk_weights[i] = a->topk_weights[i];
        a->offloaded_ids[i] = goes ? NO_EXPERT : a->offloaded_ids[i];
    }
    if (n_cpu_experts > 0)
        memcpy(a->cpu_moe.x, a->x,
               (size_t)a->n_tokens * (size_t)a->cpu_moe.width * (size_t)dtype_bytes(context->activations));
    a->cpu_moe.mailbox->layer = a->layer;
    a->cpu_moe.mailbox->n_tokens = a->n_tokens;
    __atomic_store_n(&a->cpu_moe.mailbox->state, n_cpu_experts > 0 ? CPU_MOE_REQUESTED : CPU_MOE_IDLE,
                     __ATOMIC_RELEASE);
}

static void run_place(const void *args, const op_context *context)
{
    const place_args *a = args;
    for (int64_t i = 0; i < (int64_t)a->n_tokens * a->top_k; i++) {
        int32_t place = place_of_expert(a, a->ids[i]);
        a->resident_ids[i] = place < a->n_resident ? place : NO_EXPERT;
        if (a->n_offloaded == 0)
            continue;
        a->offloaded_ids[i] = place < a->n_resident ? NO_EXPERT : place - a->n_resident;
        if (place != NO_EXPERT)
            a->uses[a->ids[i] - a->first_expert]++;
        a->uses[a->n_resident + a->n_offloaded] += place >= a->n_resident;
    }
    if (a->cpu_moe.mailbox)
        request_cpu_moe(a, context);
}

static size_t place_scratch_bytes(const void *args, const op_context *context)
{
    (void)context;
    return (size_t)((const place_args *)args)->n_offloaded * (sizeof(int32_t) + sizeof(bool));
}

static void run_fetch(const void *args, const op_context *context)
{
    const fetch_args *a = args;
    bool *is_copied = memset(context->scratch, 0, (size_t)a->n_experts);
    for (const int32_t *id = a->ids; id < a->ids + (int64_t)a->n_tokens * a->top_k; id++) {
        if (*id == NO_EXPERT || is_copied[*id])
            continue;
        is_copied[*id] = true;
        for (int32_t i = 0; i < a->n_arrays; i++) {
            int64_t n_bytes = a->arrays[i].expert_bytes;
            memcpy((uint8_t *)a->arrays[i].to + *id * n_bytes,
                   (const uint8_t *)a->arrays[i].from + *id * n_bytes, (size_t)n_bytes);
        }
    }
}

static size_t fetch_scratch_bytes(const void *args, const op_context *context)
{
    (void)context;
    return (size_t)((const fetch_args *)args)->n_experts;
}

static void run_collect(const void *args, const op_context *context)
{
    enum { RUN = 1024 };
    const collect_args *a = args;
    const int32_t *state = &a->cpu_moe.mailbox->state;
    for (double start = monotonic_seconds(); __atomic_load_n(state, __ATOMIC_ACQUIRE) == CPU_MOE_REQUESTED;)
        backoff_pause(monotonic_seconds() - start);
    int64_t count = *state == CPU_MOE_DONE ? (int64_t)a->n_tokens * a->cpu_moe.width : 0;
    for (int64_t first = 0; first < count; first += RUN) {
        float sum[RUN], term[RUN];
        int64_t length = MIN(RUN, count - first);
        load_floats(sum, a->out, first, length, context->activations);
        load_floats(term, a->cpu_moe.out, first, length, context->activations);
        simd()->blend(sum, 1, term, 1, length);
        store_floats(a->out, first, sum, length, context->activations);
    }
}

const kernel cpu_place = {OP_PLACE, "cpu/reference", 0, NULL, place_scratch_bytes, run_place};
const kernel cpu_fetch = {OP_FETCH, "cpu/reference", 0, NULL, fetch_scratch_bytes, run_fetch};
const kernel cpu_collect = {OP_COLLECT, "cpu/reference", 0, NULL, NULL, run_collect};
