/* Only the first host runs an HTTP server. When another host is to serve HTTP too, a thread there accepts the
 * connections and copies their bytes, unread, to and from a port of the first host. */
#pragma once

#include "base/sockets.h"
#include "server/http/listener.h"

typedef struct relay relay;

/* Connections to listeners[i] go to ports[i] of `host`, which is numeric. The listeners are borrowed. Null on
 * failure. */
relay *relay_start(const listener *listeners, int32_t count, const char *host, const int32_t *ports,
                   error *err);
/* Stops accepting, gives clients a few seconds to take the replies that are on their way, and frees the
 * relay. Accepts null. */
void relay_stop(relay *r);
