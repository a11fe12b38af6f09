/* How many tokens to draft: the number with the most expected tokens a second, from the measured acceptance
 * of each draft and the measured time of a step. Arithmetic alone. */
#pragma once

#include "ops/ops.h"

typedef struct {
    double seconds[MAX_DRAFTS + 1]; /* of drafting so many and verifying them; 0 until measured */
    uint32_t n_choices;
} step_times;

typedef struct {
    int32_t most; /* 0 in a model that does not draft */
    bool is_fixed;
    /* Fading counts, for each draft in a row: how often all before it were accepted, and it as well. */
    double n_reached[MAX_DRAFTS], n_accepted[MAX_DRAFTS];
    step_times *by_size; /* [max_seqs] */
} draft_length;

void draft_length_init(draft_length *d, int32_t most, bool is_fixed, int32_t max_seqs);
/* Accepts a zeroed one. */
void draft_length_destroy(draft_length *d);

/* For the next step of n_seqs generating sequences; at most `limit`. */
int32_t draft_length_choose(draft_length *d, int32_t n_seqs, int32_t limit);

/* Two reports of a step in which all were generating: the time since the results of the step before, which
 * made n_drafts for each, and then every sequence's outcome. */
void draft_length_note_step(draft_length *d, int32_t n_seqs, int32_t n_drafts, double seconds);
void draft_length_note_sequence(draft_length *d, int32_t n_drafts, int32_t n_accepted);
