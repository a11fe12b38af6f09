/* A handover is a KV transfer for disaggregated prefill and decode. The source (the prefill server) computes
 * all of a prompt but its last token, holds the KV cache and recurrent state under a lease, and issues a
 * ticket. A reader (a rank of the decode server) that proves that it has the ticket may fetch the state once.
 */
#pragma once

#include "base/sockets.h"
#include "cluster/kv_transfer/peer_allowlist.h"
#include "state/block_hash.h"

enum { MAX_SOURCES = 64, TICKET_TOKEN_BYTES = 16 };

/* What --kv-transfer-config says. Zeroed options mean that the server takes no part in handovers. */
typedef struct {
    bool is_producer, is_consumer;
    bool recompute_on_failure; /* prefill locally if a fetch fails, and do not fail the request */
    bool uses_host_buffers;
    socket_address address; /* rank N listens on this port plus N, or on any free port if it is 0 */
    double lease_seconds;
    peer_allowlist allowed; /* the sources that tickets may name; if empty, peer_allowlist_default() */
} handover_options;

typedef struct handover_ticket {
    uint64_t id;
    uint8_t token[TICKET_TOKEN_BYTES]; /* the secret */
    int32_t n_sources;
    socket_address sources[MAX_SOURCES]; /* the ranks of the replica that holds the state */
} handover_ticket;

/* One rank's part in a handover, on either side. */
typedef struct {
    handover_ticket ticket;
    block_hash prompt;   /* a hash of the prompt's tokens, images, cache salt and tenant */
    uint64_t request_id; /* goes into the transfer_result that ends it */
    int32_t slot, n_pages;
    /* Of a fetch: whether the request uses the prefix cache, and how many leading pages it has found there.
     * Those are not transferred, and n_pages leaves them out. At least one page is always transferred. */
    bool uses_prefix_cache;
    int32_t n_cached_pages;
    bool holds_running_slot; /* of an offer that found no snapshot to move its slot's state to */
} kv_transfer;

/* What a prefill server lacks for its waiting requests, which evicting unclaimed state could give it. */
typedef enum { PRESSURE_NONE, PRESSURE_SLOTS, PRESSURE_PAGES } kv_pressure;

/* A source's answer to a ticket. A failed fetch reports it as its transfer_result's `verdict`. */
typedef enum {
    HANDOVER_GRANTED,
    HANDOVER_UNKNOWN,
    HANDOVER_OTHER_MODEL,
    HANDOVER_OTHER_PROMPT,
    HANDOVER_EVICTED, /* nobody had claimed the state, and other requests needed its memory */
    N_HANDOVER_VERDICTS
} handover_verdict;
