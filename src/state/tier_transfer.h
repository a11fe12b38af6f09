/* A transfer of pages and snapshots between two tiers of the prefix cache. The leader's prefix cache decides
 * on it, and each rank's kv_offloader carries it out beside the steps. */
#pragma once

#include "state/block_hash.h"

typedef enum {
    DEVICE_TO_HOST,
    HOST_TO_DEVICE,
    HOST_TO_DISK,
    DISK_TO_HOST,
    ERASE_DISK, /* has no blocks */
    N_TRANSFER_ROUTES
} transfer_route;

typedef struct {
    bool is_page;  /* or else a snapshot */
    int32_t host;  /* its number in host memory */
    int32_t other; /* its page or slot on the device, or its place on the disk */
    block_hash key;
} transfer_block;

typedef struct {
    uint64_t id; /* rising, from 1 */
    transfer_route route;
    int32_t n_blocks;
    transfer_block blocks[];
} tier_transfer;

static inline size_t tier_transfer_bytes(int32_t n_blocks)
{
    return sizeof(tier_transfer) + (size_t)n_blocks * sizeof(transfer_block);
}
