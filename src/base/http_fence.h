/* The checks of an http_fence. */
#pragma once

#include "base/http_client.h"

#include <sys/socket.h>

bool fence_admits_url(const http_fence *fence, const char *url, error *err);
bool fence_admits_address(const http_fence *fence, const struct sockaddr *address, error *err);
