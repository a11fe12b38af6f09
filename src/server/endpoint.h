/* An endpoint is a port, and the data-parallel replicas that serve the requests which arrive on it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int32_t port;
    int32_t first_replica, n_replicas; /* no replicas stands for all of them */
    bool is_supervisor;                /* it answers only health probes */
} endpoint;

typedef struct {
    char text[64];
} endpoint_description;

/* For the log, as in "replicas 4 to 7". It is empty for an endpoint of all replicas. */
endpoint_description endpoint_describe(const endpoint *e);
