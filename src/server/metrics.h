/* Prometheus metrics under vLLM's names, so that its dashboards and routers keep working. Any thread. */
#pragma once

#include "base/buffer.h"
#include "glim.h"

typedef struct metrics metrics;

metrics *metrics_open(span model_name);
/* Accepts null. */
void metrics_close(metrics *m);

/* One sequence's progress. Set the first two fields and zero the rest. */
typedef struct {
    double arrived_at; /* by monotonic_seconds() */
    size_t n_prompt, n_generated;
    double last_token_at;
} sequence_clock;

/* Call it for each of a sequence's events, as they happen. */
void metrics_observe(metrics *m, sequence_clock *clock, const glim_event *event);

/* Appends the text format. */
void metrics_write(buffer *out, metrics *m, glim_engine *engine);
