/* A step as every rank executes it: one run of bytes, with no pointer inside, that the leader writes from the
 * scheduler's output and broadcasts. The leader's own rank reads the same bytes as the others. */
#pragma once

#include "engine/worker/batch.h"

typedef enum {
    NO_GRAPHS,
    FULL_GRAPHS,      /* each phase is a graph; for steps without prefill */
    PIECEWISE_GRAPHS, /* the forward pass is graphs with eager operations between them */
} step_graphs;

/* What the engine loop adds to a replica's step, so that it fits a graph and the other replicas' steps. */
typedef struct {
    batch_padding padding;
    step_graphs graphs;
    bool is_dp_prefill;   /* some replica prefills */
    bool waits_for_masks; /* sampling is launched by a second message, which brings the masks */
    int32_t n_drafts, n_dp_tokens, n_dp_seqs;
} step_launch;

typedef struct {
    batch_counts counts;
    step_graphs graphs;
    bool waits_for_masks;
    bool rewinds; /* some of the batch's positions are for `rewind` to correct */
    int32_t n_drafts;
    int32_t n_copies, n_snapshots, n_page_updates, n_new_pages, n_admissions, n_image_runs;
    int32_t n_decode_snapshots; /* the leading snapshots, which are not those of prefill chunks */
} step_header;

/* A run of entries of the device's page tables that changes. It takes the next `count` of the new pages. */
typedef struct {
    int32_t first_entry, count;
} page_table_update;

/* What a sequence with logit biases or penalties uploads when it gets its slot. */
typedef struct {
    int32_t slot, n_biases;
    size_t biases_at, counts_at; /* offsets in the message; the second is 0 without penalties */
} step_admission;

/* Tokens of the batch that stand for an image. The image has no pixels if it is that of the replica's
 * previous run, in this step or an earlier one, since the vision encoder keeps its latest output. */
typedef struct {
    int32_t first_token, n_tokens, first_row; /* as in image_span */
    size_t image_at;                          /* an offset in the message */
} step_image_run;

/* Where a message's parts are. It borrows the bytes. */
typedef struct {
    const uint8_t *bytes;
    step_header header;
    void *batch_block;
    state_copy *copies;    /* to run before the forward pass */
    state_copy *snapshots; /* to take once the slots have advanced */
    page_table_update *page_updates;
    int32_t *new_pages;
    step_admission *admissions;
    step_image_run *image_runs;
    size_t n_listed_bytes; /* up to the biases, counts and images that the last two lists point to */
} step_message;

/* One replica's writer. Zero its last field, and set the others. */
typedef struct {
    int32_t vocab_size, max_drafts;
    int32_t pages_per_slot;    /* the length of a row of the page tables */
    int32_t max_context_pages; /* config_max_context_pages() */
    block_hash latest_image;
} step_writer;

/* Replaces what `out` holds. The step must be the latest that was scheduled. */
void step_message_write(step_writer *writer, buffer *out, const scheduler_output *step, step_launch launch);
step_message step_message_read(span bytes);
