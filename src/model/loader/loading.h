/* Copies placed tensors from a checkpoint to the device. */
#pragma once

#include "model/loader/tensors.h"
#include "ops/dispatch.h"
#include "weights/checkpoint.h"

/* Fills the values and scales of every tensor. Their offsets in `memory` must be in increasing order, and the
 * gaps between them may be overwritten. Returns once the device has everything. `gpu` is null for host
 * memory. Unless `uncached` is null, its files are evicted from the page cache as they are read. */
bool load_tensors(const tensor_list *list, const mla_config *mla, dispatcher *gpu, uint8_t *memory,
                  const checkpoint *uncached, error *err);
