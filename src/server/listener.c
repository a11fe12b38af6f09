#include "server/listener.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Returns the socket, or -1 with errno set. */
static int listen_at(const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    /* Connections inherit this. Without it, a token can wait 40 ms for the last one's acknowledgement. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;
    int cause = errno;
    close(fd);
    errno = cause;
    return -1;
}

static void describe(listener *l)
{
    struct sockaddr_storage address;
    socklen_t length = sizeof address;
    char host[96] = "", port[8] = "";
    if (getsockname(l->socket, (struct sockaddr *)&address, &length) == 0)
        getnameinfo((struct sockaddr *)&address, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(l->url, sizeof l->url, strchr(host, ':') ? "http://[%s]:%s" : "http://%s:%s", host, port);
    l->is_loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
}

bool listener_open(listener *l, const char *host, int32_t port, error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV}, *addresses;
    int status = getaddrinfo(host, service, &hints, &addresses);
    if (status != 0)
        return fail(err, "cannot listen on %s port %d: %s", host, port, gai_strerror(status));
    int cause = 0;
    l->socket = -1;
    /* A busy port is final: moving on to the name's next address would hide the other server. */
    for (const struct addrinfo *a = addresses; a && l->socket < 0 && cause != EADDRINUSE; a = a->ai_next) {
        l->socket = listen_at(a);
        cause = errno;
    }
    freeaddrinfo(addresses);
    if (l->socket < 0)
        return fail(err, "cannot listen on %s port %d: %s", host, port, strerror(cause));
    describe(l);
    return true;
}
