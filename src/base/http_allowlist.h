/* Guards against server-side request forgery: checks a URL that a client chose, and then each address that
 * its host resolves to, against an http_allowlist. */
#pragma once

#include "base/http_client.h"

#include <sys/socket.h>

bool http_allowlist_check_url(const http_allowlist *allowlist, const char *url, error *err);
bool http_allowlist_check_address(const http_allowlist *allowlist, const struct sockaddr *address,
                                  error *err);
