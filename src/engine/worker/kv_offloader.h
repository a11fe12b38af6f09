/* The offloader carries out the prefix cache's transfers between tiers on one rank, on threads of its own,
 * and reports each one's end to the leader. One thread copies between the device and the host, one reads the
 * disk and one writes it. Each takes its transfers in order. */
#pragma once

#include "cluster/cluster.h"
#include "state/disk_cache.h"
#include "state/host_cache.h"

typedef struct kv_offloader kv_offloader;

/* Takes over `host`, even if it fails. Borrows `ranks`, and `disk`, which may be null. */
kv_offloader *kv_offloader_start(host_cache *host, disk_cache *disk, cluster *ranks, int32_t dp_rank,
                                 error *err);
/* Finishes the transfers that it has been given. Accepts null. */
void kv_offloader_close(kv_offloader *offloader);

/* Appends what disk_cache_list() does. */
void kv_offloader_list_disk(const kv_offloader *offloader, buffer *blocks);

/* Copies and queues a transfer. One that involves the device starts after `ready`, which it takes over. For
 * any other, `ready` is null. */
void kv_offloader_submit(kv_offloader *offloader, const tier_transfer *transfer, device_event *ready);
/* What the threads do with each: runs it to its end, and reports that. */
void kv_offloader_run(kv_offloader *offloader, const tier_transfer *transfer, device_event *ready);
