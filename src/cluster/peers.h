/* The addresses that a server may fetch state from. Requests name them, so they cannot be trusted. */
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
} peer_list;

/* A numeric address, perhaps followed by /BITS. */
bool peers_add(peer_list *list, const char *text, error *err);
/* Loopback, and the subnet of the interface that has this address. */
peer_list peers_near(const char *own_address);
/* Never a name, which could come to mean any address. */
bool peers_include(const peer_list *list, const char *address);
