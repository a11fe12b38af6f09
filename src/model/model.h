/* The language model: the forward pass of every architecture on any back end, and the memory for its
 * activations. One thread at a time may use it.
 *
 * The functions that run the model only queue operations. They neither allocate nor wait, so a CUDA graph can
 * capture them; is_dp_prefill is the one exception. While the dispatcher is planning, any device pointer may
 * be null. */
#pragma once

#include "model/offload/host_experts.h"
#include "model/vision/vision_encoder.h"
#include "state/copy.h"

/* Describes one sequence's KV cache and recurrent state on this rank. Release the result with free(). */
state_layout *model_state_layout(const model_config *config, dtype activations);

typedef struct language_model language_model;

/* The communicators to the other ranks. If it is all zeros, the rank runs its part of the model alone. */
typedef struct {
    struct communicator *tp;
    struct communicator *pp; /* to the ranks with the same tp_rank in the replica's other stages */
    struct communicator *dp; /* to the ranks with the same tp_rank and stage in the other replicas */
    lamport_view lamport_buffers;
    /* These two are equal on all ranks. */
    bool is_tp_slow;           /* PCIe or a network, and not NVLink, connects some tensor-parallel ranks */
    int32_t overlap_threshold; /* A prefill of so many tokens overlaps its all-reduces with computation; 0 if
                                  none does. */
} rank_comms;

/* Borrows its arguments, and allocates nothing on the device. `config` is weights_config(weights). */
language_model *model_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                             rank_comms comms, int32_t max_tokens, int32_t max_logit_tokens);
/* Accepts null. */
void model_free(language_model *model);

/* The device memory that model_allocate() takes. */
size_t model_workspace_bytes(const language_model *model);
bool model_allocate(language_model *model, error *err);
/* The same for the extra memory that speculative decoding needs, for verify steps of up to max_tokens. */
size_t model_verify_bytes(const language_model *model, int32_t max_tokens);
bool model_allocate_verify(language_model *model, int32_t max_tokens, error *err);
/* That memory holds verify logs, which carry a verify step's inputs from its forward pass to its commit.
 * There is one, except on a pipeline's earlier stages, which have one for each step in flight. This selects
 * the one that later passes and commits use. */
void model_use_verify_log(language_model *model, int32_t index);
/* Null if all experts are on the device. */
expert_cache *model_expert_cache(const language_model *model);
/* The largest batch that can be captured in a graph. */
int32_t model_max_graph_tokens(const language_model *model);

/* Asks for snapshots of the recurrent state, for the prefix cache, at a page boundary in the middle of
 * prefill chunks. Only the recurrence is split there, so the weights are still read once. The other mixers
 * have no state in a slot at a page boundary. */
typedef struct {
    int32_t n_seqs; /* how many take a snapshot; if it is 0, the other fields are unused */
    /* The span of the batch from the first token after a snapshot to the last such token. */
    int32_t first_row, n_tokens;
    const batch_seq *before;  /* all of the batch's sequences, each cut off at its snapshot if it has one */
    const batch_seq *after;   /* [n_seqs]: the remainders, whose rows count from first_row */
    const state_copy *copies; /* [n_seqs], in host memory */
} mid_chunk_snapshot;

/* The pages that the prefill chunks attend to, which context parallelism may gather from its shards. */
typedef struct {
    int32_t n_pages;      /* up to config_max_context_pages(); if it is 0, nothing is gathered */
    const int32_t *pages; /* [n_pages]: those of each chunk's sequence in turn, as far as the chunk's end */
    /* These replace the batch's for a cache that holds just those pages, in that order. */
    const batch_token *token_info; /* [n_tokens]; those of decode tokens are unused */
    const int32_t *page_tables;    /* [n_pages]: 0, 1, 2... */
} prefill_contexts;

/* The batch's image tokens, listed in host memory. Their embedding cannot be captured in a graph. */
typedef struct {
    vision_encoder *encoder;
    const image_span *runs;
    int32_t n_runs;
} batch_images;

typedef struct {
    batch_view batch; /* at most max_tokens */
    /* Read only in a verify step: the prefill chunks that follow its verified sequences, as a batch of their
     * own. It may be empty. The rows of any mid-chunk snapshots are then counted from its start. */
    batch_view unverified;
    int32_t n_padding_tokens;   /* the batch's last tokens, which follow its prefill chunks and are in no
                                   sequence */
    const int32_t *tokens;      /* as in embed_args */
    const int32_t *slot_tokens; /* as in embed_args */
    state_memory state;         /* laid out by model_state_layout() */
    mid_chunk_snapshot snapshot;
    prefill_contexts contexts;
    batch_images images;
    int32_t
        n_dp_tokens; /* with data-parallel MoE, the largest batch of any replica; 0 if all are this size */
    /* With data-parallel MoE, whether any replica prefills in this step. The forward pass may then wait for
     * the device in each MoE block, to learn how many tokens each rank gets. */
    bool is_dp_prefill;
} forward_input;

/* Runs the batch through this rank's layers, which fills the KV cache and advances the recurrent state. A
 * verify step leaves the recurrent state to model_commit(). */
void model_forward(language_model *model, const forward_input *input);

/* All that a piece of a forward pass is told. It is the same for every batch with that many tokens. */
typedef struct {
    int32_t n_tokens;
    int32_t max_length; /* these three are as in batch_view */
    const batch_token *token_info;
    const int32_t *pages;
    state_memory state;
} piece_input;

/* For piecewise graphs: model_forward() of a batch that has a prefill chunk, as a series of pieces that can
 * be captured once for each number of tokens. Before each piece come the operations that depend on the
 * batch's sequences or images, which cannot. */
bool model_can_run_in_pieces(const language_model *model);
int32_t model_count_pieces(const language_model *model);
void model_run_before_piece(language_model *model, const forward_input *input, int32_t piece);
void model_run_piece(language_model *model, const piece_input *input, int32_t piece);

/* The device memory that passes between pipeline stages. To continue a forward pass on the rank that has the
 * next layers, copy these buffers into that rank's before calling its model_forward(). Some may be empty. */
typedef struct {
    struct {
        void *data;
        size_t n_bytes;
    } buffers[4];
} stage_activations;

stage_activations model_stage_activations(const language_model *model, int32_t n_tokens);

/* Computes F32 logits, [n_tokens, vocab_size] on the device, for up to max_logit_tokens of the last forward
 * pass. `rows` is in device memory, and lists their indices in the batch. It may be called several times
 * after one pass. The result always has the same address, and is valid until the model next runs. Under
 * tensor parallelism it may hold only the rows that model_sample() reads on this rank. */
const float *model_logits(language_model *model, const int32_t *rows, int32_t n_tokens);
/* Runs `sample` on the result of model_logits() or model_draft(). Every rank gets all that it writes. */
void model_sample(const language_model *model, const sample_args *args);

/* ---- Speculative decoding (see drafters/drafter.h). Committing and drafting overwrite what model_logits()
 * reads. ---- */

/* How many tokens after a position decide what is cached for it: 0 or 1. */
int32_t model_cache_lookahead(const model_config *config);

/* Must follow every verify step, and in a model with a drafter every forward pass. After a verify step, it
 * takes the batch as op_accept() left it, and advances the recurrent state by the accepted tokens. It also
 * fills the drafter's KV cache. `input->tokens` holds the token that follows each position, and `all_rows`
 * holds 0, 1, 2... */
void model_commit(language_model *model, const forward_input *input, const int32_t *all_rows);

typedef struct {
    int32_t draft;            /* its number since the commit, from 0 */
    const int32_t *last_rows; /* [n_seqs]: each sequence's last token in the committed batch */
    const int32_t *all_rows;  /* 0, 1, 2... */
} draft_origin;

/* Returns the logits of one draft token for each sequence, as model_logits() does. The batch has one token
 * for each sequence. For the first draft, it is at the last committed position, and is the token that was
 * sampled there. For each later one, it is at the next position, and is the previous draft. */
const float *model_draft(language_model *model, const forward_input *input, draft_origin from);
