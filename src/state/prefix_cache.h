/* The pages and snapshots that hold known prefixes, on the device and in host memory. It makes no device
 * call, but lists the copies that must run, in order, before the next step.
 *
 * A snapshot is a spare slot that keeps a sequence's slot as it was at the end of a page, under that page's
 * key. A model with state in its slots can only resume where it has both the pages and a snapshot.
 * What is published is never written again. What the device evicts moves to the host, if that has a tier. */
#pragma once

#include "state/copy.h"
#include "state/pool.h"

typedef struct {
    int32_t n_pages, n_slots;
    int32_t n_snapshots; /* the slots after those; 0 if slots hold no state, or if nothing is published */
    int32_t n_host_pages, n_host_snapshots;
} cache_sizes;

typedef struct {
    pool device, host;
    bool is_paged;
    int32_t first_id; /* in the device's memory, of the pool's item 0 */
} cache_tiers;

typedef struct {
    cache_tiers pages, snapshots;
    bool *is_provisional; /* [n_snapshots] */
    int32_t n_provisional;
    state_copy *copies; /* enough for one step; whoever runs them zeroes n_copies */
    int32_t n_copies;
} prefix_cache;

void cache_init(prefix_cache *c, cache_sizes sizes);
/* Accepts a zeroed cache. */
void cache_destroy(prefix_cache *c);

/* ---- Reading. keys[i] names the prefix that ends with page i. ---- */

typedef struct {
    int32_t n_known;  /* leading pages that are cached */
    int32_t n_usable; /* of those, as many as a sequence can resume after */
    int32_t n_held;   /* of those, the ones that take no free page */
} cache_match;

cache_match cache_look_up(const prefix_cache *c, const prefix_key *keys, int32_t n_keys);
/* Holds a match's usable pages and lists them, and restores the slot. Enough pages must be free. */
void cache_resume(prefix_cache *c, const prefix_key *keys, int32_t n_usable, int32_t *pages, int32_t slot);

/* ---- Writing ----
 *
 * Publish only what the device has finished. If the key is already there, the caller's item is released,
 * and it holds the one that is returned instead. */

/* One must be free. */
int32_t cache_take_page(prefix_cache *c);
int32_t cache_publish_page(prefix_cache *c, int32_t page, const prefix_key *key);
void cache_release_page(prefix_cache *c, int32_t page);

/* The number of a slot, or NO_SLOT if none can be spared. A provisional snapshot is one that a later one
 * will probably replace. They may fill only half of the pool, since their sequences hold them. */
int32_t cache_take_snapshot(prefix_cache *c, bool is_provisional);
int32_t cache_publish_snapshot(prefix_cache *c, int32_t snapshot, const prefix_key *key);
/* A provisional snapshot is dropped, unless one of its holders has wanted it kept. */
void cache_release_snapshot(prefix_cache *c, int32_t snapshot, bool wants_it_kept);
