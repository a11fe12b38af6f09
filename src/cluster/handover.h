/* Handing a prompt's state from one server to another. The source computes all but the prompt's last row,
 * holds that state under a lease, and issues a ticket. Whoever shows the ticket may fetch the state, once. */
#pragma once

#include "base/sockets.h"
#include "cluster/peers.h"
#include "state/prefix_key.h"

enum { MAX_SOURCES = 64 };

/* Zeroed, a server takes no part. */
typedef struct {
    bool gives, takes;
    bool recomputes; /* a prompt whose state cannot be fetched; or else its request fails */
    bool stages_on_host;
    socket_address address; /* of the first rank, whose port each later one adds its number to; 0 for any */
    double lease_seconds;
    peer_list allowed; /* as sources; if empty, loopback and the address's own subnet */
} handover_options;

typedef struct handover_ticket {
    uint64_t id;
    uint8_t token[16]; /* the secret */
    int32_t n_sources;
    socket_address sources[MAX_SOURCES]; /* the ranks of one group */
} handover_ticket;

/* One rank's part in a handover, on either side. */
typedef struct {
    handover_ticket ticket;
    prefix_key prompt; /* of its tokens, pictures and salt */
    uint64_t subject;  /* of the notice that ends it */
    int32_t slot, n_pages;
} consignment;
