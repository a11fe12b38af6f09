/* Prometheus metrics under vLLM's names, so that its dashboards and routers keep working. Any thread may call
 * these functions. */
#pragma once

#include "base/buffer.h"
#include "glim.h"
#include "server/substitutions.h"

typedef struct metrics metrics;

/* The label `engine` is first_replica. */
metrics *metrics_open(span model_name, int32_t first_replica);
/* Accepts null. */
void metrics_close(metrics *m);

/* One sequence's progress. The caller sets arrived_at and n_prompt, and zeroes the rest. */
typedef struct {
    double arrived_at; /* by monotonic_seconds() */
    size_t n_prompt, n_generated;
    double last_token_at;
    glim_times times;
} sequence_timing;

/* Widens `whole`, which starts zeroed, to cover one more sequence of a request. It gets the earliest start of
 * each phase, the latest token, and the length of the longest output. */
void sequence_timing_join(sequence_timing *whole, const sequence_timing *part);

/* Call it for each of a sequence's events, as they happen. */
void metrics_observe(metrics *m, sequence_timing *clock, const glim_event *event);

/* Call it once for a request whose sequences have all ended. */
void metrics_observe_request(metrics *m, const sequence_timing *whole, int32_t n_samples);

substitution_stats *metrics_substitutions(metrics *m);

/* Appends every metric in Prometheus's text format. `stats` are of the replicas that `m` measures. */
void metrics_write(buffer *out, metrics *m, glim_engine *engine, const glim_stats *stats);
