/* What `sum` and `gather` ask of a communicator, which is the same on every back end. */
#pragma once

#include "ops/communicator.h"
#include "ops/kernel.h"

/* Copies n_runs of run_bytes from each of n_ranks parts that lie `part_stride` apart, so that the first runs
 * of all come first. */
typedef struct {
    const uint8_t *from;
    uint8_t *to;
    int64_t part_stride, run_bytes;
    int32_t n_ranks, n_runs;
} interleaving;

typedef void interleaver(interleaving copy, const op_context *context);

static inline void queue_sum(const sum_args *a, interleaver *interleave, const op_context *context)
{
    int64_t n_bytes = (int64_t)a->n_rows * a->width * dtype_bytes(context->activations);
    collective call = {a->own ? COLLECTIVE_SUM_OF_PART : COLLECTIVE_SUM, context->activations, a->x,
                       a->own ? a->own : a->x, (size_t)n_bytes};
    if (a->ranks.link) {
        a->ranks.link->run(a->ranks.link, &call, 1, context->stream);
    } else if (a->own) {
        interleaving copy = {
            (const uint8_t *)a->x + a->ranks.rank * n_bytes, (uint8_t *)a->own, 0, n_bytes, 1, 1};
        interleave(copy, context);
    }
}

static inline bool gathers_in_scratch(const gather_args *a)
{
    return a->is_side_by_side && a->n_rows > 1;
}

static inline size_t gather_scratch_bytes(const void *args, const op_context *context)
{
    (void)context;
    const gather_args *a = (const gather_args *)args;
    return gathers_in_scratch(a)
               ? (size_t)a->ranks.n_ranks * (size_t)a->n_rows * (size_t)a->parts[0].row_bytes
               : 0;
}

static inline void queue_gather(const gather_args *a, interleaver *interleave, const op_context *context)
{
    collective calls[MAX_GATHERED];
    for (int32_t i = 0; i < a->n_parts; i++) {
        collective call = {COLLECTIVE_GATHER, context->activations, a->parts[i].own,
                           gathers_in_scratch(a) ? context->scratch : a->parts[i].all,
                           (size_t)a->n_rows * (size_t)a->parts[i].row_bytes};
        calls[i] = call;
    }
    communicator *link = a->ranks.link;
    if (link)
        link->run(link, calls, a->n_parts, context->stream);
    for (int32_t i = 0; i < a->n_parts && (!link || gathers_in_scratch(a)); i++) {
        int32_t n_runs = a->is_side_by_side ? a->n_rows : 1;
        int64_t n_bytes = (int64_t)calls[i].n_bytes;
        interleaving copy = {(const uint8_t *)(link ? calls[i].out : calls[i].in),
                             (uint8_t *)a->parts[i].all,
                             link ? n_bytes : 0,
                             n_bytes / n_runs,
                             a->ranks.n_ranks,
                             n_runs};
        interleave(copy, context);
    }
}
