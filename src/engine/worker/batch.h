/* The part of a step message that kernels read: arrays of plain data in one block, with no pointer inside, so
 * that one copy takes it to the device.
 *
 * Its tokens are those of the decoding and verifying sequences, each padded to the same width, and then those
 * of the prefill chunks, which may be followed by padding. */
#pragma once

#include "engine/scheduler/scheduler_output.h"
#include "model/model.h"

/* What the host needs to find a block's arrays and to queue its operations. */
typedef struct {
    int32_t n_tokens, n_seqs, n_decode_tokens, max_length, verify_width; /* as in batch_view */
    int32_t n_padding_tokens;                                            /* as in forward_input */
    int32_t n_outputs;                                                   /* tokens whose logits are wanted */
    int32_t n_inner_snapshots, first_resumed_row, n_resumed_rows;        /* as in mid_chunk_snapshot */
    int32_t max_drafts;                                                  /* the drafter's, or 0 */
    int32_t n_context_pages;                                             /* as n_pages in prefill_contexts */
    /* Under expert parallelism, the most tokens and the most sequences that any replica has in this step. */
    int32_t n_dp_tokens, n_dp_seqs;
    bool is_dp_prefill; /* as in forward_input */
    token_role role;
} batch_counts;

/* Where a block's arrays are. Equal counts give equal pointers, which is what lets a graph keep them. */
typedef struct {
    batch_counts counts;
    batch_token *token_info;  /* [n_tokens]; it starts the block whatever the counts, for piecewise graphs */
    sample_request *requests; /* [n_outputs] */
    int32_t *output_rows;     /* [n_outputs] */
    batch_seq *seqs;          /* [n_seqs] */
    int32_t *tokens;          /* [n_tokens] */

    /* In a step that both verifies and prefills, its prefill chunks once more, as a batch of their own. */
    batch_seq *prefill_seqs;
    batch_token *prefill_token_info;

    /* The three arrays of mid_chunk_snapshot. */
    batch_seq *seqs_before_snapshots, *seqs_after_snapshots;
    state_copy *snapshot_copies;

    /* The three arrays of prefill_contexts. */
    int32_t *context_pages, *context_page_tables;
    batch_token *context_token_info;

    /* These are empty in a step that has no commit. */
    int32_t *next_tokens, *all_rows; /* [n_tokens], as model_commit() takes them */
    int32_t *draft_tokens;           /* [n_seqs], all TOKEN_FROM_SLOT */
    int32_t *earlier_indices;        /* [n_seqs], as `rewind` takes them */
    int32_t *stop_positions;         /* [n_seqs], as `accept` takes them */
    draft_steps drafts;

    size_t n_bytes;
    const int32_t *page_tables; /* not in the block: the runner's, with a row for each slot */
} batch;

/* Whether the step needs model_commit(). */
static inline bool batch_has_commit(const batch_counts *counts)
{
    return counts->max_drafts > 0 || counts->verify_width > 0;
}

/* Reads nothing, so the block may be device memory, or null to measure it. */
batch batch_at(void *block, batch_counts counts);
size_t batch_bytes(batch_counts counts);
/* Enough for any step within these limits. */
size_t batch_max_bytes(int32_t max_tokens, int32_t max_seqs, int32_t max_drafts, int32_t max_context_pages);

batch_view batch_view_of(const batch *b);
/* The tokens that advance their sequences' slots in the forward pass: all that are not being verified. */
batch_view batch_unverified_view(const batch *b);
/* The batch in which the drafter makes each sequence's draft of that number. */
batch_view batch_draft_view(const batch *b, int32_t draft);
/* `earlier_seqs` is a copy of the previous batch's sequences, made after its sampling. */
rewind_args batch_rewind_args(const batch *b, const batch_seq *earlier_seqs);
/* The host reads the copies, so a batch on the device must borrow those of its original. */
mid_chunk_snapshot batch_mid_chunk_snapshot(const batch *b);
prefill_contexts batch_prefill_contexts(const batch *b);

/* What fills a step up to the size of a graph. */
typedef struct {
    int32_t n_seqs;   /* only in a step without prefill chunks; their outputs are to be ignored */
    int32_t n_tokens; /* for piecewise graphs; they have no outputs */
} batch_padding;

batch_counts batch_count(const scheduler_output *step, batch_padding padding, int32_t max_drafts);
/* The value for n_context_pages, which is 0 if the step's prefill chunks attend to more than max_pages. */
int32_t batch_count_context_pages(const scheduler_output *step, int32_t max_pages);
/* Writes a step that has just been scheduled, with its outputs in the order of its items. A slot's page table
 * starts at entry slot * pages_per_slot. */
void batch_write(void *block, const scheduler_output *step, batch_counts counts, int32_t pages_per_slot);
