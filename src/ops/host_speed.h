/* Measures the host's memory bandwidth and the upload rate over PCIe, which limit offloaded experts. */
#pragma once

#include "ops/device.h"

/* Returns the seconds that all threads together take to read the memory. */
double time_host_reading(const void *memory, size_t n_bytes);

typedef struct {
    double read_bytes_per_second, upload_bytes_per_second;
} host_limits;

/* Takes about a second, and 2 GiB each of host and device memory. */
bool measure_host_limits(device *dev, host_limits *limits, error *err);
