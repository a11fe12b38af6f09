/* Reference counts for blocks, which are the pages or the slots of one memory. A pool deals in their numbers
 * and never touches their contents.
 *
 * A block that nobody holds is free. One that was published under a key can be found and held again, even
 * while it is free, until it is evicted. Free blocks without a key are taken first, and then the least
 * recently held. */
#pragma once

#include "state/cache_events.h"

enum { NO_ITEM = -1 };

typedef struct {
    int32_t n_holders;
    int32_t earlier, later; /* in the ring of free blocks */
    int32_t next_in_bucket;
    bool has_key;
    block_hash key;
    uint64_t filled_by; /* the latest tier transfer that wrote it, or 0; the prefix cache keeps this */
} block_pool_item;

typedef struct {
    int32_t size, n_free;
    block_pool_item *items; /* [size + 1]: the last is where the ring starts and ends */
    int32_t *buckets;       /* [size + 1] */
    /* If `log` is not null, each key that is published or erased is appended to it as a cache_event. */
    struct {
        buffer *log;
        cache_tier tier;
        bool is_page;
    } events;
} block_pool;

/* The blocks are numbered from 0 to size - 1, and all are free. */
void block_pool_init(block_pool *p, int32_t size);
void block_pool_destroy(block_pool *p);

/* A block must be free. The caller becomes its only holder, and it has no key. */
int32_t block_pool_take(block_pool *p);
void block_pool_hold(block_pool *p, int32_t id);
void block_pool_release(block_pool *p, int32_t id);

/* The block must be held and have no key, and no other may have this one. */
void block_pool_publish(block_pool *p, int32_t id, const block_hash *key);
/* Erases the key of a block that is held, if it has one. */
void block_pool_withdraw(block_pool *p, int32_t id);
/* Erases every key. */
void block_pool_withdraw_all(block_pool *p);
/* These two return the block with that key, or NO_ITEM. */
int32_t block_pool_find(const block_pool *p, const block_hash *key);
int32_t block_pool_find_and_hold(block_pool *p, const block_hash *key);
