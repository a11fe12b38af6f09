/* Runs steps on the device, and owns the memory that they touch: activations, state, batches and results.
 * All of it is allocated before the first step. One thread at a time uses a runner. */
#pragma once

#include "engine/step.h"
#include "model/forward.h"
#include "model/plan.h"

typedef struct runner runner;

typedef struct {
    int32_t max_rows, max_seqs, max_length;
} runner_limits;

/* Chooses kernels for every step within the limits, and allocates nothing on the device, so the weights
 * need not be loaded yet. Borrows its arguments. */
runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      runner_limits limits, error *err);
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

/* Records steps of generating sequences as graphs, at a range of sizes. Such steps are then padded to the
 * next size and replayed. GPUs only; the weights must be loaded. */
bool runner_capture_graphs(runner *r, error *err);
/* While they are paused, every operation goes through the dispatcher again. */
void runner_pause_graphs(runner *r, bool is_paused);

/* Queues the forward pass of a step that has just been planned. One earlier step may be uncollected. */
void runner_launch_forward(runner *r, const step *planned);
/* Host memory for one of that step's masks, counted from 1. */
uint32_t *runner_mask(runner *r, int32_t mask);
/* Waits for the drafts that a round verifies, and copies one item's. False if the device has failed. */
bool runner_read_drafts(runner *r, const step_item *item, int32_t *drafts);
/* Queues the rest of that step, once its masks are written. Neither launch waits for the device. */
void runner_launch_choices(runner *r, const step *planned);
/* Waits for the oldest uncollected step, and returns its results, in the order of its items. They last
 * until the next launch. Null if the device has failed. */
const sample_result *runner_collect(runner *r, error *err);
/* How many of an item's results stand, in the round that was collected last. */
int32_t runner_count_kept(const runner *r, int32_t item);
uint64_t runner_count_encoded_pictures(const runner *r);
/* Zeros if all are resident. */
expert_tallies runner_tally_experts(const runner *r);
