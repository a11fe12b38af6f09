#include "engine/scheduler/kv_cache_manager.h"

#include <stdlib.h>

static int32_t page_boundary_before(int32_t position)
{
    return position / PAGE_TOKENS * PAGE_TOKENS;
}

/* Gives its contents to each page that the cache has logged as stored on the device, from that event on. They
 * are pages of this sequence, in order, and none is before `page`. */
static void describe_stored_pages(prefix_cache *c, size_t first_event, const sequence *seq, int32_t page)
{
    for (size_t i = first_event; i < cache_events_count(&c->events); i++) {
        cache_event *event = cache_events_at(&c->events, i);
        if (event->kind != CACHE_STORED || event->tier != TIER_DEVICE || !event->is_page)
            continue;
        while (!block_hash_equal(&seq->keys[page], &event->key))
            page++;
        event->contents = sequence_describe_page(seq, page);
    }
}

/* ---- Admission ---- */

/* A sequence must compute its last known input, and any whose log-probability is still wanted. A fetch brings
 * at least the input before that. */
int32_t kv_cache_reusable_pages(const sequence *seq)
{
    bool wants_scores = seq->prompt_n_top != NO_LOGPROBS && seq->n_reached < seq->n_prompt;
    int32_t n_tokens = sequence_prefill_length(seq) - (seq->has_remote_prefill ? 2 : 1);
    return seq->keys ? (wants_scores ? MIN(n_tokens, seq->n_reached) : n_tokens) / PAGE_TOKENS : 0;
}

cache_match kv_cache_look_up(const prefix_cache *c, sequence *seq)
{
    int32_t n_keys = kv_cache_reusable_pages(seq);
    const block_hash *keys = sequence_keys(seq, n_keys);
    return seq->has_remote_prefill ? prefix_cache_look_up_pages(c, keys, n_keys)
                                   : prefix_cache_look_up(c, keys, n_keys);
}

static bool has_pages_besides(const prefix_cache *c, const sequence *seq, int32_t n_shared)
{
    return pages_for(sequence_known_inputs(seq)) - n_shared <= c->pages.device.n_free;
}

/* The sequence holds its leading n_pages, and has the state after n_computed inputs. */
static void start_at(prefix_cache *c, sequence *seq, int32_t n_pages, int32_t n_computed)
{
    seq->n_pages = n_pages;
    seq->n_pages_on_device = 0;
    seq->n_computed = n_computed;
    seq->prompt_boundary = page_boundary_before(sequence_prefill_length(seq) - 1);
    bool has_pages = kv_cache_grow(c, seq, sequence_known_inputs(seq));
    INVARIANT(has_pages);
    if (seq->needs_clean_state && n_computed == 0)
        prefix_cache_list_copy(c, (state_copy){.clears = true, .to = seq->slot});
    if (seq->needs_clean_state && seq->n_pages > n_pages)
        prefix_cache_list_copy(
            c, (state_copy){.clears = true, .is_page = true, .to = seq->pages[seq->n_pages - 1]});
}

bool kv_cache_can_admit(const prefix_cache *c, const sequence *seq, cache_match match)
{
    return has_pages_besides(c, seq, match.n_held);
}

void kv_cache_admit(prefix_cache *c, sequence *seq, cache_match match)
{
    size_t first_event = cache_events_count(&c->events);
    int32_t restored_slot = seq->has_remote_prefill ? NO_SLOT : seq->slot;
    seq->awaited_load = prefix_cache_resume(c, seq->keys, match.n_usable, seq->pages, restored_slot);
    describe_stored_pages(c, first_event, seq, 0);
    seq->is_loading = !prefix_cache_has_loaded(c, seq->awaited_load);
    seq->n_published = match.n_usable;
    seq->branch_boundary = match.n_cached * PAGE_TOKENS;
    start_at(c, seq, match.n_usable, match.n_usable * PAGE_TOKENS);
}

bool kv_cache_can_fork(const prefix_cache *c, const sequence *seq, const sequence *parent)
{
    return has_pages_besides(c, seq, parent->n_computed / PAGE_TOKENS);
}

/* The parent's latest chunk may still be running. The copies and the sequence's own steps come after it in
 * the device's stream. */
void kv_cache_fork(prefix_cache *c, sequence *seq, const sequence *parent)
{
    int32_t n_full = parent->n_computed / PAGE_TOKENS;
    for (int32_t i = 0; i < n_full; i++) {
        seq->pages[i] = parent->pages[i];
        block_pool_hold(&c->pages.device, seq->pages[i]);
    }
    seq->n_published = parent->n_published;
    seq->branch_boundary = 0;
    start_at(c, seq, n_full, parent->n_computed);
    prefix_cache_list_copy(c, (state_copy){.to = seq->slot, .from = parent->slot});
    if (parent->n_computed % PAGE_TOKENS > 0)
        prefix_cache_list_copy(
            c, (state_copy){.is_page = true, .to = seq->pages[n_full], .from = parent->pages[n_full]});
}

/* ---- Pages ---- */

bool kv_cache_grow(prefix_cache *c, sequence *seq, int32_t n_tokens)
{
    int32_t n_pages = pages_for(n_tokens);
    if (n_pages - seq->n_pages > c->pages.device.n_free)
        return false;
    while (seq->n_pages < n_pages)
        seq->pages[seq->n_pages++] = block_pool_take(&c->pages.device);
    return true;
}

void kv_cache_list_new_pages(scheduled_seq *item)
{
    sequence *seq = item->seq;
    item->first_new_page = seq->n_pages_on_device;
    item->n_new_pages = seq->n_pages - seq->n_pages_on_device;
    seq->n_pages_on_device = seq->n_pages;
}

/* If the cache already has a page with the same key, the sequence takes that one and gives up its own. */
static void publish_pages(prefix_cache *c, sequence *seq, int32_t n_pages)
{
    const block_hash *keys = sequence_keys(seq, n_pages);
    int32_t first = seq->n_published;
    size_t first_event = cache_events_count(&c->events);
    for (; seq->n_published < n_pages; seq->n_published++) {
        int32_t i = seq->n_published, page = prefix_cache_publish_page(c, seq->pages[i], &keys[i]);
        if (page != seq->pages[i])
            seq->n_pages_on_device = MIN(seq->n_pages_on_device, i);
        seq->pages[i] = page;
    }
    describe_stored_pages(c, first_event, seq, first);
    prefix_cache_back_up(c, &c->pages, keys + first, seq->n_published - first);
}

/* ---- Snapshots ---- */

static void release_output_snapshot(prefix_cache *c, sequence *seq, bool wants_it_kept)
{
    if (seq->output_snapshot != NO_SLOT)
        prefix_cache_release_snapshot(c, seq->output_snapshot, wants_it_kept);
    seq->output_snapshot = NO_SLOT;
}

/* The previous one is given up only if it must be, because the output may turn out to have ended before the
 * new one. */
static int32_t take_output_snapshot(prefix_cache *c, sequence *seq)
{
    int32_t snapshot = prefix_cache_take_snapshot(c, true);
    if (snapshot != NO_SLOT)
        return snapshot;
    release_output_snapshot(c, seq, false);
    return prefix_cache_take_snapshot(c, true);
}

/* A chunk can have one snapshot inside it. A second one ends the chunk. */
static void plan_snapshot_at(prefix_cache *c, scheduled_seq *item, int32_t boundary)
{
    if (boundary <= item->position || boundary > scheduled_end(item))
        return;
    int32_t snapshot = prefix_cache_take_snapshot(c, false);
    if (snapshot == NO_SLOT)
        return;
    if (boundary < scheduled_end(item) && item->inner_snapshot == NO_SLOT) {
        item->inner_snapshot = snapshot;
        item->inner_position = boundary;
    } else {
        item->n_tokens = boundary - item->position;
        item->end_snapshot = snapshot;
    }
}

static int compare_positions(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void plan_prompt_snapshots(prefix_cache *c, scheduled_seq *item, int32_t awaited_boundary)
{
    const sequence *seq = item->seq;
    int32_t boundaries[] = {page_boundary_before(seq->system_prompt_length), seq->branch_boundary,
                            awaited_boundary, seq->prompt_boundary};
    qsort(boundaries, COUNT_OF(boundaries), sizeof *boundaries, compare_positions);
    for (size_t i = 0; i < COUNT_OF(boundaries) && boundaries[i] <= seq->prompt_boundary; i++)
        if (i == 0 || boundaries[i] != boundaries[i - 1])
            plan_snapshot_at(c, item, boundaries[i]);
}

void kv_cache_plan_snapshots(prefix_cache *c, scheduled_seq *item, int32_t awaited_boundary)
{
    sequence *seq = item->seq;
    if (!seq->keys || item->position >= seq->prefill_limit)
        return;
    if (item->kind == SEQ_PREFILL)
        plan_prompt_snapshots(c, item, awaited_boundary);
    if (scheduled_end(item) > seq->prompt_boundary && scheduled_end(item) % PAGE_TOKENS == 0)
        item->end_snapshot = take_output_snapshot(c, seq);
}

int32_t kv_cache_verify_boundary(const prefix_cache *c, const sequence *seq, int32_t position)
{
    bool takes_snapshots = seq->keys && c->snapshots.device.size > 0 && position < seq->prefill_limit;
    return takes_snapshots ? page_boundary_before(position) + PAGE_TOKENS : 0;
}

/* Whether the output's first tool call starts in the page before `boundary`. Agents rewrite a call's
 * arguments before they send it back, and the reasoning before it should not be computed again for that. */
static bool passes_first_call(sequence *seq, int32_t boundary)
{
    for (int32_t i = MAX(seq->n_prompt, boundary - PAGE_TOKENS); i < boundary; i++) {
        if (seq->tokens[i] == seq->call_start_id) {
            seq->call_start_id = GLIM_NO_TOKEN;
            return true;
        }
    }
    return false;
}

/* `seq` is null if it has stopped running, and then nothing is published. Nor is a snapshot at a position
 * that a verification fell short of, because it rejected a draft. */
static void publish_snapshot(prefix_cache *c, sequence *seq, int32_t snapshot, int32_t position)
{
    if (snapshot == NO_SLOT)
        return;
    if (!seq || position > seq->n_published * PAGE_TOKENS) {
        prefix_cache_release_snapshot(c, snapshot, false);
        return;
    }
    snapshot = prefix_cache_publish_snapshot(c, snapshot, &seq->keys[position / PAGE_TOKENS - 1]);
    if (position > seq->prompt_boundary) {
        release_output_snapshot(c, seq, passes_first_call(seq, position));
        seq->output_snapshot = snapshot;
    } else {
        prefix_cache_release_snapshot(c, snapshot, true);
    }
}

/* ---- After a step ---- */

void kv_cache_publish(prefix_cache *c, const scheduled_seq *item)
{
    sequence *seq = item->seq && item->seq->keys && item->seq->slot != NO_SLOT ? item->seq : NULL;
    if (seq) {
        /* The inputs of rejected drafts do not count as computed. */
        int32_t end = item->kind == SEQ_VERIFY ? seq->n_tokens - 1 : scheduled_end(item);
        int32_t n_tokens = MIN(end, seq->prefill_limit);
        publish_pages(c, seq, MIN(n_tokens / PAGE_TOKENS, sequence_known_pages(seq)));
    }
    publish_snapshot(c, seq, item->inner_snapshot, item->inner_position);
    publish_snapshot(c, seq, item->end_snapshot, scheduled_end(item));
}

void kv_cache_release(prefix_cache *c, sequence *seq)
{
    prefix_cache_back_up(c, &c->pages, seq->keys, seq->n_published);
    seq->is_loading = false;
    /* The last page is released first, so that a prefix is evicted from its end. */
    while (seq->n_pages > 0)
        block_pool_release(&c->pages.device, seq->pages[--seq->n_pages]);
    release_output_snapshot(c, seq, true);
}
