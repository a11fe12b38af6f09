/* Hands tasks from any thread to the HTTP thread's event loop, which runs them in the order of posting. */
#pragma once

#include "base/error.h"

struct event_base;

/* A task is embedded in its owner, so posting allocates nothing. It may be posted again once it has begun to
 * run. */
typedef struct loop_task {
    void (*run)(void *owner);
    void *owner;
    struct loop_task *next;
} loop_task;

typedef struct loop_queue loop_queue;

loop_queue *loop_queue_open(struct event_base *loop, error *err);
/* The queue must be empty. Accepts null. */
void loop_queue_close(loop_queue *queue);
/* The loop is woken once for a whole burst of tasks, such as those for the tokens of one step. */
void loop_queue_post(loop_queue *queue, loop_task *task);
