/* The HTTP ports of one host. The first host runs every replica's scheduler, and so the only HTTP server. For
 * each port of another host it opens a private one, to which that host relays its connections. */
#pragma once

#include "cluster/cluster.h"
#include "server/http/relay.h"
#include "server/options.h"

typedef struct {
    listener *listeners; /* this host's own come first, and then those that stand for other hosts' */
    int32_t n_own, count;
    relay *relay; /* null on the first host */
} host_ports;

/* Listens for each endpoint. Close the ports even if this fails. */
bool host_ports_open(host_ports *ports, const char *host, const endpoint *endpoints, int32_t count,
                     error *err);
/* Listens on served.port. The result is null on failure, and valid until the next call. */
listener *host_ports_add(host_ports *ports, const char *host, endpoint served, error *err);
/* On a host other than the first, relays each port to the first host's port with the same index in `targets`.
 */
bool host_ports_relay(host_ports *ports, const cluster *ranks, const int32_t *targets, error *err);

/* Every host's first rank calls this once all have joined, even if it has no ports. It fails on all of them
 * if hosts that serve HTTP differ in who may call them. */
bool host_ports_connect(host_ports *ports, cluster *ranks, int32_t n_on_host, const server_options *options,
                        error *err);
/* May be called twice. */
void host_ports_close(host_ports *ports);
