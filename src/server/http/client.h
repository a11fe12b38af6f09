/* Sends replies through evhttp, at once or much later, to a client that may stall or disconnect. HTTP thread
 * only. */
#pragma once

#include "base/buffer.h"
#include "server/http/connections.h"

#include <event2/http.h>

/* How long a client may send or accept nothing, unless it is waiting for the model. */
enum { CLIENT_TIMEOUT_SECONDS = 120 };

/* Ends a request that is not held by a `client`. Takes the body's memory, leaving the buffer empty. */
void client_reply_now(struct evhttp_request *request, int status, const char *content_type, buffer *body);

#define JSON_CONTENT "application/json"

/* The client's address, for the log. */
typedef struct {
    char text[48];
} peer_address;

peer_address client_address(struct evhttp_request *request);

/* A request whose reply is still to come. It must not move until it is done. */
typedef struct {
    struct evhttp_request *request; /* null once done: the reply has ended, or the client has left */
    /* These belong to the request's connection, and are valid until the client is done. */
    connection *connection;
    struct bufferevent *socket;
    bool is_streaming;
    bool has_plain_chunks; /* its stream has chunked encoding, and no TLS */
    double last_sent_at;   /* of a stream, by monotonic_seconds() */
    void (*on_change)(void *user);
    void *user;
} client;

/* `on_change` is called from the event loop when the client leaves, or catches up after being behind. */
void client_hold(client *c, connection *from, struct evhttp_request *request, void (*on_change)(void *user),
                 void *user);
bool client_is_done(const client *c);

/* Ends the request with a reply in JSON. Leaves the buffer empty, but the caller still has to free it. */
void client_reply(client *c, int status, buffer *body);

/* Sends server-sent events, after the headers if those are still to be sent. Leaves the buffer empty. */
void client_stream(client *c, buffer *events);
/* Whether so much is unread that the caller should hold back. evhttp itself would queue without bound. */
bool client_is_behind(const client *c);
/* Whether this is a stream that has been given nothing since then, and has nothing left to send. */
bool client_is_silent_since(const client *c, double time);
void client_end_stream(client *c);
