/* The event loop, the routes, and stopping. */
#include "server/server.h"

#include "base/common.h"
#include "base/log.h"
#include "server/client.h"
#include "server/exchange.h"
#include "server/openai.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/listener.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

enum { MAX_BODY_BYTES = 32 << 20, MAX_HEADER_BYTES = 64 << 10 };

static const int stop_signals[] = {SIGINT, SIGTERM};
static const refusal stopping = {.status = HTTP_SERVUNAVAIL, .cause = {"the server is shutting down"}};

typedef struct {
    const service *service;
    int64_t started;
    struct event_base *loop;
    struct evhttp *http;
    struct event *signals[COUNT_OF(stop_signals)];
    exchange_set exchanges;
    bool is_stopping;
} server;

/* ---- Routes ---- */

static bool write_health(const server *s, buffer *out, refusal *why)
{
    glim_error cause;
    if (!glim_healthy(s->service->engine, &cause)) {
        why->status = HTTP_SERVUNAVAIL;
        return fail(&why->cause, "%s", cause.message);
    }
    glim_stats now = glim_read_stats(s->service->engine);
    buffer_printf(
        out,
        "{\"running\":%d,\"waiting\":%d,\"pages\":%d,\"free_pages\":%d,\"slots\":%d,\"free_slots\":%d,"
        "\"steps\":%" PRIu64 ",\"preemptions\":%" PRIu64 "}",
        now.n_running, now.n_waiting, now.n_pages, now.n_free_pages, now.n_slots, now.n_free_slots,
        now.n_steps, now.n_preemptions);
    return true;
}

static bool write_models(const server *s, buffer *out, refusal *why)
{
    (void)why;
    openai_write_models(out, s->service, s->started);
    return true;
}

/* A route either answers GET at once, or takes a POST that generates. */
typedef struct {
    const char *path;
    bool (*answer)(const server *s, buffer *out, refusal *why);
    const dialect *dialect;
} route;

static const route routes[] = {
    {"/health", .answer = write_health},
    {"/v1/models", .answer = write_models},
    {"/v1/completions", .dialect = &openai_completions},
    {"/v1/chat/completions", .dialect = &openai_chat},
};

static const route *find_route(const char *path)
{
    for (const route *r = routes; r < routes + COUNT_OF(routes); r++)
        if (strcmp(r->path, path) == 0)
            return r;
    return NULL;
}

static bool dispatch(server *s, struct evhttp_request *request, refusal *why)
{
    if (s->is_stopping) {
        *why = stopping;
        return false;
    }
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const route *r = find_route(path ? path : "");
    if (!r) {
        why->status = HTTP_NOTFOUND;
        return fail(&why->cause, "there is no route %s", path ? path : "");
    }
    if (!(evhttp_request_get_command(request) &
          (r->dialect ? EVHTTP_REQ_POST : EVHTTP_REQ_GET | EVHTTP_REQ_HEAD))) {
        const char *methods = r->dialect ? "POST" : "GET, HEAD";
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", methods);
        why->status = HTTP_BADMETHOD;
        return fail(&why->cause, "%s takes only %s", r->path, methods);
    }
    if (r->dialect) {
        exchange_begin(&s->exchanges, request, r->path, r->dialect);
        return true;
    }
    buffer body = {0};
    if (!r->answer(s, &body, why))
        return false;
    reply_json(request, HTTP_OK, &body);
    return true;
}

static void on_request(struct evhttp_request *request, void *argument)
{
    refusal why = {0};
    if (dispatch(argument, request, &why))
        return;
    buffer body = {0};
    openai_write_error(&body, &why);
    reply_json(request, why.status, &body);
}

/* ---- Connections ---- */

/* The usual soft limit of 1,024 descriptors is fewer than the requests that may run at once. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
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

/* ---- Starting and stopping ---- */

static void on_stop_signal(evutil_socket_t number, short events, void *argument)
{
    (void)events;
    server *s = argument;
    log_info("stopping on %s", number == SIGINT ? "SIGINT" : "SIGTERM");
    s->is_stopping = true;
    exchanges_abort(&s->exchanges, &stopping);
    /* A second signal then ends the process at once, in case the device hangs. */
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        event_del(s->signals[i]);
}

static bool start(server *s, const listener *l, error *err)
{
    s->loop = event_base_new();
    if (!s->loop)
        return fail(err, "cannot start an event loop");
    raise_descriptor_limit();
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++) {
        s->signals[i] = evsignal_new(s->loop, stop_signals[i], on_stop_signal, s);
        event_add(s->signals[i], NULL);
    }
    s->exchanges.inbox = inbox_open(s->loop, err);
    s->exchanges.workers = s->exchanges.inbox ? worker_pool_open(err) : NULL;
    return s->exchanges.workers && open_http(s, l, err);
}

static void dismantle(server *s)
{
    if (!s->loop)
        return;
    if (s->http)
        evhttp_free(s->http);
    worker_pool_close(s->exchanges.workers);
    inbox_close(s->exchanges.inbox);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        event_free(s->signals[i]);
    event_base_free(s->loop);
}

bool server_run(const listener *l, const service *offer, error *err)
{
    server s = {.service = offer, .started = time(NULL), .exchanges = {.service = offer}};
    bool has_started = start(&s, l, err);
    if (has_started) {
        log_info("serving %.200s, listening on %s%s", offer->names[0], l->url,
                 l->is_loopback ? " (this machine only; --host 0.0.0.0 lets others in)" : "");
        while (!s.is_stopping || !LIST_EMPTY(&s.exchanges.open))
            event_base_loop(s.loop, EVLOOP_ONCE);
        /* Sends the last replies to whoever can take them now. */
        event_base_loop(s.loop, EVLOOP_NONBLOCK | EVLOOP_ONCE);
    }
    dismantle(&s);
    return has_started;
}
