#include "server/client.h"

#include "server/connections.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http_struct.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { MAX_UNREAD_BYTES = 256 << 10, MAX_DIRECT_BYTES = 4 << 10 };

static const struct timeval timeout = {.tv_sec = CLIENT_TIMEOUT_SECONDS};

static void free_body(const void *data, size_t length, void *memory)
{
    (void)data, (void)length;
    free(memory);
}

void reply_with(struct evhttp_request *request, int status, const char *content_type, buffer *body)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), body->data, body->length, free_body,
                               body->data);
        *body = (buffer){0};
    }
    buffer_free(body);
    evhttp_send_reply(request, status, NULL, NULL);
}

peer_address peer_of(struct evhttp_request *request)
{
    peer_address peer;
    snprintf(peer.text, sizeof peer.text, "%s", request->remote_host ? request->remote_host : "-");
    return peer;
}

static void on_close(void *argument)
{
    client *c = argument;
    /* evhttp detaches an unanswered request from a connection that fails, and leaves it to us. */
    if (!evhttp_request_get_connection(c->request))
        evhttp_request_free(c->request);
    c->request = NULL;
    c->on_change(c->user);
}

void client_hold(client *c, struct evhttp_request *request, void (*on_change)(void *user), void *user)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    *c = (client){.request = request,
                  .socket = socket,
                  .unread = bufferevent_get_output(socket),
                  .descriptor = bufferevent_getfd(socket),
                  .on_change = on_change,
                  .user = user};
    connection_watch(request, on_close, c);

    /* evhttp has stopped reading, and so would not see the client leave. Read on, but without its read
     * callback, which ends the process if a pipelined request arrives in this state. */
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    bufferevent_set_timeouts(socket, NULL, &timeout);
    bufferevent_enable(socket, EV_READ);
}

/* Undoes client_hold(), and returns the request, which the caller must end. */
static struct evhttp_request *release(client *c)
{
    struct evhttp_request *request = c->request;
    bufferevent_disable(c->socket, EV_READ);
    bufferevent_set_timeouts(c->socket, &timeout, &timeout);
    connection_watch(request, NULL, NULL);
    c->request = NULL;
    return request;
}

bool client_is_done(const client *c)
{
    return !c->request;
}

void client_reply(client *c, int status, buffer *body)
{
    reply_with(release(c), status, JSON_CONTENT, body);
}

static void begin_stream(client *c)
{
    /* HTTP/1.0 has no chunks: only closing the connection can end its stream. */
    if (c->request->minor == 0)
        evhttp_remove_header(evhttp_request_get_input_headers(c->request), "Connection");
    struct evkeyvalq *headers = evhttp_request_get_output_headers(c->request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_send_reply_start(c->request, HTTP_OK, NULL);
    c->is_streaming = true;
}

static void on_caught_up(struct evhttp_connection *connection, void *argument)
{
    (void)connection;
    client *c = argument;
    c->on_change(c->user);
}

/* Through evhttp, a chunk costs two changes to the poll set besides its write. A small one with nothing
 * ahead of it goes straight to the socket instead. Returns false, having done nothing, for any other. */
static bool send_directly(client *c, span events)
{
    if (!c->request->chunked || events.length > MAX_DIRECT_BYTES || evbuffer_get_length(c->unread) > 0)
        return false;
    char chunk[MAX_DIRECT_BYTES + 16];
    size_t length = (size_t)snprintf(chunk, sizeof chunk, "%zx\r\n", events.length);
    memcpy(chunk + length, events.data, events.length);
    length += events.length;
    chunk[length++] = '\r';
    chunk[length++] = '\n';
    ssize_t result = send(c->descriptor, chunk, length, MSG_NOSIGNAL);
    size_t n_sent = result > 0 ? (size_t)result : 0;
    /* evhttp waits for room, or meets the same error. */
    if (n_sent < length)
        bufferevent_write(c->socket, chunk + n_sent, length - n_sent);
    return true;
}

void client_stream(client *c, span events)
{
    if (!c->is_streaming)
        begin_stream(c);
    if (events.length == 0 || send_directly(c, events))
        return;
    /* Counts the chunk's framing generously, since a missed call would leave the stream stuck. */
    size_t n_unread = evbuffer_get_length(c->unread) + events.length;
    bool may_fall_behind = n_unread > MAX_UNREAD_BYTES / 2;
    struct evbuffer *chunk = evhttp_request_get_output_buffer(c->request);
    evbuffer_add(chunk, events.data, events.length);
    evhttp_send_reply_chunk_with_cb(c->request, chunk, may_fall_behind ? on_caught_up : NULL, c);
}

bool client_is_behind(const client *c)
{
    return c->request && evbuffer_get_length(c->unread) > MAX_UNREAD_BYTES;
}

void client_end_stream(client *c)
{
    evhttp_send_reply_end(release(c));
}
