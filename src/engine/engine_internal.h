/* What the source files behind glim.h share. */
#pragma once

#include "engine/engine.h"
#include "engine/loop/dp_router.h"
#include "engine/loop/engine_loop.h"

struct glim_engine {
    /* These are constant once the engine is open. */
    device *own_device; /* null if the device is borrowed */
    worker worker;
    request_context requests;
    uint64_t seed;
    replica *replicas;
    engine_loop *loops;
    int32_t n_replicas, n_loops;
    kv_event_publisher *publishers[MAX_RANKS]; /* for each replica; null without KV events */

    engine_sync sync; /* its lock guards the rest */
    uint64_t n_submitted;
    size_t n_held_places; /* in the queue, by requests that are still being prepared */
    bool is_resetting_cache;
    prefix_affinity *affinity; /* null with one replica */
    struct {
        uint64_t n_iterations;
        int32_t n_checks;
    } watchdog[MAX_RANKS]; /* for each loop */
};

/* A request's id is its serial number times the number of replicas, plus its replica. */
static inline request_queue *engine_queue_of(const glim_engine *e, glim_request_id id)
{
    return &e->replicas[id % (uint64_t)e->n_replicas].queue;
}

/* Appends an item to one of the lists of a replica's pending input, and wakes the loops. */
static inline void engine_post(glim_engine *e, buffer *list, const void *item, size_t n_bytes)
{
    pthread_mutex_lock(&e->sync.lock);
    buffer_append(list, item, n_bytes);
    pthread_cond_broadcast(&e->sync.has_input);
    pthread_mutex_unlock(&e->sync.lock);
}
