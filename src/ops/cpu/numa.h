/* Placement of offloaded weights on a host with several NUMA nodes.
 *
 * A step uses only a few experts of a layer, so giving each expert to one node would leave most nodes idle.
 * Instead huge pages are interleaved over the nodes, which spreads every expert, and each thread prefers the
 * tasks whose weights lie on its own node. On a host with one node, none of this does anything. */
#pragma once

#include "base/common.h"

enum { MAX_NUMA_NODES = 64, NUMA_PAGE_BYTES = 2 << 20 };

/* The node of each huge page of one allocation. */
typedef struct numa_map {
    struct numa_map *next;
    uintptr_t start, end;
    int32_t n_nodes; /* above every entry of `nodes` */
    uint8_t *nodes;
} numa_map;

/* Interleaves fresh, untouched memory over the nodes on whose CPUs this process may run. A policy that the
 * process was started with, as by numactl, is left in force. */
void numa_interleave(void *memory, size_t n_bytes);

/* Records where the pages lie, once they have all been touched. numa_forget() must follow before they are
 * freed. */
void numa_record(const void *memory, size_t n_bytes);
void numa_forget(const void *memory);

/* Returns the map of the recorded allocation that holds the address. It is null if there is none, or if all
 * of that allocation is on one node. Any thread may call this. */
const numa_map *numa_map_of(const void *address);

static inline int32_t numa_node_of(const numa_map *map, const void *address)
{
    return map->nodes[(uintptr_t)address / NUMA_PAGE_BYTES - map->start / NUMA_PAGE_BYTES];
}

/* The node on which the calling thread is running just now. */
int32_t numa_current_node(void);
