/* Backoff for polling memory that another thread, process or device will write, where nothing can wake us. */
#pragma once

#include <sched.h>
#include <unistd.h>

static const double BACKOFF_SPIN_SECONDS = 2e-3;

/* Call it between polls, with the time waited so far. It only yields at first, and then sleeps for 5% of
 * that. */
static inline void backoff_pause(double seconds)
{
    if (seconds < BACKOFF_SPIN_SECONDS)
        sched_yield();
    else
        usleep(seconds < 0.1 ? (useconds_t)(5e4 * seconds) : 5000);
}
