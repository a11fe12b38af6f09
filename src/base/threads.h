/* Shorthands for POSIX threads. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <time.h>

/* Joins threads that come and go by themselves. Each one joins the thread that ended before it, and their
 * owner joins the last. Counting them is not enough: a thread runs the thread-local destructors of libraries
 * such as OpenSSL after its function returns, which must not overlap those libraries' clean-up at exit.
 *
 * It starts as all zeros, and is guarded by the lock under which the owner counts its threads. */
typedef struct {
    pthread_t last_ended;
    bool has_one_to_join;
} thread_joiner;

/* Starts a thread that must end with thread_unlock_and_end(). Returns 0, or the errno of a failure. */
static inline int thread_start(void *(*run)(void *argument), void *argument)
{
    pthread_t thread;
    return pthread_create(&thread, NULL, run, argument);
}

static inline void unlock_and_join_previous(thread_joiner *joiner, pthread_mutex_t *lock, thread_joiner next)
{
    thread_joiner previous = *joiner;
    *joiner = next;
    pthread_mutex_unlock(lock);
    if (previous.has_one_to_join)
        pthread_join(previous.last_ended, NULL);
}

/* A thread's last call. It has held the lock ever since it told its owner that it ends. */
static inline void thread_unlock_and_end(thread_joiner *joiner, pthread_mutex_t *lock)
{
    unlock_and_join_previous(joiner, lock, (thread_joiner){pthread_self(), true});
}

/* The owner calls this once it counts no threads. When it returns, they have all exited. */
static inline void thread_unlock_and_join_all(thread_joiner *joiner, pthread_mutex_t *lock)
{
    unlock_and_join_previous(joiner, lock, (thread_joiner){0});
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
