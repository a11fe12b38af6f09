#include "server/relayed_events.h"

#include "base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EVENTS_SOCKET, REPLAY_SOCKET, N_SOCKETS, MAX_TEXT_BYTES = 1024 };

/* What a host sends to the first one. It names no replicas if it leaves their events to that host. */
typedef struct events_request {
    int32_t first_replica, n_replicas;
    int32_t n_kept_batches, high_water_mark;
    bool is_relayed[N_SOCKETS];
    char topic[MAX_TEXT_BYTES];
    char subscriber[MAX_TEXT_BYTES]; /* the endpoint to connect to, if the events socket is not relayed */
    socket_address host;             /* the first host fills this in */
} events_request;

/* The first host's private ports, by replica and then by socket, for those that are relayed. */
typedef struct {
    int32_t ports[MAX_RANKS * N_SOCKETS];
} events_reply;

/* ---- The first host ---- */

static bool open_for_host(relayed_events *events, events_request *request, cluster *ranks, int32_t rank,
                          error *err)
{
    if (!cluster_receive_exactly(ranks, rank, request, sizeof *request))
        return cluster_is_healthy(ranks, err);
    int channel = cluster_socket(ranks, rank, CHANNEL_COMMANDS);
    request->host = socket_peer_address(channel);
    socket_address own = socket_own_address(channel);
    events_reply reply = {0};
    int32_t n_ports = 0;
    for (int32_t i = 0; i < request->n_replicas; i++) {
        int sockets[N_SOCKETS] = {0};
        for (int kind = 0; kind < N_SOCKETS; kind++) {
            if (!request->is_relayed[kind])
                continue;
            const listener *added = host_ports_add(&events->ports, own.host, (endpoint){0}, err);
            if (!added)
                return false;
            sockets[kind] = added->socket;
            reply.ports[n_ports++] = added->bound.port;
        }
        events->by_replica[request->first_replica + i] = (kv_events_options){
            .is_enabled = true,
            .endpoint = request->is_relayed[EVENTS_SOCKET] ? NULL : request->subscriber,
            .topic = request->topic,
            .n_kept_batches = request->n_kept_batches,
            .high_water_mark = request->high_water_mark,
            .events_listener = sockets[EVENTS_SOCKET],
            .replay_listener = sockets[REPLAY_SOCKET],
            .relaying_host = request->host.host,
        };
    }
    return cluster_send(ranks, rank, 0, (span){(const char *)&reply, sizeof reply}) ||
           cluster_is_healthy(ranks, err);
}

/* ---- The other hosts ---- */

static bool copy_text(char to[MAX_TEXT_BYTES], const char *text, error *err)
{
    return snprintf(to, MAX_TEXT_BYTES, "%s", text ? text : "") < MAX_TEXT_BYTES ||
           fail(err, "a topic or an endpoint may have at most %d bytes", MAX_TEXT_BYTES - 1);
}

static bool listen_for_replicas(relayed_events *events, const kv_events_options *options,
                                events_request *request, error *err)
{
    static const char *const purposes[N_SOCKETS] = {"published", "replayed"};
    const char *endpoints[N_SOCKETS] = {kv_events_bound_endpoint(options), options->replay_endpoint};
    for (int32_t replica = request->first_replica; replica < request->first_replica + request->n_replicas;
         replica++) {
        for (int kind = 0; kind < N_SOCKETS; kind++) {
            request->is_relayed[kind] = endpoints[kind] != NULL;
            if (!endpoints[kind])
                continue;
            socket_address address;
            if (!kv_events_address_of_rank(endpoints[kind], replica, &address, err))
                return false;
            const listener *added =
                host_ports_add(&events->ports, address.host, (endpoint){.port = address.port}, err);
            if (!added)
                return false;
            log_info("KV events of data-parallel rank %d are %s at tcp://%s", replica, purposes[kind],
                     added->address);
        }
    }
    return copy_text(request->topic, options->topic, err) &&
           copy_text(request->subscriber, options->endpoint, err);
}

static bool relay_to_first_host(relayed_events *events, const kv_events_options *options,
                                const host_ports *http, cluster *ranks, error *err)
{
    events_request request = {.n_kept_batches = options->n_kept_batches,
                              .high_water_mark = options->high_water_mark};
    if (options->is_enabled && http->count > 0) {
        /* The last port is the only one or the supervisor's, and so stands for all of the host's replicas. */
        request.first_replica = http->listeners[http->count - 1].endpoint.first_replica;
        request.n_replicas = http->listeners[http->count - 1].endpoint.n_replicas;
        if (!listen_for_replicas(events, options, &request, err))
            return error_prefix(err, "--kv-events-config");
    }
    events_reply reply;
    if (!cluster_send(ranks, LEADER, 0, (span){(const char *)&request, sizeof request}) ||
        !cluster_receive_exactly(ranks, LEADER, &reply, sizeof reply))
        return cluster_is_healthy(ranks, err);
    return host_ports_relay(&events->ports, ranks, reply.ports, err);
}

bool relayed_events_connect(relayed_events *events, const kv_events_options *options, const host_ports *http,
                            cluster *ranks, int32_t n_on_host, error *err)
{
    if (cluster_rank(ranks) != LEADER)
        return relay_to_first_host(events, options, http, ranks, err);
    int32_t n_hosts = cluster_size(ranks) / n_on_host;
    events->requests = xcalloc((size_t)n_hosts, sizeof *events->requests);
    for (int32_t host = 1; host < n_hosts; host++)
        if (!open_for_host(events, &events->requests[host], ranks, host * n_on_host, err))
            return false;
    return true;
}

void relayed_events_close(relayed_events *events)
{
    host_ports_close(&events->ports);
    free(events->requests);
    *events = (relayed_events){0};
}
