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
} socket_communicator;

typedef struct {
    int32_t kind, type;
    uint64_t n_bytes;
} collective_header;

static size_t bytes_sent(collective_header h, int32_t n_ranks)
{
    return h.n_bytes * (size_t)(h.kind == COLLECTIVE_REDUCE_SCATTER ? n_ranks : 1);
}

static size_t bytes_answered(collective_header h, int32_t n_ranks)
{
    return h.n_bytes * (size_t)(h.kind == COLLECTIVE_ALL_GATHER ? n_ranks : 1);
}

/* The rank sends both lists of rows, and then its rows for each peer in turn. */
static bool run_all_to_all(int socket, const collective *call, int32_t n_ranks)
{
    size_t list_bytes = (size_t)n_ranks * sizeof(token_range);
    bool ok = socket_send(socket, call->sent, list_bytes) && socket_send(socket, call->received, list_bytes);
    for (const token_range *rows = call->sent; ok && rows < call->sent + n_ranks; rows++)
        ok = socket_send(socket, (const uint8_t *)call->in + (size_t)rows->first * call->n_bytes,
                         (size_t)rows->count * call->n_bytes);
    for (const token_range *rows = call->received; ok && rows < call->received + n_ranks; rows++)
        ok = socket_receive(socket, (uint8_t *)call->out + (size_t)rows->first * call->n_bytes,
                            (size_t)rows->count * call->n_bytes);
    return ok;
}

static bool run_call(int socket, const collective *call, int32_t n_ranks)
{
    collective_header h = {call->kind, call->type, call->n_bytes}, sent;
    if (call->kind == COLLECTIVE_ALL_TO_ALL)
        return socket_send(socket, &h, sizeof h) && run_all_to_all(socket, call, n_ranks);
    if (call->kind == COLLECTIVE_RECEIVE_PREVIOUS)
        return socket_receive(socket, &sent, sizeof sent) && sent.n_bytes == h.n_bytes &&
               socket_receive(socket, call->out, call->n_bytes);
    return socket_send(socket, &h, sizeof h) && socket_send(socket, call->in, bytes_sent(h, n_ranks)) &&
           (call->kind == COLLECTIVE_SEND_NEXT ||
            socket_receive(socket, call->out, bytes_answered(h, n_ranks)));
}

static void run(communicator *c, const collective *calls, int32_t n_calls, void *stream)
{
    (void)stream;
    for (const collective *call = calls; call < calls + n_calls; call++)
        if (!run_call(((socket_communicator *)c)->socket, call, c->n_ranks))
            c->on_failure(c->user, "a rank has left an exchange of tensors");
}

static void abandon(communicator *c)
{
    shutdown(((socket_communicator *)c)->socket, SHUT_RDWR);
}

static void release(communicator *c)
{
    close(((socket_communicator *)c)->socket);
}

communicator *cpu_collectives_join(communicator setup, int socket)
{
    socket_communicator *c = xmalloc(sizeof *c);
    setup.run = run, setup.abandon = abandon, setup.release = release;
    *c = (socket_communicator){setup, socket};
    return &c->base;
}

/* Adds all parts into the first, in F32 and in rank order. */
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

static bool receive_same_header(int socket, collective_header h)
{
    collective_header theirs;
    return socket_receive(socket, &theirs, sizeof theirs) && memcmp(&h, &theirs, sizeof h) == 0;
}

/* Stores all ranks' rows in `rows`, one after another, and makes each sent range say where. `lists` is
 * [n_ranks, 2, n_ranks]: what each rank sends, and what it expects. */
static bool receive_all_rows(const int *sockets, int32_t n_ranks, collective_header h, token_range *lists,
                             uint8_t **rows)
{
    int32_t n_rows = 0;
    for (int64_t rank = 0; rank < n_ranks; rank++) {
        token_range *sent = lists + 2 * rank * n_ranks;
        if ((rank > 0 && !receive_same_header(sockets[rank], h)) ||
            !socket_receive(sockets[rank], sent, 2 * (size_t)n_ranks * sizeof *sent))
            return false;
        int32_t first_row = n_rows;
        for (int32_t peer = 0; peer < n_ranks; peer++) {
            sent[peer].first = n_rows;
            n_rows += sent[peer].count;
        }
        *rows = xrealloc(*rows, (size_t)n_rows + 1, h.n_bytes);
        if (!socket_receive(sockets[rank], *rows + (size_t)first_row * h.n_bytes,
                            (size_t)(n_rows - first_row) * h.n_bytes))
            return false;
    }
    return true;
}

static bool serve_all_to_all(const int *sockets, int32_t n_ranks, collective_header h, uint8_t **rows)
{
    token_range *lists = xcalloc(2 * (size_t)n_ranks * (size_t)n_ranks, sizeof *lists);
    bool ok = receive_all_rows(sockets, n_ranks, h, lists, rows);
    for (int64_t to = 0; ok && to < n_ranks; to++) {
        for (int64_t from = 0; ok && from < n_ranks; from++) {
            token_range sent = lists[2 * from * n_ranks + to];
            ok = sent.count == lists[(2 * to + 1) * n_ranks + from].count &&
                 socket_send(sockets[to], *rows + (size_t)sent.first * h.n_bytes,
                             (size_t)sent.count * h.n_bytes);
        }
    }
    free(lists);
    return ok;
}

/* Returns false if a rank has left, or if the ranks disagree on which collective this is. */
static bool serve_once(const int *sockets, int32_t n_ranks, uint8_t **parts)
{
    collective_header h;
    if (!socket_receive(sockets[0], &h, sizeof h))
        return false;
    if (h.kind == COLLECTIVE_ALL_TO_ALL)
        return serve_all_to_all(sockets, n_ranks, h, parts);
    size_t part_bytes = bytes_sent(h, n_ranks);
    *parts = xrealloc(*parts, (size_t)n_ranks, part_bytes);
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        if (rank > 0 && !receive_same_header(sockets[rank], h))
            return false;
        if (!socket_receive(sockets[rank], *parts + (size_t)rank * part_bytes, part_bytes))
            return false;
    }
    if (h.kind != COLLECTIVE_ALL_GATHER)
        add_up(*parts, part_bytes, n_ranks, (dtype)h.type);
    for (int32_t rank = 0; rank < n_ranks; rank++) {
        size_t first = h.kind == COLLECTIVE_REDUCE_SCATTER ? (size_t)rank * h.n_bytes : 0;
        if (!socket_send(sockets[rank], *parts + first, bytes_answered(h, n_ranks)))
            return false;
    }
    return true;
}

void cpu_collectives_serve(const int *sockets, int32_t n_ranks)
{
    uint8_t *parts = NULL;
    while (serve_once(sockets, n_ranks, &parts))
        ;
    free(parts);
    for (int32_t rank = 0; rank < n_ranks; rank++)
        shutdown(sockets[rank], SHUT_RDWR);
}

void cpu_collectives_forward(int from, int to)
{
    uint8_t *bytes = NULL;
    for (collective_header h; socket_receive(from, &h, sizeof h);) {
        bytes = xrealloc(bytes, 1, h.n_bytes);
        if (!socket_receive(from, bytes, h.n_bytes) || !socket_send(to, &h, sizeof h) ||
            !socket_send(to, bytes, h.n_bytes))
            break;
    }
    free(bytes);
    shutdown(from, SHUT_RD);
    shutdown(to, SHUT_WR);
}
