#include "audit.h"

#include <stdlib.h>

/* How many holders each item should have. Slots are followed by snapshots. */
typedef struct {
    int32_t *pages, *slots;
} holders;

/* `n_holders` is null where nobody should hold anything. */
static void audit_pool(const pool *p, const int32_t *n_holders)
{
    int32_t n_free = 0, n_in_ring = 0;
    for (int32_t id = 0; id < p->size; id++) {
        INVARIANT(p->items[id].n_holders == (n_holders ? n_holders[id] : 0));
        INVARIANT(!p->items[id].has_key || pool_find(p, &p->items[id].key) == id);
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
    INVARIANT(expected->slots[seq->slot] == 0 && seq->n_pages >= pages_for(seq->n_computed));
    count_slot(expected, seq->slot);
    count_slot(expected, seq->turn_snapshot);
    for (int32_t i = 0; i < seq->n_pages; i++) {
        const pool_item *page = &s->cache.pages.device.items[seq->pages[i]];
        expected->pages[seq->pages[i]]++;
        /* What it may still write is its own. */
        INVARIANT(i < seq->n_published ? page->has_key : !page->has_key && page->n_holders == 1);
    }
}

static void count_queue(const scheduler *s, const sequence_queue *queue, holders *expected)
{
    int32_t length = 0;
    for (const sequence *seq = queue->first; seq; seq = seq->next, length++) {
        INVARIANT(seq->is_parked == (queue == &s->parked) &&
                  (seq->slot == NO_SLOT) == (queue == &s->waiting));
        if (queue == &s->waiting)
            INVARIANT(seq->n_pages == 0 && seq->turn_snapshot == NO_SLOT);
        else
            count_sequence(s, seq, expected);
    }
    INVARIANT(length == queue->length);
}

void audit_scheduler(const scheduler *s, const step *in_flight)
{
    const pool *pages = &s->cache.pages.device, *snapshots = &s->cache.snapshots.device;
    holders expected = {xcalloc((size_t)pages->size, sizeof(int32_t)),
                        xcalloc((size_t)s->slots.size + (size_t)snapshots->size, sizeof(int32_t))};
    count_queue(s, &s->running, &expected);
    count_queue(s, &s->parked, &expected);
    count_queue(s, &s->waiting, &expected);
    for (int32_t i = 0; in_flight && i < in_flight->n_items; i++) {
        count_slot(&expected, in_flight->items[i].inner_snapshot);
        count_slot(&expected, in_flight->items[i].end_snapshot);
    }
    audit_pool(&s->slots, expected.slots);
    audit_pool(pages, expected.pages);
    audit_pool(snapshots, expected.slots + s->slots.size);
    audit_pool(&s->cache.pages.host, NULL);
    audit_pool(&s->cache.snapshots.host, NULL);
    INVARIANT(s->cache.n_provisional >= 0 && s->cache.n_provisional <= snapshots->size - snapshots->n_free);
    free(expected.pages);
    free(expected.slots);
}
