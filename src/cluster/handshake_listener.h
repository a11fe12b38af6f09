/* Accepts connections on a port that strangers may reach. Each connection is sent a random challenge, and
 * has a few seconds to answer with a hello of a fixed size, which the owner then checks with auth.h. One
 * thread polls all of them, so a silent connection delays no other. */
#pragma once

#include "cluster/auth.h"

enum { MAX_PENDING_HANDSHAKES = 256, MAX_HELLO_BYTES = 256 };

typedef struct {
    int socket;
    double deadline;
    uint8_t challenge[CHALLENGE_BYTES], hello[MAX_HELLO_BYTES];
    size_t n_received;
} handshake;

/* The owner sets the first two members, and zeroes the rest. */
typedef struct {
    int listener;
    size_t hello_bytes;
    handshake pending[MAX_PENDING_HANDSHAKES]; /* the oldest first */
    int32_t n_pending;
} handshake_listener;

/* Waits up to `seconds` for a connection whose hello is complete, and gives its socket to the caller. It may
 * return false sooner, so call it in a loop. */
bool handshake_listener_next(handshake_listener *l, double seconds, handshake *completed);
/* Closes the pending connections, and the listening socket unless that is -1. */
void handshake_listener_close(handshake_listener *l);
