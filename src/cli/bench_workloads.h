/* The benchmark's models and workloads. A model has a real one's shapes and formats, cut down in depth or
 * in experts so that it fits one GPU, and random weights. */
#pragma once

#include "model/config.h"

typedef struct {
    const char *name;
    const char *config_json;
    int32_t step_tokens; /* max_num_batched_tokens */
    bool runs_on_cpu;
} bench_model;

typedef enum { WORKLOAD_DECODE, WORKLOAD_PREFILL } workload_kind;

typedef struct {
    const char *name;
    const bench_model *model;
    workload_kind kind;
    int32_t n_streams;
    int32_t n_tokens;      /* each stream's context in decode; the prompt in prefill */
    int32_t steps_per_run; /* in decode */
    bool is_default;
} workload;

/* Those of one model are adjacent. */
extern const workload workloads[];
extern const size_t n_workloads;

/* Null, with an error that lists the names, if there is none of this name. */
const workload *workload_find(const char *name, error *err);
