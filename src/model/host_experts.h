/* Runs the routed experts of a model that has some of them in host memory.
 *
 * In a small batch the GPU reads a missed expert where it lies, while the CPU runs others. A large batch
 * would miss nearly all, so a layer's absent experts are copied to a stage while the layer before it runs. */
#pragma once

#include "model/residency.h"
#include "model/workspace.h"

typedef struct host_experts host_experts;

/* Borrows its arguments, and allocates nothing on the device. Null if no expert is absent. */
host_experts *host_experts_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                                  int32_t max_rows);
/* The device must be idle. Accepts null. */
void host_experts_free(host_experts *h);

/* What host_experts_start() takes on the device. */
size_t host_experts_device_bytes(const host_experts *h);
/* The weights must be loaded, and the dispatcher allocated. It times misses, in the workspace. */
bool host_experts_start(host_experts *h, const workspace *buffers, error *err);

/* Batches of this many rows use the stage, and cannot be captured in a graph. */
int32_t host_experts_staging_rows(const model_config *config);

/* `routed` has a layer's resident experts, and the rows as the router left them. The first call goes before
 * the shared expert, and the second after it, in place of op_experts(). */
void host_experts_place(const host_experts *h, int32_t layer, const experts_args *routed,
                        const router_buffers *b);
void host_experts_run(host_experts *h, int32_t layer, const experts_args *routed, const router_buffers *b);

residency *host_experts_residency(const host_experts *h);
