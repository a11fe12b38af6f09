/* The CPU's collectives. They are there so that every layout can be tested without a GPU, over any number of
 * hosts, and are not meant to be fast. */
#include "base/sockets.h"
#include "ops/communicator.h"
#include "ops/cpu/rows.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
    communicator base;
    int socket;
} relayed;

typedef struct {
    int32_t kind, type;
    uint64_t n_bytes;
} relay_header;

static size_t bytes_sent(relay_header h, int32_t n_ranks)
{
    return h.n_bytes * (size_t)(h.kind == COLLECTIVE_SUM_OF_PART ? n_ranks : 1);
}

static size_t bytes_answered(relay_header h, int32_t n_ranks)
{
    return h.n_bytes * (size_t)(h.kind == COLLECTIVE_GATHER ? n_ranks : 1);
}

static void run(communicator *c, const collective *calls, int32_t n_calls, void *stream)
{
    (void)stream;
    int socket = ((relayed *)c)->socket;
    for (const collective *call = calls; call < calls + n_calls; call++) {
        relay_header h = {call->kind, call->type, call->n_bytes};
        if (!socket_send(socket, &h, sizeof h) || !socket_send(socket, call->in, bytes_sent(h, c->n_ranks)) ||
            !socket_receive(socket, call->out, bytes_answered(h, c->n_ranks)))
            c->on_failure(c->user, "a rank has left an exchange of tensors");
    }
}

static void abandon(communicator *c)
{
    shutdown(((relayed *)c)->socket, SHUT_RDWR);
}

static void release(communicator *c)
{
    close(((relayed *)c)->socket);
}

communicator *relay_join(communicator setup, int socket)
{
    relayed *c = xmalloc(sizeof *c);
    setup.run = run, setup.abandon = abandon, setup.release = release;
    *c = (relayed){setup, socket};
    return &c->base;
}

/* In F32 and in the ranks' order, into the first part. */
static void add_up(uint8_t *parts, size_t part_bytes, int32_t n_parts, dtype type)
{
    enum { RUN = 1024 };
    int64_t count = (int64_t)part_bytes / dtype_bytes(type);
    for (int64_t first = 0; first < count; first += RUN) {
        float sum[RUN], term[RUN];
        int64_t length = MIN(RUN, count - first);
        load_floats(sum, parts, first, length, type);
        for (int32_t part = 1; part < n_parts; part++) {
            load_floats(term, parts, part * count + first, length, type);
            simd()->blend(sum, 1, term, 1, length);
        }
        store_floats(parts, first, sum, length, type);
    }
}

/* Ranks that disagree on what they are exchanging end it, as one that has left does. */
static bool serve_once(const int *sockets, int32_t n_ranks, uint8_t **parts)
{
    relay_header h, theirs;
    if (!socket_receive(sockets[0], &h, sizeof h))
        return false;
    size_t part_bytes = bytes_sent(h, n_ranks);
    *parts = xrealloc(*parts, (size_t)n_ranks, part_bytes);
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        if (rank > 0 &&
            !(socket_receive(sockets[rank], &theirs, sizeof theirs) && memcmp(&h, &theirs, sizeof h) == 0))
            return false;
        if (!socket_receive(sockets[rank], *parts + (size_t)rank * part_bytes, part_bytes))
            return false;
    }
    if (h.kind != COLLECTIVE_GATHER)
        add_up(*parts, part_bytes, n_ranks, (dtype)h.type);
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        size_t first = h.kind == COLLECTIVE_SUM_OF_PART ? (size_t)rank * h.n_bytes : 0;
        if (!socket_send(sockets[rank], *parts + first, bytes_answered(h, n_ranks)))
            return false;
    }
    return true;
}

void relay_serve(const int *sockets, int32_t n_ranks)
{
    uint8_t *parts = NULL;
    while (serve_once(sockets, n_ranks, &parts))
        ;
    free(parts);
    for (int32_t rank = 0; rank < n_ranks; rank++)
        shutdown(sockets[rank], SHUT_RDWR);
}
