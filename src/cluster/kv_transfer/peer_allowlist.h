/* The subnets that a decode server may fetch state from. A ticket comes from a client and names its sources,
 * so without this list a client could make the server connect anywhere. */
#pragma once

#include "base/common.h"
#include "base/error.h"

enum { MAX_SUBNETS = 32 };

typedef struct {
    uint8_t address[16]; /* IPv6, or IPv4 mapped into it */
    int32_t n_bits;
} subnet;

typedef struct {
    subnet items[MAX_SUBNETS];
    int32_t count;
} peer_allowlist;

/* `text` is a numeric address, or a subnet in CIDR notation. */
bool peer_allowlist_add(peer_allowlist *list, const char *text, error *err);
/* Loopback, and the subnet of the interface that has this address. */
peer_allowlist peer_allowlist_default(const char *own_address);
/* False for any host name, since a name could resolve to any address later. */
bool peer_allowlist_contains(const peer_allowlist *list, const char *address);
