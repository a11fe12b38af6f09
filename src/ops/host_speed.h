/* How fast host memory can be read, which is the limit for experts that lie there. */
#pragma once

#include "ops/device.h"

/* The seconds that all threads take to read it. */
double time_host_reading(const void *memory, size_t n_bytes);

typedef struct {
    double read_bytes_per_second, upload_bytes_per_second;
} host_limits;

/* Takes about a second, and 2 GiB on either side. */
bool measure_host_limits(device *dev, host_limits *limits, error *err);
