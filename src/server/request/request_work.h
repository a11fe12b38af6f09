/* The work that the server does for one request on the thread pool, and the memory that the request holds.
 * It implements the monitor of base/work_monitor.h, and turns the limits into errors for the client. */
#pragma once

#include "base/work_monitor.h"
#include "server/memory_budget.h"
#include "server/request/generation_request.h"
#include "server/request/thread_pool.h"

/* It must not move. */
typedef struct {
    work_monitor monitor;
    pool_task task;
    memory_account memory;
    size_t temporary_bytes; /* the part of `memory` that the current stage reserved through the monitor */
    /* The limit that stopped the work, or status 0. The client gets this error, whatever the code that was
     * stopped has made of its own failure. */
    api_error failure;
} request_work;

void request_work_init(request_work *work, thread_pool *pool, memory_budget *budget,
                       void (*on_done)(void *owner), void *owner);
/* Releases all of its memory. */
void request_work_destroy(request_work *work);

/* Reserves memory until the caller releases it from work->memory, or the request ends. */
bool request_work_reserve(request_work *work, size_t n_bytes, error *err);
/* Describes a request that does not fit the budget: alone (a 400), or beside the others (a 429). */
api_error request_memory_error(const memory_budget *budget, bool is_too_large_alone);

/* ---- These act on the calling thread's current monitor, and do nothing if it has none. ---- */

/* Waits for a slot of RESOURCE_FETCH or RESOURCE_DECODE. */
bool request_work_acquire(pool_resource resource, error *err);
void request_work_release(pool_resource resource);

/* A stage of work, such as decoding an image, frees its temporary memory when it ends. Stages may nest. */
typedef struct {
    size_t temporary_bytes_before;
} work_stage;

work_stage request_work_begin_stage(void);
/* Releases what work_reserve_memory() has reserved during the stage. */
void request_work_end_stage(work_stage stage);
/* Reserves memory that outlasts the stage, until the request ends. */
bool request_work_keep_memory(size_t n_bytes, error *err);
