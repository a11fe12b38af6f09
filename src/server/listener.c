#include "server/listener.h"

#include "base/sockets.h"

#include <stdio.h>
#include <string.h>

bool listener_open(listener *l, const char *host, int32_t port, error *err)
{
    l->socket = socket_listen(host, port, err);
    if (l->socket < 0)
        return false;
    socket_address own = socket_own_address(l->socket);
    snprintf(l->url, sizeof l->url, strchr(own.host, ':') ? "http://[%s]:%d" : "http://%s:%d", own.host,
             own.port);
    l->is_loopback = socket_is_loopback(own.host);
    return true;
}
