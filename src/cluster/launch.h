/* Starts this host's ranks, gives each its GPU, and connects them all to the leader. */
#pragma once

#include "cluster/cluster.h"
#include "model/config.h"

/* Counts of 0 mean 1. Ranks are dealt to hosts in equal runs. */
typedef struct {
    int32_t group_size, n_groups;
    bool spreads_experts, disables_one_shot;
    int32_t n_hosts, host;
    bool is_headless;
    const char *leader_address;
    int32_t leader_port;
    const char *devices; /* "0,0,1,1": which visible GPU each of this host's ranks takes; null for one each */
} cluster_options;

/* Where a rank finds itself. Zeroed, it is the only one. */
typedef struct {
    cluster *ranks; /* null for a share that runs without the others */
    rank_place place;
    bool may_use_one_shot;
    int32_t n_on_host, n_on_device; /* ranks that share those memories; 0 counts as 1 */
} rank_site;

bool cluster_check_options(const cluster_options *options, error *err);
/* The first rank's, with no cluster. */
rank_site cluster_imagine(const cluster_options *options);

/* Forks, and returns in each of this host's ranks. So it must precede any other thread and any use of a GPU.
 * The forked ranks end with the calling thread. On failure only the caller returns. */
bool cluster_launch(const cluster_options *options, rank_site *site, error *err);
/* Closes the cluster, and waits for any ranks that this process has forked. */
void cluster_disband(rank_site *site);
