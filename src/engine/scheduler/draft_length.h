/* What speculative decoding has measured: how often drafts are accepted, and how long steps take. From that
 * it chooses how many tokens the drafter makes, which is the number that gives the most expected tokens a
 * second. */
#pragma once

#include "ops/ops.h"

typedef struct {
    double seconds[MAX_DRAFTS + 1]; /* of drafting so many and verifying them; 0 until measured */
    uint32_t n_choices;
    /* Prompt lookup cannot try each length at will, so it has a linear model: the device's time for a step
     * without drafts, or 0, and the share of that which one draft for each sequence adds. */
    double plain_seconds, draft_share;
} step_times;

typedef struct {
    int32_t max_drafts; /* 0 in a model without a drafter */
    bool is_fixed;
    /* Decaying counts for each draft position: how often all earlier drafts were accepted, and how often this
     * one was too. */
    double n_reached[MAX_DRAFTS], n_accepted[MAX_DRAFTS];
    step_times *by_size; /* [max_seqs] */
} draft_length;

void draft_length_init(draft_length *d, int32_t max_drafts, bool is_fixed, int32_t max_seqs);
/* Accepts a zeroed draft_length. */
void draft_length_destroy(draft_length *d);

/* The drafts to make for the next step of n_seqs decoding sequences, up to `limit`. */
int32_t draft_length_choose(draft_length *d, int32_t n_seqs, int32_t limit);

/* Writes MAX_DRAFTS rates: how often each of the drafter's drafts is accepted, if all before it are. */
void draft_length_acceptance(const draft_length *d, double *acceptance);

/* The first records a step without prefill: the time since the output of the step before it, which went on to
 * make n_drafts for each sequence. The second records one sequence's verification. */
void draft_length_note_step(draft_length *d, int32_t n_seqs, int32_t n_drafts, double seconds);
void draft_length_note_sequence(draft_length *d, int32_t n_drafts, int32_t n_accepted);

/* ---- The cost of verifying ---- */

/* A step without prefill. It has a token for each sequence, besides these drafts and this padding. */
typedef struct {
    int32_t n_seqs, n_drafts, n_padding;
} verify_size;

/* Its expected time, as a multiple of the time of a step with as many sequences and no drafts. */
double draft_length_verify_cost(const draft_length *d, verify_size size);
void draft_length_note_verify_time(draft_length *d, verify_size size, double seconds);

/* ---- One sequence's drafts ---- */

/* Decaying counts of its rejected drafts, and of how many of them a usual sequence would have had. It starts
 * zeroed. */
typedef struct {
    double n_rejected, n_usually_rejected;
} draft_history;

/* The chance that the sequence accepts a draft which is usually accepted at this rate. */
double draft_history_acceptance(const draft_history *h, double usual);
void draft_history_note(draft_history *h, double usual, bool is_accepted);
/* Call it in each of the sequence's steps, so that drafts which have been given up are tried again. */
void draft_history_fade(draft_history *h);
