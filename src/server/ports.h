/* The server's ports. Each has a service of its own, which shares the model with the others, but sends
 * requests to the port's replicas and keeps the port's metrics. HTTP thread only. */
#pragma once

#include "server/http/listener.h"
#include "server/service.h"

typedef struct {
    listener listener;
    service service; /* zeroed until the model is loaded */
} server_port;

typedef struct {
    server_port *items;
    int32_t count;
} server_ports;

/* Copies the listener. No port may be added once the services are open. */
void ports_add(server_ports *ports, const listener *l);
/* `shared` must outlive the ports. */
void ports_open_services(server_ports *ports, const service *shared);
void ports_free(server_ports *ports);

/* The port that accepted this connection. */
const server_port *ports_find(const server_ports *ports, int socket);
/* False if that port takes connections from one address only, and this is from another. */
bool ports_admit(const server_ports *ports, int socket);
