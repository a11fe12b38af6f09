/* Setting up the one-shot all-reduce (ops/lamport.h), and deciding how far it is used. It needs a suitable
 * topology, buffers that all ranks of a tensor-parallel group can map, and right results in a trial. It then
 * takes the batch sizes at which it is measured to be faster than NCCL. Whatever fails, all ranks use NCCL
 * and the log says why. All ranks call this together. */
#pragma once

#include "cluster/launch.h"
#include "ops/communicator.h"

/* With more tokens than this, sending all of them to every rank takes longer than NCCL's all-reduce. The
 * trial covers the powers of two up to it. */
enum { N_ONE_SHOT_SIZES = 7, MAX_ONE_SHOT_TOKENS = 1 << (N_ONE_SHOT_SIZES - 1) };

/* Everything is borrowed. */
typedef struct {
    const rank_context *context;
    device *dev;
    communicator *tp;
    int32_t width, n_streams; /* of the model's residual */
    dtype activations;
    const int32_t *is_abandoned; /* as in lamport_view */
    double timeout_seconds;      /* after which a trial whose writes never arrive is given up */
} one_shot_setup;

typedef struct {
    lamport_view view; /* all zeros if it is not used */
    memory_handle handle;
    size_t n_bytes;
} one_shot;

/* `o` starts zeroed, and must be closed even after a failure. It fails only if the device or the cluster
 * does. With context->times_links, it appends the timings to `report`. */
bool one_shot_open(one_shot *o, const one_shot_setup *setup, buffer *report, error *err);
void one_shot_close(one_shot *o, device *dev);

/* The time for an all-reduce and the norm after it, at one batch size. */
typedef struct {
    double one_shot_seconds, nccl_seconds;
} all_reduce_times;

/* The largest batch such that the one-shot all-reduce wins at every size up to it, or 0. */
int32_t one_shot_choose_max_tokens(const all_reduce_times times[N_ONE_SHOT_SIZES]);
