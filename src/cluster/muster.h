/* Ranks on other hosts connect to the leader, and prove that they know GLIM_CLUSTER_KEY, before anything else
 * is read from them. The leader listens only until all have come. */
#pragma once

#include "cluster/cluster.h"

typedef struct {
    const char *address;
    int32_t port;
    int32_t n_ranks, n_on_host;
} muster_point;

/* The leader's side. `lines` has those of its own host's ranks, and gets the others'. */
bool muster_ranks(const muster_point *point, rank_lines *lines, error *err);
/* Any other rank's, which on the leader's host has its lines already. Returns once all have come. */
bool muster_report(const muster_point *point, int32_t rank, rank_lines *lines, error *err);
