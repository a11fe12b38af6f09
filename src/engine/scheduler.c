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

void scheduler_init(scheduler *s, int32_t max_rows, cache_sizes sizes)
{
    INVARIANT(sizes.n_slots > 0 && max_rows >= sizes.n_slots);
    *s = (scheduler){.max_rows = max_rows};
    cache_init(&s->cache, sizes);
    pool_init(&s->slots, sizes.n_slots);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++)
        s->steps[i].items = xcalloc((size_t)sizes.n_slots, sizeof(step_item));
}

void scheduler_destroy(scheduler *s)
{
    cache_destroy(&s->cache);
    pool_destroy(&s->slots);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++)
        free(s->steps[i].items);
}

static void stop_running(scheduler *s, sequence *seq)
{
    holdings_end(&s->cache, seq);
    pool_release(&s->slots, seq->slot);
    seq->slot = NO_SLOT;
    seq->n_computed = 0;
    queue_remove(&s->running, seq);
}

void scheduler_add(scheduler *s, sequence *seq)
{
    INVARIANT(sequence_max_rows(seq) > 0 && pages_for(sequence_max_rows(seq)) <= s->cache.pages.device.size);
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

static void add_rows(scheduler *s, step *next, sequence *seq, int32_t n_rows)
{
    step_item *item = &next->items[next->n_items++];
    *item = (step_item){.seq = seq, .slot = seq->slot, .position = seq->n_computed, .n_rows = n_rows};
    holdings_plan_snapshots(&s->cache, item);

    int32_t end = item->position + item->n_rows;
    int32_t first_wanted = seq->prompt_n_top == NO_LOGPROBS ? seq->n_prompt - 1 : 0;
    item->n_outputs = MAX(end - MAX(first_wanted, seq->n_reached), 0);
    if (item->n_outputs > 0 && end >= seq->masked_from)
        item->mask = ++next->n_masks;
    next->n_rows += item->n_rows;
    next->n_outputs += item->n_outputs;
    seq->n_computed = end;
    seq->n_reached = MAX(seq->n_reached, end);
}

static void preempt_newest(scheduler *s)
{
    sequence *seq = s->running.last;
    log_warning("the cache is full: request %" PRIu64 " is preempted after %d tokens", seq->id,
                seq->n_computed);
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
        while (!holdings_grow(&s->cache, seq, seq->n_computed + 1)) {
            preempt_newest(s);
            if (seq->slot == NO_SLOT)
                return;
        }
        add_rows(s, next, seq, 1);
        next->n_generating++;
    }
}

static void plan_piece(scheduler *s, step *next, sequence *seq)
{
    int32_t n_rows = MIN(sequence_known_rows(seq) - seq->n_computed, s->max_rows - next->n_rows);
    if (n_rows > 0)
        add_rows(s, next, seq, n_rows);
}

static void count_first_look_up(scheduler *s, sequence *seq)
{
    if (seq->n_reached > 0 || !seq->keys || seq->prompt_n_top != NO_LOGPROBS)
        return;
    seq->n_cached = seq->n_computed;
    s->n_prefix_queries += (uint64_t)seq->n_prompt;
    s->n_prefix_hits += (uint64_t)seq->n_cached;
}

static void plan_admissions(scheduler *s, step *next)
{
    while (s->waiting.first && s->slots.n_free > 0 && next->n_rows < s->max_rows) {
        sequence *seq = s->waiting.first;
        cache_match match;
        if (!holdings_can_begin(&s->cache, seq, &match))
            return;
        seq->slot = pool_take(&s->slots);
        holdings_begin(&s->cache, seq, match);
        count_first_look_up(s, seq);
        queue_remove(&s->waiting, seq);
        queue_insert(&s->running, seq, NULL);
        plan_piece(s, next, seq);
        next->items[next->n_items - 1].is_admission = true;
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
    next->copies = s->cache.copies;
    next->n_copies = s->cache.n_copies;
    s->cache.n_copies = 0;
    s->n_steps++;
    return next;
}

void scheduler_complete(scheduler *s, const step *done)
{
    for (int32_t i = 0; i < done->n_items; i++)
        holdings_publish(&s->cache, &done->items[i]);
}
