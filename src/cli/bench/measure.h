/* Runs one workload on an engine, as ordinary requests, and times it by the wall clock. */
#pragma once

#include "cli/bench/agents.h"
#include "cli/bench/roofline.h"
#include "cli/bench/workloads.h"
#include "glim.h"

enum { N_TIMED_RUNS = 5, MAX_PROFILED_KERNELS = 64 };

typedef struct {
    const kernel *kernel;
    double n_calls, seconds;
} kernel_cost;

/* Times and work are for one step in decode, one prompt in prefill, and one wave of requests over HTTP. */
typedef struct {
    const workload *workload;
    double seconds[N_TIMED_RUNS]; /* in the order they ran */
    floor_work work;
    const char *architecture;
    int32_t n_layers;
    int32_t n_tokens;           /* the mean context in the timed steps, or the prompt */
    int32_t n_experts;          /* in a layer */
    double n_distinct_experts;  /* of those, how many a step used, on average */
    int32_t n_offloaded;        /* and how many are in host memory */
    double hot_expert_fraction; /* of uses, taken by those that skewed routing favours */
    double hit_rate;            /* in the timed steps */
    int32_t max_model_len;
    kernel_cost kernels[MAX_PROFILED_KERNELS]; /* from further, untimed steps without graphs */
    int32_t n_kernels;
    agents_result agents; /* which WORKLOAD_AGENTS has in place of times, work and kernels */
} measurement;

/* Raises the limits on length, sequences and pages to what the workload needs. */
void workload_reserve(const workload *w, glim_options *options);

/* The engine must have no other requests. Prompts are random tokens, which the seed decides. */
bool workload_measure(const workload *w, glim_engine *engine, uint64_t seed, measurement *out, error *err);
