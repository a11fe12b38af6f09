/* Blocking TCP and Unix sockets. */
#pragma once

#include "base/common.h"
#include "base/error.h"

/* A numeric IP address and a port. */
typedef struct {
    char host[64];
    int32_t port;
} socket_address;

/* These return a socket, or -1. Port 0 takes any free port. A listening socket is non-blocking. */
int socket_listen(const char *host, int32_t port, error *err);
int socket_connect(const char *host, int32_t port, double timeout_seconds, error *err);

/* These return an empty host on failure. A name resolves to the address that the calls above try first. */
socket_address socket_own_address(int socket);
socket_address socket_peer_address(int socket);
socket_address socket_resolve(const char *host);
/* False for any name, even "localhost". */
bool socket_is_loopback(const char *numeric_host);

/* Connecting, sending and receiving fail once they have made no progress for this long. 0 means never. */
void socket_set_timeout(int socket, double seconds);
/* These return false unless all of the bytes were moved. */
bool socket_send(int socket, const void *bytes, size_t n_bytes);
bool socket_receive(int socket, void *bytes, size_t n_bytes);
