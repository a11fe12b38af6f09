/* vLLM's --data-parallel-* flags. They are a second way to say which host this is, and they choose the ports
 * on which it serves its replicas. */
#pragma once

#include "cluster/launch.h"
#include "server/endpoint.h"

enum { RANK_NOT_GIVEN = -1 };

typedef struct {
    int32_t size_local;       /* 0 if it is not given */
    int32_t rank, start_rank; /* or RANK_NOT_GIVEN */
    const char *address;
    int32_t rpc_port, supervisor_port;
    bool is_hybrid, is_external, is_multi_port;
} data_parallel_options;

/* The ports on which a host serves HTTP. A headless host has none. */
typedef struct {
    endpoint items[MAX_RANKS + 1];
    int32_t count;
} endpoint_list;

/* Checks the flags, completes `layout` from them, and lists this host's endpoints. `port` is --port.
 * Afterwards every host but the first is headless to the cluster, since only the first runs a server. */
bool data_parallel_resolve(data_parallel_options given, int32_t port, cluster_options *layout,
                           endpoint_list *endpoints, error *err);
