/* Who may call the server: API keys, and the origins of web pages. HTTP thread only. */
#pragma once

#include "server/options.h"

#include <event2/http.h>

/* Whether no key is needed, or the request has one, as a Bearer token or in x-api-key. */
bool access_is_authorized(struct evhttp_request *request, word_list keys);

/* Whether a browser is asking what a page may send. */
bool access_is_preflight(struct evhttp_request *request);
/* Adds the headers that let the calling page read the reply, or answer its preflight.
 * False if there is no such page, or it is not allowed. */
bool access_admit_origin(struct evhttp_request *request, word_list origins);
