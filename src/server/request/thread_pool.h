/* The threads that prepare requests and write large replies, shared so that no request waits for another's.
 *
 * Every task starts as a short task, on one of a few threads, in the order of posting. A task that has used a
 * few milliseconds, or that says it will, becomes a long task: it keeps its thread, at a lower priority, and
 * the pool starts another for the short tasks. So a small request never waits for more than a few
 * milliseconds of any other.
 *
 * Long tasks share a limited number of slots for each resource. A slot goes to the task that has had the
 * least service so far, and a task gives up its CPU slot at a checkpoint when such a task is waiting. Service
 * is compared in doubling classes, with ties going to the older task. A burst of similar tasks therefore
 * finishes one after another, instead of all holding their memory until the end. */
#pragma once

#include "base/error.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/queue.h>

typedef struct thread_pool thread_pool;

typedef enum {
    RESOURCE_CPU,    /* taken and given up at checkpoints */
    RESOURCE_FETCH,  /* a download, during which the task holds no CPU slot */
    RESOURCE_DECODE, /* the memory for a large image's pixels */
    N_RESOURCES,
} pool_resource;

typedef enum {
    TASK_CONTINUES,
    TASK_CANCELLED,
    TASK_NO_THREAD, /* it cannot become a long task, because there are too many */
} task_verdict;

/* A task is embedded in its owner. It may be posted again once `on_done` has been called. */
typedef struct pool_task {
    void (*run)(void *owner);
    void (*on_done)(void *owner); /* called after `run`, once the pool has no more use for the task */
    void *owner;

    /* The rest is the pool's. */
    thread_pool *pool;
    TAILQ_ENTRY(pool_task) link; /* in the queue of posted tasks, or among a resource's waiters */
    pthread_cond_t wake;
    atomic_bool is_cancelled;
    uint64_t number; /* in the order of posting */
    bool is_long, holds[N_RESOURCES];
    double service_seconds; /* spent computing or downloading, as opposed to waiting for a slot */
    double service_counted_at, cpu_seconds_at_start;
} pool_task;

/* `n_slots` has the number of slots for each resource. */
thread_pool *thread_pool_open(const int n_slots[N_RESOURCES], int max_long_tasks, error *err);
/* Runs the tasks that remain. Accepts null. */
void thread_pool_close(thread_pool *pool);

void pool_task_init(pool_task *task, thread_pool *pool, void (*on_done)(void *owner), void *owner);
void pool_task_destroy(pool_task *task);
void pool_task_post(pool_task *task, void (*run)(void *owner));
/* Any thread may call this. It ends any wait for a slot, and makes all later checkpoints fail. */
void pool_task_cancel(pool_task *task);

/* ---- For a running task ---- */

/* Makes the task a long one if it has run for long enough or `expects_long_work` is set, and then waits for
 * its turn on the CPU. */
task_verdict pool_task_checkpoint(pool_task *task, bool expects_long_work);
/* Waits for a slot of RESOURCE_FETCH or RESOURCE_DECODE. */
task_verdict pool_task_acquire(pool_task *task, pool_resource resource);
/* Does nothing if the task holds no such slot. */
void pool_task_release(pool_task *task, pool_resource resource);
