/* The life of each request that has a body, from its arrival to the last byte of its reply.
 *
 * The thread pool parses, renders, tokenises and submits a request. The engine's thread adds its output. The
 * HTTP thread sends that output, and has the pool write whole replies and large parts of streams. The
 * functions here are for the HTTP thread. */
#pragma once

#include "server/api/dialect.h"
#include "server/http/access_log.h"
#include "server/http/connections.h"
#include "server/memory_budget.h"
#include "server/request/loop_queue.h"
#include "server/request/thread_pool.h"
#include "server/tracing/span_exporter.h"

#include <event2/http.h>
#include <sys/queue.h>

typedef struct {
    const service *service;
    memory_budget *memory;
    span_exporter *traces; /* may be null */
    thread_pool *workers;
    loop_queue *loop_queue;
    loop_task eviction; /* ends the largest request when output has filled the memory budget */
    atomic_bool is_eviction_posted;
    LIST_HEAD(, http_request_state) open;
} active_requests;

/* The set starts zeroed, and must not move. Close it even if opening fails, once it is empty. */
bool active_requests_open(active_requests *set, const service *s, memory_budget *memory,
                          span_exporter *traces, struct event_base *loop, error *err);
void active_requests_close(active_requests *set);

/* Takes over the request, which stays in the set until the engine and the client are both done with it.
 * `s` is its port's service, and `replicas` are those that may run it. */
void active_requests_add(active_requests *set, const service *s, connection *from,
                         struct evhttp_request *request, const access_entry *entry, const dialect *d,
                         const endpoint *replicas);

/* Sends a keep-alive on each stream that has been silent for --sse-keep-alive-interval. Call it once a
 * second. */
void active_requests_keep_alive(active_requests *set);

/* Cancels every request, and tells its client why. The set empties as the event loop runs on. */
void active_requests_abort(active_requests *set, const api_error *why);
