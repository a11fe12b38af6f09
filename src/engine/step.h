/* What the scheduler has decided that the device does next. */
#pragma once

#include "engine/sequence.h"
#include "state/copy.h"

/* One sequence's rows in a step. The last n_outputs of them yield a result each. */
typedef struct {
    sequence *seq; /* null once removed */
    int32_t slot;
    int32_t position, n_rows;
    int32_t n_outputs;
    bool is_admission; /* the sequence has only now got its slot */
    bool is_replay;    /* a generated row that is computed again, whose result is ignored */
    /* For choosing its next token: which of the step's, counted from 1; or 0. In a round, each further row
     * has the next one. */
    int32_t mask;
    int32_t n_drafts; /* of the step's, those that it has pages for */
    /* Slots, or NO_SLOT, that get a copy of the sequence's: as it is before the row at inner_position,
     * which is not the first, and as it is after the last row. */
    int32_t inner_snapshot, inner_position, end_snapshot;
} step_item;

typedef struct {
    step_item *items; /* those that are generating first, with one row each unless it is a round */
    int32_t n_items, n_generating;
    int32_t n_rows, n_outputs, n_masks;
    int32_t round_rows; /* in a round, the rows and the results that every item is padded to; otherwise 0 */
    int32_t n_drafts;   /* to make afterwards for each item */
    const state_copy *copies; /* to run first, in order; valid until the next step is planned */
    int32_t n_copies;
} step;
