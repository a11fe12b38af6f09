/* One request with a body, from its arrival to its last byte.
 *
 * A worker parses, renders, tokenizes and submits it; if it has a grammar, a compiler takes over before
 * the last of those. The engine's thread adds its output. The HTTP thread
 * streams that, or has a worker write the whole reply. These functions are for the HTTP thread. */
#pragma once

#include "server/dialect.h"
#include "server/tasks.h"

#include <event2/http.h>
#include <sys/queue.h>

typedef struct {
    const service *service;
    worker_pool *workers, *compilers;
    inbox *inbox;
    LIST_HEAD(, exchange) open; /* starts zeroed */
} exchange_set;

/* Takes the request. The exchange stays in the set until the engine and the client are both done with it.
 * `route` is a constant, for the log, and `replica` is as in glim_request. */
void exchange_begin(exchange_set *set, struct evhttp_request *request, const char *route, const dialect *d,
                    int32_t replica);

/* Cancels every exchange, and tells its client why. The set empties as the event loop runs on. */
void exchanges_abort(exchange_set *set, const refusal *why);
