/* Cuts a model down to one rank's share. Heads and inner widths are split over the rank's group. A slice
 * never splits a block of scales: where it would, routed experts are dealt out whole, and other tensors are
 * replicated. */
#pragma once

#include "model/tensors.h"

/* Narrows the tensors, which are not placed yet, and the config to config->rank. The error of a group size
 * that the heads do not allow lists those that they do. */
bool shard_model(tensor_list *list, model_config *config, error *err);
