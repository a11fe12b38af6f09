#include "server/http/access.h"

#include "base/buffer.h"
#include "base/common.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

static const char *header(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

/* The comparison takes the same time however much of the guess is right. */
static bool matches_secret(const char *guess, const char *secret)
{
    size_t n_guess = strlen(guess), n_secret = strlen(secret);
    volatile size_t difference = n_guess ^ n_secret;
    for (size_t i = 0; i < n_guess; i++)
        difference |= (unsigned char)(guess[i] ^ secret[i % n_secret]);
    return difference == 0;
}

static const char *find_key(const char *guess, word_list keys)
{
    const char *found = NULL;
    for (size_t i = 0; guess && i < keys.count; i++)
        if (matches_secret(guess, keys.words[i]))
            found = keys.words[i];
    return found;
}

const char *access_key_of(struct evhttp_request *request, word_list keys)
{
    static const char scheme[] = "Bearer ";
    const char *authorization = header(request, "Authorization");
    bool has_token = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    const char *key = has_token ? find_key(authorization + strlen(scheme), keys) : NULL;
    return key ? key : find_key(header(request, "x-api-key"), keys);
}

bool access_is_preflight(struct evhttp_request *request)
{
    return evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS && header(request, "Origin") &&
           header(request, "Access-Control-Request-Method");
}

/* ---- Origin ---- */

/* Compares names without regard to case. */
static bool is_same_name(span a, span b)
{
    return a.length == b.length && strncasecmp(a.data, b.data, a.length) == 0;
}

/* The host and port of an origin such as "https://chat.example:8443". */
static const char *without_scheme(const char *origin)
{
    const char *separator = strstr(origin, "://");
    return separator ? separator + strlen("://") : origin;
}

static bool allows_every_origin(const server_options *options)
{
    word_list listed = options->allowed_origins;
    for (size_t i = 0; i < listed.count; i++)
        if (strcmp(listed.words[i], "*") == 0)
            return true;
    /* A page can do nothing with the model unless its user gives it the key. */
    return listed.count == 0 && options->api_keys.count > 0;
}

static bool is_listed_origin(const char *origin, word_list listed)
{
    for (size_t i = 0; i < listed.count; i++) {
        /* An address copied from a browser ends in a slash, which an Origin header never does. */
        span entry = span_of(listed.words[i]);
        entry.length -= entry.data[entry.length - 1] == '/';
        if (is_same_name(entry, span_of(origin)))
            return true;
    }
    return false;
}

static bool is_listening_name(const char *host, const server_options *options)
{
    return options->host && strcasecmp(host, options->host) == 0;
}

/* Whether no other site can have pointed this name at the server. Public DNS has no IP addresses, no names
 * without a dot, and none of these suffixes. */
static bool is_private_name(const char *host)
{
    static const char *const suffixes[] = {".localhost", ".local", ".internal", ".lan", ".home.arpa"};
    struct in_addr address;
    if (*host == '[' || !strchr(host, '.') || inet_pton(AF_INET, host, &address) == 1)
        return true;
    size_t length = strlen(host);
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (length > strlen(suffixes[i]) && strcasecmp(host + length - strlen(suffixes[i]), suffixes[i]) == 0)
            return true;
    return false;
}

/* Whether the page came from this server, as the chat page does. The scheme is not compared, because a proxy
 * in front may have added TLS. Under a public name, a page may only seem to: see DNS rebinding below. */
static bool is_own_origin(struct evhttp_request *request, const server_options *options, const char *origin)
{
    const char *authority = without_scheme(origin), *host_and_port = header(request, "Host");
    if (!host_and_port || authority == origin || strcasecmp(authority, host_and_port) != 0)
        return false;
    const char *host = evhttp_request_get_host(request);
    return options->api_keys.count > 0 || is_private_name(host) || is_listening_name(host, options);
}

static void add_cors_headers(struct evhttp_request *request, const char *allowed_origin)
{
    struct evkeyvalq *reply_headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(reply_headers, "Access-Control-Allow-Origin", allowed_origin);
    if (!access_is_preflight(request)) {
        evhttp_add_header(reply_headers, "Access-Control-Expose-Headers", "X-Request-Id");
        return;
    }
    /* The headers are named one by one, because to a browser "*" does not include Authorization. */
    const char *wanted = header(request, "Access-Control-Request-Headers");
    if (wanted)
        evhttp_add_header(reply_headers, "Access-Control-Allow-Headers", wanted);
    evhttp_add_header(reply_headers, "Access-Control-Allow-Methods", "GET, HEAD, POST");
    evhttp_add_header(reply_headers, "Access-Control-Max-Age", "600");
}

/* ---- Host ----
 *
 * In DNS rebinding, a site points its own name at this server's address. The browser then takes this server
 * for part of that site, and only the Host header shows the difference. */

static bool is_local_name(const char *host)
{
    const char *last_dot = strrchr(host, '.');
    struct in_addr address;
    if (inet_pton(AF_INET, host, &address) == 1)
        return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET || address.s_addr == INADDR_ANY;
    return strcmp(host, "[::1]") == 0 || strcasecmp(last_dot ? last_dot + 1 : host, "localhost") == 0;
}

static bool is_host_of_listed_origin(const char *host, word_list listed)
{
    size_t length = strlen(host);
    for (size_t i = 0; i < listed.count; i++) {
        const char *authority = without_scheme(listed.words[i]);
        /* The name must be followed by a port, a slash or the end of the entry. */
        if (strncasecmp(authority, host, length) == 0 && strchr(":/", authority[length]))
            return true;
    }
    return false;
}

static bool check_host(struct evhttp_request *request, const server_options *options, error *err)
{
    const char *host = evhttp_request_get_host(request); /* without the port */
    if (!options->is_on_loopback || options->api_keys.count > 0 || !host || is_local_name(host) ||
        is_listening_name(host, options) || is_host_of_listed_origin(host, options->allowed_origins))
        return true;
    return fail(
        err,
        "this server listens on a loopback address without an API key, so it refuses requests for the "
        "host '%.200s'. To put a proxy in front of it, add the proxy's address to --allowed-origins "
        "(for example, https://chat.example.com), or set --api-key",
        host);
}

bool access_check_browser(struct evhttp_request *request, const server_options *options, error *err)
{
    const char *origin = header(request, "Origin");
    if (allows_every_origin(options)) {
        if (origin)
            add_cors_headers(request, "*");
        return true;
    }
    evhttp_add_header(evhttp_request_get_output_headers(request), "Vary", "Origin");
    if (!check_host(request, options, err))
        return false;
    if (!origin)
        return true;
    if (!is_own_origin(request, options, origin) && !is_listed_origin(origin, options->allowed_origins))
        return fail(
            err,
            "web pages from the origin '%.200s' may not call this server. To let them, add that origin "
            "to --allowed-origins",
            origin);
    add_cors_headers(request, origin);
    return true;
}
