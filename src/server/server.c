/* The HTTP thread's event loop: starting it, accepting connections, and shutting down. */
#include "server/server.h"

#include "base/common.h"
#include "base/log.h"
#include "base/progress.h"
#include "server/http/client.h"
#include "server/http/connections.h"
#include "server/http/routes.h"
#include "server/ports.h"
#include "server/startup_thread.h"
#include "server/stats_log.h"
#include "server/watchdog.h"

#include <event2/event.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* After the engine fails, the server stays up for this long: enough for clients to read their errors, and for
 * a probe to learn the cause. */
enum { FAILURE_LINGER_SECONDS = 5 };

static const int stop_signals[] = {SIGINT, SIGTERM};
static const api_error stopping = {.status = HTTP_SERVUNAVAIL, .cause = {"the server is shutting down"}};

struct server {
    server_ports ports;
    server_options options;
    tls_context *tls;      /* null for plain HTTP */
    span_exporter *traces; /* null without --otlp-traces-endpoint */
    struct event_base *loop;
    struct evhttp *http;
    connection_set *connections;
    memory_budget memory;

    /* These are zeroed until the model is loaded. */
    service service; /* what the ports' services share */
    struct event *signals[COUNT_OF(stop_signals)];
    struct event *each_second, *stats_due, *deadline;
    active_requests requests;
    stats_log stats;
    watchdog watchdog;
    engine_health health;
    api_error closed; /* once it has a status, every new request gets this error */
    /* The loop ends once no request is active and no prompt's state is held for a decode server. */
    bool is_stopping;
    bool is_overdue; /* the shutdown timeout has passed, so held state is no longer waited for */
};

/* ---- Listening ---- */

static void refuse_while_starting(const server *s, struct evhttp_request *request)
{
    api_error why = {.status = HTTP_SERVUNAVAIL};
    progress_describe(&why.cause);
    error_prefix(&why.cause, "the server is starting");
    /* The log can still block. A line for each probe would fill a pipe that nobody reads, and stop the load.
     */
    server_options unlogged = s->options;
    unlogged.disable_access_log = true;
    route_refuse(&unlogged, request, &why);
}

static void on_request(struct evhttp_request *request, void *argument)
{
    server *s = argument;
    connection *from = connections_begin_request(s->connections, request);
    if (!s->service.engine) {
        refuse_while_starting(s, request);
    } else if (s->closed.status) {
        route_refuse(&s->options, request, &s->closed);
    } else {
        route_request(&s->requests, &ports_find(&s->ports, connection_socket(from))->service, from, request);
    }
}

static bool admit_connection(void *ports, int socket)
{
    return ports_admit(ports, socket);
}

static bool bind_listeners(server *s, const listener *listeners, int32_t count, error *err)
{
    for (const listener *l = listeners; l < listeners + count; l++) {
        struct evconnlistener *acceptor = listener_accept_on(l, s->loop, NULL, NULL);
        if (!acceptor || !evhttp_bind_listener(s->http, acceptor))
            return fail(err, "cannot serve HTTP at %s", l->address);
        ports_add(&s->ports, l);
    }
    return true;
}

static bool open_http(server *s, error *err)
{
    s->loop = event_base_new();
    if (!s->loop)
        return fail(err, "cannot start an event loop");
    s->http = evhttp_new(s->loop);
    if (!s->http)
        return fail(err, "cannot start the HTTP server");
    s->connections = connections_open(s->loop, s->http, s->tls, &s->options, &s->memory);
    connections_filter(s->connections, admit_connection, &s->ports);
    evhttp_set_gencb(s->http, on_request, s);
    evhttp_set_allowed_methods(s->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD | EVHTTP_REQ_POST | EVHTTP_REQ_PUT |
                                            EVHTTP_REQ_PATCH | EVHTTP_REQ_DELETE | EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(s->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(s->http, MAX_BODY_BYTES);
    /* Discards the rest of a body that is too large, so that its sender gets to read the 413. */
    evhttp_set_flags(s->http, EVHTTP_SERVER_LINGERING_CLOSE);
    evhttp_set_timeout(s->http, CLIENT_TIMEOUT_SECONDS);
    return true;
}

/* ---- Stopping ---- */

static void set_deadline(server *s, int32_t seconds)
{
    event_add(s->deadline, &(struct timeval){.tv_sec = seconds});
}

static void on_deadline(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    server *s = argument;
    /* The engine's thread cannot be joined, and it still refers to the requests. */
    if (s->health == ENGINE_STUCK) {
        log_flush();
        _exit(EXIT_FAILURE);
    }
    s->is_stopping = s->is_overdue = true;
    active_requests_abort(&s->requests, &s->closed);
}

static void on_each_second(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    server *s = argument;
    active_requests_keep_alive(&s->requests);
    api_error why = {.status = HTTP_SERVUNAVAIL};
    s->health = watchdog_check(&s->watchdog, &why.cause);
    if (s->health == ENGINE_HEALTHY)
        return;
    log_error("stopping in %d s: %s", FAILURE_LINGER_SECONDS, why.cause.message);
    s->closed = why;
    active_requests_abort(&s->requests, &why);
    event_del(s->each_second);
    set_deadline(s, FAILURE_LINGER_SECONDS);
}

static void on_stop_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    server *s = argument;
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    s->is_stopping = true;
    if (s->health == ENGINE_HEALTHY) {
        s->closed = stopping;
        set_deadline(s, number == SIGTERM ? s->options.shutdown_timeout : 0);
    }
    /* A second signal then ends the process at once. */
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        event_del(s->signals[i]);
}

/* ---- Starting ---- */

static bool open_traces(server *s, error *err)
{
    const char *collector = s->options.otlp_traces_endpoint;
    s->traces = collector ? span_exporter_open(collector, err) : NULL;
    return s->traces || !collector;
}

/* The default limit is a share of the available memory, which loading the model lowers. The limit is
 * therefore set at the start, for the bodies that arrive during the load, and again afterwards. */
static void set_memory_limit(server *s)
{
    s->memory.limit = memory_budget_limit(s->options.max_request_gib);
}

server *server_open(const listener *listeners, int32_t count, const server_options *options, error *err)
{
    signal(SIGPIPE, SIG_IGN);
    server *s = xmalloc(sizeof *s);
    *s = (server){.options = *options};
    set_memory_limit(s);
    if (!tls_open(&options->tls, &s->tls, err) || !open_traces(s, err) || !open_http(s, err) ||
        !bind_listeners(s, listeners, count, err)) {
        server_close(s);
        return NULL;
    }
    return s;
}

static void free_event(struct event *e)
{
    if (e)
        event_free(e);
}

void server_close(server *s)
{
    if (!s)
        return;
    startup_thread_stop();
    if (s->http)
        evhttp_free(s->http);
    connections_close(s->connections);
    active_requests_close(&s->requests);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        free_event(s->signals[i]);
    free_event(s->deadline);
    free_event(s->each_second);
    free_event(s->stats_due);
    if (s->loop)
        event_base_free(s->loop);
    INVARIANT(s->memory.used == 0);
    ports_free(&s->ports);
    service_close(&s->service);
    span_exporter_close(s->traces);
    tls_close(s->tls);
    free(s);
}

bool server_answer_while_loading(server *s, error *err)
{
    log_info("glim %s is starting; /health at %s gives its progress", glim_version(),
             s->ports.items[0].listener.address);
    return startup_thread_start(s->loop, err);
}

bool server_add_listeners(server *s, const listener *listeners, int32_t count, error *err)
{
    startup_thread_stop();
    return bind_listeners(s, listeners, count, err) && startup_thread_start(s->loop, err);
}

static void on_stats_due(evutil_socket_t fd, short events, void *stats)
{
    (void)fd, (void)events;
    stats_log_write(stats);
}

static void start_stats_log(server *s)
{
    long microseconds = (long)(1e6 * s->options.log_stats_seconds);
    if (s->options.disable_log_stats || microseconds == 0)
        return;
    s->stats = stats_log_create(s->service.engine);
    s->stats_due = event_new(s->loop, -1, EV_PERSIST, on_stats_due, &s->stats);
    event_add(s->stats_due,
              &(struct timeval){.tv_sec = microseconds / 1000000, .tv_usec = microseconds % 1000000});
}

static void start_events(server *s)
{
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        s->signals[i] = evsignal_new(s->loop, stop_signals[i], on_stop_signal, s);
        event_add(s->signals[i], NULL);
    }
    s->watchdog = watchdog_create(s->service.engine, s->options.step_timeout);
    s->deadline = evtimer_new(s->loop, on_deadline, s);
    s->each_second = event_new(s->loop, -1, EV_PERSIST, on_each_second, s);
    event_add(s->each_second, &(struct timeval){.tv_sec = 1});
    start_stats_log(s);
}

bool server_run(server *s, glim_engine *engine, const chat_template *template, error *err)
{
    startup_thread_stop();
    set_memory_limit(s);
    if (!service_open(&s->service, engine, template, &s->options, err) ||
        !active_requests_open(&s->requests, &s->service, &s->memory, s->traces, s->loop, err))
        return false;
    start_events(s);
    ports_open_services(&s->ports, &s->service);
    for (const server_port *port = s->ports.items; port < s->ports.items + s->ports.count; port++)
        if (!*port->listener.only_client.host)
            listener_log(&port->listener, &s->options);
    while (!s->is_stopping || !LIST_EMPTY(&s->requests.open) ||
           (!s->is_overdue && glim_read_stats(engine).n_held_prompts > 0))
        event_base_loop(s->loop, EVLOOP_ONCE);
    /* Send the last replies to the clients that can take them without waiting. */
    event_base_loop(s->loop, EVLOOP_NONBLOCK | EVLOOP_ONCE);
    return s->health == ENGINE_HEALTHY || fail(err, "%s", s->closed.cause.message);
}
