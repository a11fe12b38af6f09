/* A thread of each rank keeps the pulse lines. It sends a beat every second, and passes on notices and
 * failures. */
#include "cluster/cluster.h"

#include "base/log.h"
#include "base/sockets.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SILENT_BEATS = 15, LAST_SECONDS = 10, MAX_COMPARED = 512, PIECE_BYTES = 4 << 20 };
static const uint64_t MAX_PAYLOAD_BYTES = (uint64_t)1 << 32;

typedef enum { PULSE_BEAT, PULSE_NOTICE, PULSE_FAILURE, PULSE_FAREWELL } pulse_kind;

typedef struct {
    int32_t kind;
    rank_notice notice;
} pulse;

typedef struct {
    int64_t kind;
    uint64_t n_bytes;
} message_header;

struct cluster {
    int32_t rank, n_ranks;
    rank_lines *lines; /* by peer */
    int32_t first_peer, end_peer;
    pthread_t thread;
    atomic_bool is_closing;

    /* Also held to send a pulse, and while a hook or the listener runs. */
    pthread_mutex_t lock;
    double deadline;
    const char *lateness;
    void (*hook)(void *user);
    void (*listener)(void *user, const rank_notice *notice);
    void *hook_user, *listener_user;

    atomic_bool is_failing,
        has_failed; /* whoever sets the first writes `failure`, and then sets the second */
    error failure;
};

int32_t cluster_rank(const cluster *c)
{
    return c->rank;
}

int32_t cluster_size(const cluster *c)
{
    return c->n_ranks;
}

int cluster_socket(const cluster *c, int32_t rank, line_kind kind)
{
    return c->lines[c->rank == LEADER ? rank : LEADER].sockets[kind];
}

/* ---- Failing ---- */

static void send_pulses(cluster *c, pulse_kind kind, const rank_notice *notice)
{
    pulse p = {.kind = kind};
    if (notice)
        p.notice = *notice;
    pthread_mutex_lock(&c->lock);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        socket_send(c->lines[peer].sockets[LINE_PULSE], &p, sizeof p);
    pthread_mutex_unlock(&c->lock);
}

static void end_process(int signal_number)
{
    (void)signal_number;
    _exit(EXIT_FAILURE);
}

static void spread_failure(cluster *c)
{
    signal(SIGALRM, end_process);
    alarm(LAST_SECONDS);
    rank_notice notice = {.has_failed = true};
    snprintf(notice.cause, sizeof notice.cause, "%.*s", (int)sizeof notice.cause - 1, c->failure.message);
    send_pulses(c, PULSE_FAILURE, &notice);
    if (c->rank != LEADER) {
        log_warning("rank %d stops: %s", c->rank, c->failure.message);
        _exit(EXIT_FAILURE);
    }
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        for (line_kind kind = 0; kind < N_LINES; kind++)
            shutdown(c->lines[peer].sockets[kind], SHUT_RDWR);
    pthread_mutex_lock(&c->lock);
    if (c->hook)
        c->hook(c->hook_user);
    pthread_mutex_unlock(&c->lock);
}

void cluster_fail(cluster *c, const char *cause)
{
    if (atomic_exchange(&c->is_failing, true)) {
        while (!c->has_failed || c->rank != LEADER)
            usleep(1000);
        return;
    }
    fail(&c->failure, "%s", cause);
    c->has_failed = true;
    if (c->n_ranks > 1)
        spread_failure(c);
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
    c->deadline = monotonic_seconds() + seconds, c->lateness = cause;
    pthread_mutex_unlock(&c->lock);
}

void cluster_on_failure(cluster *c, void (*hook)(void *user), void *user)
{
    pthread_mutex_lock(&c->lock);
    c->hook = hook, c->hook_user = user;
    pthread_mutex_unlock(&c->lock);
}

/* ---- The pulse ---- */

void cluster_listen(cluster *c, void (*listener)(void *user, const rank_notice *notice), void *user)
{
    pthread_mutex_lock(&c->lock);
    c->listener = listener, c->listener_user = user;
    pthread_mutex_unlock(&c->lock);
}

void cluster_notify(cluster *c, const rank_notice *notice)
{
    if (c->rank != LEADER) {
        send_pulses(c, PULSE_NOTICE, notice);
        return;
    }
    pthread_mutex_lock(&c->lock);
    if (c->listener)
        c->listener(c->listener_user, notice);
    pthread_mutex_unlock(&c->lock);
}

static void blame_peer(cluster *c, int32_t peer, const char *what)
{
    error cause;
    fail(&cause, "rank %d %s", peer, what);
    if (!c->is_closing)
        cluster_fail(c, cause.message);
}

/* False once the peer will say no more. */
static bool read_pulse(cluster *c, int32_t peer)
{
    pulse p;
    if (!socket_receive(c->lines[peer].sockets[LINE_PULSE], &p, sizeof p)) {
        blame_peer(c, peer, "has died");
        return false;
    }
    p.notice.cause[sizeof p.notice.cause - 1] = 0;
    p.notice.has_failed = *(const uint8_t *)&p.notice.has_failed != 0; /* any byte may have come */
    if (p.kind == PULSE_NOTICE)
        cluster_notify(c, &p.notice);
    if (p.kind == PULSE_FAILURE) {
        error cause;
        fail(&cause, "%s", p.notice.cause);
        if (c->rank == LEADER)
            error_prefix(&cause, "rank %d", peer);
        cluster_fail(c, cause.message);
    }
    return p.kind != PULSE_FAREWELL;
}

static void check_deadline(cluster *c)
{
    pthread_mutex_lock(&c->lock);
    const char *cause = monotonic_seconds() > c->deadline ? c->lateness : NULL;
    pthread_mutex_unlock(&c->lock);
    if (cause)
        cluster_fail(c, cause);
}

/* Silence is counted in its own beats, so ranks that are suspended together survive it. */
static void *keep_pulse(void *argument)
{
    cluster *c = argument;
    struct pollfd watched[MAX_RANKS];
    int32_t n_peers = c->end_peer - c->first_peer, n_left = n_peers, n_silent[MAX_RANKS] = {0};
    for (int32_t i = 0; i < n_peers; i++)
        watched[i] = (struct pollfd){c->lines[c->first_peer + i].sockets[LINE_PULSE], POLLIN, 0};
    for (double next_beat = 0; n_left > 0 && !c->has_failed;) {
        bool beats = monotonic_seconds() >= next_beat;
        if (beats) {
            next_beat = monotonic_seconds() + 1;
            send_pulses(c, PULSE_BEAT, NULL);
            check_deadline(c);
        }
        poll(watched, (nfds_t)n_peers, (int)(1e3 * MAX(next_beat - monotonic_seconds(), 0)) + 1);
        for (int32_t i = 0; i < n_peers; i++) {
            n_silent[i] = watched[i].revents || watched[i].fd < 0 ? 0 : n_silent[i] + beats;
            if (n_silent[i] > SILENT_BEATS)
                blame_peer(c, c->first_peer + i, "has stopped answering");
            if (n_silent[i] > SILENT_BEATS || (watched[i].revents && !read_pulse(c, c->first_peer + i)))
                watched[i].fd = -1, n_left--;
        }
    }
    return NULL;
}

/* ---- Messages ---- */

void cluster_fail_for_want_of_a_cause(cluster *c, const char *symptom)
{
    for (int i = 0; i < 1000 && !c->has_failed; i++)
        usleep(1000);
    cluster_fail(c, symptom);
}

static bool lose_peer(cluster *c, int32_t peer)
{
    error symptom;
    fail(&symptom, "rank %d has hung up", peer);
    cluster_fail_for_want_of_a_cause(c, symptom.message);
    return false;
}

bool cluster_send(cluster *c, int32_t peer, int32_t kind, span payload)
{
    int socket = c->lines[peer].sockets[LINE_COMMANDS];
    message_header header = {kind, payload.length};
    return (socket_send(socket, &header, sizeof header) &&
            socket_send(socket, payload.data, payload.length)) ||
           lose_peer(c, peer);
}

bool cluster_receive(cluster *c, int32_t peer, int32_t *kind, buffer *payload)
{
    int socket = c->lines[peer].sockets[LINE_COMMANDS];
    message_header header;
    buffer_truncate(payload, 0);
    if (!socket_receive(socket, &header, sizeof header) || header.n_bytes > MAX_PAYLOAD_BYTES)
        return lose_peer(c, peer);
    *kind = (int32_t)header.kind;
    /* Memory is taken for what comes, and not for what is promised. */
    do {
        size_t n_bytes = MIN(header.n_bytes - payload->length, PIECE_BYTES);
        if (!socket_receive(socket, buffer_extend(payload, n_bytes), n_bytes))
            return lose_peer(c, peer);
    } while (payload->length < header.n_bytes);
    return true;
}

static bool receive_exactly(cluster *c, int32_t peer, void *to, size_t n_bytes)
{
    buffer payload = {0};
    int32_t kind = 0;
    bool ok = cluster_receive(c, peer, &kind, &payload) && (payload.length == n_bytes || lose_peer(c, peer));
    if (ok)
        memcpy(to, payload.data, n_bytes);
    buffer_free(&payload);
    return ok;
}

bool cluster_share(cluster *c, const void *own, size_t item_bytes, void *all, error *err)
{
    size_t n_bytes = (size_t)c->n_ranks * item_bytes;
    memcpy((char *)all + (size_t)c->rank * item_bytes, own, item_bytes);
    if (c->rank != LEADER)
        return (cluster_send(c, LEADER, 0, (span){own, item_bytes}) &&
                receive_exactly(c, LEADER, all, n_bytes)) ||
               cluster_is_healthy(c, err);
    bool ok = true;
    for (int32_t peer = c->first_peer; ok && peer < c->end_peer; peer++)
        ok = receive_exactly(c, peer, (char *)all + (size_t)peer * item_bytes, item_bytes);
    for (int32_t peer = c->first_peer; ok && peer < c->end_peer; peer++)
        ok = cluster_send(c, peer, 0, (span){all, n_bytes});
    return cluster_is_healthy(c, err);
}

bool cluster_compare(cluster *c, const char *what, const char *text, error *err)
{
    char own[MAX_COMPARED] = "", (*all)[MAX_COMPARED] = xcalloc((size_t)c->n_ranks, sizeof *all);
    snprintf(own, sizeof own, "%s", text);
    bool ok = cluster_share(c, own, sizeof own, all, err);
    for (int32_t rank = 1; ok && rank < c->n_ranks; rank++)
        if (memcmp(all[rank], all[LEADER], sizeof own) != 0)
            ok = fail(err, "the ranks differ in %s: rank 0 has %.200s, and rank %d has %.200s", what,
                      all[LEADER], rank, all[rank]);
    free(all);
    return ok;
}

/* ---- Opening and closing ---- */

cluster *cluster_create(int32_t rank, int32_t n_ranks, const rank_lines *lines)
{
    cluster *c = xcalloc(1, sizeof *c);
    c->rank = rank, c->n_ranks = n_ranks;
    c->first_peer = rank == LEADER ? 1 : LEADER, c->end_peer = rank == LEADER ? n_ranks : LEADER + 1;
    c->lines = xcalloc((size_t)c->end_peer, sizeof *c->lines);
    pthread_mutex_init(&c->lock, NULL);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++) {
        c->lines[peer] = lines[peer];
        for (line_kind kind = 0; kind < N_LINES; kind++)
            socket_set_patience(lines[peer].sockets[kind], kind == LINE_PULSE ? SILENT_BEATS : 0);
    }
    if (n_ranks > 1 && pthread_create(&c->thread, NULL, keep_pulse, c) != 0)
        die("cannot start the thread that watches other ranks");
    return c;
}

void cluster_close(cluster *c)
{
    if (!c)
        return;
    c->is_closing = true;
    if (c->rank != LEADER) {
        send_pulses(c, PULSE_FAREWELL, NULL);
        shutdown(c->lines[LEADER].sockets[LINE_PULSE], SHUT_RD);
    }
    if (c->n_ranks > 1)
        pthread_join(c->thread, NULL);
    for (int32_t peer = c->first_peer; peer < c->end_peer; peer++)
        for (line_kind kind = 0; kind < N_LINES; kind++)
            close(c->lines[peer].sockets[kind]);
    pthread_mutex_destroy(&c->lock);
    free(c->lines);
    free(c);
}
