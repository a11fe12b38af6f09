/* Decides who may call the server: by API key, and for browsers by origin and host name. HTTP thread only. */
#pragma once

#include "base/error.h"
#include "server/options.h"

#include <event2/http.h>

/* The one of `keys` that the request has, as a Bearer token or in x-api-key, or null. */
const char *access_key_of(struct evhttp_request *request, word_list keys);

/* Whether this is a CORS preflight, in which a browser asks what a page may send. */
bool access_is_preflight(struct evhttp_request *request);

/* Fails if the request may have been sent by a web page that the operator has not allowed. Otherwise adds the
 * CORS headers that let the calling page, if there is one, read the reply. */
bool access_check_browser(struct evhttp_request *request, const server_options *options, error *err);
