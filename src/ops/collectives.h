/* Turns `sum` (all-reduce and reduce-scatter), `gather` (all-gather) and `all_to_all` into calls of a
 * communicator. Every back end shares this, and supplies only the strided copy. */
#pragma once

#include "ops/communicator.h"
#include "ops/kernel.h"

/* A copy from [n_ranks, n_runs, run_bytes], whose ranks lie `part_stride` apart, to [n_runs, n_ranks,
 * run_bytes]. */
typedef struct {
    const uint8_t *from;
    uint8_t *to;
    int64_t part_stride, run_bytes;
    int32_t n_ranks, n_runs;
} interleaving;

typedef void interleaver(interleaving copy, const op_context *context);

static inline void queue_sum(const sum_args *a, interleaver *interleave, const op_context *context)
{
    int64_t n_bytes = (int64_t)a->n_tokens * a->width * dtype_bytes(context->activations);
    collective call = {a->own ? COLLECTIVE_REDUCE_SCATTER : COLLECTIVE_ALL_REDUCE,
                       context->activations,
                       a->x,
                       a->own ? a->own : a->x,
                       (size_t)n_bytes,
                       NULL,
                       NULL};
    if (a->ranks.comm) {
        a->ranks.comm->run(a->ranks.comm, &call, 1, context->stream);
    } else if (a->own) {
        interleaving copy = {
            (const uint8_t *)a->x + a->ranks.rank * n_bytes, (uint8_t *)a->own, 0, n_bytes, 1, 1};
        interleave(copy, context);
    }
}

static inline bool gathers_in_scratch(const gather_args *a)
{
    return a->is_side_by_side && a->n_tokens > 1;
}

static inline size_t gather_scratch_bytes(const void *args, const op_context *context)
{
    (void)context;
    const gather_args *a = (const gather_args *)args;
    return gathers_in_scratch(a)
               ? (size_t)a->ranks.n_ranks * (size_t)a->n_tokens * (size_t)a->parts[0].row_bytes
               : 0;
}

static inline void queue_gather(const gather_args *a, interleaver *interleave, const op_context *context)
{
    collective calls[MAX_GATHERED];
    for (int32_t i = 0; i < a->n_parts; i++) {
        collective call = {COLLECTIVE_ALL_GATHER,
                           context->activations,
                           a->parts[i].own,
                           gathers_in_scratch(a) ? context->scratch : a->parts[i].all,
                           (size_t)a->n_tokens * (size_t)a->parts[i].row_bytes,
                           NULL,
                           NULL};
        calls[i] = call;
    }
    communicator *comm = a->ranks.comm;
    if (comm)
        comm->run(comm, calls, a->n_parts, context->stream);
    for (int32_t i = 0; i < a->n_parts && (!comm || gathers_in_scratch(a)); i++) {
        int32_t n_runs = a->is_side_by_side ? a->n_tokens : 1;
        int64_t n_bytes = (int64_t)calls[i].n_bytes;
        interleaving copy = {(const uint8_t *)(comm ? calls[i].out : calls[i].in),
                             (uint8_t *)a->parts[i].all,
                             comm ? n_bytes : 0,
                             n_bytes / n_runs,
                             a->ranks.n_ranks,
                             n_runs};
        interleave(copy, context);
    }
}

static inline void queue_all_to_all(const all_to_all_args *a, interleaver *interleave,
                                    const op_context *context)
{
    collective calls[MAX_GATHERED];
    for (int32_t i = 0; i < a->n_parts; i++) {
        collective call = {COLLECTIVE_ALL_TO_ALL,
                           context->activations,
                           a->parts[i].from,
                           a->parts[i].to,
                           (size_t)a->parts[i].row_bytes,
                           a->sent,
                           a->received};
        calls[i] = call;
    }
    if (a->ranks.comm) {
        a->ranks.comm->run(a->ranks.comm, calls, a->n_parts, context->stream);
        return;
    }
    token_range own = a->sent[a->ranks.rank];
    for (int32_t i = 0; i < a->n_parts; i++) {
        int64_t row_bytes = a->parts[i].row_bytes;
        for (const token_range *rows = a->received; rows < a->received + a->ranks.n_ranks; rows++) {
            interleaving copy = {(const uint8_t *)a->parts[i].from + own.first * row_bytes,
                                 (uint8_t *)a->parts[i].to + rows->first * row_bytes,
                                 0,
                                 MIN(own.count, rows->count) * row_bytes,
                                 1,
                                 1};
            if (copy.run_bytes > 0)
                interleave(copy, context);
        }
    }
}
