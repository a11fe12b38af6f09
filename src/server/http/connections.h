/* Limits the number of connections, and the memory of requests that are still arriving. HTTP thread only.
 *
 * A connection is busy from the last byte of a request to the last byte of its reply, and a busy connection
 * is never closed to make room. So a client that is silent or slow to send can lose its own connection, but
 * cannot take anyone else's. */
#pragma once

#include "server/http/tls.h"
#include "server/memory_budget.h"
#include "server/options.h"

#include <event2/event.h>
#include <event2/http.h>

enum { MAX_HEADER_BYTES = 64 << 10, MAX_BODY_BYTES = 32 << 20 };

typedef struct connection connection;
typedef struct connection_set connection_set;

/* Takes charge of the connections that `http` accepts from now on. `tls` is null for plain HTTP. */
connection_set *connections_open(struct event_base *loop, struct evhttp *http, tls_context *tls,
                                 const server_options *options, memory_budget *memory);
/* A new connection is closed, before anything is read from it, unless `admit` returns true. */
void connections_filter(connection_set *set, bool (*admit)(void *user, int socket), void *user);
/* Call this after evhttp_free(). Accepts null. */
void connections_close(connection_set *set);

/* Marks the request's connection as busy, and returns it. Call this for every request, before replying. The
 * result is valid until the reply has been sent or the connection closes. */
connection *connections_begin_request(connection_set *set, struct evhttp_request *request);
/* False if more connections are busy than --max-connections allows. The request on `c` should then be
 * answered at once. */
bool connections_are_within_limit(const connection *c);

int connection_socket(const connection *c);
/* The budget that replies count against until the client has taken them. */
memory_budget *connection_memory(const connection *c);

/* `on_close` is called if the connection closes before its reply has ended. Null removes the callback. */
void connection_watch(connection *c, void (*on_close)(void *user), void *user);
