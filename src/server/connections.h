/* Bounds on what all clients together may hold: places, and memory for their requests. HTTP thread only.
 *
 * A connection is busy from a request's last byte to its reply's, and is then never turned away. So a client
 * that is silent or slow to send can lose its own place, but can take nobody else's. */
#pragma once

#include "server/options.h"

#include <event2/event.h>
#include <event2/http.h>

enum { MAX_HEADER_BYTES = 64 << 10, MAX_BODY_BYTES = 32 << 20 };

typedef struct connection_set connection_set;

/* Takes charge of the connections that `http` accepts from now on. */
connection_set *connections_open(struct event_base *loop, struct evhttp *http, const server_options *options);
/* After evhttp_free(). Accepts null. */
void connections_close(connection_set *set);

/* For every request, before its reply is begun. False if too many are busy, when it should be answered at
 * once. */
bool connections_note_request(connection_set *set, struct evhttp_request *request);

/* `on_close` is called if the connection of a noted request closes before its reply has ended. Null removes
 * it. */
void connection_watch(struct evhttp_request *request, void (*on_close)(void *user), void *user);
