/* The state that cluster.c, heartbeat.c, mailbox.c and messages.c share. */
#pragma once

#include "cluster/cluster.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct mailbox mailbox;

struct cluster {
    int32_t rank, n_ranks;
    rank_channels *channels;       /* indexed by peer */
    int32_t first_peer, end_peer;  /* the ranks that this one has sockets to */
    mailbox *mailboxes[MAX_RANKS]; /* indexed by peer; null where there is none */
    pthread_t heartbeat_thread;
    atomic_bool is_closing;

    /* Guards the members below. It is also held to send on a heartbeat channel, and while a callback runs. */
    pthread_mutex_t lock;
    double deadline;
    const char *deadline_cause;
    void (*failure_hook)(void *user);
    void (*transfer_listener)(void *user, const transfer_result *result);
    void *failure_hook_user, *transfer_listener_user;

    /* The thread that sets is_failing writes `failure`, and then sets has_failed. */
    atomic_bool is_failing, has_failed;
    error failure;
};

/* These are for a cluster of several ranks. On the leader, stopping waits until every follower has stopped.
 */
void heartbeat_start(cluster *c);
void heartbeat_stop(cluster *c);
