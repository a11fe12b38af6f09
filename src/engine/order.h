/* A step as a rank gets it: one run of bytes with all that running it needs, and no pointer. The leader's own
 * runner gets the same as any other. */
#pragma once

#include "engine/batch.h"

/* What a step is given besides its own rows, so that it fits a graph and other groups' steps. */
typedef struct {
    int32_t n_padding; /* sequences */
    bool uses_graphs;
    int32_t n_drafts, n_exchanged_rows, n_exchanged_seqs;
} step_fit;

typedef struct {
    batch_counts counts;
    bool uses_graphs;
    int32_t round_rows, n_drafts, n_items, n_results;
    int32_t n_copies, n_snapshots, n_admissions, n_picture_runs;
} order_header;

/* What a sequence with biases or penalties brings to its slot. Its parts are at so many bytes of the order.
 */
typedef struct {
    int32_t slot, n_biases;
    size_t biases_at, counts_at; /* the second is 0 without penalties */
} admission;

/* A picture has no pixels if it is that of the group's previous run, in this step or an earlier one, since a
 * tower always keeps its latest. */
typedef struct {
    int32_t first_token, n_tokens, first_row; /* as in picture_rows */
    size_t picture_at;
} ordered_picture;

/* It borrows the bytes. */
typedef struct {
    const uint8_t *bytes;
    order_header header;
    void *batch_block;
    state_copy *copies;    /* to run first */
    state_copy *snapshots; /* and once the slots have advanced */
    admission *admissions;
    ordered_picture *picture_runs;
    size_t n_listed_bytes; /* up to the parts that those two point to */
} order;

/* Replaces what `out` holds. `latest_picture` starts zeroed, and is kept from each of a group's orders to the
 * next. */
void order_write(buffer *out, const step *planned, step_fit fit, const model_config *config,
                 prefix_key *latest_picture);
order order_read(span bytes);
