/* libzmq, which is opened on first use, so that a server without KV events does not need it. */
#pragma once

#include "base/error.h"

#include <zmq.h>

/* clang-format off */
#define FOR_EACH_ZMQ_FUNCTION(X) \
    X(ctx_new) X(ctx_shutdown) X(ctx_term) X(socket) X(close) X(setsockopt) X(getsockopt) X(bind) \
    X(connect) X(send) X(recv) X(msg_init) X(msg_init_size) X(msg_data) X(msg_copy) X(msg_send) \
    X(msg_close) X(strerror)
/* clang-format on */

typedef struct {
#define DECLARE(name) __typeof__(zmq_##name) *(name);
    FOR_EACH_ZMQ_FUNCTION(DECLARE)
#undef DECLARE
} zmq_library;

/* The library stays open until the process ends. Null on failure. */
const zmq_library *zmq_library_open(error *err);
