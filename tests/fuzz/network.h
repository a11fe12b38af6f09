/* The fuzzers' only network, which the linker puts in place of the real one. Whoever calls, or is called,
 * says the next part of a script and hangs up. Once no part is left, hours pass.
 *
 * A part is a byte of flags, a length of two bytes, and that many bytes. */
#pragma once

#include "base/buffer.h"

enum {
    PART_IS_SIGNED = 1, /* its greeting gets a right proof */
    PART_IS_PADDED = 2, /* with enough zeros for any message */
};

/* In a lobby, a part's first bytes are differences from `greeting`, which a fuzzer could never guess. All
 * three are borrowed until network_end(). */
void network_begin(span script, span greeting, span secret);
/* Closes the far ends of all sockets. */
void network_end(void);

/* A socket from which the next part can be read, or -1. */
int network_open_part(void);
/* Appends what was sent to the first part's socket. */
void network_read_first(buffer *said);
int network_count_signed(void);
/* Over UCX. */
size_t network_count_bytes_sent(void);
