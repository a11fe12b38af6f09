/* Reduces a model's list of tensors to one rank's shard. Tensor parallelism splits attention heads and the
 * MLPs' intermediate sizes. A slice never divides a quantisation block: where it would, routed experts are
 * distributed whole, and other tensors are replicated. */
#pragma once

#include "model/loader/tensors.h"

/* Sets config->parallel.is_split, slices the tensors, which must not be placed yet, and removes those of
 * other ranks' layers. If tp_size does not divide the heads, the error lists the sizes that do. */
bool shard_model(tensor_list *list, model_config *config, error *err);

/* Whether the rank that runs config->parallel.layers holds this tensor, or a slice of it. */
bool shard_has_tensor(const model_tensor *t, const model_config *config);
