/* The acceptor thread authenticates each connection by its ticket's token, and ends leases. Each reader that
 * it admits gets a thread of its own, so that a reader which stalls delays no other. */
#include "cluster/kv_transfer/kv_source.h"

#include "base/log.h"
#include "base/threads.h"
#include "cluster/handshake_listener.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

static const double REVIEW_SECONDS = 0.05;
/* A router needs a moment to bring a ticket to the decode server, so younger state is never evicted. */
static const double GRACE_SECONDS = 2;
/* Claims and slow readers can keep state for this much longer than its lease, and no more. */
static const double MAX_EXTENSION_SECONDS = 600;

enum { NOT_ARRIVED = -1, FINISHED = -2, MAX_READER_THREADS = 4096, N_REMEMBERED_SERVERS = 64 };

typedef struct offer {
    TAILQ_ENTRY(offer) link;
    uint64_t ticket_id;
    uint8_t token[TICKET_TOKEN_BYTES];
    block_hash prompt;
    kv_region region;
    transfer_result result;
    double offered_at, lease_end;
    bool holds_running_slot;
    bool is_claimed;  /* a decode server has shown the ticket */
    bool is_released; /* no more readers may come */
    bool is_evicted;  /* the state is gone, and the offer stays only to tell a reader so */
    int32_t n_readers, n_arrived, n_active;
    int sockets[MAX_SOURCES]; /* by reader: its connection, NOT_ARRIVED or FINISHED */
} offer;

struct kv_source {
    const local_kv *local;
    double lease_seconds;
    kv_transport_pool *transports;
    handshake_listener handshakes;
    pthread_t acceptor;
    bool has_acceptor;
    atomic_bool is_closing;

    pthread_mutex_t lock;
    pthread_cond_t has_no_threads;
    TAILQ_HEAD(, offer) offers; /* the oldest first */
    int32_t n_threads;
    thread_joiner joiner;
    kv_pressure pressure;
    uint64_t logged_servers[N_REMEMBERED_SERVERS], n_logged_servers;
};

/* ---- Offers, under the lock ---- */

static double last_moment(const kv_source *s, const offer *o)
{
    return o->offered_at + s->lease_seconds + MAX_EXTENSION_SECONDS;
}

static bool admits_readers(const kv_source *s, const offer *o)
{
    return !s->is_closing && !o->is_released && monotonic_seconds() <= o->lease_end;
}

/* Ends the offer once all its readers have finished, or once no more may come. */
static void review_offer(kv_source *s, offer *o)
{
    if (o->n_active > 0) {
        if (s->is_closing || monotonic_seconds() > last_moment(s, o))
            for (int32_t i = 0; i < o->n_readers; i++)
                if (o->sockets[i] >= 0)
                    shutdown(o->sockets[i], SHUT_RDWR);
        return;
    }
    bool have_all_arrived = o->n_arrived > 0 && o->n_arrived == o->n_readers;
    if (!have_all_arrived && admits_readers(s, o))
        return;
    if (!have_all_arrived)
        transfer_result_fail(&o->result, o->is_released ? "the decode server refused or dropped the request"
                                                        : "its lease ran out");
    if (!o->is_evicted)
        local_kv_finish(s->local, s->transports, &o->region, s->is_closing ? NULL : &o->result);
    TAILQ_REMOVE(&s->offers, o, link);
    free(o);
}

static void review_offers(kv_source *s)
{
    for (offer *o = TAILQ_FIRST(&s->offers), *next; o; o = next) {
        next = TAILQ_NEXT(o, link);
        review_offer(s, o);
    }
}

/* It evicts one offer for each time that the engine asks, since one may be enough. */
static void evict_if_needed(kv_source *s)
{
    offer *o = s->pressure != PRESSURE_NONE ? TAILQ_FIRST(&s->offers) : NULL;
    while (o && (o->is_claimed || o->is_evicted || (s->pressure == PRESSURE_SLOTS && !o->holds_running_slot)))
        o = TAILQ_NEXT(o, link);
    if (!o || monotonic_seconds() - o->offered_at < GRACE_SECONDS)
        return;
    s->pressure = PRESSURE_NONE;
    o->is_evicted = true;
    transfer_result_fail(&o->result, "no decode server had claimed it, and other requests needed its memory");
    local_kv_finish(s->local, s->transports, &o->region, &o->result);
}

void kv_source_offer(kv_source *s, const kv_transfer *transfer, const int32_t *pages, device_event *ready)
{
    offer *o = xmalloc(sizeof *o);
    double now = monotonic_seconds();
    *o = (offer){.ticket_id = transfer->ticket.id,
                 .prompt = transfer->prompt,
                 .region = local_kv_region(s->local, transfer, pages, ready),
                 .result.request_id = transfer->request_id,
                 .holds_running_slot = transfer->holds_running_slot,
                 .offered_at = now,
                 .lease_end = now + s->lease_seconds};
    memcpy(o->token, transfer->ticket.token, sizeof o->token);
    for (size_t i = 0; i < COUNT_OF(o->sockets); i++)
        o->sockets[i] = NOT_ARRIVED;
    pthread_mutex_lock(&s->lock);
    TAILQ_INSERT_TAIL(&s->offers, o, link);
    pthread_mutex_unlock(&s->lock);
}

void kv_source_set_pressure(kv_source *s, kv_pressure pressure)
{
    pthread_mutex_lock(&s->lock);
    s->pressure = pressure;
    evict_if_needed(s);
    pthread_mutex_unlock(&s->lock);
}

/* ---- One reader's thread ---- */

typedef struct {
    kv_source *source;
    offer *offer;
    int socket;
    int32_t reader;
    uint64_t server_id;
} reader_session;

static bool lies_within(head_range part, head_range whole)
{
    return part.count == 0 || (part.count > 0 && part.first >= whole.first &&
                               (int64_t)part.first + part.count <= whole.first + whole.count);
}

static bool is_valid_request(const kv_request *request, const kv_reply *reply)
{
    bool ok = request->chunk_bytes > 0 && request->chunk_bytes <= reply->chunk_bytes &&
              request->chunk_bytes % 16 == 0 && request->address_bytes >= 0 &&
              request->address_bytes <= MAX_UCX_ADDRESS_BYTES;
    for (int set = 0; set < N_HEAD_SETS; set++)
        ok = ok && lies_within(request->wanted.of[set], reply->held.of[set]);
    return ok;
}

/* Says once for each decode server how state reaches it, since TCP is many times slower than RDMA. */
static void log_route(kv_source *s, const reader_session *session, const char *host, const char *why_not_ucx)
{
    pthread_mutex_lock(&s->lock);
    bool is_new = true;
    for (uint64_t i = 0; i < MIN(s->n_logged_servers, N_REMEMBERED_SERVERS); i++)
        is_new &= s->logged_servers[i] != session->server_id;
    if (is_new)
        s->logged_servers[s->n_logged_servers++ % N_REMEMBERED_SERVERS] = session->server_id;
    pthread_mutex_unlock(&s->lock);
    if (is_new)
        log_info("KV transfers to the decode server at %s use %s%s", host,
                 *why_not_ucx ? "TCP, since " : "UCX", why_not_ucx);
}

/* Answers SIGNAL_CACHING, and takes the pages that the reader has out of the region. */
static bool serve_caching(const reader_session *session, kv_region *region, error *err)
{
    kv_caching caching;
    if (!kv_check_socket(socket_receive(session->socket, &caching, sizeof caching), err))
        return false;
    if (caching.n_cached_pages < 0 || caching.n_cached_pages >= region->n_pages)
        return fail(err, "the other server asks for what was not offered");
    region->pages += caching.n_cached_pages;
    region->n_pages -= caching.n_cached_pages;
    kv_attestation attestation = kv_attestation_of(&session->source->local->model, &session->offer->prompt,
                                                   socket_own_address(session->socket));
    if (auth_cluster_key().length > 0)
        auth_sign(auth_cluster_key(), caching.challenge, &attestation, sizeof attestation);
    return kv_check_socket(socket_send(session->socket, &attestation.tag, sizeof attestation.tag), err);
}

static bool serve_reader(const reader_session *session, error *err)
{
    kv_source *s = session->source;
    kv_region region = session->offer->region;
    int socket = session->socket;
    socket_address peer = socket_peer_address(socket);
    kv_reply reply = {.verdict = HANDOVER_GRANTED,
                      .server_id = s->local->server_id,
                      .n_pages = region.n_pages,
                      .chunk_bytes = s->local->chunk_bytes,
                      .held = state_layout_heads(region.memory->layout)};
    kv_request request;
    uint8_t signal = 0;
    char address[MAX_UCX_ADDRESS_BYTES];
    socket_set_timeout(socket, KV_TIMEOUT_SECONDS);
    if (!kv_check_socket(socket_send(socket, &reply, sizeof reply), err) ||
        !kv_receive_signal(socket, &signal, err) ||
        (signal == SIGNAL_CACHING &&
         !(serve_caching(session, &region, err) && kv_receive_signal(socket, &signal, err))) ||
        !kv_check_socket(socket_receive(socket, &request, sizeof request), err))
        return false;
    if (signal != SIGNAL_REQUEST || !is_valid_request(&request, &reply))
        return fail(err, "the other server asks for what was not offered");
    if (!kv_wants_any_head(&request))
        return true;
    if (!kv_check_socket(socket_receive(socket, address, (size_t)request.address_bytes), err))
        return false;
    kv_transport *transport = kv_transport_acquire(s->transports, session->server_id, socket, err);
    if (!transport)
        return false;
    error why_not_ucx = {""};
    bool ok = kv_transport_send(transport, socket, &region, &request,
                                (span){address, (size_t)request.address_bytes}, &why_not_ucx, err);
    kv_transport_release(s->transports, transport);
    if (ok)
        log_route(s, session, peer.host, why_not_ucx.message);
    return ok;
}

/* Under the lock. `failure` is null if the reader got what it wanted. */
static void end_session(reader_session *session, const char *failure)
{
    kv_source *s = session->source;
    offer *o = session->offer;
    close(session->socket);
    o->sockets[session->reader] = FINISHED;
    o->n_active--;
    if (failure)
        transfer_result_fail(&o->result, failure);
    review_offer(s, o);
    free(session);
    if (--s->n_threads == 0)
        pthread_cond_signal(&s->has_no_threads);
}

static void *run_session(void *argument)
{
    reader_session *session = argument;
    kv_source *s = session->source;
    error err;
    bool ok = serve_reader(session, &err);
    pthread_mutex_lock(&s->lock);
    end_session(session, ok ? NULL : err.message);
    thread_unlock_and_end(&s->joiner, &s->lock);
    return NULL;
}

/* ---- The acceptor, under the lock ---- */

static void start_session(kv_source *s, offer *o, const kv_hello *hello, int socket)
{
    reader_session *session = xmalloc(sizeof *session);
    *session = (reader_session){
        .source = s, .offer = o, .socket = socket, .reader = hello->reader, .server_id = hello->server_id};
    o->is_claimed = true;
    o->n_readers = hello->n_readers;
    o->sockets[hello->reader] = socket;
    o->n_arrived++;
    o->n_active++;
    if (++s->n_threads > MAX_READER_THREADS || thread_start(run_session, session) != 0)
        end_session(session, "too many transfers are under way");
}

/* Null unless the caller has proved that it has the ticket of an offer whose lease still runs. */
static offer *authenticate(kv_source *s, const handshake *h, const kv_hello *hello)
{
    offer *o = TAILQ_FIRST(&s->offers);
    while (o && o->ticket_id != hello->ticket_id)
        o = TAILQ_NEXT(o, link);
    return o && admits_readers(s, o) &&
                   auth_verify((span){(const char *)o->token, sizeof o->token}, h->challenge, hello,
                               sizeof *hello)
               ? o
               : NULL;
}

static handover_verdict check_fetch(const kv_source *s, const offer *o, const kv_hello *hello)
{
    bool is_new_reader =
        hello->reader >= 0 && hello->reader < hello->n_readers && hello->n_readers <= MAX_SOURCES &&
        (o->n_arrived == 0 || hello->n_readers == o->n_readers) && o->sockets[hello->reader] == NOT_ARRIVED;
    if (!is_new_reader)
        return HANDOVER_UNKNOWN;
    if (memcmp(hello->protocol, KV_PROTOCOL, sizeof hello->protocol) != 0 ||
        memcmp(&hello->model, &s->local->model, sizeof hello->model) != 0)
        return HANDOVER_OTHER_MODEL;
    if (memcmp(&hello->prompt, &o->prompt, sizeof hello->prompt) != 0)
        return HANDOVER_OTHER_PROMPT;
    return o->is_evicted ? HANDOVER_EVICTED : HANDOVER_GRANTED;
}

static void answer(kv_source *s, const handshake *h)
{
    kv_hello hello;
    memcpy(&hello, h->hello, sizeof hello);
    offer *o = authenticate(s, h, &hello);
    kv_reply reply = {.verdict = HANDOVER_UNKNOWN};
    if (o && hello.purpose == PURPOSE_FETCH) {
        reply.verdict = check_fetch(s, o, &hello);
        if (reply.verdict == HANDOVER_GRANTED) {
            start_session(s, o, &hello, h->socket);
            return;
        }
    } else if (o && hello.purpose == PURPOSE_CLAIM) {
        o->is_claimed = true;
        o->lease_end = MIN(monotonic_seconds() + s->lease_seconds, last_moment(s, o));
        reply =
            (kv_reply){.verdict = HANDOVER_GRANTED, .lease_milliseconds = (int32_t)(1e3 * s->lease_seconds)};
    } else if (o && hello.purpose == PURPOSE_RELEASE) {
        o->is_released = true;
        review_offer(s, o);
        reply.verdict = HANDOVER_GRANTED;
    }
    /* The socket is new, so its buffer has room and this cannot block. */
    socket_send(h->socket, &reply, sizeof reply);
    close(h->socket);
}

static void *run_acceptor(void *argument)
{
    kv_source *s = argument;
    for (double reviewed_at = 0; !s->is_closing;) {
        handshake h;
        bool has_hello = handshake_listener_next(&s->handshakes, REVIEW_SECONDS, &h);
        pthread_mutex_lock(&s->lock);
        if (has_hello)
            answer(s, &h);
        if (monotonic_seconds() - reviewed_at >= REVIEW_SECONDS) {
            review_offers(s);
            evict_if_needed(s);
            reviewed_at = monotonic_seconds();
        }
        pthread_mutex_unlock(&s->lock);
    }
    return NULL;
}

/* ---- Opening and closing ---- */

kv_source *kv_source_open(const local_kv *local, socket_address address, double lease_seconds,
                          const kv_transport_options *transports, error *err)
{
    kv_source *s = xcalloc(1, sizeof *s);
    s->local = local;
    s->lease_seconds = lease_seconds;
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->has_no_threads, NULL);
    TAILQ_INIT(&s->offers);
    s->handshakes.hello_bytes = sizeof(kv_hello);
    s->handshakes.listener = socket_listen(address.host, address.port, err);
    if (s->handshakes.listener < 0)
        error_prefix(err, "kv_ip and kv_port");
    else
        s->transports = kv_transport_pool_open(transports, err);
    if (s->transports)
        return s;
    kv_source_close(s);
    return NULL;
}

bool kv_source_start(kv_source *s, error *err)
{
    s->has_acceptor = pthread_create(&s->acceptor, NULL, run_acceptor, s) == 0;
    return s->has_acceptor || fail(err, "cannot start the thread that accepts KV transfers");
}

void kv_source_close(kv_source *s)
{
    if (!s)
        return;
    s->is_closing = true;
    if (s->has_acceptor)
        pthread_join(s->acceptor, NULL);
    pthread_mutex_lock(&s->lock);
    review_offers(s);
    while (s->n_threads > 0)
        pthread_cond_wait(&s->has_no_threads, &s->lock);
    thread_unlock_and_join_all(&s->joiner, &s->lock);
    kv_transport_pool_close(s->transports);
    handshake_listener_close(&s->handshakes);
    pthread_cond_destroy(&s->has_no_threads);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

socket_address kv_source_address(const kv_source *s)
{
    return socket_own_address(s->handshakes.listener);
}
