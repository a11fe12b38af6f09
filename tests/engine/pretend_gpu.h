/* A device that runs the CPU's kernels but behaves as a GPU does, so that the engine's GPU paths are
 * tested everywhere. Work is only queued, and runs as late as the contract allows. A graph replays its
 * recorded arguments. New memory holds NaN. */
#pragma once

#include "ops/device.h"

typedef struct {
    int64_t n_allocations;            /* on the device and pinned on the host */
    int64_t bytes_in_use, peak_bytes; /* on the device */
    int64_t n_graph_launches;
    int64_t n_padding_rows; /* that ran */
    int64_t n_idle_waits;   /* for an event that had no work queued behind it */
} pretend_gpu_counts;

device *pretend_gpu_open(size_t total_bytes);
pretend_gpu_counts pretend_gpu_read_counts(const device *d);
/* Nothing runs from now on, and every wait fails. */
void pretend_gpu_break(device *d);
