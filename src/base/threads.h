/* Shorthands for POSIX threads. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

/* Starts a thread that nobody joins. Returns false if the system has no room for another. */
static inline bool thread_start_detached(void *(*run)(void *argument), void *argument)
{
    pthread_t thread;
    return pthread_create(&thread, NULL, run, argument) == 0 && pthread_detach(thread) == 0;
}

/* As pthread_cond_wait(), but it returns false once that many seconds have passed. */
static inline bool cond_wait_seconds(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    long long nanoseconds = deadline.tv_nsec + (long long)(1e9 * seconds);
    deadline.tv_sec += (time_t)(nanoseconds / 1000000000);
    deadline.tv_nsec = (long)(nanoseconds % 1000000000);
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &deadline) == 0;
}
