#include "server/http/listener.h"

#include "base/log.h"

#include <errno.h>
#include <event2/event.h>
#include <stdio.h>
#include <string.h>

bool listener_open(listener *l, const char *host, int32_t port, error *err)
{
    *l = (listener){.socket = socket_listen(host, port, err)};
    if (l->socket < 0)
        return false;
    socket_address own = socket_own_address(l->socket);
    snprintf(l->address, sizeof l->address, strchr(own.host, ':') ? "[%s]:%d" : "%s:%d", own.host, own.port);
    l->bound = own;
    l->is_loopback = socket_is_loopback(own.host);
    return true;
}

void listener_log(const listener *l, const server_options *options)
{
    bool is_for_all = l->endpoint.n_replicas == 0;
    log_info("serving %.200s%s%s, listening on %s://%s%s",
             options->names.count > 0 ? options->names.words[0] : options->model_id,
             is_for_all ? "" : " for ", is_for_all ? "" : endpoint_describe(&l->endpoint).text,
             options->tls.certificate_file ? "https" : "http", l->address,
             l->is_loopback ? " (this machine only; --host 0.0.0.0 lets others in)" : "");
}

static void resume_accepting(evutil_socket_t fd, short events, void *acceptor)
{
    (void)fd, (void)events;
    evconnlistener_enable(acceptor);
}

/* The listening socket stays readable when file descriptors run out, so retrying at once would spin. */
static void pause_accepting(struct evconnlistener *acceptor, void *argument)
{
    (void)argument;
    log_warning("cannot accept a connection: %s", strerror(errno));
    evconnlistener_disable(acceptor);
    event_base_once(evconnlistener_get_base(acceptor), -1, EV_TIMEOUT, resume_accepting, acceptor,
                    &(struct timeval){.tv_sec = 1});
}

struct evconnlistener *listener_accept_on(const listener *l, struct event_base *loop,
                                          evconnlistener_cb on_accept, void *argument)
{
    struct evconnlistener *acceptor =
        evconnlistener_new(loop, on_accept, argument, LEV_OPT_CLOSE_ON_EXEC, 0, l->socket);
    if (acceptor)
        evconnlistener_set_error_cb(acceptor, pause_accepting);
    return acceptor;
}
