/* What the scheduler's source files share. */
#pragma once

#include "engine/scheduler/scheduler.h"

/* A running sequence that has tokens to prefill, or prompt pages that it has yet to publish. */
typedef struct running_prefill {
    sequence *seq;
    /* Its rank. The length counts the tokens that it and the earlier members of its group have left to
     * prefill. A sequence that waits for its prefix lends it a better priority or a shorter length. */
    int32_t priority;
    int64_t length;
    /* What waiting sequences ask of it, or 0: a position for a snapshot, and one at which to stop for a fork.
     */
    int32_t awaited_boundary, fork_position;
} running_prefill;

static inline int32_t prefill_tokens_left(const sequence *seq)
{
    return seq->is_loading || sequence_is_decoding(seq)
               ? 0
               : MAX(sequence_prefill_length(seq) - seq->n_computed, 0);
}

/* The host chooses each token's logit biases by which side of min_length it is on, and with drafts pending it
 * may not know. */
static inline bool may_reach_min_length(const sequence *seq)
{
    int32_t first = seq->n_computed - seq->n_pending_drafts + 1;
    int32_t last = MIN(seq->n_computed + 1 + seq->n_drafts, seq->max_length - 1);
    return seq->n_pending_drafts > 0 && first < seq->min_length && last >= seq->min_length;
}

static inline bool is_ready_to_decode(const sequence *seq)
{
    return sequence_is_decoding(seq) && !seq->is_waiting_for_mask && !may_reach_min_length(seq) &&
           seq->n_computed < seq->n_pages * PAGE_TOKENS;
}

static inline bool can_decode(const sequence *seq)
{
    return is_ready_to_decode(seq) && !seq->sits_out;
}

/* The running members of its group. A sequence without a group counts only itself. */
static inline int32_t group_running(const sequence *seq)
{
    return seq->group ? seq->group->n_running : seq->slot != NO_SLOT;
}

static inline bool is_more_senior(const sequence *a, const sequence *b)
{
    return a->priority != b->priority ? a->priority < b->priority : a->arrival < b->arrival;
}

/* ---- scheduler.c ---- */

/* Moves a waiting sequence, which has been given a slot and pages, to the running ones. */
void scheduler_start_running(scheduler *s, sequence *seq);
/* The running sequence that is preempted first: of the lowest priority, of the group with the most running,
 * and the last to arrive. Null if none runs. */
sequence *scheduler_preemption_victim(const scheduler *s);
/* It must not be in the step that is being scheduled. `reason` ends the line in the log. */
void scheduler_preempt(scheduler *s, sequence *seq, const char *reason);
/* Appends a sequence's next tokens to the step. Snapshots may make a prefill chunk shorter than was asked. */
void scheduler_add_item(scheduler *s, scheduler_output *step, scheduled_seq item, int32_t awaited_boundary);

/* ---- draft_choice.c ---- */

/* Sets drafts.n_chosen and drafts.match_length of every sequence that can decode. */
void draft_choice_run(scheduler *s);
/* For a step without prefill. */
void draft_choice_record_time(scheduler *s, const scheduler_output *done, double seconds);

/* ---- pending_drafts.c ---- */

/* For a verification whose tokens have been appended to its sequence: takes the rejected drafts off the
 * sequence's counts, and off the position of its item in any later step. */
void pending_drafts_settle(scheduler *s, const scheduled_seq *done);

/* ---- pipeline_turns.c ---- */

/* Sets sits_out of every running sequence. */
void pipeline_choose_decodes(scheduler *s);

/* ---- prefill.c ---- */

/* Fills s->prefills from the running sequences. */
void prefill_list_running(scheduler *s);
/* Adds one that has just been admitted. */
void prefill_list(scheduler *s, sequence *seq);
/* Whether a waiting sequence with so many tokens to prefill would get some of them into the next step. */
bool prefill_has_room_for(const scheduler *s, const sequence *seq, int32_t n_tokens);
void prefill_schedule_chunks(scheduler *s, scheduler_output *step);

/* ---- admission.c ---- */

/* Admits waiting sequences, and notes in s->prefills what those that go on waiting need. */
void admission_run(scheduler *s);
