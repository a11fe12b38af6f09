#include "state/pool.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static void ring_insert(pool *p, int32_t id, int32_t earlier)
{
    pool_item *item = &p->items[id];
    item->earlier = earlier;
    item->later = p->items[earlier].later;
    p->items[item->earlier].later = p->items[item->later].earlier = id;
    p->n_free++;
}

static void ring_remove(pool *p, int32_t id)
{
    const pool_item *item = &p->items[id];
    p->items[item->earlier].later = item->later;
    p->items[item->later].earlier = item->earlier;
    p->n_free--;
}

void pool_init(pool *p, int32_t size)
{
    *p = (pool){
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

void pool_destroy(pool *p)
{
    free(p->items);
    free(p->buckets);
}

static int32_t next_to_take(const pool *p)
{
    INVARIANT(p->n_free > 0);
    return p->items[p->size].later;
}

const prefix_key *pool_next_eviction(const pool *p)
{
    const pool_item *item = &p->items[next_to_take(p)];
    return item->has_key ? &item->key : NULL;
}

int32_t pool_take(pool *p)
{
    int32_t id = next_to_take(p);
    pool_hold(p, id);
    pool_withdraw(p, id);
    return id;
}

void pool_hold(pool *p, int32_t id)
{
    if (p->items[id].n_holders++ == 0)
        ring_remove(p, id);
}

void pool_release(pool *p, int32_t id)
{
    INVARIANT(id >= 0 && id < p->size && p->items[id].n_holders > 0);
    if (--p->items[id].n_holders == 0)
        ring_insert(p, id, p->items[id].has_key ? p->items[p->size].earlier : p->size);
}

/* The link that leads to the key's item, or the NO_ITEM that ends its bucket. */
static int32_t *link_to(const pool *p, const prefix_key *key)
{
    uint64_t hash;
    memcpy(&hash, key->bytes, sizeof hash);
    int32_t *link = &p->buckets[hash % ((uint64_t)p->size + 1)];
    while (*link != NO_ITEM && memcmp(&p->items[*link].key, key, sizeof *key) != 0)
        link = &p->items[*link].next_in_bucket;
    return link;
}

void pool_publish(pool *p, int32_t id, const prefix_key *key)
{
    pool_item *item = &p->items[id];
    int32_t *link = link_to(p, key);
    INVARIANT(item->n_holders > 0 && !item->has_key && *link == NO_ITEM);
    item->has_key = true;
    item->key = *key;
    item->next_in_bucket = NO_ITEM;
    *link = id;
}

void pool_withdraw(pool *p, int32_t id)
{
    pool_item *item = &p->items[id];
    INVARIANT(item->n_holders > 0);
    if (item->has_key)
        *link_to(p, &item->key) = item->next_in_bucket;
    item->has_key = false;
}

int32_t pool_find(const pool *p, const prefix_key *key)
{
    return *link_to(p, key);
}
