/* The fuzzers' only network, which the linker puts in place of the real one. Each connection, in either
 * direction, sends the next part of a script and then closes. Once no part is left, the clock jumps by hours.
 *
 * A part is a byte of flags, a length of two bytes, and that many bytes. */
#pragma once

#include "base/buffer.h"

enum {
    PART_IS_SIGNED = 1, /* its hello gets a valid signature */
    PART_IS_PADDED = 2, /* with enough zeros for any message */
};

/* For a connection to a handshake_listener, a part's first bytes are XORed with `hello`, which a fuzzer could
 * never guess. All three spans are borrowed until network_end(). */
void network_begin(span script, span hello, span secret);
/* For a listener that serves connections on other threads. It accepts none before network_begin_accepting(),
 * and the clock does not jump while one is open. */
void network_serve_sessions(void);
void network_begin_accepting(void);
/* Closes the far ends of all sockets. */
void network_end(void);

/* A socket from which the next part can be read, or -1. */
int network_open_part(void);
/* Appends what was sent to the first part's socket. */
void network_read_first(buffer *said);
int network_count_signed(void);
/* Over UCX. */
size_t network_count_bytes_sent(void);
