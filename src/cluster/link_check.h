/* Runs every collective of a communicator at start-up, and checks its results. That finds a broken link
 * before the weights are loaded. It also makes NCCL open its connections, and allocate their buffers, before
 * the free memory is measured: it opens those of a send or a receive only on first use. All ranks call this
 * together. */
#pragma once

#include "cluster/launch.h"
#include "ops/communicator.h"

typedef struct {
    const char *name; /* the flag that asked for this communicator */
    communicator *comm;
    bool is_pipeline;
} checked_link;

/* With context->times_links, it also appends a line to `report` for each collective, with its slowest rank's
 * times. */
bool link_check(checked_link link, const rank_context *context, device *dev, buffer *report, error *err);
