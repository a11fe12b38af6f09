/* Routes a request to a data-parallel replica: the one that is likely to have its prefix cached, unless that
 * one is much busier than another. */
#pragma once

#include "cluster/cluster.h"
#include "engine/scheduler/sequence.h"

enum { REMEMBERED_PREFIXES = 1 << 17 };

/* A hash table from prefixes to the replica that last got them. It starts zeroed. A collision overwrites the
 * older entry, and the table knows nothing of what the caches have evicted. */
typedef struct {
    struct {
        uint32_t tag;
        int32_t replica; /* counted from 1 */
    } prefixes[REMEMBERED_PREFIXES];
    int32_t latest[MAX_RANKS]; /* the last choice among the replicas that start at each index */
} prefix_affinity;

/* Chooses among the n_replicas replicas that start at `first`. `loads` are every replica's unfinished
 * requests. */
int32_t dp_router_choose(prefix_affinity *memory, const sequence *seq, const int32_t *loads, int32_t first,
                         int32_t n_replicas);
