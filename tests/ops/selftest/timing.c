/* Times a case's last run under graph replay. "Cold" is what the operation adds to a series of cache
 * evictions, which leaves out the cost of starting a graph. "Chained" is its share of a series of itself,
 * with a warm cache and overlapping launches. */
#include "ops/selftest/timing.h"

#include "ops/selftest/evict.h"
#include "ops/selftest/internal.h"

#include <stdlib.h>

enum { N_REPLAYS = 7, MAX_REPEATS = 16, EVICTED_BYTES = 192 << 20 };

static const double GRAPH_SECONDS = 4e-3;

static int compare_seconds(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median time of one repeat: an eviction if there is memory for it, then the operation if wanted. */
static double time_series(selftest_context *t, int n_repeats, void *evicted, bool runs_op)
{
    device_graph_begin(t->gpu);
    for (int i = 0; i < n_repeats; i++) {
        if (evicted)
            evict_cache(evicted, EVICTED_BYTES, &t->context);
        if (runs_op)
            t->kernel->run(t->gpu_args, &t->context);
    }
    error err;
    device_graph *graph = device_graph_end(t->gpu, &err);
    await_gpu(t);

    /* The first replay warms up, and lets the host queue the others ahead of the GPU. */
    device_event *marks[N_REPLAYS + 1];
    for (int i = 0; i <= N_REPLAYS; i++)
        marks[i] = device_event_create(t->gpu);
    for (int i = 0; i <= N_REPLAYS; i++) {
        device_graph_launch(t->gpu, graph);
        device_event_record(t->gpu, marks[i]);
    }
    await_gpu(t);

    double seconds[N_REPLAYS];
    for (int i = 0; i < N_REPLAYS; i++)
        seconds[i] = device_event_seconds(t->gpu, marks[i], marks[i + 1]) / n_repeats;
    for (int i = 0; i <= N_REPLAYS; i++)
        device_event_free(t->gpu, marks[i]);
    device_graph_free(t->gpu, graph);
    qsort(seconds, N_REPLAYS, sizeof *seconds, compare_seconds);
    return seconds[N_REPLAYS / 2];
}

void report_time(selftest_context *t, selftest_size size)
{
    if (size == SELFTEST_SMALL)
        return;
    void *evicted = gpu_tensor(t, EVICTED_BYTES)->gpu;
    int n_repeats = 1 + (int)MIN(GRAPH_SECONDS / time_series(t, 1, NULL, true), MAX_REPEATS - 1);
    double cold = time_series(t, n_repeats, evicted, true) - time_series(t, n_repeats, evicted, false);
    case_note(t, " | %.1f us cold", 1e6 * cold);
    if (t->n_bytes > 0)
        case_note(t, ", %.0f GB/s", 1e-9 * t->n_bytes / cold);
    if (t->n_flops > 0)
        case_note(t, ", %.1f TFLOPS", 1e-12 * t->n_flops / cold);
    case_note(t, " | %.1f us chained", 1e6 * time_series(t, 2 * n_repeats, NULL, true));
}
