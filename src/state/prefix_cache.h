/* The prefix cache knows which pages and snapshots hold known prefixes, in three tiers: the device, host
 * memory and the disk. It makes no device call. It lists the copies that must run before the next step, and
 * the transfers between tiers, which run beside the steps.
 *
 * A snapshot is a spare slot that keeps a sequence's recurrent state as it was at the end of a page, under
 * that page's key. A model with recurrent state can resume only where there are both the pages and a
 * snapshot.
 *
 * What is published is never written again. It is copied to the lower tiers at once, so that evicting it
 * later costs nothing. A transfer holds the blocks at both of its ends until it has finished. */
#pragma once

#include "state/block_pool.h"
#include "state/copy.h"
#include "state/tier_transfer.h"

typedef struct {
    int32_t n_pages, n_slots;
    int32_t n_snapshots; /* the slots after those; 0 if slots hold no state, or if nothing is published */
    int32_t n_host_pages, n_host_snapshots;
    int32_t n_disk_pages, n_disk_snapshots;
} cache_sizes;

typedef struct {
    block_pool device, host, disk;
    bool is_paged;
    int32_t first_id; /* in the device's memory, of the device pool's block 0 */
    int32_t n_going_to_host, n_going_to_disk;
} cache_tiers;

/* A transfer that has been listed, and has not finished on every rank. */
typedef struct pending_transfer {
    struct pending_transfer *next;
    bool is_started, has_failed;
    int32_t n_reports; /* from ranks */
    int32_t capacity;  /* in blocks */
    tier_transfer *transfer;
} pending_transfer;

typedef struct {
    cache_tiers pages, snapshots;
    block_pool slots;     /* of running sequences */
    bool *is_provisional; /* [n_snapshots] */
    int32_t n_provisional;
    state_copy *copies; /* enough for one step; whoever runs them zeroes n_copies */
    int32_t n_copies;

    pending_transfer *transfers; /* by rising id */
    uint64_t n_transfers;
    /* Transfers between the device and the host finish in order. This is the id of the latest that has. */
    uint64_t finished_device_transfer;
    uint64_t n_host_hits, n_disk_hits; /* pages that were loaded from each */

    buffer events; /* see prefix_cache_log_events(); whoever reads them truncates the log */
} prefix_cache;

void prefix_cache_init(prefix_cache *c, cache_sizes sizes);
/* Accepts a zeroed cache. */
void prefix_cache_destroy(prefix_cache *c);

void prefix_cache_list_copy(prefix_cache *c, state_copy copy);

/* From now on, each change of the contents is appended to c->events, and the cache must not move. Whoever
 * publishes a page on the device, or resumes from one in host memory, adds its page_contents. */
void prefix_cache_log_events(prefix_cache *c);

/* Whether no page or snapshot is held, and no transfer is under way. */
bool prefix_cache_is_unused(const prefix_cache *c);
/* Forgets what the device and host memory hold, and perhaps what the disk holds. The cache must be unused. */
void prefix_cache_clear(prefix_cache *c, bool includes_disk);

/* ---- Reading. keys[i] names the prefix that ends with page i. ---- */

typedef struct {
    int32_t n_cached;    /* leading pages that are on the device or the host */
    int32_t n_usable;    /* of those, as many as a sequence can resume after */
    int32_t n_held;      /* of those, the ones that take no free page */
    int32_t n_with_disk; /* what n_usable would be after prefix_cache_load_from_disk() */
} cache_match;

cache_match prefix_cache_look_up(const prefix_cache *c, const block_hash *keys, int32_t n_keys);
/* The same for a sequence whose slot's state comes from elsewhere. It needs no snapshot, and reads no disk.
 */
cache_match prefix_cache_look_up_pages(const prefix_cache *c, const block_hash *keys, int32_t n_keys);
/* Holds a match's usable pages and lists them, and restores the slot unless that is NO_SLOT. Enough pages
 * must be free. Returns what to give prefix_cache_has_loaded(), which must be true before the pages and the
 * slot are used. */
uint64_t prefix_cache_resume(prefix_cache *c, const block_hash *keys, int32_t n_usable, int32_t *pages,
                             int32_t slot);

static inline bool prefix_cache_has_loaded(const prefix_cache *c, uint64_t transfer)
{
    return transfer <= c->finished_device_transfer;
}

/* ---- Writing ----
 *
 * Publish only what has been queued in the device's stream. If the key is already there, the caller's block
 * is released, and it holds the one that is returned instead. */

int32_t prefix_cache_publish_page(prefix_cache *c, int32_t page, const block_hash *key);

/* The number of a slot, or NO_SLOT if none can be spared. A provisional snapshot is one that a later one will
 * probably replace. They may fill only half of the pool, since their sequences hold them. */
int32_t prefix_cache_take_snapshot(prefix_cache *c, bool is_provisional);
int32_t prefix_cache_publish_snapshot(prefix_cache *c, int32_t snapshot, const block_hash *key);
/* A provisional snapshot is dropped, unless one of its holders has wanted it kept. */
void prefix_cache_release_snapshot(prefix_cache *c, int32_t snapshot, bool wants_it_kept);

/* ---- The lower tiers (prefix_cache_tiers.c) ---- */

/* Marks these published blocks as just used in the lower tiers, and copies down those that are missing there.
 */
void prefix_cache_back_up(prefix_cache *c, cache_tiers *tiers, const block_hash *keys, int32_t n_keys);
/* Lists the transfer of one block from the host, where the caller holds it, to the device. The transfer takes
 * over that hold. `to` is a page, or for a snapshot a running sequence's slot. Returns the transfer's id. */
uint64_t prefix_cache_load_from_host(prefix_cache *c, cache_tiers *tiers, int32_t on_host, int32_t to);
/* Starts bringing a match's pages and snapshot into host memory, as far as there is room. */
void prefix_cache_load_from_disk(prefix_cache *c, const block_hash *keys, int32_t n_with_disk);
/* The id of the transfer that is reading the disk, or 0. Start the next only once it has finished. */
uint64_t prefix_cache_disk_read(const prefix_cache *c);
/* Lists a transfer that empties the disk's files. Clear the cache, disk included, once it has finished. */
void prefix_cache_erase_disk(prefix_cache *c);
/* Tells the cache at start-up what the disk holds, from the least recently written on. */
void prefix_cache_restore_disk(prefix_cache *c, const transfer_block *blocks, size_t n_blocks);

/* The next transfer to send to the ranks, or null. Each is returned once. */
const tier_transfer *prefix_cache_start_transfer(prefix_cache *c);
/* Takes one rank's report. The transfer has finished once all n_ranks have sent theirs. */
void prefix_cache_report_transfer(prefix_cache *c, uint64_t id, bool has_failed, int32_t n_ranks);
/* The device's pages, or the slots, that nobody holds but a transfer, and that will therefore soon be free.
 */
int32_t prefix_cache_count_draining(const prefix_cache *c, bool pages);
