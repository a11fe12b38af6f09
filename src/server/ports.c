#include "server/ports.h"

#include <stdlib.h>
#include <string.h>

void ports_add(server_ports *ports, const listener *l)
{
    ports->items = xrealloc(ports->items, (size_t)ports->count + 1, sizeof *ports->items);
    ports->items[ports->count++] = (server_port){.listener = *l};
}

void ports_open_services(server_ports *ports, const service *shared)
{
    for (server_port *port = ports->items; port < ports->items + ports->count; port++) {
        endpoint served = port->listener.endpoint.n_replicas > 0 ? port->listener.endpoint : shared->endpoint;
        port->service = *shared;
        port->service.endpoint = served;
        port->service.options.is_on_loopback = port->listener.is_loopback;
        port->service.metrics = metrics_open(service_name(shared), served.first_replica);
    }
}

void ports_free(server_ports *ports)
{
    for (int32_t i = 0; i < ports->count; i++)
        metrics_close(ports->items[i].service.metrics);
    free(ports->items);
}

/* Two listeners can have the same port number only if each is bound to one address. */
const server_port *ports_find(const server_ports *ports, int socket)
{
    if (ports->count == 1)
        return ports->items;
    socket_address own = socket_own_address(socket);
    const server_port *found = NULL;
    for (const server_port *port = ports->items; port < ports->items + ports->count; port++)
        if (port->listener.bound.port == own.port &&
            (!found || strcmp(port->listener.bound.host, own.host) == 0))
            found = port;
    INVARIANT(found);
    return found;
}

bool ports_admit(const server_ports *ports, int socket)
{
    const char *allowed = ports_find(ports, socket)->listener.only_client.host;
    return !*allowed || strcmp(allowed, socket_peer_address(socket).host) == 0;
}
