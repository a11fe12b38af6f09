/* Each fetch has a thread of its own, and holds a slot, so there are at most --max-num-seqs of them. A fetch
 * takes a transport only after its source has answered, so a source that is frozen or gone holds none. */
#include "cluster/kv_transfer/kv_reader.h"

#include "base/log.h"
#include "base/threads.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct fetch {
    LIST_ENTRY(fetch) link;
    kv_reader *reader;
    kv_transfer transfer;
    kv_region region;
    transfer_result result;
    int socket; /* -1 between sources; it changes only under the lock */

    /* Two sources hold either the same layers or disjoint ones, and likewise heads. Each head of each layer
     * is fetched once. */
    head_ranges taken[MAX_SOURCES];
    int32_t n_asked;
} fetch;

struct kv_reader {
    const local_kv *local;
    kv_transport_pool *transports;
    atomic_bool has_logged_distrust;
    pthread_mutex_t lock;
    pthread_cond_t has_no_fetches;
    LIST_HEAD(, fetch) fetches;
    thread_joiner joiner;
    bool is_closing;
};

/* Of the heads that a source holds, returns those that this rank needs and has not taken from another. */
static head_ranges take_heads(fetch *f, const head_ranges *held)
{
    head_ranges shared =
        state_layout_heads_within(f->region.memory->layout, held->first_layer, held->end_layer);
    head_ranges *wanted = &f->taken[f->n_asked++];
    wanted->first_layer = shared.first_layer;
    wanted->end_layer = shared.end_layer;
    for (int set = 0; set < N_HEAD_SETS; set++) {
        head_range own = shared.of[set], theirs = held->of[set];
        int64_t first = MAX(own.first, theirs.first);
        int64_t end = MIN(own.first + own.count, (int64_t)theirs.first + theirs.count);
        for (const head_ranges *earlier = f->taken; earlier < wanted; earlier++)
            if (earlier->first_layer < shared.end_layer && shared.first_layer < earlier->end_layer &&
                earlier->of[set].first < end && first < earlier->of[set].first + earlier->of[set].count)
                end = first;
        if (end > first)
            wanted->of[set] = (head_range){
                .first = (int32_t)first, .count = (int32_t)(end - first), .n_whole = own.n_whole};
    }
    return *wanted;
}

/* No part is fetched twice, so comparing the sizes is enough. */
static bool has_taken_all(const fetch *f)
{
    kv_pack part = {
        .state = f->region.memory, .heads = state_layout_heads(f->region.memory->layout), .n_pages = 1};
    int64_t n_missing = kv_pack_bytes(&part);
    for (int32_t i = 0; i < f->n_asked; i++) {
        part.heads = f->taken[i];
        n_missing -= kv_pack_bytes(&part);
    }
    return n_missing == 0;
}

static bool show_ticket(fetch *f, kv_reply *reply, error *err)
{
    static const char *const refusals[N_HANDOVER_VERDICTS] = {
        [HANDOVER_UNKNOWN] =
            "it holds nothing for this ticket, which has expired, was used, or is from before a restart",
        [HANDOVER_OTHER_MODEL] =
            ("it has another model or layout of state; the two servers need the same weights, "
             "--dtype and --kv-cache-dtype, and the same MTP layer or draft model, or none"),
        [HANDOVER_OTHER_PROMPT] = "it holds the state of another prompt",
        [HANDOVER_EVICTED] = "it evicted the state to make room for other requests",
    };
    const local_kv *local = f->reader->local;
    kv_hello hello = {.ticket_id = f->transfer.ticket.id,
                      .purpose = PURPOSE_FETCH,
                      .server_id = local->server_id,
                      .reader = local->rank,
                      .n_readers = local->n_ranks,
                      .model = local->model,
                      .prompt = f->transfer.prompt};
    if (!kv_exchange_hello(f->socket, f->transfer.ticket.token, hello, reply, err))
        return false;
    f->result.verdict = (uint8_t)reply->verdict;
    if (reply->verdict != HANDOVER_GRANTED)
        return fail(err, "%s", refusals[reply->verdict]);
    return (reply->n_pages == f->transfer.n_cached_pages + f->region.n_pages && reply->chunk_bytes > 0 &&
            reply->chunk_bytes % 16 == 0) ||
           fail(err, "it does not answer as glim does");
}

/* Tells the source which pages to leave out, and finds out whether its state may enter the prefix cache. */
static bool agree_on_caching(fetch *f, error *err)
{
    kv_caching caching = {.n_cached_pages = f->transfer.n_cached_pages};
    os_random_bytes(caching.challenge, sizeof caching.challenge);
    socket_address source = socket_peer_address(f->socket);
    kv_attestation attestation = kv_attestation_of(&f->reader->local->model, &f->transfer.prompt, source);
    if (!kv_send_signal(f->socket, SIGNAL_CACHING, err) ||
        !kv_check_socket(socket_send(f->socket, &caching, sizeof caching) &&
                             socket_receive(f->socket, &attestation.tag, sizeof attestation.tag),
                         err))
        return false;
    span key = auth_cluster_key();
    if (key.length > 0 && auth_verify(key, caching.challenge, &attestation, sizeof attestation))
        return true;
    f->result.is_trusted = false;
    if (!atomic_exchange(&f->reader->has_logged_distrust, true))
        log_warning("the prefill server at %s port %d has not proved GLIM_CLUSTER_KEY, so what it sends "
                    "stays out of the "
                    "prefix cache. It needs the same key, and no proxy or NAT in front of its kv_port. This "
                    "is logged once",
                    source.host, source.port);
    return true;
}

static bool read_from_source(fetch *f, error *err)
{
    kv_reader *r = f->reader;
    kv_reply reply;
    if (!show_ticket(f, &reply, err))
        return false;
    kv_request request = {.chunk_bytes = MIN(reply.chunk_bytes, r->local->chunk_bytes),
                          .wanted = take_heads(f, &reply.held)};
    if (!kv_wants_any_head(&request))
        return kv_send_signal(f->socket, SIGNAL_REQUEST, err) &&
               kv_check_socket(socket_send(f->socket, &request, sizeof request), err);
    if (f->transfer.uses_prefix_cache && !agree_on_caching(f, err))
        return false;
    kv_transport *transport = kv_transport_acquire(r->transports, reply.server_id, f->socket, err);
    if (!transport)
        return false;
    bool ok = kv_transport_receive(transport, f->socket, &f->region, request, err);
    kv_transport_release(r->transports, transport);
    return ok;
}

/* Returns false if the reader is closing. */
static bool set_socket(fetch *f, int socket)
{
    pthread_mutex_lock(&f->reader->lock);
    f->socket = socket;
    bool is_open = !f->reader->is_closing;
    pthread_mutex_unlock(&f->reader->lock);
    return is_open;
}

/* It calls even the sources that it needs nothing from, so that each knows when it may free its state. */
static bool read_from_all_sources(fetch *f, error *err)
{
    const handover_ticket *ticket = &f->transfer.ticket;
    const local_kv *local = f->reader->local;
    /* Each reader starts at a different source, which spreads the load of the state that all sources hold. */
    int32_t first = local->rank * ticket->n_sources / local->n_ranks;
    for (int32_t i = 0; i < ticket->n_sources; i++) {
        const socket_address *source = &ticket->sources[(first + i) % ticket->n_sources];
        int socket = socket_connect(source->host, source->port, KV_TIMEOUT_SECONDS, err);
        if (socket < 0)
            return false;
        bool ok = set_socket(f, socket) ? read_from_source(f, err) : fail(err, "this server is stopping");
        set_socket(f, -1);
        close(socket);
        if (!ok)
            return error_prefix(err, "%s port %d", source->host, source->port);
    }
    return has_taken_all(f) ||
           fail(err, "the prefill ranks that the ticket names do not hold the state of every head");
}

/* The caller holds the lock. */
static void end_fetch(fetch *f)
{
    kv_reader *r = f->reader;
    local_kv_finish(r->local, r->transports, &f->region, r->is_closing ? NULL : &f->result);
    LIST_REMOVE(f, link);
    free(f);
    if (LIST_EMPTY(&r->fetches))
        pthread_cond_signal(&r->has_no_fetches);
}

static void *run_fetch(void *argument)
{
    fetch *f = argument;
    kv_reader *r = f->reader;
    error err;
    if (!read_from_all_sources(f, &err))
        transfer_result_fail(&f->result, err.message);
    pthread_mutex_lock(&r->lock);
    end_fetch(f);
    thread_unlock_and_end(&r->joiner, &r->lock);
    return NULL;
}

void kv_reader_fetch(kv_reader *r, const kv_transfer *transfer, const int32_t *pages, device_event *ready)
{
    fetch *f = xmalloc(sizeof *f);
    *f = (fetch){.reader = r,
                 .transfer = *transfer,
                 .region = local_kv_region(r->local, transfer, pages, ready),
                 .result = {.request_id = transfer->request_id, .is_trusted = transfer->uses_prefix_cache},
                 .socket = -1};
    pthread_mutex_lock(&r->lock);
    LIST_INSERT_HEAD(&r->fetches, f, link);
    if (thread_start(run_fetch, f) != 0) {
        transfer_result_fail(&f->result, "no thread can be started for the transfer");
        end_fetch(f);
    }
    pthread_mutex_unlock(&r->lock);
}

kv_reader *kv_reader_open(const local_kv *local, const kv_transport_options *transports, error *err)
{
    kv_transport_pool *pool = kv_transport_pool_open(transports, err);
    if (!pool)
        return NULL;
    kv_reader *r = xcalloc(1, sizeof *r);
    r->local = local;
    r->transports = pool;
    pthread_mutex_init(&r->lock, NULL);
    pthread_cond_init(&r->has_no_fetches, NULL);
    return r;
}

void kv_reader_close(kv_reader *r)
{
    if (!r)
        return;
    pthread_mutex_lock(&r->lock);
    r->is_closing = true;
    for (const fetch *f = LIST_FIRST(&r->fetches); f; f = LIST_NEXT(f, link))
        if (f->socket >= 0)
            shutdown(f->socket, SHUT_RDWR);
    while (!LIST_EMPTY(&r->fetches))
        pthread_cond_wait(&r->has_no_fetches, &r->lock);
    thread_unlock_and_join_all(&r->joiner, &r->lock);
    kv_transport_pool_close(r->transports);
    pthread_cond_destroy(&r->has_no_fetches);
    pthread_mutex_destroy(&r->lock);
    free(r);
}
