/* Waiting for what another thread, process or device will write to memory, without a way to be woken. */
#pragma once

#include <sched.h>
#include <unistd.h>

static const double EAGER_SECONDS = 2e-3;

/* Call it between looks, with the time waited so far. It adds about a twentieth to a long wait. */
static inline void pause_after(double seconds)
{
    if (seconds < EAGER_SECONDS)
        sched_yield();
    else
        usleep(seconds < 0.1 ? (useconds_t)(5e4 * seconds) : 5000);
}
