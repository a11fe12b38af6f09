#include "cluster/kv_transfer/peer_allowlist.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAPPING_BITS = 96, ALL_BITS = 128 };

/* Returns how many leading bits the mapping into IPv6 has added (96 for IPv4, 0 for IPv6), or -1 on failure.
 */
static int32_t parse_address(subnet *out, const char *text)
{
    *out = (subnet){{[10] = 0xFF, [11] = 0xFF}, ALL_BITS};
    if (inet_pton(AF_INET, text, out->address + MAPPING_BITS / 8) == 1)
        return MAPPING_BITS;
    return inet_pton(AF_INET6, text, out->address) == 1 ? 0 : -1;
}

bool peer_allowlist_add(peer_allowlist *list, const char *text, error *err)
{
    if (list->count == MAX_SUBNETS)
        return fail(err, "there may be at most %d", MAX_SUBNETS);
    char address[64], *end = "";
    const char *slash = strchrnul(text, '/');
    snprintf(address, sizeof address, "%.*s", (int)(slash - text), text);
    subnet *net = &list->items[list->count];
    int32_t skipped = parse_address(net, address);
    long n_bits = *slash ? strtol(slash + 1, &end, 10) : ALL_BITS - skipped;
    if (skipped < 0 || *end || end == slash + 1 || n_bits < 0 || n_bits > ALL_BITS - skipped)
        return fail(err, "'%.64s' is not a numeric address, or one with /BITS", text);
    net->n_bits = skipped + (int32_t)n_bits;
    list->count++;
    return true;
}

peer_allowlist peer_allowlist_default(const char *own_address)
{
    peer_allowlist list = {0};
    error impossible;
    peer_allowlist_add(&list, "127.0.0.0/8", &impossible);
    peer_allowlist_add(&list, "::1", &impossible);
    subnet own;
    int32_t skipped = parse_address(&own, own_address);
    struct ifaddrs *interfaces = NULL;
    if (skipped < 0 || getifaddrs(&interfaces) != 0)
        return list;
    size_t at = skipped ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
    size_t n_bytes = (size_t)(ALL_BITS - skipped) / 8;
    for (const struct ifaddrs *i = interfaces; i && list.count < MAX_SUBNETS; i = i->ifa_next) {
        if (!i->ifa_addr || !i->ifa_netmask || i->ifa_addr->sa_family != (skipped ? AF_INET : AF_INET6) ||
            memcmp((const uint8_t *)i->ifa_addr + at, own.address + skipped / 8, n_bytes) != 0)
            continue;
        own.n_bits = skipped;
        for (size_t j = 0; j < n_bytes; j++)
            own.n_bits += __builtin_popcount(((const uint8_t *)i->ifa_netmask)[at + j]);
        list.items[list.count++] = own;
    }
    freeifaddrs(interfaces);
    return list;
}

static bool contains(const subnet *net, const uint8_t *address)
{
    for (int32_t bit = 0; bit < net->n_bits; bit++)
        if ((net->address[bit / 8] ^ address[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

bool peer_allowlist_contains(const peer_allowlist *list, const char *address)
{
    subnet peer;
    for (int32_t i = 0, count = parse_address(&peer, address) < 0 ? 0 : list->count; i < count; i++)
        if (contains(&list->items[i], peer.address))
            return true;
    return false;
}
