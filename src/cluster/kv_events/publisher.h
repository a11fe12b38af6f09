/* Publishes one data-parallel replica's KV events over ZeroMQ, as vLLM does, so that a router such as llm-d's
 * knows which prefixes the replica has cached.
 *
 * A message on the PUB socket has three frames: the topic, a sequence number of 8 big-endian bytes that
 * starts from 0, and a batch of events. A subscriber that has missed some sends an empty frame and a sequence
 * number to the replay socket. It gets the batches from there on that are still kept, and then the number -1.
 */
#pragma once

#include "base/buffer.h"
#include "base/sockets.h"

#include <stdint.h>

/* What --kv-events-config says. The strings are borrowed. */
typedef struct {
    bool is_enabled;
    const char *endpoint;        /* null for port 5557 on loopback */
    const char *replay_endpoint; /* null for none */
    const char *topic;
    int32_t n_kept_batches;  /* for replay; at least 1 */
    int32_t high_water_mark; /* the batches that are queued for a slow subscriber, before it misses any */
    /* For a replica whose events another host relays: listening sockets, which are borrowed and replace the
     * endpoints unless they are 0, and the one address that may connect to them. */
    int events_listener, replay_listener;
    const char *relaying_host;
} kv_events_options;

typedef struct kv_event_publisher kv_event_publisher;

/* Null on failure. */
kv_event_publisher *kv_event_publisher_open(const kv_events_options *options, int32_t dp_rank, error *err);
/* Accepts null. */
void kv_event_publisher_close(kv_event_publisher *p);

/* Sends a log of cache events as one batch, and never waits for a subscriber. One thread at a time may call
 * it. `has_mla` is as in event_batch.h. */
void kv_event_publisher_send(kv_event_publisher *p, const buffer *log, bool has_mla);

/* Replaces `out` with the endpoint of that data-parallel rank. Its TCP port is higher by the rank, unless the
 * system is to choose the port, and the path of its IPC socket ends in "_dp" and the rank. */
bool kv_events_endpoint_of_rank(const char *endpoint, int32_t dp_rank, buffer *out, error *err);
/* The same as an address to listen on, for a TCP endpoint. */
bool kv_events_address_of_rank(const char *endpoint, int32_t dp_rank, socket_address *address, error *err);
/* The endpoint on which subscribers find the events. Null if the publisher connects to a subscriber instead.
 */
const char *kv_events_bound_endpoint(const kv_events_options *options);
