/* Checks a scheduler's books between two steps. */
#pragma once

#include "engine/scheduler/scheduler.h"

/* Ends the process unless every page, slot and snapshot is held by exactly those that use it. `in_flight` is
 * the step that is still to be completed, or null. A pipeline's steps are found without it. */
void audit_scheduler(const scheduler *s, const scheduler_output *in_flight);

/* What a subscriber knows of a prefix cache. It starts zeroed. */
typedef struct {
    buffer keys[2][N_CACHE_TIERS]; /* of block_hash: snapshots, and pages */
} cache_mirror;

/* Applies the cache's new events to the mirror, and aborts unless that then has exactly the cache's keys. */
void audit_cache_events(prefix_cache *c, cache_mirror *mirror);
void cache_mirror_free(cache_mirror *mirror);
