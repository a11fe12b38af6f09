/* Runs the routed experts of a model that has some of them offloaded to host memory. An offloaded expert that
 * a token chooses is a miss, and the size of the batch decides how misses are served:
 *
 *   one token         the GPU's kernels read missed experts straight from host memory
 *   a short batch     the GPU fetches only the missed experts into a staging buffer, and runs them there
 *   a long prefill    all of a layer's offloaded experts are copied to that buffer while the layer before it
 * runs
 *
 * In the first two, the CPU runs a share of the misses meanwhile. */
#pragma once

#include "model/layers/workspace.h"
#include "model/offload/expert_cache.h"

typedef struct host_experts host_experts;

/* Borrows its arguments, and allocates nothing on the device. Returns null if no expert is offloaded. */
host_experts *host_experts_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                                  int32_t max_tokens);
/* The device must be idle. Accepts null. */
void host_experts_free(host_experts *h);

/* The device memory that host_experts_start() allocates. */
size_t host_experts_device_bytes(const host_experts *h);
/* The weights must be loaded, and the dispatcher allocated. It times some misses, which overwrites the
 * workspace. */
bool host_experts_start(host_experts *h, const workspace *buffers, error *err);

/* A batch of this many tokens or more counts as a long prefill, and cannot be captured in a graph. */
int32_t host_experts_staging_tokens(const model_config *config);

/* `routed` has the layer's resident experts, and the tokens as the router left them. Call the first before
 * the shared expert, and the second after it, in place of op_experts(). */
void host_experts_place(const host_experts *h, int32_t layer, const experts_args *routed,
                        const router_buffers *b);
void host_experts_run(host_experts *h, int32_t layer, const experts_args *routed, const router_buffers *b);

expert_cache *host_experts_cache(const host_experts *h);
