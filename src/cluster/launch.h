/* Starts this host's ranks, gives each its GPU, and connects them all to the leader. */
#pragma once

#include "cluster/cluster.h"
#include "model/config/config.h"

/* A count of 0 means 1. Each host gets an equal run of consecutive ranks. */
typedef struct {
    int32_t tp_size, pp_size, dp_size, dcp_size;
    bool expert_parallel, disables_one_shot;
    int32_t overlap_threshold; /* in tokens; 0 leaves it to the links */
    int32_t n_hosts, host;
    bool is_headless;
    const char *leader_address;
    int32_t leader_port;
    const char *devices; /* "0,0,1,1": which visible GPU each of this host's ranks takes; null for one each */
} cluster_options;

/* A rank's position in the cluster. A zeroed context describes a lone rank. */
typedef struct {
    cluster *ranks; /* null when one rank is planned or benchmarked without the others */
    parallel_config place;
    bool may_use_one_shot;
    int32_t overlap_threshold;      /* as in cluster_options */
    int32_t n_on_host, n_on_device; /* ranks that share this host and this GPU; 0 counts as 1 */
    /* If this rank's tensor-parallel group is on one host, the GPU of each of its first ranks, as
     * this process numbers them. Its own is 0. */
    int32_t peer_gpus[MAX_LAMPORT_RANKS];
    bool times_links; /* at start-up, for `glim selftest` */
} rank_context;

int32_t cluster_count_ranks(const cluster_options *options);
bool cluster_check_options(const cluster_options *options, error *err);
/* Checks that the hosts can meet safely at --master-addr. Call it before anything slow, such as a download.
 */
bool cluster_check_address(const cluster_options *options, error *err);
/* The context that rank 0 would have, for planning without starting any rank. */
rank_context cluster_dry_run_context(const cluster_options *options);

/* NCCL lets ranks share a GPU only if it believes that they are on different hosts. This sets the variables
 * that make it so, and must come before NCCL is first used. */
void cluster_allow_shared_gpu(int32_t rank);

/* Forks, and returns in each of this host's ranks, so it must come before any other thread starts and before
 * any use of a GPU. The forked ranks are killed when the calling thread ends. On failure it returns only in
 * the calling process. */
bool cluster_launch(const cluster_options *options, rank_context *context, error *err);
/* Closes the cluster, and waits for any ranks that this process has forked. */
void cluster_shutdown(rank_context *context);
