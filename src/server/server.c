/* The event loop, its listening socket, and stopping. */
#include "server/server.h"

#include "base/common.h"
#include "base/log.h"
#include "server/client.h"
#include "server/connections.h"
#include "server/routes.h"
#include "server/watchdog.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Each grammar gets a thread of its own, within reason, so that a slow one holds up no other. They yield to
 * the threads that everyone waits for. */
enum { MAX_WORKERS = 4, MAX_COMPILERS = 64, COMPILER_NICENESS = 5 };
/* Long enough for clients to read their errors, and for a probe to learn the cause. */
enum { FAILURE_LINGER_SECONDS = 5 };

static const int stop_signals[] = {SIGINT, SIGTERM};
static const refusal stopping = {.status = HTTP_SERVUNAVAIL, .cause = {"the server is shutting down"}};

typedef struct {
    service service;
    struct event_base *loop;
    struct evhttp *http;
    connection_set *connections;
    struct event *signals[COUNT_OF(stop_signals)];
    struct event *each_second, *deadline;
    exchange_set exchanges;
    watchdog watchdog;
    engine_health health;
    refusal closed;   /* what every new request gets, once it has a status */
    bool is_stopping; /* the loop ends with the last exchange, and the last prompt that is held for another
                         server */
    bool is_overdue;  /* but no longer waits for those */
} server;

/* ---- Listening ---- */

static void on_request(struct evhttp_request *request, void *argument)
{
    server *s = argument;
    bool has_room = connections_note_request(s->connections, request);
    route_request(&s->exchanges, request, has_room, s->closed.status ? &s->closed : NULL);
}

static void resume_accepting(evutil_socket_t fd, short events, void *acceptor)
{
    (void)fd, (void)events;
    evconnlistener_enable(acceptor);
}

/* The socket stays readable when descriptors run out, so trying again at once would spin. */
static void pause_accepting(struct evconnlistener *acceptor, void *argument)
{
    (void)argument;
    log_warning("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(acceptor);
    event_base_once(evconnlistener_get_base(acceptor), -1, EV_TIMEOUT, resume_accepting, acceptor,
                    &(struct timeval){.tv_sec = 1});
}

static bool open_http(server *s, const listener *l, error *err)
{
    s->http = evhttp_new(s->loop);
    struct evconnlistener *acceptor =
        evconnlistener_new(s->loop, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, l->socket);
    if (!s->http || !acceptor || !evhttp_bind_listener(s->http, acceptor))
        return fail(err, "cannot serve HTTP at %s", l->url);
    s->connections = connections_open(s->loop, s->http, &s->service.options);
    evconnlistener_set_error_cb(acceptor, pause_accepting);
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
    /* The engine's thread cannot be joined, and it still refers to the exchanges. */
    if (s->health == ENGINE_STUCK)
        _exit(EXIT_FAILURE);
    s->is_stopping = s->is_overdue = true;
    exchanges_abort(&s->exchanges, &s->closed);
}

static void on_each_second(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    server *s = argument;
    refusal why = {.status = HTTP_SERVUNAVAIL};
    s->health = watchdog_look(&s->watchdog, &why.cause);
    if (s->health == ENGINE_WELL)
        return;
    log_error("stopping in %d s: %s", FAILURE_LINGER_SECONDS, why.cause.message);
    s->closed = why;
    exchanges_abort(&s->exchanges, &why);
    event_del(s->each_second);
    set_deadline(s, FAILURE_LINGER_SECONDS);
}

static void on_stop_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    server *s = argument;
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    s->is_stopping = true;
    if (s->health == ENGINE_WELL) {
        s->closed = stopping;
        set_deadline(s, number == SIGTERM ? s->service.options.shutdown_timeout : 0);
    }
    /* A second signal then ends the process at once. */
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        event_del(s->signals[i]);
}

/* ---- Starting ---- */

static bool start(server *s, const listener *l, error *err)
{
    s->loop = event_base_new();
    if (!s->loop)
        return fail(err, "cannot start an event loop");
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        s->signals[i] = evsignal_new(s->loop, stop_signals[i], on_stop_signal, s);
        event_add(s->signals[i], NULL);
    }
    s->watchdog = watchdog_for(s->service.engine, s->service.options.step_timeout);
    s->deadline = evtimer_new(s->loop, on_deadline, s);
    s->each_second = event_new(s->loop, -1, EV_PERSIST, on_each_second, s);
    event_add(s->each_second, &(struct timeval){.tv_sec = 1});
    s->exchanges.inbox = inbox_open(s->loop, err);
    s->exchanges.workers = s->exchanges.inbox ? worker_pool_open(MAX_WORKERS, 0, err) : NULL;
    s->exchanges.compilers =
        s->exchanges.workers ? worker_pool_open(MAX_COMPILERS, COMPILER_NICENESS, err) : NULL;
    return s->exchanges.compilers && open_http(s, l, err);
}

static void dismantle(server *s)
{
    if (!s->loop)
        return;
    if (s->http)
        evhttp_free(s->http);
    connections_close(s->connections);
    worker_pool_close(s->exchanges.workers);
    worker_pool_close(s->exchanges.compilers);
    inbox_close(s->exchanges.inbox);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        event_free(s->signals[i]);
    event_free(s->deadline);
    event_free(s->each_second);
    event_base_free(s->loop);
}

bool server_run(const listener *l, glim_engine *engine, const chat_template *template,
                const server_options *options, error *err)
{
    server s = {.exchanges = {.service = &s.service}};
    bool has_started = service_open(&s.service, engine, template, options, err) && start(&s, l, err);
    if (has_started) {
        log_info("serving %.200s, listening on %s%s", service_name(&s.service).data, l->url,
                 l->is_loopback ? " (this machine only; --host 0.0.0.0 lets others in)" : "");
        while (!s.is_stopping || !LIST_EMPTY(&s.exchanges.open) ||
               (!s.is_overdue && glim_read_stats(engine).n_held_prompts > 0))
            event_base_loop(s.loop, EVLOOP_ONCE);
        /* Sends the last replies to whoever can take them now. */
        event_base_loop(s.loop, EVLOOP_NONBLOCK | EVLOOP_ONCE);
    }
    dismantle(&s);
    service_close(&s.service);
    return has_started && (s.health == ENGINE_WELL || fail(err, "%s", s.closed.cause.message));
}
