/* Detects a failed rank, and spreads the failure. Each rank has a thread that sends a beat on its heartbeat
 * channels every second. The same channels carry failures and the results of KV transfers, because the
 * command channel may be in the middle of a step. */
#include "base/log.h"
#include "base/sockets.h"
#include "cluster/cluster_private.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_MISSED_BEATS = 15, SECONDS_TO_EXIT = 10 };

typedef enum {
    HEARTBEAT_BEAT,
    HEARTBEAT_TRANSFER_RESULT,
    HEARTBEAT_FAILURE,
    HEARTBEAT_GOODBYE
} heartbeat_kind;

typedef struct {
    int32_t kind;
    transfer_result result; /* a failure uses only its `cause` */
} heartbeat_message;

static void send_to_peers(cluster *c, heartbeat_kind kind, const transfer_result *result)
{
    heartbeat_message message = {.kind = kind};
    if (result)
        message.result = *result;
    pthread_mutex_lock(&c->lock);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        socket_send(c->channels[peer].sockets[CHANNEL_HEARTBEAT], &message, sizeof message);
    pthread_mutex_unlock(&c->lock);
}

/* ---- Failures ---- */

static void end_process(int signal_number)
{
    (void)signal_number;
    _exit(EXIT_FAILURE);
}

/* The alarm ends the process even if a thread is stuck in a collective that will never finish. */
static void spread_failure(cluster *c)
{
    signal(SIGALRM, end_process);
    alarm(SECONDS_TO_EXIT);
    transfer_result failure = {.has_failed = true};
    snprintf(failure.cause, sizeof failure.cause, "%.*s", (int)sizeof failure.cause - 1, c->failure.message);
    send_to_peers(c, HEARTBEAT_FAILURE, &failure);
    if (c->rank != LEADER) {
        log_warning("rank %d stops: %s", c->rank, c->failure.message);
        log_flush();
        _exit(EXIT_FAILURE);
    }
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++)
            shutdown(c->channels[peer].sockets[kind], SHUT_RDWR);
    pthread_mutex_lock(&c->lock);
    if (c->failure_hook)
        c->failure_hook(c->failure_hook_user);
    pthread_mutex_unlock(&c->lock);
}

void cluster_fail(cluster *c, const char *cause)
{
    if (atomic_exchange(&c->is_failing, true)) {
        /* Another thread came first. Wait until it has stored its cause, or on a follower until it exits. */
        while (!c->has_failed || c->rank != LEADER)
            usleep(1000);
        return;
    }
    fail(&c->failure, "%s", cause);
    c->has_failed = true;
    if (c->n_ranks > 1)
        spread_failure(c);
}

void cluster_fail_unless_explained(cluster *c, const char *symptom)
{
    for (int i = 0; i < 1000 && !c->has_failed; i++)
        usleep(1000);
    cluster_fail(c, symptom);
}

bool cluster_is_healthy(cluster *c, error *err)
{
    if (!c->has_failed)
        return true;
    *err = c->failure;
    return false;
}

void cluster_set_deadline(cluster *c, double seconds, const char *cause)
{
    pthread_mutex_lock(&c->lock);
    c->deadline = monotonic_seconds() + seconds;
    c->deadline_cause = cause;
    pthread_mutex_unlock(&c->lock);
}

void cluster_on_failure(cluster *c, void (*hook)(void *user), void *user)
{
    pthread_mutex_lock(&c->lock);
    c->failure_hook = hook;
    c->failure_hook_user = user;
    pthread_mutex_unlock(&c->lock);
}

/* ---- Results of KV transfers ---- */

void cluster_on_transfer_result(cluster *c, void (*listener)(void *user, const transfer_result *result),
                                void *user)
{
    pthread_mutex_lock(&c->lock);
    c->transfer_listener = listener;
    c->transfer_listener_user = user;
    pthread_mutex_unlock(&c->lock);
}

void cluster_report_transfer(cluster *c, const transfer_result *result)
{
    if (c->rank != LEADER) {
        send_to_peers(c, HEARTBEAT_TRANSFER_RESULT, result);
        return;
    }
    pthread_mutex_lock(&c->lock);
    if (c->transfer_listener)
        c->transfer_listener(c->transfer_listener_user, result);
    pthread_mutex_unlock(&c->lock);
}

/* ---- The thread ---- */

static void fail_on_peer(cluster *c, int32_t peer, const char *what)
{
    error cause;
    fail(&cause, "rank %d %s", peer, what);
    if (!c->is_closing)
        cluster_fail(c, cause.message);
}

/* Returns false once the peer will send nothing more. */
static bool read_message(cluster *c, int32_t peer)
{
    heartbeat_message message;
    if (!socket_receive(c->channels[peer].sockets[CHANNEL_HEARTBEAT], &message, sizeof message)) {
        fail_on_peer(c, peer, "has died");
        return false;
    }
    /* The bytes come from the network, so the string may lack its end and the bool may hold any value. */
    transfer_result *result = &message.result;
    result->cause[sizeof result->cause - 1] = 0;
    result->has_failed = *(const uint8_t *)&result->has_failed != 0;
    if (message.kind == HEARTBEAT_TRANSFER_RESULT)
        cluster_report_transfer(c, result);
    if (message.kind == HEARTBEAT_FAILURE) {
        error cause;
        fail(&cause, "%s", result->cause);
        if (c->rank == LEADER)
            error_prefix(&cause, "rank %d", peer);
        cluster_fail(c, cause.message);
    }
    return message.kind != HEARTBEAT_GOODBYE;
}

static void check_deadline(cluster *c)
{
    pthread_mutex_lock(&c->lock);
    const char *cause = monotonic_seconds() > c->deadline ? c->deadline_cause : NULL;
    pthread_mutex_unlock(&c->lock);
    if (cause)
        cluster_fail(c, cause);
}

/* A peer's silence is counted in this rank's own beats and not in seconds, so that ranks which are suspended
 * and resumed together do not take each other for dead. */
static void *run_heartbeat(void *argument)
{
    cluster *c = argument;
    struct pollfd watched[MAX_RANKS];
    int32_t n_peers = c->end_peer - c->first_peer, n_left = n_peers, n_missed[MAX_RANKS] = {0};
    for (int32_t i = 0; i < n_peers; i++)
        watched[i] = (struct pollfd){.fd = c->channels[c->first_peer + i].sockets[CHANNEL_HEARTBEAT],
                                     .events = POLLIN};
    for (double next_beat = 0; n_left > 0 && !c->has_failed;) {
        bool is_beat_due = monotonic_seconds() >= next_beat;
        if (is_beat_due) {
            next_beat = monotonic_seconds() + 1;
            send_to_peers(c, HEARTBEAT_BEAT, NULL);
            check_deadline(c);
        }
        poll(watched, (nfds_t)n_peers, (int)(1e3 * MAX(next_beat - monotonic_seconds(), 0)) + 1);
        for (int32_t i = 0; i < n_peers; i++) {
            n_missed[i] = watched[i].revents || watched[i].fd < 0 ? 0 : n_missed[i] + is_beat_due;
            bool is_silent = n_missed[i] > MAX_MISSED_BEATS;
            if (is_silent)
                fail_on_peer(c, c->first_peer + i, "has stopped answering");
            if (is_silent || (watched[i].revents && !read_message(c, c->first_peer + i))) {
                watched[i].fd = -1;
                n_left--;
            }
        }
    }
    return NULL;
}

void heartbeat_start(cluster *c)
{
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        socket_set_timeout(c->channels[peer].sockets[CHANNEL_HEARTBEAT], MAX_MISSED_BEATS);
    if (pthread_create(&c->heartbeat_thread, NULL, run_heartbeat, c) != 0)
        die("cannot start the heartbeat thread");
}

void heartbeat_stop(cluster *c)
{
    c->is_closing = true;
    if (c->rank != LEADER) {
        send_to_peers(c, HEARTBEAT_GOODBYE, NULL);
        shutdown(c->channels[LEADER].sockets[CHANNEL_HEARTBEAT], SHUT_RD);
    }
    pthread_join(c->heartbeat_thread, NULL);
}
