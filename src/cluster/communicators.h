/* Opens a rank's communicators for tensor, pipeline and expert parallelism: NCCL on GPUs, and sockets through
 * the leader on CPUs. It checks each (link_check.h), and sets up the one-shot all-reduce (one_shot.h). All
 * ranks open them together. */
#pragma once

#include "cluster/launch.h"
#include "model/model.h"

typedef struct communicators communicators;

/* The device and the cluster must outlive them. It adds to the context's n_on_device any ranks of other
 * hosts that turn out to have the same GPU. */
communicators *communicators_open(rank_context *context, device *dev, const model_config *config,
                                  dtype activations, error *err);
/* The device must be idle, and any CUDA graphs that use them must have been freed. Accepts null. */
void communicators_close(communicators *comms);

/* What the forward pass needs of them. For null, which stands for a lone rank, that is all zeros. */
rank_comms communicators_view(const communicators *comms);
/* With times_links in the rank's context, a line for each collective that was timed. */
const char *communicators_report(const communicators *comms);

/* A guess at the GPU memory that they take, for planning without opening them. */
int64_t communicators_estimate_bytes(const parallel_config *place);
