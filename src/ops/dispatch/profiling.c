/* Times each operation between two events, and adds up the times of each kernel. */
#include "ops/dispatch/internal.h"

#include <stdlib.h>

void dispatcher_begin_profiling(dispatcher *d)
{
    INVARIANT(d->mode == MODE_RUNNING);
    d->mode = MODE_PROFILING;
    d->profile.n_calls = 0;
}

void dispatch_run_timed(dispatcher *d, const kernel *k, const void *args)
{
    if (d->profile.n_calls == d->profile.capacity) {
        int32_t capacity = MAX(2 * d->profile.capacity, 256);
        d->profile.calls = xrealloc(d->profile.calls, capacity, sizeof *d->profile.calls);
        while (d->profile.capacity < capacity)
            d->profile.calls[d->profile.capacity++] =
                (timed_call){.start = device_event_create(d->dev), .end = device_event_create(d->dev)};
    }
    timed_call *call = &d->profile.calls[d->profile.n_calls++];
    call->kernel = k;
    device_event_record(d->dev, call->start);
    k->run(args, &d->context);
    device_event_record(d->dev, call->end);
}

static int slowest_first(const void *left, const void *right)
{
    double a = ((const kernel_time *)left)->seconds, b = ((const kernel_time *)right)->seconds;
    return (a < b) - (a > b);
}

bool dispatcher_end_profiling(dispatcher *d, op_profile *profile, error *err)
{
    INVARIANT(d->mode == MODE_PROFILING);
    d->mode = MODE_RUNNING;
    if (!device_wait(d->dev, err))
        return false;

    kernel_time *times = xrealloc(d->profile.times, d->table.first[N_OPS], sizeof *times);
    d->profile.times = times;
    int32_t n_times = 0;
    for (int32_t i = 0; i < d->profile.n_calls; i++) {
        const timed_call *call = &d->profile.calls[i];
        int32_t at = 0;
        while (at < n_times && times[at].kernel != call->kernel)
            at++;
        if (at == n_times)
            times[n_times++] = (kernel_time){.kernel = call->kernel};
        times[at].n_calls++;
        times[at].seconds += device_event_seconds(d->dev, call->start, call->end);
    }
    qsort(times, n_times, sizeof *times, slowest_first);
    *profile = (op_profile){times, n_times};
    return true;
}

void dispatch_free_profile(dispatcher *d)
{
    for (int32_t i = 0; i < d->profile.capacity; i++) {
        device_event_free(d->dev, d->profile.calls[i].start);
        device_event_free(d->dev, d->profile.calls[i].end);
    }
    free(d->profile.calls);
    free(d->profile.times);
}
