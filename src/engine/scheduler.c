#include "engine/scheduler.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdlib.h>

/* `next` is null for the end of the queue. */
static void queue_insert(sequence_queue *queue, sequence *seq, sequence *next)
{
    seq->next = next;
    seq->previous = next ? next->previous : queue->last;
    *(seq->previous ? &seq->previous->next : &queue->first) = seq;
    *(next ? &next->previous : &queue->last) = seq;
    queue->length++;
}

static void queue_remove(sequence_queue *queue, sequence *seq)
{
    *(seq->previous ? &seq->previous->next : &queue->first) = seq->next;
    *(seq->next ? &seq->next->previous : &queue->last) = seq->previous;
    seq->previous = seq->next = NULL;
    queue->length--;
}

static sequence *queue_find(const sequence_queue *queue, uint64_t id)
{
    sequence *seq = queue->first;
    while (seq && seq->id != id)
        seq = seq->next;
    return seq;
}

void scheduler_init(scheduler *s, scheduler_limits limits)
{
    INVARIANT(limits.n_slots > 0 && limits.max_rows >= limits.n_slots);
    *s = (scheduler){.max_rows = limits.max_rows};
    pool_init(&s->pages, limits.n_pages);
    pool_init(&s->slots, limits.n_slots);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++)
        s->steps[i].items = xcalloc((size_t)limits.n_slots, sizeof(step_item));
}

void scheduler_destroy(scheduler *s)
{
    pool_destroy(&s->pages);
    pool_destroy(&s->slots);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++)
        free(s->steps[i].items);
}

/* Takes all the pages that n_rows still lack, or none. */
static bool reserve_pages(scheduler *s, sequence *seq, int32_t n_rows)
{
    int32_t n_pages = pages_for(n_rows);
    if (n_pages - seq->n_pages > s->pages.n_free)
        return false;
    while (seq->n_pages < n_pages)
        seq->pages[seq->n_pages++] = pool_take(&s->pages);
    return true;
}

static void stop_running(scheduler *s, sequence *seq)
{
    while (seq->n_pages > 0)
        pool_give_back(&s->pages, seq->pages[--seq->n_pages]);
    pool_give_back(&s->slots, seq->slot);
    seq->slot = NO_SLOT;
    seq->n_computed = 0;
    queue_remove(&s->running, seq);
}

void scheduler_add(scheduler *s, sequence *seq)
{
    INVARIANT(sequence_max_rows(seq) > 0 && pages_for(sequence_max_rows(seq)) <= s->pages.size);
    queue_insert(&s->waiting, seq, NULL);
}

void scheduler_remove(scheduler *s, sequence *seq)
{
    if (seq->slot == NO_SLOT)
        queue_remove(&s->waiting, seq);
    else
        stop_running(s, seq);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++) {
        step *planned = &s->steps[i];
        for (int32_t j = 0; j < planned->n_items; j++)
            if (planned->items[j].seq == seq)
                planned->items[j].seq = NULL;
    }
}

sequence *scheduler_find(const scheduler *s, uint64_t id)
{
    sequence *seq = queue_find(&s->running, id);
    return seq ? seq : queue_find(&s->waiting, id);
}

sequence *scheduler_oldest(const scheduler *s)
{
    return s->running.first ? s->running.first : s->waiting.first;
}

/* Whether its next row reads the newest generated token, which may still be only on the device. */
static bool is_generating(const sequence *seq)
{
    return seq->n_computed >= seq->n_prompt && seq->n_computed == seq->n_reached &&
           seq->n_computed < sequence_max_rows(seq);
}

/* Rows whose tokens the host has. */
static int32_t known_rows(const sequence *seq)
{
    return MIN(seq->n_known, sequence_max_rows(seq));
}

static void add_rows(step *next, sequence *seq, int32_t n_rows)
{
    int32_t end = seq->n_computed + n_rows;
    int32_t first_wanted = seq->prompt_n_top == NO_LOGPROBS ? seq->n_prompt - 1 : 0;
    int32_t n_outputs = MAX(end - MAX(first_wanted, seq->n_reached), 0);
    next->items[next->n_items++] = (step_item){seq, seq->n_computed, n_rows, n_outputs};
    next->n_rows += n_rows;
    next->n_outputs += n_outputs;
    seq->n_computed = end;
    seq->n_reached = MAX(seq->n_reached, end);
}

static void preempt_newest(scheduler *s)
{
    sequence *seq = s->running.last;
    log_warning("the cache is full: request %" PRIu64 " is preempted, and will compute %d tokens again",
                seq->id, seq->n_computed);
    stop_running(s, seq);
    queue_insert(&s->waiting, seq, s->waiting.first);
    s->n_preemptions++;
}

/* The oldest go first and the newest are preempted, so no victim is in the step yet. */
static void plan_generating(scheduler *s, step *next)
{
    for (sequence *seq = s->running.first; seq; seq = seq->next) {
        if (!is_generating(seq))
            continue;
        while (!reserve_pages(s, seq, seq->n_computed + 1)) {
            preempt_newest(s);
            if (seq->slot == NO_SLOT)
                return;
        }
        add_rows(next, seq, 1);
        next->n_generating++;
    }
}

static void plan_piece(const scheduler *s, step *next, sequence *seq)
{
    int32_t n_rows = MIN(known_rows(seq) - seq->n_computed, s->max_rows - next->n_rows);
    if (n_rows > 0)
        add_rows(next, seq, n_rows);
}

static void plan_admissions(scheduler *s, step *next)
{
    while (s->waiting.first && s->slots.n_free > 0 && next->n_rows < s->max_rows) {
        sequence *seq = s->waiting.first;
        if (!reserve_pages(s, seq, known_rows(seq)))
            return;
        seq->slot = pool_take(&s->slots);
        queue_remove(&s->waiting, seq);
        queue_insert(&s->running, seq, NULL);
        plan_piece(s, next, seq);
    }
}

const step *scheduler_plan(scheduler *s)
{
    step *next = &s->steps[s->n_steps % COUNT_OF(s->steps)];
    *next = (step){.items = next->items};
    uint64_t n_preemptions = s->n_preemptions;

    plan_generating(s, next);
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        plan_piece(s, next, seq);
    /* Waiting a step also means that a victim's last token has come before it is admitted again. */
    if (s->n_preemptions == n_preemptions)
        plan_admissions(s, next);

    if (next->n_items == 0)
        return NULL;
    s->n_steps++;
    return next;
}
