/* The model runner executes step messages on one rank's device. It owns the memory that they touch:
 * activations, the KV cache, page tables, batches and results, all allocated before the first step. One
 * thread at a time uses a runner.
 *
 * runner_dry_run.c chooses kernels, runner_memory.c allocates, runner_graphs.c captures CUDA graphs,
 * runner.c runs steps, and runner_pipeline.c adds what a pipeline stage needs. */
#pragma once

#include "engine/worker/step_message.h"
#include "model/memory_plan.h"

typedef struct runner runner;

typedef struct {
    int32_t max_tokens, max_seqs, max_length;
} runner_limits;

/* Chooses kernels for every step within the limits. It allocates nothing on the device, so the weights need
 * not be loaded yet. Borrows its arguments. */
runner *runner_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                      rank_comms comms, runner_limits limits, error *err);
/* Accepts null. */
void runner_free(runner *r);

/* ---- Memory ---- */

/* It has only its layout until runner_allocate(). */
const state_memory *runner_state(const runner *r);
/* What runner_allocate() takes on the device, besides pages, slots and snapshots. */
size_t runner_working_bytes(const runner *r);
/* What it takes for each running sequence to verify drafts, besides the sequence's slot. */
size_t runner_verify_bytes(const runner *r);
/* The plan must be within the limits. */
bool runner_allocate(runner *r, const memory_plan *plan, error *err);

/* ---- CUDA graphs ---- */

/* The most tokens that a step in a graph may have. */
int32_t runner_max_graph_tokens(const runner *r);
/* Captures steps at a range of sizes up to max_tokens. It is for GPUs only, and the weights must be loaded.
 */
bool runner_capture_graphs(runner *r, int32_t max_tokens, error *err);
/* While graphs are paused, every operation goes through the dispatcher again, where it can be observed. */
void runner_pause_graphs(runner *r, bool is_paused);
/* The sequences that a step without prefill must be padded to in order to replay a graph, or 0 if it has
 * none. Any thread may ask. */
int32_t runner_graph_size(const runner *r, int32_t n_seqs, int32_t verify_width);
/* Likewise, the tokens that a step with prefill must be padded to in order to replay piecewise graphs. */
int32_t runner_piecewise_size(const runner *r, int32_t n_tokens);

/* ---- Steps. No launch waits for the device. ---- */

void runner_copy_state(runner *r, const state_copy *copies, int32_t n_copies);
/* Queues a step: all of it, or only its forward pass if it waits for masks. One earlier step may still be
 * uncollected. */
void runner_launch_step(runner *r, const step_message *message);
/* Queues the rest of a step that waited for these masks. */
void runner_launch_sampling(runner *r, span masks);
/* On a pipeline's earlier stages: ends the oldest verify step that has not been ended. `n_kept` has the
 * tokens that stand for each of its verified sequences, or 0 to leave a sequence's slot alone. */
void runner_commit_oldest(runner *r, const int32_t *n_kept, int32_t n_seqs);
/* Waits for the latest drafts, and appends a copy of step_context.slot_tokens. */
bool runner_read_drafts(runner *r, buffer *out, error *err);

/* What a step gives back. It is followed by a sample_result for each of the batch's outputs. After those, a
 * verify step has a batch_seq for each verified sequence, whose n_tokens counts the results that stand. In a
 * pipeline, what runner_read_drafts() gives comes last. */
typedef struct {
    expert_cache_stats experts;
    uint64_t n_encoded_images;
    double seconds;  /* on the device, from the start of the forward pass to the end of sampling */
    uint64_t digest; /* of the sampled tokens, on which tensor-parallel ranks must agree */
    size_t n_draft_bytes;
    int32_t n_results;
} step_output;

/* Only the counts of experts and images, as they are now. */
step_output runner_read_stats(const runner *r);
/* Waits for the oldest uncollected step, and appends its step_output. It is not for a pipeline's earlier
 * stages. */
bool runner_collect(runner *r, buffer *out, error *err);

static inline const sample_result *step_output_results(const step_output *output)
{
    return (const sample_result *)(output + 1);
}

/* The tokens that a verifying item has produced: one more than its accepted drafts. */
static inline int32_t step_output_count_verified(const step_output *output, int32_t item)
{
    return ((const batch_seq *)(step_output_results(output) + output->n_results))[item].n_tokens;
}
