/* Connects the ranks of other hosts to the leader, at --master-addr. Each side proves to the other that it
 * knows GLIM_CLUSTER_KEY before anything else that it says is believed. The leader listens only until all
 * ranks have joined. */
#pragma once

#include "cluster/cluster.h"

typedef struct {
    const char *address;
    int32_t port;
    int32_t n_ranks, n_on_host;
} rendezvous_point;

/* Fails if other machines could reach the address and there is no key, or if the address is a host name that
 * resolves to loopback, where they could not. */
bool rendezvous_check_address(const char *address, error *err);

/* The leader's side. `channels` already has those of its own host's ranks, and gets the others'. */
bool rendezvous_host(const rendezvous_point *point, rank_channels *channels, error *err);
/* Any other rank's side, which returns once all have joined. A rank on the leader's host has its channels
 * already, and only waits. */
bool rendezvous_join(const rendezvous_point *point, int32_t rank, rank_channels *channels, error *err);
