/* The listening socket. */
#pragma once

#include "base/sockets.h"
#include "server/endpoint.h"
#include "server/options.h"

#include <event2/listener.h>

typedef struct {
    int socket;        /* non-blocking; the caller closes it */
    bool is_loopback;  /* for a listener that stands for another host's, whether that one is */
    char address[128]; /* "HOST:PORT", with the port that was taken if 0 was asked for */
    socket_address bound;
    endpoint endpoint;          /* by default, all replicas */
    socket_address only_client; /* if it has a host, connections from any other are closed */
} listener;

/* The error names the host and the port. */
bool listener_open(listener *l, const char *host, int32_t port, error *err);
/* Logs that the model is now served there. */
void listener_log(const listener *l, const server_options *options);

/* Accepts connections in this event loop, and pauses while the process is out of file descriptors. Null on
 * failure. */
struct evconnlistener *listener_accept_on(const listener *l, struct event_base *loop,
                                          evconnlistener_cb on_accept, void *argument);
