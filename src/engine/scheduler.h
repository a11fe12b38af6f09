/* Decides which rows each step computes, and owns the pages and slots. It makes no device call.
 *
 * Sequences are served in order of arrival. Every running sequence that is generating gets a row, and
 * pieces of prompts fill the rest of the step. A sequence is admitted with pages for all the tokens it has,
 * so only generating can run out of them; the newest sequence then gives up its state, and later computes
 * again whatever the prefix cache has not kept.
 *
 * A step is planned while the one before it is still running, so a sequence may be preempted or removed
 * with a result on its way. That result is sound, because the device finishes a step before the next one
 * reuses its pages: a preempted sequence takes it as usual, and a removed one has vanished from the step.
 *
 * Where the model drafts, a step is planned once the results of the one before it have come, while the
 * device makes the drafts. A step in which all sequences are generating is then a round, which verifies them.
 *
 * In deterministic mode, steps of prompts and steps that generate take turns. A preempted sequence computes
 * its output again as it first did, a row in each step. Engine thread only. */
#pragma once

#include "engine/draft_length.h"
#include "engine/holdings.h"

typedef struct {
    sequence *first, *last;
    int32_t length;
} sequence_queue;

typedef struct {
    int32_t max_rows;
    prefix_cache cache;
    pool slots;
    sequence_queue running, waiting; /* in the order of their admission, and of their arrival */
    sequence_queue parked;           /* they keep a slot and pages, whose state is on its way in or out */
    step steps[2];                   /* the latest two, in turn */
    uint64_t n_steps, n_preemptions;
    uint64_t n_prefix_queries, n_prefix_hits; /* in tokens */
    draft_length drafting;                    /* zeroed, unless the engine sets it up */
    bool is_deterministic;                    /* likewise; its sequences must be so too */
} scheduler;

/* A step must have a row for each slot, so that no generating sequence has to wait. */
void scheduler_init(scheduler *s, int32_t max_rows, cache_sizes sizes);
/* Accepts a zeroed scheduler. The sequences remain the caller's. */
void scheduler_destroy(scheduler *s);

/* Borrows the sequence until it is removed. It must have a row, and fit the pages when alone. */
void scheduler_add(scheduler *s, sequence *seq);
/* At any time: frees what it holds, and erases it from the steps whose results are still to come. */
void scheduler_remove(scheduler *s, sequence *seq);
/* Null if there is no such sequence. */
sequence *scheduler_find(const scheduler *s, uint64_t id);
/* Null if none runs or waits. */
sequence *scheduler_oldest(const scheduler *s);

/* Takes a running sequence, which has no step under way, out of all later ones. */
void scheduler_park(scheduler *s, sequence *seq);
/* If the first that waits awaits_state, and there is room, parks it with pages for all its prompt. The
 * cache's copies must run before those are written. Otherwise null. */
sequence *scheduler_park_next(scheduler *s);
/* Lets it run, with so many rows computed. */
void scheduler_unpark(scheduler *s, sequence *seq, int32_t n_rows);

/* The next step, or null if no row can be computed until a result comes or a sequence is added.
 * The tokens of every step but the latest must have been appended to their sequences by now. */
const step *scheduler_plan(scheduler *s);
/* Publishes what the step has computed, once its tokens have been appended to their sequences. A round
 * has computed one row for each of those. */
void scheduler_complete(scheduler *s, const step *done);
