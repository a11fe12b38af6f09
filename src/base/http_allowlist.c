#include "base/http_allowlist.h"

#include "base/common.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

static bool is_listed(const http_allowlist *allowlist, const char *host, size_t length)
{
    for (size_t i = 0; i < allowlist->n_hosts; i++)
        if (strlen(allowlist->hosts[i]) == length && strncasecmp(allowlist->hosts[i], host, length) == 0)
            return true;
    return false;
}

/* Only the plainest form of URL passes, so libcurl cannot parse a different host from it than this does. */
bool http_allowlist_check_url(const http_allowlist *allowlist, const char *url, error *err)
{
    static const char name_characters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";
    if (strncasecmp(url, "http://", strlen("http://")) != 0 &&
        strncasecmp(url, "https://", strlen("https://")) != 0)
        return fail(err, "the URL must start with http://, https:// or data:");
    const char *host = strchr(url, '/') + 2;
    bool is_bracketed = *host == '[';
    host += is_bracketed;
    size_t length = strspn(host, is_bracketed ? "0123456789abcdefABCDEF:" : name_characters);
    const char *rest = host + length + (is_bracketed && host[length] == ']');
    if (*rest == ':')
        rest += 1 + strspn(rest + 1, "0123456789");
    if (*rest && !strchr("/?#", *rest))
        return fail(err, "the URL must have a plain host, and no user");
    return is_listed(allowlist, host, length) ||
           fail(err, "%s does not list the host %.*s", allowlist->name, (int)MIN(length, 255), host);
}

static bool is_public_ipv4(uint32_t address)
{
    /* The special-purpose ranges: unspecified, private, carrier-grade NAT, loopback, link-local, IETF
     * protocol assignments, benchmarking, and multicast with everything above it. */
    static const struct {
        uint8_t first, second, n_bits;
    } others[] = {{0, 0, 8},   {10, 0, 8},     {100, 64, 10}, {172, 16, 12}, {192, 168, 16},
                  {127, 0, 8}, {169, 254, 16}, {192, 0, 24},  {198, 18, 15}, {224, 0, 3}};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if ((address ^ ((uint32_t)others[i].first << 24 | (uint32_t)others[i].second << 16)) >>
                (32 - others[i].n_bits) ==
            0)
            return false;
    return true;
}

/* Public means global unicast, except Teredo and 6to4, which embed an IPv4 address that could be private. */
static bool is_public_ipv6(const uint8_t *bytes)
{
    bool is_tunnel = bytes[0] == 0x20 && (bytes[1] == 2 || (bytes[1] == 1 && bytes[2] == 0 && bytes[3] == 0));
    return bytes[0] >> 5 == 1 && !is_tunnel;
}

bool http_allowlist_check_address(const http_allowlist *allowlist, const struct sockaddr *address, error *err)
{
    const struct in_addr *v4 = &((const struct sockaddr_in *)address)->sin_addr;
    const struct in6_addr *v6 = &((const struct sockaddr_in6 *)address)->sin6_addr;
    bool is_v4 = address->sa_family == AF_INET;
    char text[INET6_ADDRSTRLEN];
    if (!inet_ntop(address->sa_family, is_v4 ? (const void *)v4 : v6, text, sizeof text))
        return fail(err, "the host has an address of an unknown kind");
    return (is_v4 ? is_public_ipv4(ntohl(v4->s_addr)) : is_public_ipv6(v6->s6_addr)) ||
           is_listed(allowlist, text, strlen(text)) ||
           fail(err, "the host's address is not public, and %s does not list that address", allowlist->name);
}
