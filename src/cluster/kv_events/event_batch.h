/* Writes the prefix cache's events as vLLM's KVEventBatch, in MessagePack.
 *
 * Pages are KV cache group 0. Snapshots of recurrent state are group 1, of the kind "mamba", and each has the
 * hash of the page at whose end it was taken. Only a page that is stored on the device comes with its tokens.
 * Any other block is named by its hash alone, as those of vLLM's offloading connector are. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

typedef struct {
    double unix_seconds;
    int32_t dp_rank;
    bool has_mla; /* pages hold MLA's latents, and not keys and values */
} event_batch_header;

/* Appends one batch with all of a log's events. See state/cache_events.h. */
void event_batch_write(buffer *out, const event_batch_header *header, const buffer *log);
