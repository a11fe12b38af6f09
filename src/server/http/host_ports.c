#include "server/http/host_ports.h"

#include "base/log.h"
#include "cluster/auth.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_HOST_PORTS = MAX_RANKS + 1 };

/* What a host sends to the first one. */
typedef struct {
    auth_tag access_rules;
    int32_t count, is_on_loopback;
    endpoint endpoints[MAX_HOST_PORTS];
} port_request;

typedef struct {
    int32_t ports[MAX_HOST_PORTS]; /* on the first host, one for each endpoint */
} port_reply;

listener *host_ports_add(host_ports *ports, const char *host, endpoint served, error *err)
{
    ports->listeners = xrealloc(ports->listeners, (size_t)ports->count + 1, sizeof *ports->listeners);
    listener *added = &ports->listeners[ports->count];
    if (!listener_open(added, host, served.port, err))
        return NULL;
    added->endpoint = served;
    ports->count++;
    return added;
}

bool host_ports_open(host_ports *ports, const char *host, const endpoint *endpoints, int32_t count,
                     error *err)
{
    *ports = (host_ports){.n_own = count};
    for (int32_t i = 0; i < count; i++)
        if (!host_ports_add(ports, host, endpoints[i], err))
            return false;
    return true;
}

bool host_ports_relay(host_ports *ports, const cluster *ranks, const int32_t *targets, error *err)
{
    if (ports->count == 0)
        return true;
    socket_address first_host = socket_peer_address(cluster_socket(ranks, LEADER, CHANNEL_COMMANDS));
    ports->relay = relay_start(ports->listeners, ports->count, first_host.host, targets, err);
    return ports->relay != NULL;
}

void host_ports_close(host_ports *ports)
{
    relay_stop(ports->relay);
    for (int32_t i = 0; i < ports->count; i++)
        close(ports->listeners[i].socket);
    free(ports->listeners);
    *ports = (host_ports){0};
}

/* The first host's options govern every port. An --api-key that was given only on another host would have no
 * effect, so the hosts compare a digest of the options that control access. */
static auth_tag digest_access_rules(const server_options *options)
{
    buffer rules = {0};
    buffer_printf(&rules, "%d %d", options->tls.certificate_file != NULL,
                  (int)options->tls.client_certificates);
    const word_list lists[] = {options->api_keys, options->allowed_origins, options->media_domains};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (size_t j = 0; j < lists[i].count; j++)
            buffer_printf(&rules, " %zu %zu:%s", i, strlen(lists[i].words[j]), lists[i].words[j]);
    auth_tag digest;
    auth_sign(buffer_span(&rules), (const uint8_t[CHALLENGE_BYTES]){0}, &digest, sizeof digest);
    buffer_free(&rules);
    return digest;
}

static bool receive_whole(cluster *ranks, int32_t peer, void *message, size_t n_bytes, error *err)
{
    return cluster_receive_exactly(ranks, peer, message, n_bytes) || cluster_is_healthy(ranks, err);
}

static bool send_whole(cluster *ranks, int32_t peer, const void *message, size_t n_bytes, error *err)
{
    return cluster_send(ranks, peer, 0, (span){message, n_bytes}) || cluster_is_healthy(ranks, err);
}

/* The ports are on the address through which that host joined, and take connections only from that host. */
static bool open_for_host(host_ports *ports, cluster *ranks, int32_t rank, const server_options *options,
                          error *err)
{
    port_request request;
    if (!receive_whole(ranks, rank, &request, sizeof request, err))
        return false;
    int channel = cluster_socket(ranks, rank, CHANNEL_COMMANDS);
    socket_address own = socket_own_address(channel), peer = socket_peer_address(channel);
    auth_tag rules = digest_access_rules(options);
    if (request.count > 0 && memcmp(&rules, &request.access_rules, sizeof rules) != 0)
        return fail(err,
                    "the first host and the one at %s both serve HTTP, but differ in --api-key, "
                    "--allowed-origins, --allowed-media-domains or their use of TLS",
                    peer.host);
    port_reply reply = {0};
    for (int32_t i = 0; i < MIN(request.count, MAX_HOST_PORTS); i++) {
        request.endpoints[i].port = 0;
        listener *added = host_ports_add(ports, own.host, request.endpoints[i], err);
        if (!added)
            return false;
        added->only_client = peer;
        added->is_loopback = request.is_on_loopback;
        reply.ports[i] = added->bound.port;
    }
    return send_whole(ranks, rank, &reply, sizeof reply, err);
}

static bool relay_to_first_host(host_ports *ports, cluster *ranks, const server_options *options, error *err)
{
    port_request request = {.access_rules = digest_access_rules(options), .count = ports->count};
    for (int32_t i = 0; i < ports->count; i++) {
        request.endpoints[i] = ports->listeners[i].endpoint;
        request.is_on_loopback = ports->listeners[i].is_loopback;
    }
    port_reply reply;
    if (!send_whole(ranks, LEADER, &request, sizeof request, err) ||
        !receive_whole(ranks, LEADER, &reply, sizeof reply, err))
        return false;
    for (int32_t i = 0; i < ports->count; i++)
        log_info("relaying %s through the first host's port %d",
                 endpoint_describe(&ports->listeners[i].endpoint).text, reply.ports[i]);
    return host_ports_relay(ports, ranks, reply.ports, err);
}

bool host_ports_connect(host_ports *ports, cluster *ranks, int32_t n_on_host, const server_options *options,
                        error *err)
{
    if (cluster_rank(ranks) != LEADER)
        return relay_to_first_host(ports, ranks, options, err);
    for (int32_t rank = n_on_host; rank < cluster_size(ranks); rank += n_on_host)
        if (!open_for_host(ports, ranks, rank, options, err))
            return false;
    return true;
}
