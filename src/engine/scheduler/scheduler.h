/* The scheduler decides what each step computes, and owns the pages and slots. It makes no device call, and
 * only the engine loop's thread uses it.
 *
 * Every running sequence that is decoding gets a token in each step, and has its drafts verified. Prefill
 * chunks take the rest of the step (prefill.c), and waiting sequences are admitted as there is room
 * (admission.c). A sequence is admitted with pages for all the tokens that it has, so only decoding can run
 * out of pages. A sequence is then preempted: it gives up its slot and pages, and later computes again
 * whatever the prefix cache has not kept.
 *
 * A step may be scheduled while the one before it is still running, so a sequence can be preempted or removed
 * with a result on its way. That result is sound, because the device finishes a step before the next one
 * reuses its pages. A preempted sequence takes it as usual, and a removed one has vanished from the step.
 * The running step may be verifying drafts, too (pending_drafts.c).
 *
 * A pipeline has up to one step in flight for each stage. A prompt's chunks follow each other through it, but
 * a sequence decodes only once its previous step has finished, so the decoding sequences take turns in
 * batches.
 *
 * In deterministic mode, prefill steps and decode steps take turns. A preempted sequence computes its output
 * again as it first did, one token in each step. */
#pragma once

#include "engine/scheduler/draft_length.h"
#include "engine/scheduler/kv_cache_manager.h"

typedef struct {
    sequence *first, *last;
    int32_t length;
} sequence_queue;

typedef struct {
    const glim_model *model;
    bool has_priorities;
    double target_step_seconds; /* while anyone decodes; 0 if prefill is not budgeted by time */
    double shared_seconds_left; /* of prefill that keeps to the target even if nobody decodes */
    double overrun_seconds;     /* by which prefill has exceeded its budgets, and has yet to make up for */
    step_cost cost;
    draft_length drafting;

    prefix_cache cache;

    sequence_queue running; /* in the order of admission */
    sequence_queue waiting; /* in the order of arrival */
    sequence_queue
        remote_kv_wait;      /* these hold pages that are being sent to or fetched from another server */
    scheduler_output *steps; /* a ring of the latest: two, or one for each pipeline stage */
    int32_t n_kept_steps, n_stages;
    bool is_short_of_memory; /* the latest plan lacked a slot or pages for some sequence */

    /* Used within one call of scheduler_plan(). */
    struct running_prefill *prefills; /* [n_slots] */
    int32_t n_prefills;
    buffer candidates;

    uint64_t n_arrivals, n_steps, n_completed_steps, n_preemptions;
    uint64_t latest_victim_step; /* the latest step that a preempted sequence was in */
    uint64_t n_prefill_tokens, n_prefix_queries, n_prefix_hits; /* in tokens */
} scheduler;

/* Borrows `model`. A step must have a token for each slot, so that no decoding sequence has to wait. */
void scheduler_init(scheduler *s, const glim_model *model, const glim_options *options, cache_sizes sizes);
/* Accepts a zeroed scheduler. The sequences remain the caller's. */
void scheduler_destroy(scheduler *s);

/* ---- Sequences ---- */

/* Borrows the sequence until it is removed. It must have an input, and must fit the pages when alone. */
void scheduler_add(scheduler *s, sequence *seq);
/* Frees what a sequence holds, and erases it from the steps whose results are still to come. It may be called
 * at any time. */
void scheduler_remove(scheduler *s, sequence *seq);
/* Null if there is no such sequence. */
sequence *scheduler_find(const scheduler *s, uint64_t id);
/* Some sequence that runs or waits, or null if there is none. */
sequence *scheduler_oldest(const scheduler *s);

/* Whether a step with this sequence is on its way through a pipeline. */
static inline bool scheduler_is_in_pipeline(const scheduler *s, const sequence *seq)
{
    return s->n_stages > 1 && seq->latest_step > s->n_completed_steps;
}

/* ---- Steps ---- */

/* The next step, or null if nothing can be computed until a step finishes or there is new input. The tokens
 * of every step but the latest must have been appended to their sequences by now. If the latest step
 * has_lookup_match, so must its own. A pipeline only needs fewer unfinished steps than it has stages. */
const scheduler_output *scheduler_plan(scheduler *s);
/* Gives the latest step, which `rewinds`, the snapshots that had to wait for its exact positions. The step
 * before it must have completed. The caller must run the copies that the cache then lists right after it. */
void scheduler_take_late_snapshots(scheduler *s);
/* Erases an item from the latest step, whose result for it will be ignored, and preempts its sequence, which
 * later computes those outputs again. Every earlier step in which it samples must have completed. `reason`
 * ends the line in the log. */
void scheduler_retract(scheduler *s, const scheduled_seq *item, const char *reason);
/* Preempts every running sequence. Their results must have come before the next step is scheduled. */
void scheduler_preempt_all(scheduler *s, const char *reason);
/* Publishes what a step has computed, once its tokens have been appended to their sequences. */
void scheduler_complete(scheduler *s, const scheduler_output *done);
/* Tells the scheduler how long a step took on the device. */
void scheduler_record_time(scheduler *s, const scheduler_output *done, double seconds,
                           bool has_encoded_images);
/* Tells it how many of a verifying item's drafts were accepted. */
void scheduler_record_verification(scheduler *s, const scheduled_seq *item, int32_t n_accepted);

/* ---- Transfers between prefill and decode servers ---- */

/* Moves a running sequence, which has no step under way, to remote_kv_wait. */
void scheduler_wait_for_remote_kv(scheduler *s, sequence *seq);
/* Gives back the slot of a sequence in remote_kv_wait that will never run again. If slots hold state, that is
 * copied to a snapshot, which becomes the sequence's `slot`; the caller must run the copies that the cache
 * then lists. Returns false, changing nothing, if no snapshot can be spared. */
bool scheduler_free_running_slot(scheduler *s, sequence *seq, bool slots_hold_state);
/* scheduler_plan() admits a sequence with has_remote_prefill straight to remote_kv_wait, with pages for all
 * its prompt. This returns each such sequence once, and then null. Any copies that the cache still lists must
 * run before its pages are written. */
sequence *scheduler_admit_remote(scheduler *s);
/* Lets a sequence run whose fetch has brought all of its prompt but the last token. Unless the source is
 * trusted, nothing of the sequence enters the prefix cache. */
void scheduler_finish_fetch(scheduler *s, sequence *seq, bool is_trusted);
/* Sends a sequence whose fetch has failed back to the queue, to be prefilled here. */
void scheduler_abandon_fetch(scheduler *s, sequence *seq);
