/* Replying over evhttp, at once or much later, to a client that may stall or leave. HTTP thread only. */
#pragma once

#include "base/buffer.h"

#include <event2/http.h>

/* How long a client may send or accept nothing, unless it is waiting for the model. */
enum { CLIENT_TIMEOUT_SECONDS = 120 };

/* Ends a request that is not held by a `client`. Takes the body's memory, leaving the buffer empty. */
void reply_with(struct evhttp_request *request, int status, const char *content_type, buffer *body);

#define JSON_CONTENT "application/json"

/* The client's address, for the log. */
typedef struct {
    char text[48];
} peer_address;

peer_address peer_of(struct evhttp_request *request);

/* A request whose reply is still to come. It must not move until it is done. */
typedef struct {
    struct evhttp_request *request; /* null once done: the reply has ended, or the client has left */
    /* The request's, and valid as long. Asking libevent for them would miss the cache at every token. */
    struct bufferevent *socket;
    struct evbuffer *unread;
    int descriptor;
    bool is_streaming;
    void (*on_change)(void *user);
    void *user;
} client;

/* `on_change` is called from the event loop when the client leaves, or catches up after being behind. */
void client_hold(client *c, struct evhttp_request *request, void (*on_change)(void *user), void *user);
bool client_is_done(const client *c);

/* As reply_with(), for JSON. */
void client_reply(client *c, int status, buffer *body);

/* Sends server-sent events, after the header if that is still to be sent. */
void client_stream(client *c, span events);
/* Whether so much is unread that the caller should hold back. evhttp itself would queue without bound. */
bool client_is_behind(const client *c);
void client_end_stream(client *c);
