/* Accounts for every tensor of a checkpoint: each is used, or recognised and left, or an error. */
#pragma once

#include "model/tensors.h"

/* Fills an empty list with the tensors that the model runs on, each with its stored parts and their
 * format, and logs the count of each kind. An unknown or missing tensor, or one of the wrong shape or type,
 * is an error that names it. The list borrows from the checkpoint; the caller frees it, failure or not. */
bool inventory_take(tensor_list *list, const model_config *config, checkpoint *files, error *err);
