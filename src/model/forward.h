/* The forward pass of every architecture, on any back end, and the workspace that holds its activations.
 *
 * Calls only queue operations: they neither allocate nor wait, so a graph can capture them. While the
 * dispatcher is planning, all device pointers may be null, and so may be the weights' and the workspace. */
#pragma once

#include "model/host_experts.h"
#include "model/tower.h"
#include "state/copy.h"

/* What a sequence of this model keeps. Release it with free(). */
state_layout *model_state_layout(const model_config *config, dtype activations);

typedef struct network network;

/* How a rank reaches the others. Zeroed, it runs its own share alone. */
typedef struct {
    struct communicator *in_group;
    struct communicator *across; /* to the ranks of its index in other groups */
    inbox_view inboxes;
} rank_links;

/* Borrows its arguments, and allocates nothing on the device. */
network *network_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                        rank_links links, int32_t max_rows, int32_t max_logit_rows);
void network_free(network *net);

/* What network_allocate() takes on the device. */
size_t network_workspace_bytes(const network *net);
bool network_allocate(network *net, error *err);
/* The same for what a model that drafts needs to run rounds of so many rows. */
size_t network_round_bytes(const network *net, int32_t max_rows);
bool network_allocate_rounds(network *net, int32_t max_rows, error *err);
/* Null if all experts are resident. */
residency *network_residency(const network *net);
/* Of a batch in a graph. */
int32_t network_most_captured_rows(const network *net);

/* Copies slots as they are partway through their prompts' rows, at the end of a page. Only the recurrence
 * stops there, so the weights are still read once. Other layers keep nothing in a slot at such a place. */
typedef struct {
    int32_t n_seqs;            /* that pause; with 0, the rest is unused */
    int32_t first_row, n_rows; /* a span of the batch, from the first row that follows a pause to the last */
    const batch_seq *before;   /* the batch's sequences, up to any pause */
    const batch_seq *after;    /* [n_seqs]: what remains, with rows counted from first_row */
    const state_copy *copies;  /* [n_seqs], in host memory */
} recurrence_pause;

/* The rows that stand for pictures, in host memory. Such a batch cannot be captured in a graph. */
typedef struct {
    tower *tower;
    const picture_rows *runs;
    int32_t n_runs;
} batch_pictures;

typedef struct {
    batch_view batch;           /* at most max_rows rows */
    const int32_t *tokens;      /* as in embed_args */
    const int32_t *slot_tokens; /* likewise */
    state_memory state;         /* laid out by model_state_layout() */
    recurrence_pause pause;
    batch_pictures pictures;
    int32_t
        n_exchanged_rows; /* where groups exchange rows, the most that any has, or 0 if all have as many */
} forward_input;

/* Runs the batch through every layer, which advances its sequences' state. A round only fills pages. */
void network_forward(network *net, const forward_input *input);

/* F32 [n_rows, vocab_size] on the device, for at most max_logit_rows rows of the latest forward pass,
 * listed in device memory. It may be called any number of times after one pass. The result always has the
 * same address, and lasts until the next call of either function. */
const float *network_logits(network *net, const int32_t *rows, int32_t n_rows);

/* ---- Drafting. The draft layer's row i reads the model's output at i and token i + 1, and guesses the
 * token after that. Each of these overwrites what network_logits() reads. ---- */

/* Follows every forward pass of a model that drafts, with its batch as op_accept() left it if it was a
 * round. Advances the slots by a round's rows, and caches the draft layer's. `input->tokens` are those that
 * follow each row, and `all_rows` counts from 0. */
void network_keep(network *net, const forward_input *input, const int32_t *all_rows);

typedef struct {
    bool is_first;
    const int32_t *last_rows; /* [n_seqs]: in the batch that was kept */
    const int32_t *all_rows;
} draft_origin;

/* The logits of one draft for each sequence, as network_logits() returns them. The first step repeats the
 * last row that was kept. Each later one has the next position, and the previous draft for its token. */
const float *network_draft(network *net, const forward_input *input, draft_origin from);
