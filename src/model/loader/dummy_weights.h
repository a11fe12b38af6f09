/* Random weights, made on the device. They are the same in every run. */
#pragma once

#include "model/loader/tensors.h"
#include "ops/dispatch.h"

/* Queues the filling of the values and scales of every tensor placed in `memory`. A tensor's values depend on
 * its dummy_seed. */
void fill_dummy_tensors(const tensor_list *list, dispatcher *ops, uint8_t *memory);
