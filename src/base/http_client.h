/* Blocking HTTP and HTTPS requests, from any thread. libcurl is opened on first use, so that a host without
 * it loses only the features that need it. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

enum { HTTP_STATUS_PARTIAL_CONTENT = 206 };

typedef struct {
    int status;       /* 0 if no reply began */
    buffer body;      /* unless it went to the sink */
    buffer headers;   /* and trailers, as they came, if the request keeps them */
    buffer next_page; /* the address that a Link header calls "next", if any */
    int64_t
        retry_after_s; /* how long Retry-After, or else RateLimit, asks the client to wait; 0 if neither */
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
} http_allowlist;

typedef struct {
    const char *url;
    const char *token;      /* null, or a bearer token; a redirect to another scheme, host or port drops it */
    const char *json;       /* null for GET, or the body of a POST */
    int64_t first_byte;     /* if positive, asks for the rest of the body from there */
    int64_t last_byte;      /* if positive, asks for the body only up to and including that byte */
    int32_t idle_timeout_s; /* how long the server may be silent */
    http_sink *sink;        /* null keeps the body in the reply, up to 64 MiB */
    void *user;
    const http_allowlist *allowlist; /* may be null */

    span body;                    /* in place of `json`, for a POST of the type that `headers` gives */
    const char *headers;          /* null, or lines such as "Name: value\n"; they are dropped like `token` */
    const char *authorities_file; /* if not null, replaces the certificates that HTTPS trusts */
    bool needs_http2;             /* even without TLS, as gRPC does */
    bool keeps_headers;           /* of the reply, for http_reply_header() */
} http_request;

/* http_send() does this itself. Call it to learn at start-up whether libcurl is there. */
bool http_load_library(error *err);

/* Follows redirects. Succeeds if a whole reply came, whatever its status. Free the reply in either case. */
bool http_send(const http_request *request, http_reply *reply, error *err);
void http_reply_free(http_reply *reply);

/* The value of a header or a trailer, or empty text. It borrows from the reply. */
span http_reply_header(const http_reply *reply, const char *name);

/* Fails unless the status is 2xx, quoting the start of what the server said. */
bool http_check_status(const http_reply *reply, error *err);

/* Whether two addresses spell the same scheme, host and port. */
bool http_same_origin(const char *a, const char *b);

/* Appends text as one segment of an address's path. */
void http_append_segment(buffer *url, const char *text);
