#include "state/block_pool.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static void ring_insert(block_pool *p, int32_t id, int32_t earlier)
{
    block_pool_item *item = &p->items[id];
    item->earlier = earlier;
    item->later = p->items[earlier].later;
    p->items[item->earlier].later = p->items[item->later].earlier = id;
    p->n_free++;
}

static void ring_remove(block_pool *p, int32_t id)
{
    const block_pool_item *item = &p->items[id];
    p->items[item->earlier].later = item->later;
    p->items[item->later].earlier = item->earlier;
    p->n_free--;
}

void block_pool_init(block_pool *p, int32_t size)
{
    *p = (block_pool){
        .size = size,
        .items = xcalloc((size_t)size + 1, sizeof *p->items),
        .buckets = xcalloc((size_t)size + 1, sizeof *p->buckets),
    };
    p->items[size].earlier = p->items[size].later = size;
    for (int32_t id = size - 1; id >= 0; id--)
        ring_insert(p, id, size);
    for (int64_t i = 0; i <= size; i++)
        p->buckets[i] = NO_ITEM;
}

void block_pool_destroy(block_pool *p)
{
    free(p->items);
    free(p->buckets);
}

int32_t block_pool_take(block_pool *p)
{
    INVARIANT(p->n_free > 0);
    int32_t id = p->items[p->size].later;
    block_pool_hold(p, id);
    block_pool_withdraw(p, id);
    return id;
}

void block_pool_hold(block_pool *p, int32_t id)
{
    if (p->items[id].n_holders++ == 0)
        ring_remove(p, id);
}

void block_pool_release(block_pool *p, int32_t id)
{
    INVARIANT(id >= 0 && id < p->size && p->items[id].n_holders > 0);
    if (--p->items[id].n_holders == 0)
        ring_insert(p, id, p->items[id].has_key ? p->items[p->size].earlier : p->size);
}

/* The link that leads to the key's item, or the NO_ITEM that ends its bucket. */
static int32_t *link_to(const block_pool *p, const block_hash *key)
{
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    int32_t *link = &p->buckets[hash % ((uint64_t)p->size + 1)];
    while (*link != NO_ITEM && memcmp(&p->items[*link].key, key, sizeof *key) != 0)
        link = &p->items[*link].next_in_bucket;
    return link;
}

static void log_event(const block_pool *p, cache_event_kind kind, const block_hash *key)
{
    cache_event event = {.kind = kind, .tier = p->events.tier, .is_page = p->events.is_page, .key = *key};
    if (p->events.log)
        buffer_append(p->events.log, &event, sizeof event);
}

void block_pool_publish(block_pool *p, int32_t id, const block_hash *key)
{
    block_pool_item *item = &p->items[id];
    int32_t *link = link_to(p, key);
    INVARIANT(item->n_holders > 0 && !item->has_key && *link == NO_ITEM);
    item->has_key = true;
    item->key = *key;
    item->next_in_bucket = NO_ITEM;
    *link = id;
    log_event(p, CACHE_STORED, key);
}

void block_pool_withdraw(block_pool *p, int32_t id)
{
    block_pool_item *item = &p->items[id];
    INVARIANT(item->n_holders > 0);
    if (!item->has_key)
        return;
    *link_to(p, &item->key) = item->next_in_bucket;
    item->has_key = false;
    log_event(p, CACHE_REMOVED, &item->key);
}

void block_pool_withdraw_all(block_pool *p)
{
    for (int32_t id = p->size - 1; id >= 0; id--) {
        block_pool_hold(p, id);
        block_pool_withdraw(p, id);
        block_pool_release(p, id);
    }
}

int32_t block_pool_find(const block_pool *p, const block_hash *key)
{
    return *link_to(p, key);
}

int32_t block_pool_find_and_hold(block_pool *p, const block_hash *key)
{
    int32_t id = block_pool_find(p, key);
    if (id != NO_ITEM)
        block_pool_hold(p, id);
    return id;
}
