#include "engine/scheduler.h"

#include "base/log.h"
#include "ops/kernel.h"
#include "ops/sampling.h"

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
    draft_length_destroy(&s->drafting);
    for (size_t i = 0; i < COUNT_OF(s->steps); i++)
        free(s->steps[i].items);
}

static void stop_running(scheduler *s, sequence *seq)
{
    holdings_end(&s->cache, seq);
    pool_release(&s->slots, seq->slot);
    seq->slot = NO_SLOT;
    seq->n_computed = 0;
    queue_remove(seq->is_parked ? &s->parked : &s->running, seq);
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
    seq = seq ? seq : queue_find(&s->parked, id);
    return seq ? seq : queue_find(&s->waiting, id);
}

sequence *scheduler_oldest(const scheduler *s)
{
    return s->running.first ? s->running.first : s->waiting.first;
}

/* Whether its next row reads the newest generated token, which may still be only on the device, or replays an
 * earlier one. */
static bool is_generating(const sequence *seq)
{
    return seq->n_computed >= seq->n_prompt && (seq->n_computed == seq->n_reached || seq->is_deterministic) &&
           seq->n_computed < sequence_max_rows(seq);
}

static void add_rows(scheduler *s, step *next, sequence *seq, int32_t n_rows)
{
    step_item *item = &next->items[next->n_items++];
    *item = (step_item){.seq = seq,
                        .slot = seq->slot,
                        .position = seq->n_computed,
                        .n_rows = n_rows,
                        .is_admission = seq->is_new};
    seq->is_new = false;
    holdings_plan_snapshots(&s->cache, item);

    int32_t end = item->position + item->n_rows;
    int32_t first_wanted = seq->prompt_n_top == NO_LOGPROBS ? seq->n_prompt - 1 : 0;
    item->is_replay = is_generating(seq) && end <= seq->n_reached;
    item->n_outputs = MAX(end - MAX(first_wanted, seq->n_reached), item->is_replay);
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

static int32_t room_in(const scheduler *s, const step *next)
{
    int32_t n_rows = s->max_rows - next->n_rows;
    return s->is_deterministic ? n_rows / PIECE_ALIGNMENT * PIECE_ALIGNMENT : n_rows;
}

static void plan_piece(scheduler *s, step *next, sequence *seq)
{
    int32_t n_rows = MIN(sequence_piece_rows(seq) - seq->n_computed, room_in(s, next));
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

static bool admit(scheduler *s, sequence *seq)
{
    cache_match match;
    if (s->slots.n_free == 0 || !holdings_can_begin(&s->cache, seq, &match))
        return false;
    seq->slot = pool_take(&s->slots);
    seq->is_new = true;
    holdings_begin(&s->cache, seq, match);
    count_first_look_up(s, seq);
    queue_remove(&s->waiting, seq);
    queue_insert(&s->running, seq, NULL);
    return true;
}

static void plan_admissions(scheduler *s, step *next)
{
    for (sequence *seq;
         (seq = s->waiting.first) && !seq->awaits_state && room_in(s, next) > 0 && admit(s, seq);)
        plan_piece(s, next, seq);
}

/* ---- Parking ---- */

void scheduler_park(scheduler *s, sequence *seq)
{
    queue_remove(&s->running, seq);
    queue_insert(&s->parked, seq, NULL);
    seq->is_parked = true;
}

sequence *scheduler_park_next(scheduler *s)
{
    sequence *seq = s->waiting.first;
    if (!seq || !seq->awaits_state || !admit(s, seq))
        return NULL;
    scheduler_park(s, seq);
    return seq;
}

void scheduler_unpark(scheduler *s, sequence *seq, int32_t n_rows)
{
    queue_remove(&s->parked, seq);
    queue_insert(&s->running, seq, NULL);
    seq->is_parked = seq->awaits_state = false;
    seq->n_cached = seq->n_computed = seq->n_reached = n_rows;
}

/* ---- Drafts ---- */

/* Drafts are not worth a preemption, so they make do with the pages that are free. */
static int32_t reserve_if_free(scheduler *s, sequence *seq, int32_t n_wanted)
{
    int32_t end = MIN(seq->n_computed + n_wanted, sequence_max_rows(seq));
    holdings_grow(&s->cache, seq, end);
    return MIN(end, seq->n_pages * PAGE_TOKENS) - seq->n_computed;
}

/* Penalties count each token as it is chosen, which the rows of one step cannot wait for. */
static bool takes_drafts(const sequence *seq)
{
    return seq->max_length > seq->n_prompt && !has_penalties(&seq->sampling);
}

static void widen_to_round(scheduler *s, step *next)
{
    int32_t widest = 1;
    for (step_item *item = next->items; item < next->items + next->n_items; item++) {
        sequence *seq = item->seq;
        int32_t limit =
            MIN(holdings_round_limit(&s->cache, seq, item->position), s->max_rows / next->n_items);
        int32_t n_drafts = reserve_if_free(s, seq, MIN(seq->n_drafts, limit - 1));
        if (n_drafts == 0)
            continue;
        item->n_rows = item->n_outputs = 1 + n_drafts;
        holdings_plan_snapshots(&s->cache, item);
        seq->n_computed = seq->n_reached = item->position + item->n_rows;
        widest = MAX(widest, item->n_rows);
    }
    if (widest == 1)
        return;
    next->round_rows = widest;
    next->n_rows = next->n_outputs = widest * next->n_items;
}

/* Drafts would be wasted on a step with a prompt in it. */
static bool has_prompt_left(const step *next)
{
    for (int32_t i = next->n_generating; i < next->n_items; i++)
        if (next->items[i].seq->n_computed < sequence_known_rows(next->items[i].seq))
            return true;
    return false;
}

static void plan_drafts(scheduler *s, step *next)
{
    if (next->n_generating == next->n_items)
        widen_to_round(s, next);
    int32_t limit = has_prompt_left(next) ? 0 : s->max_rows / next->n_items - 1;
    int32_t n_wanted = draft_length_choose(&s->drafting, next->n_items, limit);
    for (step_item *item = next->items; item < next->items + next->n_items; item++) {
        /* The first draft comes from the sequence's last row, and each later one from a row of its own. */
        bool has_drafts = n_wanted > 0 && !item->is_replay && takes_drafts(item->seq);
        item->n_drafts = item->seq->n_drafts =
            has_drafts ? 1 + reserve_if_free(s, item->seq, n_wanted - 1) : 0;
        next->n_drafts = MAX(next->n_drafts, item->n_drafts);
    }
}

/* ---- Steps ---- */

static void number_masks(step *next)
{
    for (step_item *item = next->items; item < next->items + next->n_items; item++) {
        if (item->n_outputs == 0 || item->is_replay || item->position + item->n_rows < item->seq->masked_from)
            continue;
        item->mask = next->n_masks + 1;
        next->n_masks += next->round_rows > 0 ? item->n_rows : 1;
    }
}

static void plan_prompts(scheduler *s, step *next, bool may_admit)
{
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        plan_piece(s, next, seq);
    if (may_admit)
        plan_admissions(s, next);
}

const step *scheduler_plan(scheduler *s)
{
    step *next = &s->steps[s->n_steps % COUNT_OF(s->steps)];
    const step *latest = &s->steps[(s->n_steps + 1) % COUNT_OF(s->steps)];
    *next = (step){.items = next->items};
    uint64_t n_preemptions = s->n_preemptions;

    if (s->is_deterministic && latest->n_generating > 0)
        plan_prompts(s, next, true);
    if (next->n_items == 0)
        plan_generating(s, next);
    /* Waiting a step also means that a victim's last token has come before it is admitted again. */
    if (!s->is_deterministic || next->n_items == 0)
        plan_prompts(s, next, s->n_preemptions == n_preemptions);

    if (next->n_items == 0)
        return NULL;
    if (s->drafting.most > 0)
        plan_drafts(s, next);
    number_masks(next);
    next->copies = s->cache.copies;
    next->n_copies = s->cache.n_copies;
    s->cache.n_copies = 0;
    s->n_steps++;
    return next;
}

void scheduler_complete(scheduler *s, const step *done)
{
    for (const step_item *item = done->items; item < done->items + done->n_items; item++) {
        if (done->round_rows > 0 && item->seq && !item->is_replay)
            item->seq->n_computed = item->seq->n_reached = item->seq->n_known - 1;
        holdings_publish(&s->cache, item);
    }
}
