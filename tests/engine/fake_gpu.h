/* A device that runs the CPU's kernels but behaves as a GPU does, so that the engine's GPU paths are
 * tested everywhere. Work is only queued, and runs as late as the contract allows. A graph replays its
 * recorded arguments. New memory holds NaN. The prefills of padding with which start-up warms up are skipped.
 */
#pragma once

#include "ops/device.h"

typedef struct {
    int64_t n_allocations;            /* on the device and pinned on the host */
    int64_t bytes_in_use, peak_bytes; /* on the device */
    int64_t n_graph_launches;
    int64_t n_padding_rows; /* that ran */
    int64_t n_idle_waits;   /* for an event that had no work queued behind it */
    int64_t
        n_overlapped_sums; /* in the side stream, while the main stream had work that did not wait for them */
} fake_gpu_counts;

/* Whether the side stream's work runs before all that the main stream was given since the fork, or after. */
typedef enum { SIDE_WORK_LAST, SIDE_WORK_FIRST } fake_side_order;

device *fake_gpu_open(size_t total_bytes);
fake_gpu_counts fake_gpu_read_counts(const device *d);
void fake_gpu_order_side_stream(device *d, fake_side_order order);
/* Queues a copy between any two places, which must stay valid until it has run. */
void fake_gpu_queue_copy(device *d, void *to, const void *from, size_t n_bytes);
/* Nothing runs from now on, and every wait fails. */
void fake_gpu_break(device *d);
