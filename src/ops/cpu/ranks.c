/* Exchanges between ranks on the CPU: sum, gather and sum_mix. */
#include "base/patience.h"
#include "ops/collectives.h"
#include "ops/cpu/rows.h"
#include "ops/inbox.h"

#include <stdatomic.h>

extern const kernel cpu_mix;

static void interleave(interleaving copy, const op_context *context)
{
    (void)context;
    for (int64_t run = 0; run < copy.n_runs; run++)
        for (int64_t rank = 0; rank < copy.n_ranks; rank++)
            memcpy(copy.to + (run * copy.n_ranks + rank) * copy.run_bytes,
                   copy.from + rank * copy.part_stride + run * copy.run_bytes, (size_t)copy.run_bytes);
}

static void run_sum(const void *args, const op_context *context)
{
    queue_sum(args, interleave, context);
}

static void run_gather(const void *args, const op_context *context)
{
    queue_gather(args, interleave, context);
}

const kernel cpu_sum = {OP_SUM, "cpu/reference", 0, NULL, NULL, run_sum};
const kernel cpu_gather = {OP_GATHER, "cpu/reference", 0, NULL, gather_scratch_bytes, run_gather};

static void take_sum(const inbox_view *v, int32_t index, inbox_vector *own, dtype type)
{
    uint8_t turn = *inbox_turn(v, index);
    inbox_vector terms[MAX_INBOXES];
    for (double start = 0; !inbox_look(v, index, turn, *own, terms) && !inbox_is_abandoned(v);) {
        start = start > 0 ? start : monotonic_seconds();
        pause_after(monotonic_seconds() - start);
    }
    inbox_empty(v, index, turn);
    *inbox_turn(v, index) = turn ^ 1;

    int64_t count = (int64_t)sizeof *own / dtype_bytes(type);
    float sum[8] = {0}, values[MAX_INBOXES * 8];
    load_floats(values, terms, 0, v->n_ranks * count, type);
    for (int64_t i = 0; i < v->n_ranks * count; i++)
        sum[i % count] += values[i];
    store_floats(own, 0, sum, count, type);
}

static void run_sum_mix(const void *args, const op_context *context)
{
    const sum_mix_args *a = args;
    const inbox_view *v = &a->ranks;
    inbox_vector *output = (inbox_vector *)a->mix.residual.output;
    int32_t n_vectors = a->mix.n_rows * a->mix.residual.width * dtype_bytes(context->activations) / 16;
    atomic_thread_fence(memory_order_seq_cst); /* what the end of a kernel does on a GPU */
    for (int32_t i = 0; i < n_vectors; i++)
        output[i] = inbox_post(v, i, *inbox_turn(v, i), output[i]);
    for (int32_t i = 0; i < n_vectors; i++)
        take_sum(v, i, &output[i], context->activations);
    cpu_mix.run(&a->mix, context);
}

static const char *unfit_sum_mix(const void *args, const op_context *context)
{
    return unfit_inboxes(args, context->activations);
}

static size_t sum_mix_scratch_bytes(const void *args, const op_context *context)
{
    return cpu_mix.scratch_bytes(&((const sum_mix_args *)args)->mix, context);
}

const kernel cpu_sum_mix = {OP_SUM_MIX, "cpu/one_shot", 0, unfit_sum_mix, sum_mix_scratch_bytes, run_sum_mix};
