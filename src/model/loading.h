/* Copies placed tensors from a checkpoint to the device. */
#pragma once

#include "model/tensors.h"
#include "ops/device.h"

/* Fills the values and scales of every tensor, which must be placed in rising order in `memory`, and may
 * write anything between them. Returns when the device has it all. */
bool load_tensors(const tensor_list *list, const mla_config *mla, device *dev, uint8_t *memory, error *err);
