#include "server/http/relay.h"

#include "base/host_limits.h"
#include "base/log.h"
#include "server/http/client.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

/* Once this much waits to be written to one side, the other is no longer read. */
enum { MAX_PENDING_BYTES = 64 << 10, STOP_SECONDS = 3 };

typedef struct {
    relay *owner;
    struct evconnlistener *acceptor;
    struct addrinfo *target;
} relayed_port;

/* A client's connection, and the one to the first host that stands for it. A side is null once it has closed.
 */
typedef struct connection_pair {
    relay *owner;
    struct bufferevent *sides[2];
    LIST_ENTRY(connection_pair) links;
} connection_pair;

struct relay {
    struct event_base *loop;
    relayed_port *ports;
    int32_t n_ports;
    LIST_HEAD(, connection_pair) pairs;
    int stop_fd;
    struct event *stop_event;
    bool is_stopping, has_thread;
    pthread_t thread;
};

/* ---- A pair of connections ---- */

static struct bufferevent *other_side(const connection_pair *pair, const struct bufferevent *side)
{
    return pair->sides[pair->sides[0] == side];
}

static size_t pending_bytes(struct bufferevent *side)
{
    return evbuffer_get_length(bufferevent_get_output(side));
}

static void close_pair(connection_pair *pair)
{
    relay *r = pair->owner;
    for (size_t i = 0; i < COUNT_OF(pair->sides); i++)
        if (pair->sides[i])
            bufferevent_free(pair->sides[i]);
    LIST_REMOVE(pair, links);
    free(pair);
    if (r->is_stopping && LIST_EMPTY(&r->pairs))
        event_base_loopbreak(r->loop);
}

static void on_readable(struct bufferevent *side, void *pair)
{
    struct bufferevent *other = other_side(pair, side);
    if (!other) {
        evbuffer_drain(bufferevent_get_input(side), SIZE_MAX);
        return;
    }
    bufferevent_write_buffer(other, bufferevent_get_input(side));
    if (pending_bytes(other) >= MAX_PENDING_BYTES)
        bufferevent_disable(side, EV_READ);
}

static void on_written(struct bufferevent *side, void *pair)
{
    struct bufferevent *other = other_side(pair, side);
    if (other)
        bufferevent_enable(other, EV_READ);
    else
        close_pair(pair);
}

/* When one side closes, the other closes once it has been sent the rest. That is how the server learns that a
 * client has gone, and cancels its request. */
static void on_event(struct bufferevent *side, short events, void *argument)
{
    connection_pair *pair = argument;
    if (events & BEV_EVENT_CONNECTED)
        return;
    struct bufferevent *other = other_side(pair, side);
    if (!other || pending_bytes(other) == 0) {
        close_pair(pair);
        return;
    }
    pair->sides[pair->sides[1] == side] = NULL;
    bufferevent_free(side);
}

/* Takes ownership of the socket. Idle connections are left for the server to close. */
static struct bufferevent *open_side(connection_pair *pair, int fd)
{
    struct bufferevent *side =
        fd < 0 ? NULL : bufferevent_socket_new(pair->owner->loop, fd, BEV_OPT_CLOSE_ON_FREE);
    if (!side) {
        if (fd >= 0)
            close(fd);
        return NULL;
    }
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    bufferevent_setcb(side, on_readable, on_written, on_event, pair);
    bufferevent_set_timeouts(side, NULL, &(struct timeval){.tv_sec = CLIENT_TIMEOUT_SECONDS});
    bufferevent_enable(side, EV_READ);
    return side;
}

static void on_accept(struct evconnlistener *acceptor, int fd, struct sockaddr *peer, int length,
                      void *argument)
{
    (void)acceptor, (void)peer, (void)length;
    const relayed_port *port = argument;
    const struct addrinfo *target = port->target;
    connection_pair *pair = xcalloc(1, sizeof *pair);
    pair->owner = port->owner;
    LIST_INSERT_HEAD(&port->owner->pairs, pair, links);
    pair->sides[0] = open_side(pair, fd);
    pair->sides[1] =
        open_side(pair, socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!pair->sides[0] || !pair->sides[1] ||
        bufferevent_socket_connect(pair->sides[1], target->ai_addr, (int)target->ai_addrlen) != 0) {
        log_warning("cannot pass a connection on to the first host: %s", strerror(errno));
        close_pair(pair);
    }
}

/* ---- The thread ---- */

static void on_stop(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    relay *r = argument;
    r->is_stopping = true;
    for (int32_t i = 0; i < r->n_ports; i++)
        evconnlistener_disable(r->ports[i].acceptor);
    event_base_loopexit(r->loop, &(struct timeval){.tv_sec = LIST_EMPTY(&r->pairs) ? 0 : STOP_SECONDS});
}

static void *run(void *argument)
{
    event_base_dispatch(((relay *)argument)->loop);
    return NULL;
}

static bool open_port(relay *r, relayed_port *port, const listener *l, const char *host, int32_t number,
                      error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", number);
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    port->owner = r;
    port->acceptor = listener_accept_on(l, r->loop, on_accept, port);
    return (port->acceptor && getaddrinfo(host, service, &hints, &port->target) == 0) ||
           fail(err, "cannot relay %s to %s port %d", l->address, host, number);
}

relay *relay_start(const listener *listeners, int32_t count, const char *host, const int32_t *ports,
                   error *err)
{
    host_raise_soft_limit(RLIMIT_NOFILE);
    relay *r = xcalloc(1, sizeof *r);
    r->ports = xcalloc((size_t)count, sizeof *r->ports);
    r->n_ports = count;
    r->loop = event_base_new();
    r->stop_fd = eventfd(0, EFD_CLOEXEC);
    bool ok = (r->loop && r->stop_fd >= 0) || fail(err, "cannot start an event loop");
    for (int32_t i = 0; ok && i < count; i++)
        ok = open_port(r, &r->ports[i], &listeners[i], host, ports[i], err);
    if (!ok) {
        relay_stop(r);
        return NULL;
    }
    r->stop_event = event_new(r->loop, r->stop_fd, EV_READ, on_stop, r);
    event_add(r->stop_event, NULL);
    if (pthread_create(&r->thread, NULL, run, r) != 0)
        die("cannot start the thread that relays connections");
    r->has_thread = true;
    return r;
}

void relay_stop(relay *r)
{
    if (!r)
        return;
    if (r->has_thread) {
        eventfd_write(r->stop_fd, 1);
        pthread_join(r->thread, NULL);
        event_free(r->stop_event);
    }
    for (connection_pair *pair = LIST_FIRST(&r->pairs), *next; pair; pair = next) {
        next = LIST_NEXT(pair, links);
        close_pair(pair);
    }
    for (relayed_port *port = r->ports; port < r->ports + r->n_ports; port++) {
        if (port->acceptor)
            evconnlistener_free(port->acceptor);
        if (port->target)
            freeaddrinfo(port->target);
    }
    if (r->loop)
        event_base_free(r->loop);
    if (r->stop_fd >= 0)
        close(r->stop_fd);
    free(r->ports);
    free(r);
}
