#include "server/access.h"

#include <string.h>
#include <strings.h>

static const char *header(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

/* Its time does not depend on how much of the guess is right. */
static bool matches_secret(const char *guess, const char *secret)
{
    size_t n_guess = strlen(guess), n_secret = strlen(secret);
    volatile size_t difference = n_guess ^ n_secret;
    for (size_t i = 0; i < n_guess; i++)
        difference |= (unsigned char)(guess[i] ^ secret[i % n_secret]);
    return difference == 0;
}

static bool is_a_key(const char *guess, word_list keys)
{
    bool is_found = false;
    for (size_t i = 0; guess && i < keys.count; i++)
        is_found |= matches_secret(guess, keys.words[i]);
    return is_found;
}

bool access_is_authorized(struct evhttp_request *request, word_list keys)
{
    static const char scheme[] = "Bearer ";
    const char *authorization = header(request, "Authorization");
    bool has_token = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    return keys.count == 0 || (has_token && is_a_key(authorization + strlen(scheme), keys)) ||
           is_a_key(header(request, "x-api-key"), keys);
}

bool access_is_preflight(struct evhttp_request *request)
{
    return evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS && header(request, "Origin") &&
           header(request, "Access-Control-Request-Method");
}

/* The entry that allows the origin, or null. */
static const char *find_origin(const char *origin, word_list origins)
{
    for (size_t i = 0; i < origins.count; i++)
        if (strcmp(origins.words[i], "*") == 0 || strcmp(origins.words[i], origin) == 0)
            return origins.words[i];
    return origins.count == 0 ? "*" : NULL;
}

bool access_admit_origin(struct evhttp_request *request, word_list origins)
{
    struct evkeyvalq *reply_headers = evhttp_request_get_output_headers(request);
    if (origins.count > 0)
        evhttp_add_header(reply_headers, "Vary", "Origin");
    const char *origin = header(request, "Origin"), *allowed = origin ? find_origin(origin, origins) : NULL;
    if (!allowed)
        return false;
    evhttp_add_header(reply_headers, "Access-Control-Allow-Origin", allowed);
    if (access_is_preflight(request)) {
        /* Named one by one, because to a browser "*" does not include Authorization. */
        const char *wanted = header(request, "Access-Control-Request-Headers");
        if (wanted)
            evhttp_add_header(reply_headers, "Access-Control-Allow-Headers", wanted);
        evhttp_add_header(reply_headers, "Access-Control-Allow-Methods", "GET, HEAD, POST");
        evhttp_add_header(reply_headers, "Access-Control-Max-Age", "600");
    }
    return true;
}
