/* What a rank's kv_source and kv_reader know about the rank. */
#pragma once

#include "cluster/cluster.h"
#include "cluster/kv_transfer/kv_transport_pool.h"

typedef struct {
    cluster *ranks;
    const state_memory *state;
    block_hash model;      /* the model's fingerprint, combined with the layout of its state */
    uint64_t server_id;    /* random, and the same on all ranks of a server */
    int32_t rank, n_ranks; /* within its replica */
    int32_t chunk_bytes;
} local_kv;

/* Copies the page numbers, which local_kv_finish() frees. */
kv_region local_kv_region(const local_kv *local, const kv_transfer *transfer, const int32_t *pages,
                          device_event *ready);
/* Frees what the region owns, and then reports the result to the leader unless it is null. */
void local_kv_finish(const local_kv *local, kv_transport_pool *pool, kv_region *region,
                     const transfer_result *result);

/* Only the first cause is kept. */
void transfer_result_fail(transfer_result *result, const char *cause);
