/* The KV events of the replicas on a host that serves HTTP but is not the first. A router takes such a host
 * for a server of its own, so its replicas' events must have its topic and come from its ports. The first
 * host, which runs the schedulers, publishes them on private ports, and the other host relays its own to
 * those. */
#pragma once

#include "cluster/cluster.h"
#include "cluster/kv_events/publisher.h"
#include "server/http/host_ports.h"

struct events_request;

/* It starts zeroed. */
typedef struct {
    /* On the first host: the options for each replica. They are not enabled where that host's own apply. */
    kv_events_options by_replica[MAX_RANKS];
    struct events_request *requests; /* which hold their strings */
    host_ports ports;
} relayed_events;

/* Every host's first rank calls this after host_ports_connect(). `http` are the host's HTTP ports. */
bool relayed_events_connect(relayed_events *events, const kv_events_options *options, const host_ports *http,
                            cluster *ranks, int32_t n_on_host, error *err);
/* May be called twice. */
void relayed_events_close(relayed_events *events);
