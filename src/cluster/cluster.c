#include "base/sockets.h"
#include "cluster/cluster_private.h"

#include <stdlib.h>
#include <unistd.h>

cluster *cluster_create(int32_t rank, int32_t n_ranks, const rank_channels *channels)
{
    cluster *c = xcalloc(1, sizeof *c);
    c->rank = rank;
    c->n_ranks = n_ranks;
    c->first_peer = rank == LEADER ? 1 : LEADER;
    c->end_peer = rank == LEADER ? n_ranks : LEADER + 1;
    c->channels = xcalloc((size_t)c->end_peer, sizeof *c->channels);
    pthread_mutex_init(&c->lock, NULL);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++) {
        c->channels[peer] = channels[peer];
        /* An idle server sends no commands, so only the heartbeat can tell that a peer has gone. */
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++)
            socket_set_timeout(channels[peer].sockets[kind], 0);
    }
    if (n_ranks > 1)
        heartbeat_start(c);
    return c;
}

void cluster_close(cluster *c)
{
    if (!c)
        return;
    if (c->n_ranks > 1)
        heartbeat_stop(c);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++)
            close(c->channels[peer].sockets[kind]);
    pthread_mutex_destroy(&c->lock);
    free(c->channels);
    free(c);
}

int32_t cluster_rank(const cluster *c)
{
    return c->rank;
}

int32_t cluster_size(const cluster *c)
{
    return c->n_ranks;
}

int cluster_socket(const cluster *c, int32_t rank, channel_kind kind)
{
    return c->channels[c->rank == LEADER ? rank : LEADER].sockets[kind];
}
