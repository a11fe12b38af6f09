/* Which data-parallel group gets a request: the one that is likely to have its prefix cached, unless that is
 * much busier than another. */
#pragma once

#include "engine/sequence.h"

enum { REMEMBERED_PREFIXES = 1 << 17 };

/* Starts zeroed. It forgets by overwriting, and knows nothing of what the caches have evicted. */
typedef struct {
    struct {
        uint32_t tag;
        int32_t lane; /* counted from 1 */
    } prefixes[REMEMBERED_PREFIXES];
    int32_t latest;
} lane_memory;

/* `loads` are each lane's unfinished requests. `demanded` is counted from 1, or 0. */
int32_t choose_lane(lane_memory *memory, const sequence *seq, const int32_t *loads, int32_t n_lanes,
                    int32_t demanded);
