/* The operations of a step, in phases. Between two phases the host uploads or downloads something. Queueing a
 * phase neither allocates nor waits, so each can be captured as a CUDA graph. */
#pragma once

#include "engine/worker/batch.h"
#include "engine/worker/sampling_buffers.h"

enum {
    PHASE_FORWARD,
    PHASE_SAMPLE, /* needs the masks, and decides which drafts are accepted */
    PHASE_COMMIT, /* advances the slots by the accepted tokens, and fills the drafter's KV cache */
    PHASE_FIRST_DRAFT,
    MAX_PHASES = PHASE_FIRST_DRAFT + MAX_DRAFTS
};

/* The most phases that such a step can have. */
static inline int32_t step_phase_count(const batch_counts *counts)
{
    return batch_has_commit(counts) ? PHASE_FIRST_DRAFT + counts->max_drafts : PHASE_COMMIT;
}

/* What steps work on. The device's stream orders them, so all share one. Its device memory is null during the
 * dry run. */
typedef struct {
    dispatcher *ops;
    language_model *model;
    bool is_last_stage; /* only that stage samples and drafts; the leader gives the others their drafts */
    int32_t vocab_size, max_logit_tokens, n_slots;
    state_memory state; /* its slots are followed by the snapshots */
    sample_result *results;
    /* [1 + max_drafts, n_slots]: each slot's latest token, then each slot's first draft, and so on. */
    int32_t *slot_tokens;
    sampling_buffers sampling;
    batch_images images; /* of the step whose forward pass is being queued; the encoder may be null */
} step_context;

/* The batch is in device memory. */
void step_phase_queue(const step_context *s, const batch *b, int32_t phase);
/* Queues PHASE_FORWARD with a graph of each model_run_piece(), captured for the batch's number of tokens. */
void step_phase_queue_pieces(const step_context *s, const batch *b, device_graph *const *pieces);
