#include "ops/host_speed.h"

#include <math.h>
#include <omp.h>

enum { LINE_WORDS = 8, PREFETCHED_LINES = 32, PIECE_BYTES = 1 << 20, N_RUNS = 5 };

/* Reading one word of a cache line brings in the whole line. */
double time_host_reading(const void *memory, size_t n_bytes)
{
    const uint64_t *words = memory;
    size_t n_lines = n_bytes / (LINE_WORDS * sizeof *words);
    double start = monotonic_seconds();
    uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(dynamic, PIECE_BYTES / 64)
    for (size_t line = 0; line < n_lines; line++) {
        __builtin_prefetch(words + MIN(line + PREFETCHED_LINES, n_lines - 1) * LINE_WORDS, 0, 2);
        sum += words[line * LINE_WORDS];
    }
    __asm__ volatile("" : : "r"(sum));
    return monotonic_seconds() - start;
}

bool measure_host_limits(device *dev, host_limits *limits, error *err)
{
    const size_t N_BYTES = (size_t)2 << 30;
    void *on_host = device_alloc_host_huge(dev, N_BYTES, err);
    void *on_device = on_host ? device_alloc(dev, N_BYTES, err) : NULL;
    bool ok = on_device != NULL;
    double reading = INFINITY, uploading = INFINITY;
    for (int run = 0; ok && run < N_RUNS; run++) {
        reading = fmin(reading, time_host_reading(on_host, N_BYTES));
        double start = monotonic_seconds();
        device_upload(dev, on_device, on_host, N_BYTES);
        ok = device_wait(dev, err);
        uploading = fmin(uploading, monotonic_seconds() - start);
    }
    *limits = (host_limits){(double)N_BYTES / reading, (double)N_BYTES / uploading};
    omp_pause_resource_all(omp_pause_soft); /* as weights_load() does */
    device_free(dev, on_device);
    device_free_host_huge(dev, on_host, N_BYTES);
    return ok;
}
