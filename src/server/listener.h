/* The listening socket. */
#pragma once

#include "base/error.h"

#include <stdint.h>

typedef struct {
    int socket; /* non-blocking; the caller closes it */
    bool is_loopback;
    char url[128]; /* with the port that was taken, if 0 was asked for */
} listener;

/* The error names the host and the port. */
bool listener_open(listener *l, const char *host, int32_t port, error *err);
