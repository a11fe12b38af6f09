/* One rank's part of the prefix cache's disk tier. It outlasts the process, even one that is killed.
 *
 * Pages and snapshots each have a data file of equal blocks, and an index file with a record for each block.
 * A record says which store and key the block belongs to, and has a checksum of it. Nothing is trusted that
 * does not match its record, so no write needs to be ordered or synced: a torn one is a cache miss. */
#pragma once

#include "base/error.h"
#include "state/tier_transfer.h"

typedef struct {
    const char *folder; /* the files are in its subfolder glim-kv-cache */
    int32_t rank;
    /* A hash of all that decides a block's bytes besides its key. Blocks of another store are ignored, and in
     * time overwritten. */
    block_hash store_id;
    int64_t page_bytes, snapshot_bytes;
    int32_t n_pages, n_snapshots;
} disk_cache_options;

typedef struct disk_cache disk_cache;

/* Creates what is missing, for the user alone, and cuts off what exceeds the sizes. Fails if another process
 * has the rank's files open. */
disk_cache *disk_cache_open(const disk_cache_options *options, error *err);
/* Accepts null. */
void disk_cache_close(disk_cache *disk);

/* Appends a transfer_block for each block of this store, from the least recently written on. */
void disk_cache_list(const disk_cache *disk, buffer *blocks);

/* Any threads may call these at once, for different blocks. */
bool disk_cache_write(disk_cache *disk, const transfer_block *block, const void *data, error *err);
/* Reads the blocks in parallel, and fails unless all of them are sound. */
bool disk_cache_read(const disk_cache *disk, const transfer_block *blocks, void *const *destinations,
                     size_t n_blocks, error *err);
/* Empties the files. No block may be read or written meanwhile. */
bool disk_cache_erase(disk_cache *disk, error *err);
