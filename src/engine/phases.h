/* The operations of a step, in phases between which the host has something to say or to fetch. Queueing a
 * phase neither allocates nor waits, so each can be a graph. */
#pragma once

#include "engine/batch.h"
#include "engine/steering_memory.h"

enum {
    PHASE_FORWARD,
    PHASE_CHOOSE, /* needs the masks, and leaves the results */
    PHASE_KEEP,   /* this and the rest only in a model that drafts */
    PHASE_FIRST_DRAFT,
    MAX_PHASES = PHASE_FIRST_DRAFT + MAX_DRAFTS
};

static inline int32_t count_phases(int32_t max_drafts)
{
    return max_drafts > 0 ? PHASE_FIRST_DRAFT + max_drafts : PHASE_KEEP;
}

/* What steps work on. The device's stream orders them, so they can all use the same. Its device memory is
 * null while planning. */
typedef struct {
    dispatcher *ops;
    network *net;
    int32_t vocab_size, max_logit_rows, n_slots;
    bool is_deterministic;
    state_memory state; /* whose slots are followed by the snapshots */
    sample_result *results;
    int32_t
        *slot_tokens; /* [1 + max_drafts, n_slots]: each slot's latest token, its first draft, and so on */
    steering_memory steering;
    batch_pictures pictures; /* of the step whose forward pass is being queued; its tower may be null */
} stage;

/* `b` is in device memory. */
void queue_phase(const stage *s, const batch *b, int32_t phase);
