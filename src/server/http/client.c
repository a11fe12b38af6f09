#include "server/http/client.h"

#include "base/common.h"
#include "base/reclaimer.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

enum { MAX_UNREAD_BYTES = 256 << 10, MAX_COPIED_BYTES = 16 << 10, MAX_DIRECT_BYTES = 4 << 10 };

static const struct timeval timeout = {.tv_sec = CLIENT_TIMEOUT_SECONDS};

/* A buffer that libevent is sending. */
typedef struct {
    buffer data;
    memory_account memory; /* without a budget if the data is not counted */
} outgoing;

static void free_outgoing(const void *data, size_t length, void *argument)
{
    (void)data;
    outgoing *sent = argument;
    if (sent->memory.budget)
        memory_account_release(&sent->memory, length);
    reclaimer_post(free_large, sent->data.data);
    free(sent);
}

/* Adds the data to the request's output, and leaves the buffer empty. Large data is moved instead of copied,
 * and counts against `memory`, if that is not null, until the client has taken it. */
static void add_output(struct evhttp_request *request, buffer *data, memory_budget *memory)
{
    struct evbuffer *output = evhttp_request_get_output_buffer(request);
    if (data->length <= MAX_COPIED_BYTES) {
        evbuffer_add(output, buffer_span(data).data, data->length);
        buffer_truncate(data, 0);
        return;
    }
    outgoing *sent = xmalloc(sizeof *sent);
    *sent = (outgoing){.data = *data, .memory = {.budget = memory}};
    *data = (buffer){0};
    if (memory)
        memory_account_add(&sent->memory, sent->data.length);
    evbuffer_add_reference(output, sent->data.data, sent->data.length, free_outgoing, sent);
}

/* Ending a reply may close its connection, so this holds a reference to the socket meanwhile. */
static struct bufferevent *begin_last_output(struct evhttp_request *request)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    bufferevent_incref(socket);
    return socket;
}

static void end_last_output(struct bufferevent *socket)
{
    tls_guard_write_callback(socket);
    bufferevent_decref(socket);
}

static void send_reply(struct evhttp_request *request, int status, const char *content_type, buffer *body,
                       memory_budget *memory)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type", content_type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        add_output(request, body, memory);
    struct bufferevent *socket = begin_last_output(request);
    evhttp_send_reply(request, status, NULL, NULL);
    end_last_output(socket);
}

void client_reply_now(struct evhttp_request *request, int status, const char *content_type, buffer *body)
{
    send_reply(request, status, content_type, body, NULL);
    buffer_free(body);
}

peer_address client_address(struct evhttp_request *request)
{
    peer_address peer;
    char *host = NULL;
    ev_uint16_t port = 0;
    evhttp_connection_get_peer(evhttp_request_get_connection(request), &host, &port);
    snprintf(peer.text, sizeof peer.text, "%s", host);
    return peer;
}

static void on_close(void *argument)
{
    client *c = argument;
    /* evhttp detaches an unanswered request from a connection that fails, and leaves us to free it. */
    if (!evhttp_request_get_connection(c->request))
        evhttp_request_free(c->request);
    c->request = NULL;
    c->on_change(c->user);
}

void client_hold(client *c, connection *from, struct evhttp_request *request, void (*on_change)(void *user),
                 void *user)
{
    struct bufferevent *socket = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    *c = (client){
        .request = request, .connection = from, .socket = socket, .on_change = on_change, .user = user};
    connection_watch(from, on_close, c);

    /* evhttp stops reading once it has a request, so it would not notice a disconnect. Keep reading, but
     * without evhttp's read callback, which exits the process if a pipelined request arrives in this state.
     */
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    /* In this order, since libevent clears the timeout only of an event that is enabled. */
    bufferevent_enable(socket, EV_READ);
    bufferevent_set_timeouts(socket, NULL, &timeout);
}

/* Undoes client_hold(), and returns the request, which the caller must end. */
static struct evhttp_request *release(client *c)
{
    struct evhttp_request *request = c->request;
    bufferevent_disable(c->socket, EV_READ);
    bufferevent_set_timeouts(c->socket, &timeout, &timeout);
    connection_watch(c->connection, NULL, NULL);
    c->request = NULL;
    return request;
}

bool client_is_done(const client *c)
{
    return !c->request;
}

void client_reply(client *c, int status, buffer *body)
{
    send_reply(release(c), status, JSON_CONTENT, body, connection_memory(c->connection));
}

static void begin_stream(client *c)
{
    /* HTTP/1.0 has no chunked encoding, so only closing the connection can end its stream. Dropping
     * "Connection: keep-alive" makes evhttp do that, and changes nothing in HTTP/1.1, where it is the
     * default. */
    struct evkeyvalq *request_headers = evhttp_request_get_input_headers(c->request);
    const char *persistence = evhttp_find_header(request_headers, "Connection");
    if (persistence && strcasecmp(persistence, "close") != 0)
        evhttp_remove_header(request_headers, "Connection");
    struct evkeyvalq *headers = evhttp_request_get_output_headers(c->request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_send_reply_start(c->request, HTTP_OK, NULL);
    c->is_streaming = true;
    c->has_plain_chunks = evhttp_find_header(headers, "Transfer-Encoding") && !tls_is_on(c->socket);
    c->last_sent_at = monotonic_seconds();
}

static void on_caught_up(struct evhttp_connection *http, void *argument)
{
    (void)http;
    client *c = argument;
    c->on_change(c->user);
}

static size_t unread_bytes(const client *c)
{
    return evbuffer_get_length(bufferevent_get_output(c->socket));
}

/* Through evhttp, each chunk also costs two changes to the poll set, which is about a quarter of the HTTP
 * thread's time for a token. So a small chunk with nothing ahead of it goes straight to the socket. */
static void send_chunk_now(client *c, buffer *events)
{
    char chunk[MAX_DIRECT_BYTES + 16];
    size_t length = (size_t)snprintf(chunk, sizeof chunk, "%zx\r\n", events->length);
    memcpy(chunk + length, events->data, events->length);
    length += events->length;
    chunk[length++] = '\r';
    chunk[length++] = '\n';
    buffer_truncate(events, 0);
    ssize_t result = send(bufferevent_getfd(c->socket), chunk, length, MSG_NOSIGNAL | MSG_DONTWAIT);
    size_t n_sent = result > 0 ? (size_t)result : 0;
    /* libevent then waits for room, or meets the same error and closes the connection. */
    if (n_sent < length)
        bufferevent_write(c->socket, chunk + n_sent, length - n_sent);
}

static void queue_chunk(client *c, buffer *events)
{
    /* Ask for the callback well before the limit, which the chunk's framing also counts towards. Without the
     * callback, a stream that is held back would never resume. */
    size_t n_unread = unread_bytes(c) + events->length;
    bool may_fall_behind = n_unread > MAX_UNREAD_BYTES / 2;
    struct evbuffer *chunk = evhttp_request_get_output_buffer(c->request);
    add_output(c->request, events, connection_memory(c->connection));
    evhttp_send_reply_chunk_with_cb(c->request, chunk, may_fall_behind ? on_caught_up : NULL, c);
    tls_guard_write_callback(c->socket);
}

void client_stream(client *c, buffer *events)
{
    if (!c->is_streaming)
        begin_stream(c);
    if (events->length == 0)
        return;
    if (c->has_plain_chunks && events->length <= MAX_DIRECT_BYTES && unread_bytes(c) == 0)
        send_chunk_now(c, events);
    else
        queue_chunk(c, events);
    c->last_sent_at = monotonic_seconds();
}

bool client_is_silent_since(const client *c, double time)
{
    return c->request && c->is_streaming && c->last_sent_at <= time && unread_bytes(c) == 0;
}

bool client_is_behind(const client *c)
{
    return c->request && unread_bytes(c) > MAX_UNREAD_BYTES;
}

void client_end_stream(client *c)
{
    struct bufferevent *socket = begin_last_output(c->request);
    evhttp_send_reply_end(release(c));
    end_last_output(socket);
}
