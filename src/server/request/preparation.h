/* Turns a request's body into a generation_request that is ready for the engine: parses the JSON, has the
 * dialect read it, compiles any grammar, and reserves the request's place in the queue and its memory. */
#pragma once

#include "server/api/dialect.h"
#include "server/request/request_work.h"

struct evbuffer;

typedef struct {
    const dialect *dialect;
    generation_request *generation;
    request_work *work;

    /* These start zeroed. */
    struct evbuffer *body;    /* until it has been parsed */
    json_object *parsed_body; /* the generation request borrows from it until it has been submitted */
    size_t body_bytes;        /* reserved for the body */
    size_t n_queued;          /* the places that it holds in the engine's queue, until it is submitted */
} preparation;

/* Takes the body's data, if there is room for another request. It is quick, and runs on the HTTP thread, so
 * that a refusal costs an overloaded server little. */
bool preparation_begin(preparation *p, struct evbuffer *body, api_error *why);
/* Does the work, in the request's task on the thread pool. */
bool preparation_run(preparation *p, api_error *why);
/* Call this once the request has been submitted, or either function above has failed. */
void preparation_end(preparation *p);
