/* A step as plain data in one block: its counts, then its arrays, with no pointer inside.
 * One copy takes it to the device, and it is all that running the step needs. */
#pragma once

#include "engine/step.h"
#include "model/forward.h"

typedef struct {
    int32_t n_rows, n_seqs, n_generating, max_length; /* as in batch_view */
    int32_t n_outputs;                                /* rows whose logits are wanted */
    int32_t n_pages;
    int32_t n_pauses, first_resumed_row, n_resumed_rows; /* as in recurrence_pause */
    int32_t max_drafts;                                  /* the model's */
    int32_t n_exchanged_rows, n_exchanged_seqs; /* as in forward_input, for the batch and for its drafts */
} batch_counts;

/* Where a block's arrays are. Only n_bytes depends on n_pages, so a graph can keep the pointers. */
typedef struct {
    batch_counts counts;
    sample_request *requests; /* [n_outputs] */
    int32_t *output_rows;     /* [n_outputs] */
    batch_seq *seqs;          /* [n_seqs] */
    batch_row *rows;          /* [n_rows] */
    int32_t *tokens;          /* [n_rows] */
    batch_seq *paused_seqs;   /* [n_seqs] if there is any pause */
    batch_seq *resumed_seqs;  /* [n_pauses] */
    state_copy *pause_copies; /* [n_pauses] */
    /* The next three have no length in a model that does not draft. */
    int32_t *next_tokens, *all_rows; /* [n_rows], as network_keep() takes them */
    int32_t *draft_tokens;           /* [n_seqs], all TOKEN_FROM_SLOT */
    draft_steps drafts;
    int32_t *pages; /* [n_pages] */
    size_t n_bytes;
} batch;

size_t batch_bytes(batch_counts counts);
/* Reads nothing, so the block may be device memory. */
batch batch_at(void *block, batch_counts counts);
batch_view batch_view_of(const batch *b);
batch_view batch_draft_view(const batch *b, int32_t draft);
/* The copies are read by the host, so a batch on the device must borrow those of its original. */
recurrence_pause batch_pause_of(const batch *b);

/* If every sequence in the step is generating, n_padding more may follow, with outputs to be ignored. */
batch_counts batch_count(const step *planned, int32_t n_padding, int32_t max_drafts);
/* Writes a step that has just been planned, with its outputs in the order of its items. */
batch batch_write(void *block, const step *planned, batch_counts counts);
