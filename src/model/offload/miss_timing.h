/* Measures, at start-up, how long the GPU and the CPU take over a missed expert. The `place` operation
 * divides each step's misses between them by these times. */
#pragma once

#include "model/layers/workspace.h"
#include "model/offload/cpu_moe_worker.h"

/* In seconds, for the average layer. */
typedef struct {
    double gpu_miss;    /* the GPU reads an offloaded expert over PCIe */
    double gpu_hit;     /* it runs a resident expert */
    double cpu_latency; /* a request to the CPU, apart from its experts */
    double cpu_expert;  /* the CPU runs an expert for one token */
    double cpu_token;   /* each further token of that expert */
} miss_times;

/* The most tokens for which miss_times_measure() needs the worker to have room. */
enum { MISS_TIMING_TOKENS = 8 };

/* The weights must be loaded, and the dispatcher allocated. It overwrites the workspace. */
bool miss_times_measure(miss_times *times, const model_config *config, const model_weights *weights,
                        dispatcher *ops, cpu_moe_worker *worker, const workspace *buffers, error *err);

/* The costs for a batch of n_tokens, as if each token chose its experts uniformly. */
miss_costs miss_times_to_costs(const miss_times *times, const moe_config *moe, int32_t n_resident,
                               int32_t n_tokens);
