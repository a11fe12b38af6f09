/* The scheduler's decision for one step: which sequences run, and what each of them does.
 *
 * A step has two forms. This one points to the scheduler's sequences and stays on the leader. The other is
 * the step message (worker/step_message.h), which is written from it and which every rank executes. */
#pragma once

#include "engine/scheduler/sequence.h"
#include "engine/scheduler/step_cost.h"
#include "ops/kernel.h"
#include "state/copy.h"

typedef enum {
    SEQ_PREFILL, /* a chunk of a prompt, or of the tokens that a preempted sequence computes again */
    SEQ_DECODE,  /* the latest token */
    SEQ_VERIFY,  /* the latest token, and then drafts */
} scheduled_kind;

/* One sequence's tokens in a step. */
typedef struct {
    sequence *seq; /* null once the sequence has been removed */
    scheduled_kind kind;
    int32_t slot;
    int32_t position, n_tokens;
    /* Its sequence was verifying drafts, as item earlier_index of the previous step, when this one was
     * planned. Until that step completes, `position` assumes that all were accepted. The device corrects its
     * own copy.
     */
    bool is_rewound;
    int32_t earlier_index;
    /* A verification that was planned so may turn out to cross a page boundary at which a snapshot is due. It
     * then accepts no draft from this position on. 0 if there is no such boundary. */
    int32_t stop_position;
    int32_t n_outputs; /* the last so many tokens have their logits sampled or scored */
    bool is_admission; /* this is the sequence's first step in its slot */
    bool is_replay; /* a decode that deterministic mode repeats after a preemption; its result is ignored */
    /* Which of the step's masks restricts its next token, counted from 1, or 0 for none. Each draft that is
     * verified has the following one. */
    int32_t mask;
    /* Above 0 if the drafts that it verifies are prompt lookup's, which the host has in the sequence. The
     * drafter's are on the device. */
    int32_t match_length;
    int32_t n_drafts; /* to make after the step */
    /* The entries of the sequence's page table that the device does not have yet. */
    int32_t first_new_page, n_new_pages;
    /* Snapshots that get a copy of the sequence's slot, or NO_SLOT. The first is taken inside a prefill
     * chunk, just before the token at inner_position, and the second after the last token. */
    int32_t inner_snapshot, inner_position, end_snapshot;
} scheduled_seq;

typedef struct {
    scheduled_seq *items; /* the decodes and verifications, and then the prefill chunks */
    int32_t n_items;
    int32_t n_decodes;    /* the leading items that decode or verify */
    int32_t verify_width; /* the tokens that each of those is padded to, or 0 if none of them verifies */
    int32_t n_prefill_tokens;
    int32_t n_masks;
    int32_t n_drafts;         /* the most that any item makes after the step */
    int32_t n_earlier_drafts; /* the most that any decoding item made after its previous step */
    token_role role;          /* in deterministic mode, the one kind of work in the step; otherwise NO_ROLE */
    step_work work;
    /* The step is long, and leaves a prefill unfinished. A step queued behind it would be as long, and would
     * keep any request that arrives meanwhile waiting for both. */
    bool is_part_of_long_prefill;
    bool rewinds; /* some item is_rewound */
    /* Prompt lookup has a match, and needs this step's tokens to draft for the next. */
    bool has_lookup_match;
    /* Copies that run first, in order. They are valid until the next step is scheduled. */
    const state_copy *copies;
    int32_t n_copies;
    double launched_at; /* a pipeline's engine loop sets this */
} scheduler_output;

/* The position after its last token that can stand. */
static inline int32_t scheduled_end(const scheduled_seq *item)
{
    int32_t end = item->position + item->n_tokens;
    return item->stop_position > item->position ? MIN(end, item->stop_position) : end;
}

/* The drafts that a decoding or verifying item can accept. */
static inline int32_t scheduled_drafts(const scheduled_seq *item)
{
    return scheduled_end(item) - item->position - 1;
}

/* The tokens, and the outputs, that each decoding or verifying item takes in the batch. */
static inline int32_t step_decode_width(const scheduler_output *step)
{
    return MAX(step->verify_width, 1);
}

/* The batch's tokens, with the padding of verifications. */
static inline int32_t step_tokens(const scheduler_output *step)
{
    return step->n_decodes * step_decode_width(step) + step->n_prefill_tokens;
}
