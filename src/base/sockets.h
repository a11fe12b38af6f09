/* TCP and local sockets that block. */
#pragma once

#include "base/common.h"
#include "base/error.h"

/* A numeric address, and a port. */
typedef struct {
    char host[64];
    int32_t port;
} socket_address;

/* These return a socket, or -1. Port 0 takes any free one. A listening socket does not block. */
int socket_listen(const char *host, int32_t port, error *err);
int socket_connect(const char *host, int32_t port, double patience_seconds, error *err);
socket_address socket_own_address(int socket);
bool socket_is_loopback(const char *numeric_host);

/* Connecting, sending and receiving fail once they have made no progress for so long; 0 is for ever. */
void socket_set_patience(int socket, double seconds);
/* All of the bytes, or false. */
bool socket_send(int socket, const void *bytes, size_t n_bytes);
bool socket_receive(int socket, void *bytes, size_t n_bytes);

/* ---- Letting in only those who first say the right thing ---- */

enum { MAX_CALLERS = 256, MAX_GREETING_BYTES = 256, CHALLENGE_BYTES = 16 };

typedef struct {
    int socket;
    double deadline;
    uint8_t challenge[CHALLENGE_BYTES], greeting[MAX_GREETING_BYTES];
    size_t n_received;
} caller;

/* Each caller is sent a random challenge, and has a few seconds to send a greeting. None can keep another
 * waiting. Set the first two members. */
typedef struct {
    int listener;
    size_t greeting_bytes;
    caller callers[MAX_CALLERS];
    int32_t n_callers;
} lobby;

/* Waits about so long for a caller whose greeting is whole, whose socket then belongs to whoever asked. */
bool lobby_next(lobby *l, double seconds, caller *greeted);
/* Closes the listener, unless it is -1, and the callers' sockets. */
void lobby_close(lobby *l);
