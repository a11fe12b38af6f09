/* The engine loop's thread hands each batch to libzmq, whose own thread writes it to the subscribers. Another
 * thread answers requests for replay. */
#include "cluster/kv_events/publisher.h"

#include "base/common.h"
#include "base/log.h"
#include "cluster/kv_events/event_batch.h"
#include "cluster/kv_events/zmq_library.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Events contain prompts, so they leave the host only if the operator names an endpoint. */
static const char DEFAULT_ENDPOINT[] = "tcp://127.0.0.1:5557";
static const uint64_t END_OF_REPLAY = UINT64_MAX;
enum { MAX_PORT = 65535, MAX_IDENTITY_BYTES = 255 };
/* Peers send only handshakes, subscriptions to the topic, and sequence numbers. */
enum { MAX_PEER_FRAME_BYTES = 4096 };

struct kv_event_publisher {
    const zmq_library *zmq;
    void *context, *events_socket, *replay_socket;
    char *topic;
    int32_t dp_rank;
    buffer encoded;
    pthread_t replay_thread;
    bool has_replay_thread;

    pthread_mutex_t lock; /* guards the rest, and is held only to count a reference to a batch */
    uint64_t n_batches;
    zmq_msg_t *kept; /* [n_kept]: batch number i is at i % n_kept */
    uint64_t n_kept; /* 0 without a replay socket */
};

/* ---- Sending ---- */

/* PUB and ROUTER sockets drop a whole message for a peer whose queue is full, so this never blocks. A
 * subscriber sees the loss as a gap in the numbers. Releases the batch. */
static void send_batch(const zmq_library *zmq, void *socket, const char *topic, uint64_t number,
                       zmq_msg_t *batch)
{
    uint64_t big_endian = htobe64(number);
    zmq->send(socket, topic, strlen(topic), ZMQ_SNDMORE | ZMQ_DONTWAIT);
    zmq->send(socket, &big_endian, sizeof big_endian, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    zmq->msg_send(batch, socket, ZMQ_DONTWAIT);
    zmq->msg_close(batch);
}

static double unix_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void kv_event_publisher_send(kv_event_publisher *p, const buffer *log, bool has_mla)
{
    event_batch_header header = {.unix_seconds = unix_seconds(), .dp_rank = p->dp_rank, .has_mla = has_mla};
    buffer_truncate(&p->encoded, 0);
    event_batch_write(&p->encoded, &header, log);
    zmq_msg_t batch;
    if (p->zmq->msg_init_size(&batch, p->encoded.length) != 0)
        die("there is no memory for %zu bytes of KV events", p->encoded.length);
    memcpy(p->zmq->msg_data(&batch), p->encoded.data, p->encoded.length);

    pthread_mutex_lock(&p->lock);
    uint64_t number = p->n_batches++;
    if (p->n_kept > 0)
        p->zmq->msg_copy(&p->kept[number % p->n_kept], &batch);
    pthread_mutex_unlock(&p->lock);
    send_batch(p->zmq, p->events_socket, p->topic, number, &batch);
}

/* ---- Replay ---- */

typedef struct {
    char client[MAX_IDENTITY_BYTES];
    size_t client_bytes;
    bool is_valid;
    uint64_t first_number;
} replay_request;

/* Returns the frame's whole size, though only `capacity` bytes are kept, or -1 once the publisher is closing.
 */
static int receive_frame(const kv_event_publisher *p, void *bytes, size_t capacity, int *has_more)
{
    int size = 0;
    do {
        size = p->zmq->recv(p->replay_socket, bytes, capacity, 0);
    } while (size < 0 && errno == EINTR);
    size_t option_bytes = sizeof *has_more;
    return size < 0 || p->zmq->getsockopt(p->replay_socket, ZMQ_RCVMORE, has_more, &option_bytes) != 0 ? -1
                                                                                                       : size;
}

/* Returns false once the publisher is closing. */
static bool receive_request(const kv_event_publisher *p, replay_request *request)
{
    int has_more = 0, n_frames = 1;
    int size = receive_frame(p, request->client, sizeof request->client, &has_more);
    request->client_bytes = MIN((size_t)MAX(size, 0), sizeof request->client);
    uint64_t big_endian = 0;
    for (; size >= 0 && has_more; n_frames++)
        size = receive_frame(p, &big_endian, sizeof big_endian, &has_more);
    request->is_valid = n_frames == 3 && size == sizeof big_endian;
    request->first_number = be64toh(big_endian);
    return size >= 0;
}

static void send_replayed(const kv_event_publisher *p, const replay_request *request, const char *topic,
                          uint64_t number, zmq_msg_t *batch)
{
    p->zmq->send(p->replay_socket, request->client, request->client_bytes, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    p->zmq->send(p->replay_socket, "", 0, ZMQ_SNDMORE | ZMQ_DONTWAIT);
    send_batch(p->zmq, p->replay_socket, topic, number, batch);
}

/* Finds the first kept batch whose number is at least *number. Returns false if there is none. */
static bool copy_kept_batch(kv_event_publisher *p, uint64_t *number, zmq_msg_t *batch)
{
    pthread_mutex_lock(&p->lock);
    *number = MAX(*number, p->n_batches - MIN(p->n_batches, p->n_kept));
    bool is_found = *number < p->n_batches;
    if (is_found)
        p->zmq->msg_copy(batch, &p->kept[*number % p->n_kept]);
    pthread_mutex_unlock(&p->lock);
    return is_found;
}

static void replay(kv_event_publisher *p, const replay_request *request)
{
    zmq_msg_t batch;
    p->zmq->msg_init(&batch);
    for (uint64_t number = request->first_number; copy_kept_batch(p, &number, &batch); number++) {
        send_replayed(p, request, p->topic, number, &batch);
        p->zmq->msg_init(&batch);
    }
    send_replayed(p, request, "", END_OF_REPLAY, &batch);
}

static void *serve_replays(void *argument)
{
    kv_event_publisher *p = argument;
    for (replay_request request; receive_request(p, &request);)
        if (request.is_valid)
            replay(p, &request);
    return NULL;
}

/* ---- Endpoints ---- */

static bool has_scheme(const char *endpoint, const char *scheme)
{
    return strncmp(endpoint, scheme, strlen(scheme)) == 0;
}

bool kv_events_endpoint_of_rank(const char *endpoint, int32_t dp_rank, buffer *out, error *err)
{
    buffer_truncate(out, 0);
    buffer_append_text(out, endpoint);
    if (has_scheme(endpoint, "ipc://")) {
        if (dp_rank > 0)
            buffer_printf(out, "_dp%d", dp_rank);
        return true;
    }
    if (!has_scheme(endpoint, "tcp://"))
        return fail(err, "%s does not start with tcp:// or ipc://", endpoint);
    const char *digits = strrchr(endpoint, ':') + 1;
    if (strcmp(digits, "*") == 0 || strcmp(digits, "0") == 0)
        return true;
    char *end = NULL;
    long port = strtol(digits, &end, 10);
    if (*end || port < 1 || port > MAX_PORT - dp_rank)
        return fail(err, "%s does not end in a port from 1 to %d", endpoint, MAX_PORT - dp_rank);
    buffer_truncate(out, (size_t)(digits - endpoint));
    buffer_printf(out, "%ld", port + dp_rank);
    return true;
}

bool kv_events_address_of_rank(const char *endpoint, int32_t dp_rank, socket_address *address, error *err)
{
    if (!has_scheme(endpoint, "tcp://"))
        return fail(err, "only the first host can publish at %s; give a TCP endpoint", endpoint);
    buffer own = {0};
    bool ok = kv_events_endpoint_of_rank(endpoint, dp_rank, &own, err);
    if (ok) {
        char *host = own.data + strlen("tcp://"), *colon = strrchr(own.data, ':');
        address->port = (int32_t)strtol(colon + 1, NULL, 10);
        *colon = '\0';
        host += *host == '[';
        host[strcspn(host, "]")] = '\0';
        snprintf(address->host, sizeof address->host, "%s", *host == '*' ? "0.0.0.0" : host);
    }
    buffer_free(&own);
    return ok;
}

/* This is vLLM's rule. Any other endpoint is the address of a subscriber. */
const char *kv_events_bound_endpoint(const kv_events_options *options)
{
    const char *endpoint = options->endpoint;
    if (!endpoint)
        return DEFAULT_ENDPOINT;
    return strchr(endpoint, '*') || strstr(endpoint, "::") || has_scheme(endpoint, "ipc://") ? endpoint
                                                                                             : NULL;
}

/* ---- Opening and closing ---- */

typedef struct {
    int type;
    int high_water_mark;
    const char *endpoint;
    bool binds;
    const char *purpose; /* for the log */
    int listener;        /* 0, or an open socket that replaces the endpoint */
    const char *relaying_host;
} socket_plan;

static bool attach_socket(const kv_event_publisher *p, void *socket, const socket_plan *plan,
                          const char *endpoint, error *err)
{
    const zmq_library *zmq = p->zmq;
    int linger_ms = 0, uses_ipv6 = strchr(endpoint, '[') || strstr(endpoint, "::");
    int64_t max_frame_bytes = MAX_PEER_FRAME_BYTES + (int64_t)strlen(p->topic);
    char actual[1024];
    size_t actual_bytes = sizeof actual;
    if (!socket || zmq->setsockopt(socket, ZMQ_LINGER, &linger_ms, sizeof linger_ms) != 0 ||
        zmq->setsockopt(socket, ZMQ_IPV6, &uses_ipv6, sizeof uses_ipv6) != 0 ||
        zmq->setsockopt(socket, ZMQ_MAXMSGSIZE, &max_frame_bytes, sizeof max_frame_bytes) != 0 ||
        zmq->setsockopt(socket, ZMQ_SNDHWM, &plan->high_water_mark, sizeof plan->high_water_mark) != 0 ||
        (plan->binds ? zmq->bind : zmq->connect)(socket, endpoint) != 0 ||
        zmq->getsockopt(socket, ZMQ_LAST_ENDPOINT, actual, &actual_bytes) != 0)
        return fail(err, "cannot %s %s: %s", plan->binds ? "listen on" : "connect to", endpoint,
                    zmq->strerror(errno));
    log_info("KV events of data-parallel rank %d are %s %s %s", p->dp_rank, plan->purpose,
             plan->binds ? "at" : "to", plan->binds ? actual : endpoint);
    return true;
}

/* libzmq closes the descriptor that it is given, so it gets a copy. It still wants to be told the address. */
static bool attach_listener(const kv_event_publisher *p, void *socket, const socket_plan *plan, error *err)
{
    socket_address own = socket_own_address(plan->listener);
    int copy = fcntl(plan->listener, F_DUPFD_CLOEXEC, 0), uses_ipv6 = strchr(own.host, ':') != NULL;
    char endpoint[sizeof own.host + 32];
    snprintf(endpoint, sizeof endpoint, uses_ipv6 ? "tcp://[%s]:%d" : "tcp://%s:%d", own.host, own.port);
    const zmq_library *zmq = p->zmq;
    if (copy < 0 || !socket || zmq->setsockopt(socket, ZMQ_IPV6, &uses_ipv6, sizeof uses_ipv6) != 0 ||
        zmq->setsockopt(socket, ZMQ_TCP_ACCEPT_FILTER, plan->relaying_host, strlen(plan->relaying_host)) !=
            0 ||
        zmq->setsockopt(socket, ZMQ_USE_FD, &copy, sizeof copy) != 0) {
        fail(err, "cannot publish for the host at %s: %s", plan->relaying_host, zmq->strerror(errno));
        if (copy >= 0)
            close(copy);
        return false;
    }
    return attach_socket(p, socket, plan, endpoint, err);
}

/* The caller closes *socket, even after a failure. */
static bool open_socket(const kv_event_publisher *p, void **socket, socket_plan plan, error *err)
{
    *socket = p->zmq->socket(p->context, plan.type);
    if (plan.listener)
        return attach_listener(p, *socket, &plan, err);
    buffer endpoint = {0};
    bool ok = kv_events_endpoint_of_rank(plan.endpoint, p->dp_rank, &endpoint, err) &&
              attach_socket(p, *socket, &plan, endpoint.data, err);
    buffer_free(&endpoint);
    return ok;
}

static bool open_events_socket(kv_event_publisher *p, const kv_events_options *options, error *err)
{
    socket_plan plan = {.type = ZMQ_PUB,
                        .high_water_mark = options->high_water_mark,
                        .endpoint = options->endpoint ? options->endpoint : DEFAULT_ENDPOINT,
                        .binds = kv_events_bound_endpoint(options) != NULL,
                        .purpose = "published",
                        .listener = options->events_listener,
                        .relaying_host = options->relaying_host};
    return open_socket(p, &p->events_socket, plan, err);
}

static bool start_replay(kv_event_publisher *p, const kv_events_options *options, error *err)
{
    p->n_kept = (uint64_t)options->n_kept_batches;
    p->kept = xcalloc(p->n_kept, sizeof *p->kept);
    for (uint64_t i = 0; i < p->n_kept; i++)
        p->zmq->msg_init(&p->kept[i]);
    /* libzmq notices late that a peer has read its messages, so a whole replay needs twice the room. */
    socket_plan plan = {.type = ZMQ_ROUTER,
                        .high_water_mark = 2 * (options->n_kept_batches + 1),
                        .endpoint = options->replay_endpoint,
                        .binds = true,
                        .purpose = "replayed",
                        .listener = options->replay_listener,
                        .relaying_host = options->relaying_host};
    if (!open_socket(p, &p->replay_socket, plan, err))
        return false;
    int code = pthread_create(&p->replay_thread, NULL, serve_replays, p);
    p->has_replay_thread = code == 0;
    return code == 0 || fail(err, "cannot start the thread for replay: %s", strerror(code));
}

kv_event_publisher *kv_event_publisher_open(const kv_events_options *options, int32_t dp_rank, error *err)
{
    kv_event_publisher *p = xmalloc(sizeof *p);
    *p = (kv_event_publisher){.zmq = zmq_library_open(err),
                              .topic = xstrdup(options->topic ? options->topic : ""),
                              .dp_rank = dp_rank,
                              .lock = PTHREAD_MUTEX_INITIALIZER};
    if (p->zmq) {
        p->context = p->zmq->ctx_new();
        if (!p->context)
            fail(err, "libzmq cannot start: %s", p->zmq->strerror(errno));
    }
    if (p->context && open_events_socket(p, options, err) &&
        (!(options->replay_endpoint || options->replay_listener) || start_replay(p, options, err)))
        return p;
    error_prefix(err, "--kv-events-config");
    kv_event_publisher_close(p);
    return NULL;
}

static void close_context(kv_event_publisher *p)
{
    const zmq_library *zmq = p->zmq;
    zmq->ctx_shutdown(p->context);
    if (p->has_replay_thread)
        pthread_join(p->replay_thread, NULL);
    for (uint64_t i = 0; i < p->n_kept; i++)
        zmq->msg_close(&p->kept[i]);
    if (p->replay_socket)
        zmq->close(p->replay_socket);
    if (p->events_socket)
        zmq->close(p->events_socket);
    while (zmq->ctx_term(p->context) != 0 && errno == EINTR)
        continue;
}

void kv_event_publisher_close(kv_event_publisher *p)
{
    if (!p)
        return;
    if (p->context)
        close_context(p);
    pthread_mutex_destroy(&p->lock);
    buffer_free(&p->encoded);
    free(p->kept);
    free(p->topic);
    free(p);
}
