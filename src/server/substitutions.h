/* Counts the things in requests that the model cannot use, and that glim replaced or left out. An agent
 * resends its whole history on every turn, so refusing one of them would end the session. Any thread may
 * count. */
#pragma once

#include "base/buffer.h"

#include <stdatomic.h>
#include <stdint.h>

typedef enum {
    SUBSTITUTED_IMAGE,
    SUBSTITUTED_AUDIO,
    SUBSTITUTED_VIDEO,
    SUBSTITUTED_DOCUMENT,
    SUBSTITUTED_OTHER_CONTENT,
    SUBSTITUTED_REASONING,
    SUBSTITUTED_ARGUMENTS,
    SUBSTITUTED_TOOL,
    SUBSTITUTED_TOOL_GRAMMAR,
    SUBSTITUTED_SURROGATE,
    N_SUBSTITUTIONS,
} substitution_kind;

/* Starts zeroed. */
typedef struct {
    _Atomic uint64_t counts[N_SUBSTITUTIONS];
} substitution_stats;

/* The first substitution of each kind is also logged, with `detail`, which names its type or its cause.
 * It must not quote the conversation. */
void substitution_count(substitution_stats *stats, substitution_kind kind, const char *detail);

/* Appends the Prometheus counter. */
void substitution_write_metric(buffer *out, substitution_stats *stats, const char *labels);
