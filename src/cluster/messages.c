/* Length-prefixed messages on the command channels, and the start-up collectives that are built on them. */
#include "base/sockets.h"
#include "cluster/cluster_private.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_COMPARED_BYTES = 512, READ_CHUNK_BYTES = 4 << 20 };
static const uint64_t MAX_PAYLOAD_BYTES = (uint64_t)1 << 32;

typedef struct {
    int64_t kind;
    uint64_t n_bytes;
} message_header;

static bool fail_on_lost_peer(cluster *c, int32_t peer)
{
    error symptom;
    fail(&symptom, "rank %d has closed its connection", peer);
    cluster_fail_unless_explained(c, symptom.message);
    return false;
}

bool cluster_send(cluster *c, int32_t peer, int32_t kind, span payload)
{
    int socket = c->channels[peer].sockets[CHANNEL_COMMANDS];
    message_header header = {.kind = kind, .n_bytes = payload.length};
    return (socket_send(socket, &header, sizeof header) &&
            socket_send(socket, payload.data, payload.length)) ||
           fail_on_lost_peer(c, peer);
}

bool cluster_receive(cluster *c, int32_t peer, int32_t *kind, buffer *payload)
{
    int socket = c->channels[peer].sockets[CHANNEL_COMMANDS];
    message_header header;
    buffer_truncate(payload, 0);
    if (!socket_receive(socket, &header, sizeof header) || header.n_bytes > MAX_PAYLOAD_BYTES)
        return fail_on_lost_peer(c, peer);
    *kind = (int32_t)header.kind;
    /* The buffer grows as bytes arrive, so a wrong length in the header cannot exhaust memory. */
    do {
        size_t n_bytes = MIN(header.n_bytes - payload->length, READ_CHUNK_BYTES);
        if (!socket_receive(socket, buffer_extend(payload, n_bytes), n_bytes))
            return fail_on_lost_peer(c, peer);
    } while (payload->length < header.n_bytes);
    return true;
}

bool cluster_receive_exactly(cluster *c, int32_t peer, void *to, size_t n_bytes)
{
    buffer payload = {0};
    int32_t kind = 0;
    bool ok = cluster_receive(c, peer, &kind, &payload) &&
              (payload.length == n_bytes || fail_on_lost_peer(c, peer));
    if (ok)
        memcpy(to, payload.data, n_bytes);
    buffer_free(&payload);
    return ok;
}

bool cluster_all_gather(cluster *c, const void *own, size_t item_bytes, void *all, error *err)
{
    size_t n_bytes = (size_t)c->n_ranks * item_bytes;
    memcpy((char *)all + (size_t)c->rank * item_bytes, own, item_bytes);
    if (c->rank != LEADER)
        return (cluster_send(c, LEADER, 0, (span){own, item_bytes}) &&
                cluster_receive_exactly(c, LEADER, all, n_bytes)) ||
               cluster_is_healthy(c, err);
    bool ok = true;
    for (int32_t peer = c->first_peer; ok && peer < c->end_peer; peer++)
        ok = cluster_receive_exactly(c, peer, (char *)all + (size_t)peer * item_bytes, item_bytes);
    for (int32_t peer = c->first_peer; ok && peer < c->end_peer; peer++)
        ok = cluster_send(c, peer, 0, (span){all, n_bytes});
    return cluster_is_healthy(c, err);
}

bool cluster_max(cluster *c, double *value, error *err)
{
    double all[MAX_RANKS];
    if (!cluster_all_gather(c, value, sizeof *value, all, err))
        return false;
    for (int32_t rank = 0; rank < c->n_ranks; rank++)
        *value = MAX(*value, all[rank]);
    return true;
}

bool cluster_require_same(cluster *c, const char *what, const char *text, error *err)
{
    char own[MAX_COMPARED_BYTES] = "", (*all)[MAX_COMPARED_BYTES] = xcalloc((size_t)c->n_ranks, sizeof *all);
    snprintf(own, sizeof own, "%s", text);
    bool ok = cluster_all_gather(c, own, sizeof own, all, err);
    for (int32_t rank = 1; ok && rank < c->n_ranks; rank++)
        if (memcmp(all[rank], all[LEADER], sizeof own) != 0)
            ok = fail(err, "the ranks differ in %s: rank 0 has %.200s, and rank %d has %.200s", what,
                      all[LEADER], rank, all[rank]);
    free(all);
    return ok;
}
