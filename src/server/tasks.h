/* The queues at which the server's threads meet: into pools of workers, and into the HTTP thread. */
#pragma once

#include "base/error.h"

struct event_base;

/* Embedded in its owner, so posting allocates nothing. It may be posted again once it has begun to run. */
typedef struct task {
    void (*run)(void *owner);
    void *owner;
    struct task *next;
} task;

/* Threads for work that would stall the HTTP thread's streams. Tasks start in the order of posting. */
typedef struct worker_pool worker_pool;

/* It starts with one thread, and adds more as tasks find all of them busy. `niceness` lowers their priority.
 */
worker_pool *worker_pool_open(int max_threads, int niceness, error *err);
/* Runs the tasks that remain. Accepts null. */
void worker_pool_close(worker_pool *pool);
void worker_pool_post(worker_pool *pool, task *t);

/* Tasks that any thread hands to the event loop's. */
typedef struct inbox inbox;

inbox *inbox_open(struct event_base *loop, error *err);
/* It must be empty. Accepts null. */
void inbox_close(inbox *box);
/* Wakes the loop once for a whole burst, such as the tokens of one step. */
void inbox_post(inbox *box, task *t);
