/* Random weights, made on the device. They are the same in every run. */
#pragma once

#include "model/tensors.h"
#include "ops/dispatch.h"

/* Queues the filling of the values and scales of every tensor placed in `memory`. A tensor's values depend on
 * its index, counted from first_index. */
void fill_dummy_tensors(const tensor_list *list, dispatcher *ops, uint8_t *memory, size_t first_index);
