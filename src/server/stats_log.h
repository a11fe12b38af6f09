/* The periodic line with throughput, the queue, cache use and draft acceptance. HTTP thread only. */
#pragma once

#include "glim.h"

typedef struct {
    glim_engine *engine;
    glim_stats before; /* as of the previous call */
    double before_at;  /* by monotonic_seconds() */
    bool was_idle;
} stats_log;

stats_log stats_log_create(glim_engine *engine);

/* Logs what has happened since the previous call. An idle server logs one line of zeros, and then none. */
void stats_log_write(stats_log *log);
