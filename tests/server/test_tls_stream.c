/* A stream over TLS whose last event is added just as its earlier ones have been sent. A running server meets
 * that order only by chance. */
#include "server/http/client.h"

#include <arpa/inet.h>
#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/ssl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>

#include <cmocka.h>

typedef struct {
    struct event_base *loop;
    connection_set *connections;
    client stream;
    struct event *ending;
} scene;

/* With anonymous key exchange, the test needs no certificate. */
static SSL_CTX *create_context(void)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_max_proto_version(context, TLS1_2_VERSION);
    assert_int_equal(SSL_CTX_set_cipher_list(context, "AECDH-AES128-SHA:@SECLEVEL=0"), 1);
    return context;
}

static void send_event(scene *s, const char *text)
{
    buffer events = {0};
    buffer_append_text(&events, text);
    client_stream(&s->stream, &events);
    buffer_free(&events);
}

static void end_stream(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    scene *s = argument;
    send_event(s, "last");
    client_end_stream(&s->stream);
}

/* libevent drains the output before it queues its write callback, so `ending` runs between the two. */
static void on_output_change(struct evbuffer *output, const struct evbuffer_cb_info *change, void *argument)
{
    scene *s = argument;
    if (change->n_deleted > 0 && evbuffer_get_length(output) == 0 && !client_is_done(&s->stream))
        event_active(s->ending, 0, 0);
}

static void ignore_change(void *user)
{
    (void)user;
}

static void on_request(struct evhttp_request *request, void *argument)
{
    scene *s = argument;
    client_hold(&s->stream, connections_begin_request(s->connections, request), request, ignore_change, NULL);
    evbuffer_add_cb(bufferevent_get_output(s->stream.socket), on_output_change, s);
    send_event(s, "first");
}

static void on_reader_event(struct bufferevent *reader, short events, void *loop)
{
    (void)reader;
    if (!(events & BEV_EVENT_CONNECTED))
        event_base_loopbreak(loop);
}

/* Sends a request to the server, and runs the loop until the server closes the connection. */
static struct bufferevent *read_reply(struct event_base *loop, SSL_CTX *context, int listening_socket)
{
    static const char request[] = "GET / HTTP/1.1\r\nConnection: close\r\n\r\n";
    struct sockaddr_in address;
    socklen_t length = sizeof address;
    assert_int_equal(getsockname(listening_socket, (struct sockaddr *)&address, &length), 0);
    int connected = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(connected, (struct sockaddr *)&address, length), 0);
    evutil_make_socket_nonblocking(connected);
    struct bufferevent *reader = bufferevent_openssl_socket_new(
        loop, connected, SSL_new(context), BUFFEREVENT_SSL_CONNECTING, BEV_OPT_CLOSE_ON_FREE);
    bufferevent_setcb(reader, NULL, NULL, on_reader_event, loop);
    bufferevent_enable(reader, EV_READ);
    bufferevent_write(reader, request, sizeof request - 1);
    event_base_dispatch(loop);
    return reader;
}

static void the_last_event_arrives(void **state)
{
    (void)state;
    SSL_CTX *context = create_context();
    memory_budget memory = {.limit = 1 << 20};
    scene s = {.loop = event_base_new()};
    s.ending = event_new(s.loop, -1, 0, end_stream, &s);
    struct evhttp *http = evhttp_new(s.loop);
    s.connections = connections_open(s.loop, http, context, &(server_options){0}, &memory);
    evhttp_set_gencb(http, on_request, &s);
    struct evhttp_bound_socket *bound = evhttp_bind_socket_with_handle(http, "127.0.0.1", 0);
    assert_non_null(bound);

    struct bufferevent *reader = read_reply(s.loop, context, evhttp_bound_socket_get_fd(bound));
    static const char ending[] = "first\r\n4\r\nlast\r\n0\r\n\r\n";
    assert_true(evbuffer_search(bufferevent_get_input(reader), ending, sizeof ending - 1, NULL).pos > 0);

    bufferevent_free(reader);
    evhttp_free(http);
    connections_close(s.connections);
    event_free(s.ending);
    event_base_free(s.loop);
    SSL_CTX_free(context);
}

int main(void)
{
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_last_event_arrives)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
