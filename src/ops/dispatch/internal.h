/* The dispatcher's state, which the files of this folder share. */
#pragma once

#include "ops/dispatch.h"

typedef struct {
    kernel_candidate *candidates; /* sorted by operation, and then by falling priority */
    int32_t first[N_OPS + 1];     /* the index of each operation's first candidate */
    bool is_forced[N_OPS];
} candidate_table;

typedef enum { MODE_RUNNING, MODE_PLANNING, MODE_PROFILING } dispatch_mode;

typedef struct {
    const kernel *kernel;
    device_event *start, *end;
} timed_call;

typedef enum { MAIN_STREAM, SIDE_STREAM, N_STREAMS } stream_index;

struct dispatcher {
    device *dev;
    op_context context; /* for the current stream */
    stream_index stream;
    uint8_t *memory; /* on the device: each stream's counters and scratch in turn */
    size_t scratch_bytes[N_STREAMS];
    dispatch_mode mode;
    op_observer *observer;
    void *observer_user;

    candidate_table table;

    struct {
        size_t scratch_bytes[N_STREAMS];
        bool uses_side_stream;
        uint64_t choices; /* a hash of the kernels chosen, in order */
        bool has_failed;
        error failure; /* the first */
    } plan;

    struct {
        timed_call *calls; /* their events are kept from one profile to the next */
        int32_t n_calls, capacity;
        kernel_time *times;
    } profile;
};

/* The arguments of every operation but `fill` start with a count, either directly or in a batch_view. */
static inline int32_t token_count_of(op_id op, const void *args)
{
    _Static_assert(offsetof(batch_view, n_tokens) == 0, "a batch starts with its token count");
    return op == OP_FILL ? ((const fill_args *)args)->count > 0 : *(const int32_t *)args;
}

static inline size_t scratch_needed(const dispatcher *d, const kernel *k, const void *args)
{
    return k->scratch_bytes ? k->scratch_bytes(args, &d->context) : 0;
}

/* ---- dispatch.c ---- */

/* Returns the index of the best candidate that supports the arguments, or -1. */
int32_t dispatch_best_candidate(const dispatcher *d, op_id op, const void *args);
/* Writes an error with each candidate's reason. No candidate may support the arguments. */
void dispatch_explain_no_fit(const dispatcher *d, op_id op, const void *args, error *err);

/* ---- planning.c ---- */

/* Points the context at that stream's counters and scratch. */
void dispatch_select_memory(dispatcher *d, stream_index stream);
void dispatch_plan_call(dispatcher *d, op_id op, const void *args);
/* Records each candidate's reason for not supporting the arguments, for `glim kernels`. */
void dispatch_note_rejections(dispatcher *d, op_id op, const void *args);

/* ---- profiling.c ---- */

void dispatch_run_timed(dispatcher *d, const kernel *k, const void *args);
void dispatch_free_profile(dispatcher *d);
