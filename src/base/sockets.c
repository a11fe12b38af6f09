#include "base/sockets.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Tries each of the host's addresses in turn, and returns a socket at the first for which `use` succeeds. */
static int open_socket(const char *host, int32_t port, int (*use)(int, const struct addrinfo *),
                       double timeout_seconds, error *err)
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
        /* Accepted connections inherit TCP_NODELAY. Without it, a message can wait 40 ms for the
         * acknowledgement of the one before it. */
        setsockopt(opened, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        socket_set_timeout(opened, timeout_seconds);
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

int socket_connect(const char *host, int32_t port, double timeout_seconds, error *err)
{
    int opened = open_socket(host, port, connect_to, timeout_seconds, err);
    if (opened < 0)
        error_prefix(err, "cannot reach %s port %d", host, port);
    return opened;
}

static socket_address numeric_address(const struct sockaddr *address, socklen_t length)
{
    socket_address numeric = {0};
    char port[8] = "";
    getnameinfo(address, length, numeric.host, sizeof numeric.host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    numeric.port = (int32_t)strtol(port, NULL, 10);
    return numeric;
}

static socket_address address_of_end(int socket, bool is_peer)
{
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    socklen_t length = sizeof storage;
    int status = is_peer ? getpeername(socket, address, &length) : getsockname(socket, address, &length);
    return status == 0 ? numeric_address(address, length) : (socket_address){0};
}

socket_address socket_own_address(int socket)
{
    return address_of_end(socket, false);
}

socket_address socket_peer_address(int socket)
{
    return address_of_end(socket, true);
}

socket_address socket_resolve(const char *host)
{
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *addresses;
    if (getaddrinfo(host, NULL, &hints, &addresses) != 0)
        return (socket_address){0};
    socket_address first = numeric_address(addresses->ai_addr, addresses->ai_addrlen);
    freeaddrinfo(addresses);
    return first;
}

bool socket_is_loopback(const char *numeric_host)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, numeric_host, &v4) == 1)
        return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return inet_pton(AF_INET6, numeric_host, &v6) == 1 && IN6_IS_ADDR_LOOPBACK(&v6);
}

void socket_set_timeout(int socket, double seconds)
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
        ssize_t count = recv(socket, (char *)bytes + done, n_bytes - done, 0);
        if (count == 0 || (count < 0 && errno != EINTR))
            return false;
        done += (size_t)MAX(count, 0);
    }
    return true;
}
