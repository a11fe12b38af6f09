/* The engine loop is the thread that schedules steps, launches them and delivers their tokens. Each
 * data-parallel replica has its own, except under expert parallelism: replicas then exchange tokens in every
 * MoE layer, so one loop steps all of them together. */
#pragma once

#include "engine/loop/replica.h"

#include <stdatomic.h>

/* What all loops of an engine share. */
typedef struct {
    pthread_mutex_t lock; /* guards every replica's request_queue, and is_closing */
    pthread_cond_t has_input;
    bool is_closing;
    atomic_bool has_logged_failure;
} engine_sync;

typedef struct {
    engine_sync *sync;
    replica *replicas;
    int32_t n_replicas;
    int32_t n_in_pipeline; /* steps that have been launched into a pipeline, and have not finished */
    pthread_t thread;
    bool has_thread;
    atomic_uint_fast64_t n_iterations; /* odd while the thread is awake; the watchdog reads it */
} engine_loop;

/* The thread's function. It returns once the engine is closing and every request has had its final event. */
void *engine_loop_run(void *argument);
