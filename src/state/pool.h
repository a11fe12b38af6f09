/* Who holds which pages, or which slots. A pool deals in numbers and never touches their memory.
 *
 * An item that nobody holds is free. One that was published under a key can be found and held again, even
 * while it is free, until it is taken: after all the free items that have no key, least recently held first.
 */
#pragma once

#include "state/prefix_key.h"

enum { NO_ITEM = -1 };

typedef struct {
    int32_t n_holders;
    int32_t earlier, later; /* in the ring of free items */
    int32_t next_in_bucket;
    bool has_key;
    prefix_key key;
} pool_item;

typedef struct {
    int32_t size, n_free;
    pool_item *items; /* [size + 1]: the last is where the ring starts and ends */
    int32_t *buckets; /* [size + 1] */
} pool;

/* Of the numbers from 0 to size - 1, all free. */
void pool_init(pool *p, int32_t size);
void pool_destroy(pool *p);

/* One must be free. The key that pool_take() would erase, or null. */
const prefix_key *pool_next_eviction(const pool *p);
/* One must be free. The caller is its only holder, and it has no key. */
int32_t pool_take(pool *p);
void pool_hold(pool *p, int32_t id);
void pool_release(pool *p, int32_t id);

/* The item is held and has no key, and no other has this one. */
void pool_publish(pool *p, int32_t id, const prefix_key *key);
/* Erases the key of an item that is held, if it has one. */
void pool_withdraw(pool *p, int32_t id);
/* Or NO_ITEM. */
int32_t pool_find(const pool *p, const prefix_key *key);
