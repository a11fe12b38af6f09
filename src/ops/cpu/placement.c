/* Experts that are elsewhere, on the CPU: place and collect. */
#include "base/patience.h"
#include "ops/cpu/rows.h"
#include "ops/kernel.h"

static void ask_errand(const place_args *a, const op_context *context)
{
    int32_t n_pairs = a->n_rows * a->top_k, n_missed = 0, n_missed_pairs = 0;
    bool *is_missed = memset(context->scratch, 0, (size_t)a->n_absent);
    for (int32_t i = 0; i < n_pairs; i++) {
        if (a->absent_ids[i] != NO_EXPERT) {
            n_missed += !is_missed[a->absent_ids[i]], n_missed_pairs++;
            is_missed[a->absent_ids[i]] = true;
        }
    }
    int32_t n_errands = count_errands(a, n_missed, n_missed_pairs), end = 0;
    for (int32_t n_left = n_errands; n_left > 0; end++)
        n_left -= is_missed[end];
    for (int32_t i = 0; i < n_pairs && n_errands > 0; i++) {
        bool goes = a->absent_ids[i] != NO_EXPERT && a->absent_ids[i] < end;
        a->errand.ids[i] = goes ? a->absent_ids[i] : NO_EXPERT;
        a->errand.shares[i] = a->shares[i];
        a->absent_ids[i] = goes ? NO_EXPERT : a->absent_ids[i];
    }
    if (n_errands > 0)
        memcpy(a->errand.x, a->x,
               (size_t)a->n_rows * (size_t)a->errand.width * (size_t)dtype_bytes(context->activations));
    a->errand.note->layer = a->layer, a->errand.note->n_rows = a->n_rows;
    __atomic_store_n(&a->errand.note->state, n_errands > 0 ? ERRAND_ASKED : ERRAND_NONE, __ATOMIC_RELEASE);
}

static void run_place(const void *args, const op_context *context)
{
    const place_args *a = args;
    for (int64_t i = 0; i < (int64_t)a->n_rows * a->top_k; i++) {
        int32_t place = place_of_expert(a, a->ids[i]);
        a->resident_ids[i] = place < a->n_resident ? place : NO_EXPERT;
        if (a->n_absent == 0)
            continue;
        a->absent_ids[i] = place < a->n_resident ? NO_EXPERT : place - a->n_resident;
        if (place != NO_EXPERT)
            a->uses[a->ids[i] - a->first_expert]++;
        a->uses[a->n_resident + a->n_absent] += place >= a->n_resident;
    }
    if (a->errand.note)
        ask_errand(a, context);
}

static size_t place_scratch_bytes(const void *args, const op_context *context)
{
    (void)context;
    return (size_t)((const place_args *)args)->n_absent;
}

static void run_collect(const void *args, const op_context *context)
{
    enum { RUN = 1024 };
    const collect_args *a = args;
    const int32_t *state = &a->errand.note->state;
    for (double start = monotonic_seconds(); __atomic_load_n(state, __ATOMIC_ACQUIRE) == ERRAND_ASKED;)
        pause_after(monotonic_seconds() - start);
    int64_t count = *state == ERRAND_DONE ? (int64_t)a->n_rows * a->errand.width : 0;
    for (int64_t first = 0; first < count; first += RUN) {
        float sum[RUN], term[RUN];
        int64_t length = MIN(RUN, count - first);
        load_floats(sum, a->out, first, length, context->activations);
        load_floats(term, a->errand.out, first, length, context->activations);
        simd()->blend(sum, 1, term, 1, length);
        store_floats(a->out, first, sum, length, context->activations);
    }
}

const kernel cpu_place = {OP_PLACE, "cpu/reference", 0, NULL, place_scratch_bytes, run_place};
const kernel cpu_collect = {OP_COLLECT, "cpu/reference", 0, NULL, NULL, run_collect};
