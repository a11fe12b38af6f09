/* Copies placed tensors from a checkpoint to the device. */
#pragma once

#include "model/tensors.h"
#include "ops/dispatch.h"

/* Fills the values and scales of every tensor, which must be placed in rising order in `memory`, and may
 * write anything between them. Returns when the device has it all. `gpu` is null for host memory. */
bool load_tensors(const tensor_list *list, const mla_config *mla, dispatcher *gpu, uint8_t *memory,
                  error *err);
