/* Blocking HTTP and HTTPS requests, from any thread. libcurl is opened on first use, so that a host without
 * it loses only the features that need it. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

enum { HTTP_STATUS_PARTIAL_CONTENT = 206 };

typedef struct {
    int status;       /* 0 if no reply began */
    buffer body;      /* unless it went to the sink */
    buffer next_page; /* the address that a Link header calls "next", if any */
} http_reply;

/* Takes a piece of the body of a 2xx reply. Returning false ends the request with that error. */
typedef bool http_sink(void *user, int status, span bytes, error *err);

/* Confines a request whose address a client chose. Every hop must be HTTP or HTTPS to a listed host, without
 * a proxy, and a host may resolve to an address that is not public only if that address is listed too. */
typedef struct {
    const char *const *hosts;
    size_t n_hosts;
    const char *name;   /* of the list, for errors */
    int32_t deadline_s; /* for all hops together */
} http_fence;

typedef struct {
    const char *url;
    const char *token;  /* null, or a bearer token; a redirect to another scheme, host or port drops it */
    const char *json;   /* null for GET, or the body of a POST */
    int64_t first_byte; /* if positive, asks for the rest of the body from there */
    int32_t patience_s; /* how long the server may be silent */
    http_sink *sink;    /* null keeps the body in the reply, up to 64 MiB */
    void *user;
    const http_fence *fence; /* may be null */
} http_request;

/* Follows redirects. Succeeds if a whole reply came, whatever its status. Free the reply in either case. */
bool http_send(const http_request *request, http_reply *reply, error *err);
void http_reply_free(http_reply *reply);

/* Fails unless the status is 2xx, quoting the start of what the server said. */
bool http_check_status(const http_reply *reply, error *err);

/* Whether two addresses spell the same scheme, host and port. */
bool http_same_origin(const char *a, const char *b);

/* Appends text as one segment of an address's path. */
void http_append_segment(buffer *url, const char *text);
