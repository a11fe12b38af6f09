#include "audit.h"

#include <stdlib.h>

/* How many holders each item should have. Slots are followed by snapshots. */
typedef struct {
    int32_t *pages, *slots;
    int32_t *on_host[2], *on_disk[2]; /* snapshots, and pages */
} holders;

static void audit_pool(const block_pool *p, const int32_t *n_holders)
{
    int32_t n_free = 0, n_in_ring = 0;
    for (int32_t id = 0; id < p->size; id++) {
        INVARIANT(p->items[id].n_holders == n_holders[id]);
        INVARIANT(!p->items[id].has_key || block_pool_find(p, &p->items[id].key) == id);
        n_free += p->items[id].n_holders == 0;
    }
    for (int32_t id = p->items[p->size].later; id != p->size; id = p->items[id].later)
        INVARIANT(p->items[id].n_holders == 0 && ++n_in_ring <= n_free);
    INVARIANT(p->n_free == n_free && n_in_ring == n_free);
}

static void count_slot(holders *expected, int32_t slot)
{
    if (slot != NO_SLOT)
        expected->slots[slot]++;
}

static void count_sequence(const scheduler *s, const sequence *seq, holders *expected)
{
    /* State that awaits a decode server is in a snapshot, or in no slot at all if slots hold no state. */
    bool has_slot = seq->slot < s->cache.slots.size + s->cache.snapshots.device.size;
    INVARIANT(seq->slot < s->cache.slots.size || (seq->is_waiting_for_remote_kv && !seq->has_remote_prefill));
    INVARIANT((!has_slot || expected->slots[seq->slot] == 0) && seq->n_pages >= pages_for(seq->n_computed));
    count_slot(expected, has_slot ? seq->slot : NO_SLOT);
    count_slot(expected, seq->output_snapshot);
    for (int32_t i = 0; i < seq->n_pages; i++) {
        const block_pool_item *page = &s->cache.pages.device.items[seq->pages[i]];
        expected->pages[seq->pages[i]]++;
        /* A page that it may still write is its own. A full one may be shared by a fork before it is
         * published. */
        INVARIANT(!page->has_key || i < seq->n_computed / PAGE_TOKENS);
        INVARIANT(seq->is_loading || prefix_cache_has_loaded(&s->cache, page->filled_by));
        INVARIANT(i < seq->n_computed / PAGE_TOKENS || (!page->has_key && page->n_holders == 1));
    }
}

static void count_queue(const scheduler *s, const sequence_queue *queue, holders *expected)
{
    int32_t length = 0;
    for (const sequence *seq = queue->first; seq; seq = seq->next, length++) {
        INVARIANT(seq->is_waiting_for_remote_kv == (queue == &s->remote_kv_wait) &&
                  (seq->slot == NO_SLOT) == (queue == &s->waiting));
        if (queue == &s->waiting)
            INVARIANT(seq->n_pages == 0 && seq->output_snapshot == NO_SLOT);
        else
            count_sequence(s, seq, expected);
    }
    INVARIANT(length == queue->length);
}

static void count_transfer(const tier_transfer *t, holders *expected)
{
    for (const transfer_block *b = t->blocks; b < t->blocks + t->n_blocks; b++) {
        expected->on_host[b->is_page][b->host]++;
        if (t->route == HOST_TO_DISK || t->route == DISK_TO_HOST)
            expected->on_disk[b->is_page][b->other]++;
        else
            (b->is_page ? expected->pages : expected->slots)[b->other]++;
    }
}

static void count_step(const scheduler_output *step, holders *expected)
{
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        count_slot(expected, item->inner_snapshot);
        count_slot(expected, item->end_snapshot);
    }
}

/* A sequence that decodes in a step is in no later one, and keeps its slot unless it is preempted. */
static void count_pipeline(const scheduler *s, holders *expected)
{
    INVARIANT(s->n_steps - s->n_completed_steps < (uint64_t)s->n_stages);
    for (uint64_t number = s->n_completed_steps; number < s->n_steps; number++) {
        const scheduler_output *step = &s->steps[number % (uint64_t)s->n_kept_steps];
        count_step(step, expected);
        for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++)
            INVARIANT(!item->seq || ((item->kind == SEQ_PREFILL || item->seq->latest_step == number + 1) &&
                                     (item->seq->slot == item->slot || item->seq->slot == NO_SLOT)));
    }
}

static int32_t *no_holders(int32_t n_blocks)
{
    return xcalloc((size_t)n_blocks, sizeof(int32_t));
}

void audit_scheduler(const scheduler *s, const scheduler_output *in_flight)
{
    const prefix_cache *c = &s->cache;
    const cache_tiers *tiers[] = {&c->snapshots, &c->pages};
    const block_pool *snapshots = &c->snapshots.device;
    holders expected = {.pages = no_holders(c->pages.device.size),
                        .slots = no_holders(c->slots.size + snapshots->size),
                        .on_host = {no_holders(tiers[0]->host.size), no_holders(tiers[1]->host.size)},
                        .on_disk = {no_holders(tiers[0]->disk.size), no_holders(tiers[1]->disk.size)}};
    count_queue(s, &s->running, &expected);
    count_queue(s, &s->remote_kv_wait, &expected);
    count_queue(s, &s->waiting, &expected);
    if (s->n_stages > 1)
        count_pipeline(s, &expected);
    else if (in_flight)
        count_step(in_flight, &expected);
    for (const pending_transfer *p = c->transfers; p; p = p->next)
        count_transfer(p->transfer, &expected);

    audit_pool(&c->slots, expected.slots);
    audit_pool(&c->pages.device, expected.pages);
    audit_pool(snapshots, expected.slots + c->slots.size);
    INVARIANT(c->n_provisional >= 0 && c->n_provisional <= snapshots->size - snapshots->n_free);
    for (size_t i = 0; i < COUNT_OF(tiers); i++) {
        audit_pool(&tiers[i]->host, expected.on_host[i]);
        audit_pool(&tiers[i]->disk, expected.on_disk[i]);
        free(expected.on_host[i]);
        free(expected.on_disk[i]);
    }
    free(expected.pages);
    free(expected.slots);
}

/* ---- Events ---- */

static block_hash *find_key(const buffer *keys, const block_hash *key)
{
    for (size_t i = 0; i < keys->length / sizeof *key; i++)
        if (block_hash_equal((block_hash *)keys->data + i, key))
            return (block_hash *)keys->data + i;
    return NULL;
}

/* A router derives a page's key from its contents and from its parent, which it must know already. */
static void audit_contents(const cache_event *event, const buffer *pages_on_device)
{
    const page_contents *page = event->contents;
    INVARIANT(page && (!page->has_parent || find_key(pages_on_device, &page->parent)));
    block_hash before = page->has_parent ? page->parent : block_hash_of_salt(buffer_span(&page->salt));
    block_hash key = block_hash_extend(&before, page->tokens, page->n_tokens);
    INVARIANT(block_hash_equal(&key, &event->key));
}

static void apply_event(const cache_event *event, cache_mirror *mirror)
{
    buffer *keys = &mirror->keys[event->is_page][event->tier];
    block_hash *known = find_key(keys, &event->key);
    INVARIANT(event->kind == (known ? CACHE_REMOVED : CACHE_STORED));
    if (known) {
        *known = ((block_hash *)keys->data)[keys->length / sizeof *known - 1];
        buffer_truncate(keys, keys->length - sizeof *known);
        return;
    }
    if (event->is_page && event->tier == TIER_DEVICE)
        audit_contents(event, keys);
    buffer_append(keys, &event->key, sizeof event->key);
}

static void audit_mirrored_pool(const block_pool *p, const buffer *keys)
{
    size_t n_keys = 0;
    for (const block_pool_item *item = p->items; item < p->items + p->size; item++) {
        INVARIANT(!item->has_key || find_key(keys, &item->key));
        n_keys += item->has_key;
    }
    INVARIANT(n_keys == keys->length / sizeof(block_hash));
}

void audit_cache_events(prefix_cache *c, cache_mirror *mirror)
{
    for (size_t i = 0; i < cache_events_count(&c->events); i++)
        apply_event(cache_events_at(&c->events, i), mirror);
    cache_events_truncate(&c->events, 0);
    const cache_tiers *tiers[] = {&c->snapshots, &c->pages};
    for (size_t i = 0; i < COUNT_OF(tiers); i++) {
        audit_mirrored_pool(&tiers[i]->device, &mirror->keys[i][TIER_DEVICE]);
        audit_mirrored_pool(&tiers[i]->host, &mirror->keys[i][TIER_HOST]);
        audit_mirrored_pool(&tiers[i]->disk, &mirror->keys[i][TIER_DISK]);
    }
}

void cache_mirror_free(cache_mirror *mirror)
{
    for (size_t i = 0; i < COUNT_OF(mirror->keys); i++)
        for (int tier = 0; tier < N_CACHE_TIERS; tier++)
            buffer_free(&mirror->keys[i][tier]);
}
