/* Runs steps on the device, and owns the memory that they touch: activations, state, batches and results.
 * All of it is allocated before the first step. One thread at a time uses a runner. */
#pragma once

#include "engine/order.h"
#include "model/plan.h"

typedef struct runner runner;

typedef struct {
    int32_t max_rows, max_seqs, max_length;
    bool is_deterministic; /* then all rows of a step have one role */
} runner_limits;

/* Chooses kernels for every step within the limits, and allocates nothing on the device, so the weights
 * need not be loaded yet. Borrows its arguments. */
runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      rank_links links, runner_limits limits, error *err);
/* Accepts null. */
void runner_free(runner *r);

/* It has only its layout until runner_allocate(). */
const state_memory *runner_state(const runner *r);
/* What runner_allocate() takes on the device, besides pages, slots and snapshots. */
size_t runner_working_bytes(const runner *r);
/* What it takes for each running sequence, besides its slot. */
size_t runner_round_bytes(const runner *r);
/* The plan must be within the limits. */
bool runner_allocate(runner *r, const memory_plan *plan, error *err);

/* Of a step that can be a graph. */
int32_t runner_most_captured_rows(const runner *r);
/* Records steps of generating sequences as graphs, at a range of sizes up to most_rows. GPUs only; the
 * weights must be loaded. */
bool runner_capture_graphs(runner *r, int32_t most_rows, error *err);
/* While they are paused, every operation goes through the dispatcher again. */
void runner_pause_graphs(runner *r, bool is_paused);
/* The sequences that such a step must be padded to, to be replayed; 0 if it cannot. Any thread. */
int32_t runner_graph_size(const runner *r, int32_t n_seqs, int32_t round_rows);

void runner_copy_state(runner *r, const state_copy *copies, int32_t n_copies);
/* Queues the forward pass of a step. One earlier step may be uncollected. */
void runner_launch_forward(runner *r, const order *o);
/* Queues the rest of that step, with its masks. Neither launch waits for the device. */
void runner_launch_choices(runner *r, span masks);
/* Waits for the latest drafts, and appends [1 + max_drafts, n_slots]: each slot's latest token, its first
 * draft, and so on. */
bool runner_read_drafts(runner *r, buffer *out, error *err);

/* It is followed by a result for each output, in the order of the items, and after a round by a batch_seq for
 * each item, whose rows are the results that stand. */
typedef struct {
    expert_tallies experts;
    uint64_t n_encoded_pictures;
    int32_t n_results;
} step_report;

/* Waits for the oldest uncollected step, and appends its report. */
bool runner_collect(runner *r, buffer *out, error *err);

static inline const sample_result *report_results(const step_report *report)
{
    return (const sample_result *)(report + 1);
}

static inline int32_t report_count_kept(const step_report *report, int32_t item)
{
    return ((const batch_seq *)(report_results(report) + report->n_results))[item].n_rows;
}
