/* TLS, by OpenSSL through libevent's bufferevents. HTTP thread only. */
#pragma once

#include "base/buffer.h"
#include "server/options.h"

#include <event2/bufferevent.h>

typedef struct ssl_ctx_st tls_context;

/* Leaves *context null if the options ask for plain HTTP. Errors name the flag and the file. */
bool tls_open(const tls_options *options, tls_context **context, error *err);
/* Accepts null. */
void tls_close(tls_context *context);

/* A bufferevent that will run the server's side of the handshake once it has a socket. */
struct bufferevent *tls_accept(tls_context *context, struct event_base *loop);

/* ---- These take any bufferevent, with or without TLS. ---- */

bool tls_is_on(struct bufferevent *socket);
/* Sends a short message at once, past the bufferevent's output, or else drops it. */
void tls_send_now(struct bufferevent *socket, span message);
/* Call it before closing. Without TLS's close_notify, a client cannot tell the end from a truncation. */
void tls_say_goodbye(struct bufferevent *socket);

/* Call it after raising the read watermark. OpenSSL decrypts a whole record at a time, and libevent leaves
 * the rest of one inside OpenSSL when it reaches the watermark. No event would ever come for those bytes. */
void tls_take_pending_input(struct bufferevent *socket);

/* Call it after each time that evhttp has been given output. With TLS, libevent 2.1 defers the callback that
 * says that the output is empty, and more may have been added by the time it runs. evhttp would then take the
 * reply for sent, and never send its end. */
void tls_guard_write_callback(struct bufferevent *socket);
