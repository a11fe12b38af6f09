#include "base/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static const double GREETING_SECONDS = 5;

/* A socket at the first of the name's addresses for which `use` succeeds. */
static int open_socket(const char *host, int32_t port, int (*use)(int, const struct addrinfo *),
                       double patience, error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int status = getaddrinfo(host, service, &hints, &addresses), opened = -1, cause = 0, on = 1;
    if (status != 0) {
        fail(err, "%s", gai_strerror(status));
        return -1;
    }
    /* A busy port is final: moving on to the name's next address would hide the other server. */
    for (const struct addrinfo *a = addresses; a && opened < 0 && cause != EADDRINUSE; a = a->ai_next) {
        opened = socket(a->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        /* Connections inherit this. Without it, a message can wait 40 ms for the last one's acknowledgement.
         */
        setsockopt(opened, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        socket_set_patience(opened, patience);
        if (opened >= 0 && use(opened, a) == 0)
            break;
        cause = errno == EINPROGRESS ? ETIMEDOUT : errno;
        if (opened >= 0)
            close(opened);
        opened = -1;
    }
    freeaddrinfo(addresses);
    if (opened < 0)
        fail(err, "%s", strerror(cause));
    return opened;
}

static int listen_at(int socket, const struct addrinfo *address)
{
    int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    return fcntl(socket, F_SETFL, O_NONBLOCK) || bind(socket, address->ai_addr, address->ai_addrlen) ||
           listen(socket, SOMAXCONN);
}

static int connect_to(int socket, const struct addrinfo *address)
{
    return connect(socket, address->ai_addr, address->ai_addrlen);
}

int socket_listen(const char *host, int32_t port, error *err)
{
    int opened = open_socket(host, port, listen_at, 0, err);
    if (opened < 0)
        error_prefix(err, "cannot listen on %s port %d", host, port);
    return opened;
}

int socket_connect(const char *host, int32_t port, double patience_seconds, error *err)
{
    int opened = open_socket(host, port, connect_to, patience_seconds, err);
    if (opened < 0)
        error_prefix(err, "cannot reach %s port %d", host, port);
    return opened;
}

socket_address socket_own_address(int socket)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    socket_address own = {"", 0};
    char port[8] = "";
    if (getsockname(socket, (struct sockaddr *)&address, &length) == 0)
        getnameinfo((struct sockaddr *)&address, length, own.host, sizeof own.host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    own.port = (int32_t)strtol(port, NULL, 10);
    return own;
}

bool socket_is_loopback(const char *numeric_host)
{
    return strncmp(numeric_host, "127.", 4) == 0 || strcmp(numeric_host, "::1") == 0;
}

void socket_set_patience(int socket, double seconds)
{
    struct timeval limit = {(time_t)seconds, (suseconds_t)(1e6 * (seconds - (double)(time_t)seconds))};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

bool socket_send(int socket, const void *bytes, size_t n_bytes)
{
    for (size_t done = 0; done < n_bytes;) {
        ssize_t count = send(socket, (const char *)bytes + done, n_bytes - done, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR)
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}

bool socket_receive(int socket, void *bytes, size_t n_bytes)
{
    for (size_t done = 0; done < n_bytes;) {
        ssize_t count = recv(socket, (char *)bytes + done, n_bytes - done, MSG_WAITALL);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}

/* ---- The lobby ---- */

static caller remove_caller(lobby *l, int32_t index)
{
    caller removed = l->callers[index];
    memmove(&l->callers[index], &l->callers[index + 1], (size_t)(--l->n_callers - index) * sizeof removed);
    return removed;
}

/* When it is full, the one that has kept silent the longest goes. */
static void admit_caller(lobby *l)
{
    caller newest = {.socket = accept4(l->listener, NULL, NULL, SOCK_CLOEXEC),
                     .deadline = monotonic_seconds() + GREETING_SECONDS};
    if (newest.socket < 0)
        return;
    if (l->n_callers == MAX_CALLERS)
        close(remove_caller(l, 0).socket);
    draw_random_bytes(newest.challenge, sizeof newest.challenge);
    socket_send(newest.socket, newest.challenge, sizeof newest.challenge);
    l->callers[l->n_callers++] = newest;
}

bool lobby_next(lobby *l, double seconds, caller *greeted)
{
    INVARIANT(l->greeting_bytes <= MAX_GREETING_BYTES);
    struct pollfd watched[1 + MAX_CALLERS] = {{l->listener, POLLIN, 0}};
    for (int32_t i = 0; i < l->n_callers; i++)
        watched[1 + i] = (struct pollfd){l->callers[i].socket, POLLIN, 0};
    poll(watched, 1 + (nfds_t)l->n_callers, (int)(1e3 * seconds));
    for (int32_t i = l->n_callers - 1; i >= 0; i--) {
        caller *c = &l->callers[i];
        ssize_t count = watched[1 + i].revents ? recv(c->socket, c->greeting + c->n_received,
                                                      l->greeting_bytes - c->n_received, MSG_DONTWAIT)
                                               : 0;
        c->n_received += (size_t)MAX(count, 0);
        if (c->n_received == l->greeting_bytes) {
            *greeted = remove_caller(l, i);
            return true;
        }
        if (watched[1 + i].revents ? count <= 0 : monotonic_seconds() > c->deadline)
            close(remove_caller(l, i).socket);
    }
    if (watched[0].revents)
        admit_caller(l);
    return false;
}

void lobby_close(lobby *l)
{
    while (l->n_callers > 0)
        close(l->callers[--l->n_callers].socket);
    if (l->listener >= 0)
        close(l->listener);
    l->listener = -1;
}
