/* What the runner's source files share. */
#pragma once

#include "engine/worker/runner.h"
#include "engine/worker/step_phases.h"

/* The full graphs of one size of step without prefill. */
typedef struct {
    int32_t n_seqs, verify_width;
    int32_t log; /* the verify log that they use */
    device_graph *phases[MAX_PHASES];
} captured_step;

/* The piecewise graphs of one size of step with prefill. */
typedef struct {
    int32_t n_tokens;
    device_graph **graphs; /* [model_count_pieces()] */
} captured_pieces;

/* The host's side of one step. What the device copies from or to is pinned, and must stay as it is until the
 * step has been collected. */
typedef struct {
    void *block;
    int32_t *new_pages;
    sampling_buffers sampling;
    sample_result *results;
    device_event *started, *done;
    step_header header;
    state_copy *snapshots; /* [max_seqs] */
    batch on_host, on_device;
    const captured_step *graphs; /* at least one of these two is null */
    const captured_pieces *pieces;

    /* Only on a pipeline's earlier stages. */
    int32_t log;
    bool awaits_commit;
    void *commit_block;
} inflight_step;

struct runner {
    device *dev;
    state_layout *layout;
    runner_limits limits;
    const model_config *config;
    int32_t max_drafts;          /* that the drafter makes */
    int32_t max_verified_drafts; /* those, or prompt lookup's if they are more */
    rank_comms comms;
    bool has_late_commits; /* it is an earlier stage of a pipeline, and has recurrent state to commit */

    step_context context;
    void *block; /* the batch, on the device */
    /* [max_seqs, pages_for(max_length)], on the device. A step uploads only the entries that it changes. */
    int32_t *page_tables;
    image_span *image_runs; /* [max_tokens]; null without a vision encoder */

    /* A ring. It has the step that is running and the one queued behind it, or on a pipeline's earlier stages
     * one step for each stage. */
    inflight_step *inflight;
    int32_t n_inflight;
    uint64_t n_launched, n_collected;
    int32_t *slot_tokens; /* a copy in host memory, complete once `drafted` has passed */
    device_event *drafted;
    batch_seq *earlier_seqs; /* [max_seqs], on the device, for `rewind` */

    captured_step *graphs; /* both by rising size */
    captured_pieces *pieces;
    int32_t n_graphs, n_piecewise_sizes;
    bool are_graphs_paused;
};

static inline int32_t runner_max_verify_tokens(const runner *r)
{
    return (int32_t)MIN((int64_t)r->limits.max_seqs * (1 + r->max_verified_drafts), r->limits.max_tokens);
}

static inline size_t runner_slot_tokens_bytes(const runner *r)
{
    return (size_t)r->limits.max_seqs * (size_t)(1 + r->max_drafts) * sizeof *r->context.slot_tokens;
}

static inline token_role runner_role(const runner *r, token_role deterministic_role)
{
    return r->config->options.is_deterministic ? deterministic_role : NO_ROLE;
}

static inline bool runner_commits_late(const runner *r, int32_t verify_width)
{
    return r->has_late_commits && verify_width > 0;
}

/* Whether this rank runs that phase of steps with this verify width. */
static inline bool runner_has_phase(const runner *r, int32_t phase, int32_t verify_width)
{
    return r->context.is_last_stage || phase == PHASE_FORWARD ||
           (phase == PHASE_COMMIT && runner_commits_late(r, verify_width));
}

/* Replays the phase's graphs, or queues its operations. */
void runner_launch_phase(runner *r, const inflight_step *step, int32_t phase);
/* Queues the upload of the batch that `step->block` holds, and sets the step's two views of it. */
void runner_upload_batch(runner *r, inflight_step *step, batch_counts counts);

/* The smallest graphs that hold so many sequences, or null. */
const captured_step *runner_find_graphs(const runner *r, int32_t n_seqs, int32_t verify_width, int32_t log);
/* The same for so many tokens. */
const captured_pieces *runner_find_pieces(const runner *r, int32_t n_tokens);
void runner_free_graphs(runner *r);

/* ---- runner_pipeline.c ---- */

/* Queues the sending of a forward pass's activations to the next stage, or their receipt from the previous.
 */
void runner_exchange_activations(runner *r, int32_t n_tokens, bool sends);
/* Queues zeros in their place, for a forward pass that no other stage takes part in. */
void runner_clear_activations(runner *r, int32_t n_tokens);
/* Queues all that follows the forward pass on a stage that is not the last. */
void runner_pass_step_on(runner *r, inflight_step *step);
