/* The thread that runs offloaded experts on the CPU, whenever the GPU's `place` operation posts a request. */
#pragma once

#include "model/weights.h"

typedef struct cpu_moe_worker cpu_moe_worker;

/* Serves batches of up to max_tokens for the device of `ops`. It borrows the config and the weights, which
 * must be loaded. Returns null on failure. */
cpu_moe_worker *cpu_moe_worker_start(const model_config *config, const model_weights *weights,
                                     dispatcher *ops, int32_t max_tokens, error *err);
/* The device must be idle. Accepts null. */
void cpu_moe_worker_stop(cpu_moe_worker *worker);

/* The pinned memory in which requests are posted. */
cpu_moe_view cpu_moe_worker_view(const cpu_moe_worker *worker);

/* Posts a request from the host and returns the seconds that it took. Every token takes the layer's first
 * n_experts offloaded experts. The device must post no request meanwhile. */
double cpu_moe_worker_time(cpu_moe_worker *worker, int32_t layer, int32_t n_tokens, int32_t n_experts);
