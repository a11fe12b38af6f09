#include "server/connections.h"

#include "base/common.h"
#include "base/log.h"
#include "server/client.h"
#include "server/openai.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http_struct.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <sys/socket.h>

/* Beyond those that may be busy, so that a full server can still read a probe, or a request to refuse. */
enum { SPARE_CONNECTIONS = 64 };
/* For files, ranks, handovers and fetched images. */
enum { OTHER_DESCRIPTORS = 512 };
enum { MAX_PIPELINED_BYTES = 64 << 10 };

typedef struct connection {
    TAILQ_ENTRY(connection) link;
    connection_set *set;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    struct evbuffer_cb_entry *meter;
    bool is_busy;
    int64_t n_received; /* since its last reply ended */
    void (*on_close)(void *user);
    void *user;
} connection;

typedef TAILQ_HEAD(, connection) connection_list;

struct connection_set {
    int32_t most_busy;
    int64_t most_bytes;
    connection_list arrivals;
    connection_list quiet;      /* those that are not busy, by how long they have not been */
    connection **by_descriptor; /* [n_descriptors] */
    int32_t n_descriptors, n_open, n_busy;
    int64_t n_received;
    struct event *review;
};

/* ---- One connection ---- */

static void set_received(connection *c, int64_t n_bytes)
{
    c->set->n_received += n_bytes - c->n_received;
    c->n_received = n_bytes;
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    (void)input;
    connection *c = argument;
    set_received(c, c->n_received + (int64_t)change->n_added);
    if (c->n_received > MAX_HEADER_BYTES && c->set->n_received > c->set->most_bytes)
        event_active(c->set->review, 0, 0);
}

static void on_reply_sent(struct evhttp_request *request, void *argument)
{
    (void)request;
    connection *c = argument;
    c->is_busy = false;
    bufferevent_setwatermark(c->socket, EV_READ, 0, 0);
    c->set->n_busy--;
    TAILQ_INSERT_TAIL(&c->set->quiet, c, link);
    set_received(c, (int64_t)evbuffer_get_length(bufferevent_get_input(c->socket)));
}

static void on_closed(struct evhttp_connection *http, void *argument)
{
    (void)http;
    connection *c = argument;
    connection_set *set = c->set;
    if (c->on_close)
        c->on_close(c->user);
    if (!c->is_busy)
        TAILQ_REMOVE(&set->quiet, c, link);
    set->n_busy -= c->is_busy;
    set->n_open--;
    set_received(c, 0);
    evbuffer_remove_cb_entry(bufferevent_get_input(c->socket), c->meter);
    free(c);
}

bool connections_note_request(connection_set *set, struct evhttp_request *request)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    connection *c = set->by_descriptor[bufferevent_getfd(socket)];
    TAILQ_REMOVE(&set->quiet, c, link);
    c->is_busy = true;
    /* evhttp may read on while it replies, and would keep any amount for a client that takes nothing. */
    bufferevent_setwatermark(socket, EV_READ, 0, MAX_PIPELINED_BYTES);
    evhttp_request_set_on_complete_cb(request, on_reply_sent, c);
    return ++set->n_busy <= set->most_busy;
}

void connection_watch(struct evhttp_request *request, void (*on_close)(void *user), void *user)
{
    connection *c = request->on_complete_cb_arg;
    c->on_close = on_close;
    c->user = user;
}

/* ---- Arrivals ---- */

/* This is all that libevent 2.1 tells of a new connection, and it has yet to make that connection's object.
 */
static struct bufferevent *on_arrival(struct event_base *loop, void *argument)
{
    connection_set *set = argument;
    connection *c = xmalloc(sizeof *c);
    *c = (connection){.set = set, .socket = bufferevent_socket_new(loop, -1, 0)};
    if (!c->socket)
        die("out of memory for a connection");
    bufferevent_incref(c->socket);
    TAILQ_INSERT_TAIL(&set->arrivals, c, link);
    event_active(set->review, 0, 0);
    return c->socket;
}

static void file_by_descriptor(connection_set *set, connection *c)
{
    int descriptor = bufferevent_getfd(c->socket);
    if (descriptor >= set->n_descriptors) {
        set->n_descriptors = 2 * descriptor + 1;
        set->by_descriptor =
            xrealloc(set->by_descriptor, (size_t)set->n_descriptors, sizeof *set->by_descriptor);
    }
    set->by_descriptor[descriptor] = c;
}

/* Runs before the loop next polls, and so before anything is read. By now the argument of the socket's
 * callbacks is evhttp's object, or null if evhttp has given the socket up. */
static void adopt_arrivals(connection_set *set)
{
    connection *next = TAILQ_FIRST(&set->arrivals);
    TAILQ_INIT(&set->arrivals);
    for (connection *c; (c = next);) {
        next = TAILQ_NEXT(c, link);
        void *http = NULL;
        bufferevent_getcb(c->socket, NULL, NULL, NULL, &http);
        bufferevent_decref(c->socket);
        if (!http) {
            free(c);
            continue;
        }
        c->http = http;
        c->meter = evbuffer_add_cb(bufferevent_get_input(c->socket), on_input, c);
        evhttp_connection_set_closecb(c->http, on_closed, c);
        file_by_descriptor(set, c);
        TAILQ_INSERT_TAIL(&set->quiet, c, link);
        set->n_open++;
    }
}

/* ---- Turning away ---- */

/* evhttp has no request to reply to, so the refusal goes straight to the socket, if that has room. */
static void turn_away(connection *c, const char *cause)
{
    refusal why = {.status = STATUS_TOO_MANY};
    fail(&why.cause, "%s; try again later", cause);
    buffer body = {0}, message = {0};
    openai_write_error(&body, &why);
    buffer_printf(&message,
                  "HTTP/1.1 %d Too Many Requests\r\nConnection: close\r\nContent-Type: " JSON_CONTENT
                  "\r\nContent-Length: %zu\r\n\r\n%s",
                  why.status, body.length, body.data);
    send(bufferevent_getfd(c->socket), message.data, message.length, MSG_NOSIGNAL | MSG_DONTWAIT);
    buffer_free(&body);
    buffer_free(&message);
    evhttp_connection_free(c->http);
}

/* Null if no unfinished request is larger than headers alone may be. */
static connection *largest_sender(const connection_set *set)
{
    connection *largest = NULL;
    for (connection *c = TAILQ_FIRST(&set->quiet); c; c = TAILQ_NEXT(c, link))
        if (c->n_received > (largest ? largest->n_received : MAX_HEADER_BYTES))
            largest = c;
    return largest;
}

static void review(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    connection_set *set = argument;
    adopt_arrivals(set);
    while (set->n_open - SPARE_CONNECTIONS > set->most_busy && !TAILQ_EMPTY(&set->quiet))
        turn_away(TAILQ_FIRST(&set->quiet), "there are too many connections (--max-connections)");
    for (connection *c; set->n_received > set->most_bytes && (c = largest_sender(set));)
        turn_away(c, "requests take too much memory (--max-request-gb)");
}

/* ---- The set ---- */

/* The usual soft limit of 1,024 descriptors is fewer than the requests that may run at once. */
static int32_t settle_limit(int32_t wanted)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    int64_t n_descriptors = (int64_t)MIN(limit.rlim_max, INT32_MAX);
    int32_t most = (int32_t)MAX(n_descriptors - OTHER_DESCRIPTORS - SPARE_CONNECTIONS, n_descriptors / 4);
    if (most < wanted)
        log_info("--max-connections is lowered from %d to %d, since the process may open only %d files",
                 wanted, most, (int)n_descriptors);
    return wanted > 0 ? MIN(wanted, most) : most;
}

connection_set *connections_open(struct event_base *loop, struct evhttp *http, const server_options *options)
{
    connection_set *set = xcalloc(1, sizeof *set);
    set->most_busy = settle_limit(options->max_connections);
    set->most_bytes = options->max_request_gib > 0 ? (int64_t)(options->max_request_gib * 0x1p30) : INT64_MAX;
    TAILQ_INIT(&set->arrivals);
    TAILQ_INIT(&set->quiet);
    set->review = event_new(loop, -1, 0, review, set);
    evhttp_set_bevcb(http, on_arrival, set);
    return set;
}

void connections_close(connection_set *set)
{
    if (!set)
        return;
    adopt_arrivals(set);
    INVARIANT(set->n_open == 0 && set->n_busy == 0 && set->n_received == 0);
    event_free(set->review);
    free(set->by_descriptor);
    free(set);
}
