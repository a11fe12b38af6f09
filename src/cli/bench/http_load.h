/* Times the real HTTP server, on a loopback port, under clients that all ask at once. */
#pragma once

#include "cli/bench/workloads.h"
#include "glim.h"

/* A wave is one streamed completion for each of the workload's clients. The first warms up, and the others
 * give their wall-clock times. Prompts are random tokens, which the seed decides. */
bool bench_time_http_waves(const workload *w, glim_engine *engine, uint64_t seed, double *seconds,
                           int32_t n_waves, error *err);
