/* One rank's part of the prefix cache's host tier: pinned host memory, and the copies between it and the
 * device. They run in a stream of their own, so steps do not wait for them.
 *
 * On the device each component of a page lies with the same component of the other pages, whereas on the host
 * a page is contiguous. The `copy_pages` operation gathers pages in a staging buffer, so that each takes one
 * large DMA copy. */
#pragma once

#include "ops/device.h"
#include "state/layout.h"
#include "state/tier_transfer.h"

typedef struct host_cache host_cache;

/* Borrows `state`, which is in the memory of `dev`. */
host_cache *host_cache_create(device *dev, const state_memory *state, int32_t n_pages, int32_t n_snapshots,
                              error *err);
/* Accepts null. */
void host_cache_free(host_cache *host);

/* Where a block is in host memory. */
void *host_cache_block(const host_cache *host, const transfer_block *block);

/* Waits for `ready`, an event of the main stream that it then frees, and runs a transfer to or from the
 * device to its end. One thread at a time may call it. */
bool host_cache_transfer(host_cache *host, const tier_transfer *transfer, device_event *ready, error *err);
