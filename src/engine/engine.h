/* What the rest of the program and the tests need of an engine beyond glim.h. */
#pragma once

#include "engine/worker/worker.h"

device *engine_open_device(const glim_options *options, error *err);

/* glim_open() on a device that is already open, and must outlive the engine. Ignores options->device. */
glim_engine *engine_open_at(device *dev, const glim_options *options, const deployment *where, error *err);

/* The first is glim_open() for the leader of a cluster. The second runs any other rank until the leader shuts
 * it down. */
glim_engine *engine_lead(const glim_options *options, const deployment *where, error *err);
bool engine_follow(const glim_options *options, const deployment *where, error *err);

/* glim_read_stats() for some of the data-parallel replicas. */
glim_stats engine_read_replica_stats(glim_engine *engine, int32_t first, int32_t count);

/* ---- A limit on the queue ----
 *
 * A request that is still being prepared holds places in the queue. They count like waiting sequences, and
 * submitting turns them into such in one step, so a sequence never counts twice or not at all. */

/* Sets one request's places, *n_held, which starts at 0, to n_wanted. Fails, changing nothing, if that is
 * more than it has and other requests have `limit` places or waiting sequences already. Its own number is not
 * compared, since its sequences may all start at once, and a request larger than the limit could never run.
 */
bool engine_hold_places(glim_engine *engine, size_t *n_held, size_t n_wanted, size_t limit);
/* glim_submit_group() for submissions that are known to be valid. It sets *n_held to 0. */
void engine_submit_held(glim_engine *engine, glim_submission *submissions, size_t count,
                        glim_callback *callback, size_t *n_held);

/* For the watchdog: how many calls in a row have found one of the engine loops awake but still in the same
 * step. */
int32_t engine_count_stalled_checks(glim_engine *engine);

typedef struct {
    bool preempts;      /* running requests, which would otherwise make the reset fail */
    bool includes_disk; /* besides the device and host memory */
} cache_reset_options;

/* Empties the prefix cache, and returns whether every replica has done so. It waits for the step and for the
 * copies between tiers that are under way, so it must not be called from a callback. */
bool engine_reset_prefix_cache(glim_engine *engine, cache_reset_options options);

/* Gives a callback the ownership of its event's prompt_scores, which can take too long to copy on the
 * engine's thread. `event` must be the very pointer that the callback got. */
glim_token *engine_take_prompt_scores(const glim_event *event);

/* The worker's dispatcher and runner belong to the engine's thread, so only callbacks may use them. */
const worker *engine_worker(const glim_engine *engine);

/* Turns an internal error into a public one, which names no field. Always returns false. */
bool engine_export_error(glim_error *to, const error *from);
