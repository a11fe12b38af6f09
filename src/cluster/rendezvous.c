#include "cluster/rendezvous.h"

#include "base/log.h"
#include "base/progress.h"
#include "base/sockets.h"
#include "cluster/handshake_listener.h"
#include "commit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The timeout is long because another host may first have to download the model. */
static const double TIMEOUT_SECONDS = 1800, REMINDER_SECONDS = 30, ATTEMPT_SECONDS = 10;
static const char BUILD[] = "glim " GLIM_VERSION " " GLIM_COMMIT;

/* A rank sends one on each of its channels. */
typedef struct {
    auth_tag tag;
    char build[64];
    int32_t n_ranks, n_on_host, rank, channel;
    uint8_t challenge[CHALLENGE_BYTES]; /* for the leader's reply */
} join_hello;

typedef struct {
    auth_tag tag;
    char refusal[256]; /* empty if the channel is accepted */
} join_reply;

bool rendezvous_check_address(const char *address, error *err)
{
    if (socket_is_loopback(address) || strcmp(address, "localhost") == 0)
        return true;
    if (auth_cluster_key().length == 0)
        return fail(
            err,
            "--master-addr %s needs a secret, or any machine that reaches it could join as a rank. Set "
            "GLIM_CLUSTER_KEY to the same value on every host, such as the output of `openssl rand -hex 32`",
            address);
    socket_address resolved = socket_resolve(address);
    return !socket_is_loopback(resolved.host) ||
           fail(err,
                "--master-addr %s resolves to the loopback address %s on this host, which other hosts cannot "
                "reach. Give the first host's network address instead",
                address, resolved.host);
}

static join_hello make_hello(const rendezvous_point *point, int32_t rank, channel_kind channel)
{
    join_hello hello = {
        .n_ranks = point->n_ranks, .n_on_host = point->n_on_host, .rank = rank, .channel = channel};
    snprintf(hello.build, sizeof hello.build, "%s", BUILD);
    os_random_bytes(hello.challenge, sizeof hello.challenge);
    return hello;
}

/* ---- The leader ---- */

static join_reply check_hello(const rendezvous_point *point, const join_hello *hello,
                              const rank_channels *channels)
{
    join_reply reply = {0};
    join_hello own = make_hello(point, LEADER, 0);
    if (memcmp(hello->build, own.build, sizeof own.build) != 0)
        snprintf(reply.refusal, sizeof reply.refusal, "the hosts differ in their builds: %s and %.63s",
                 own.build, hello->build);
    else if (hello->n_ranks != own.n_ranks || hello->n_on_host != own.n_on_host)
        snprintf(reply.refusal, sizeof reply.refusal,
                 "the hosts differ in their layouts: %d ranks with %d on each host, and %d with %d",
                 own.n_ranks, own.n_on_host, hello->n_ranks, hello->n_on_host);
    else if (hello->rank < own.n_on_host || hello->rank >= own.n_ranks || hello->channel < 0 ||
             hello->channel >= N_CHANNELS || channels[hello->rank].sockets[hello->channel] >= 0)
        snprintf(reply.refusal, sizeof reply.refusal, "two hosts have --node-rank %d",
                 hello->rank / own.n_on_host);
    return reply;
}

/* A caller without the key gets a reply of zeros, and changes nothing. A host that has the key but does not
 * match is the operator's mistake, so it fails start-up. */
static bool admit(const rendezvous_point *point, const handshake *h, rank_channels *channels, error *err)
{
    join_hello hello;
    memcpy(&hello, h->hello, sizeof hello);
    if (!auth_verify(auth_cluster_key(), h->challenge, &hello, sizeof hello)) {
        socket_send(h->socket, &(join_reply){0}, sizeof(join_reply));
        close(h->socket);
        return true;
    }
    join_reply reply = check_hello(point, &hello, channels);
    auth_sign(auth_cluster_key(), hello.challenge, &reply, sizeof reply);
    socket_send(h->socket, &reply, sizeof reply);
    if (*reply.refusal) {
        close(h->socket);
        return fail(err, "%s", reply.refusal);
    }
    channels[hello.rank].sockets[hello.channel] = h->socket;
    return true;
}

/* Returns the --node-rank of the first host that lacks a channel, or 0 if all have joined. */
static int32_t first_missing_host(const rendezvous_point *point, const rank_channels *channels)
{
    for (int32_t rank = point->n_on_host; rank < point->n_ranks; rank++)
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++)
            if (channels[rank].sockets[kind] < 0)
                return rank / point->n_on_host;
    return 0;
}

static bool admit_all(const rendezvous_point *point, handshake_listener *l, rank_channels *channels,
                      error *err)
{
    socket_address own = socket_own_address(l->listener);
    progress_set("waiting for the other hosts", 0, 0);
    log_info("waiting for %d more ranks at %s port %d", point->n_ranks - point->n_on_host, own.host,
             own.port);
    double start = monotonic_seconds(), reminded_at = start;
    for (int32_t missing; (missing = first_missing_host(point, channels)) > 0;) {
        double now = monotonic_seconds();
        if (now - start > TIMEOUT_SECONDS)
            return fail(err, "the host with --node-rank %d has not joined in %.0f s", missing,
                        TIMEOUT_SECONDS);
        if (now - reminded_at > REMINDER_SECONDS) {
            log_warning(
                "the host with --node-rank %d has not joined yet; it must be able to reach %s port %d",
                missing, own.host, own.port);
            reminded_at = now;
        }
        handshake h;
        if (handshake_listener_next(l, 1, &h) && !admit(point, &h, channels, err))
            return false;
    }
    return true;
}

static bool await_hosts(const rendezvous_point *point, rank_channels *channels, error *err)
{
    memset(channels + point->n_on_host, -1, (size_t)(point->n_ranks - point->n_on_host) * sizeof *channels);
    int listener = socket_listen(point->address, point->port, err);
    if (listener < 0)
        return error_prefix(err, "--master-addr");
    handshake_listener *l = xcalloc(1, sizeof *l);
    l->listener = listener;
    l->hello_bytes = sizeof(join_hello);
    bool ok = admit_all(point, l, channels, err);
    /* After a refusal it answers for another second, so that the same host's other ranks learn the reason. */
    for (double deadline = monotonic_seconds() + 1; !ok && monotonic_seconds() < deadline;) {
        handshake h;
        if (handshake_listener_next(l, 0.1, &h))
            admit(point, &h, channels, &(error){""});
    }
    handshake_listener_close(l);
    free(l);
    return ok;
}

bool rendezvous_host(const rendezvous_point *point, rank_channels *channels, error *err)
{
    if (point->n_on_host < point->n_ranks && !await_hosts(point, channels, err))
        return false;
    /* One byte tells each rank that all have joined. */
    for (int32_t rank = 1; rank < point->n_ranks; rank++)
        socket_send(channels[rank].sockets[CHANNEL_HEARTBEAT], "", 1);
    return true;
}

/* ---- The other ranks ---- */

/* Returns a socket on which the leader has replied, or -1. */
static int send_hello(const rendezvous_point *point, join_hello *hello, join_reply *reply, error *err)
{
    int socket = socket_connect(point->address, point->port, ATTEMPT_SECONDS, err);
    if (socket < 0 || (auth_send_hello(socket, auth_cluster_key(), hello, sizeof *hello) &&
                       socket_receive(socket, reply, sizeof *reply)))
        return socket;
    close(socket);
    fail(err, "%s port %d closed the connection without a reply", point->address, point->port);
    return -1;
}

/* It tries again after a lost connection too, since a flood of other connections can make the leader drop
 * this one. */
static int connect_channel(const rendezvous_point *point, int32_t rank, channel_kind channel, error *err)
{
    join_hello hello = make_hello(point, rank, channel);
    join_reply reply = {0};
    double start = monotonic_seconds(), reminded_at = start;
    int socket;
    while ((socket = send_hello(point, &hello, &reply, err)) < 0) {
        double now = monotonic_seconds();
        /* Once the first channel is open the leader is known to be up, so a long silence means it has gone.
         */
        if (now - start > (channel == 0 ? TIMEOUT_SECONDS : ATTEMPT_SECONDS))
            return -1;
        if (now - reminded_at > REMINDER_SECONDS) {
            log_warning("still waiting for the leader: %s", err->message);
            reminded_at = now;
        }
        usleep(200000);
    }
    if (!auth_verify(auth_cluster_key(), hello.challenge, &reply, sizeof reply))
        fail(err, "this host and the leader at %s port %d differ in GLIM_CLUSTER_KEY", point->address,
             point->port);
    else if (*reply.refusal)
        fail(err, "the leader refused this host: %.255s", reply.refusal);
    else
        return socket;
    close(socket);
    return -1;
}

bool rendezvous_join(const rendezvous_point *point, int32_t rank, rank_channels *channels, error *err)
{
    if (rank >= point->n_on_host) {
        log_info("joining the leader at %s port %d", point->address, point->port);
        for (channel_kind kind = 0; kind < N_CHANNELS; kind++) {
            channels->sockets[kind] = connect_channel(point, rank, kind, err);
            if (channels->sockets[kind] < 0)
                return false;
        }
    }
    char start;
    socket_set_timeout(channels->sockets[CHANNEL_HEARTBEAT], TIMEOUT_SECONDS);
    return socket_receive(channels->sockets[CHANNEL_HEARTBEAT], &start, 1) ||
           fail(err, "the leader gave up before all ranks had joined; its log has the reason");
}
