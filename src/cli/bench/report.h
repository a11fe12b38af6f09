/* The benchmark's results, for people and as JSON. */
#pragma once

#include "cli/bench/measure.h"
#include "ops/gpu/limits.h"
#include "ops/host_speed.h"

#include <stdio.h>

typedef struct {
    const char *device_name;
    const glim_options *options;
    bool has_limits; /* without them, as on a CPU, there is no floor and no share */
    gpu_limits limits;
    host_limits host; /* zeros until a model has experts there */
    bool uses_graphs;
    measurement *measurements;
    size_t n_measurements;
} bench_report;

/* So that a long run that is cut short keeps what it has measured. */
void bench_log_result(const bench_report *report, const measurement *m);

void bench_print_text(const bench_report *report, FILE *out);
void bench_print_json(const bench_report *report, FILE *out);
