#include "server/http/connections.h"

#include "base/common.h"
#include "base/log.h"
#include "server/api/openai.h"
#include "server/http/client.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>

/* Connections beyond those that may be busy, so that a full server can still answer a probe or send a 429. */
enum { SPARE_CONNECTIONS = 64 };
/* File descriptors kept for files, other ranks, KV transfers and image downloads. */
enum { OTHER_DESCRIPTORS = 512 };
enum { MAX_PIPELINED_BYTES = 64 << 10 };

/* While a large request is arriving, the budget is checked this often, since other requests grow meanwhile.
 */
static const struct timeval review_interval = {.tv_usec = 100 * 1000};

struct connection {
    TAILQ_ENTRY(connection) link;
    connection_set *set;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    struct evbuffer_cb_entry *meter;
    bool is_busy;
    int64_t n_received; /* bytes of requests that are still arriving */
    void (*on_close)(void *user);
    void *user;
};

typedef TAILQ_HEAD(, connection) connection_list;

struct connection_set {
    int32_t max_busy;
    tls_context *tls;
    memory_budget *memory;
    connection_list arrivals;   /* accepted, but not yet adopted */
    connection_list quiet;      /* the connections that are not busy, longest idle first */
    connection **by_descriptor; /* [n_descriptors] */
    int32_t n_descriptors, n_open, n_busy;
    int64_t n_received;
    bool (*admit)(void *user, int socket); /* or null */
    void *admit_user;
    struct event *review; /* adopts arrivals, and enforces the limits */
};

/* ---- One connection ---- */

static void set_received(connection *c, int64_t n_bytes)
{
    c->set->n_received += n_bytes - c->n_received;
    c->n_received = n_bytes;
}

/* Arriving bytes are not in the budget's own count, so they never make a request that has arrived fail. They
 * may use only what those requests leave. */
static bool is_over_budget(const connection_set *set)
{
    return (size_t)set->n_received + set->memory->used > set->memory->limit;
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument)
{
    (void)input;
    connection *c = argument;
    set_received(c, c->n_received + (int64_t)change->n_added);
    if (c->n_received <= MAX_HEADER_BYTES)
        return;
    if (is_over_budget(c->set))
        event_active(c->set->review, 0, 0);
    else if (!evtimer_pending(c->set->review, NULL))
        evtimer_add(c->set->review, &review_interval);
}

static void on_reply_sent(struct evhttp_request *request, void *argument)
{
    (void)request;
    connection *c = argument;
    c->is_busy = false;
    bufferevent_setwatermark(c->socket, EV_READ, 0, 0);
    tls_take_pending_input(c->socket);
    c->set->n_busy--;
    TAILQ_INSERT_TAIL(&c->set->quiet, c, link);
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
    tls_say_goodbye(c->socket);
    evbuffer_remove_cb_entry(bufferevent_get_input(c->socket), c->meter);
    free(c);
}

connection *connections_begin_request(connection_set *set, struct evhttp_request *request)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    connection *c = set->by_descriptor[bufferevent_getfd(socket)];
    TAILQ_REMOVE(&set->quiet, c, link);
    c->is_busy = true;
    /* From now on the request accounts for its own body. Only pipelined data remains to be counted here. */
    set_received(c, (int64_t)evbuffer_get_length(bufferevent_get_input(socket)));
    /* evhttp keeps reading while it replies, and would buffer without limit for a client that never reads. */
    bufferevent_setwatermark(socket, EV_READ, 0, MAX_PIPELINED_BYTES);
    evhttp_request_set_on_complete_cb(request, on_reply_sent, c);
    set->n_busy++;
    return c;
}

bool connections_are_within_limit(const connection *c)
{
    return c->set->n_busy <= c->set->max_busy;
}

int connection_socket(const connection *c)
{
    return bufferevent_getfd(c->socket);
}

memory_budget *connection_memory(const connection *c)
{
    return c->set->memory;
}

void connection_watch(connection *c, void (*on_close)(void *user), void *user)
{
    c->on_close = on_close;
    c->user = user;
}

/* ---- Arrivals ---- */

/* This callback is libevent 2.1's only notice of a new connection. It comes before the evhttp_connection
 * exists, so the rest is left to adopt_arrivals(). */
static struct bufferevent *on_arrival(struct event_base *loop, void *argument)
{
    connection_set *set = argument;
    connection *c = xmalloc(sizeof *c);
    *c = (connection){.set = set,
                      .socket = set->tls ? tls_accept(set->tls, loop) : bufferevent_socket_new(loop, -1, 0)};
    if (!c->socket)
        die("out of memory for a connection");
    bufferevent_incref(c->socket);
    TAILQ_INSERT_TAIL(&set->arrivals, c, link);
    event_active(set->review, 0, 0);
    return c->socket;
}

static void index_by_descriptor(connection_set *set, connection *c)
{
    int descriptor = bufferevent_getfd(c->socket);
    if (descriptor >= set->n_descriptors) {
        set->n_descriptors = 2 * descriptor + 1;
        set->by_descriptor =
            xrealloc(set->by_descriptor, (size_t)set->n_descriptors, sizeof *set->by_descriptor);
    }
    set->by_descriptor[descriptor] = c;
}

/* Runs before the loop next polls, and so before anything is read. By now the argument of the bufferevent's
 * callbacks is its evhttp_connection, or null if evhttp has dropped the connection. */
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
        index_by_descriptor(set, c);
        TAILQ_INSERT_TAIL(&set->quiet, c, link);
        set->n_open++;
        if (set->admit && !set->admit(set->admit_user, connection_socket(c)))
            evhttp_connection_free(c->http);
    }
}

/* ---- Enforcing the limits ---- */

/* evhttp has no request to reply to, so the 429 is written straight to the socket, if there is room. */
static void reject_connection(connection *c, const char *cause)
{
    api_error why = {.status = STATUS_TOO_MANY};
    fail(&why.cause, "%s; try again later", cause);
    buffer body = {0}, message = {0};
    openai_write_error(&body, &why);
    buffer_printf(&message,
                  "HTTP/1.1 %d Too Many Requests\r\nConnection: close\r\nContent-Type: " JSON_CONTENT
                  "\r\nContent-Length: %zu\r\n\r\n%s",
                  why.status, body.length, body.data);
    tls_send_now(c->socket, buffer_span(&message));
    buffer_free(&body);
    buffer_free(&message);
    evhttp_connection_free(c->http);
}

/* The connection with the largest unfinished request, or null if none is larger than the limit on headers. */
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
    while (set->n_open - SPARE_CONNECTIONS > set->max_busy && !TAILQ_EMPTY(&set->quiet))
        reject_connection(TAILQ_FIRST(&set->quiet), "there are too many connections (--max-connections)");
    for (connection *c; is_over_budget(set) && (c = largest_sender(set));)
        reject_connection(c, "requests take too much memory (--max-request-gb)");
    if (set->n_received > MAX_HEADER_BYTES)
        evtimer_add(set->review, &review_interval);
}

/* ---- The set ---- */

/* The usual soft limit of 1,024 descriptors is fewer than the requests that may run at once. */
static int32_t resolve_connection_limit(int32_t wanted)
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

connection_set *connections_open(struct event_base *loop, struct evhttp *http, tls_context *tls,
                                 const server_options *options, memory_budget *memory)
{
    connection_set *set = xcalloc(1, sizeof *set);
    set->max_busy = resolve_connection_limit(options->max_connections);
    set->tls = tls;
    set->memory = memory;
    TAILQ_INIT(&set->arrivals);
    TAILQ_INIT(&set->quiet);
    set->review = event_new(loop, -1, 0, review, set);
    evhttp_set_bevcb(http, on_arrival, set);
    return set;
}

void connections_filter(connection_set *set, bool (*admit)(void *user, int socket), void *user)
{
    set->admit = admit;
    set->admit_user = user;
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
