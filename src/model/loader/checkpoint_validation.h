/* Accounts for every tensor of a checkpoint. Each is loaded, or is known to be unneeded, or is an error. */
#pragma once

#include "model/loader/tensors.h"

/* Fills an empty list with the tensors that the model runs on, each with its stored parts and their format.
 * An unknown or missing tensor, or one of the wrong shape or type, is an error that names it. An MTP layer or
 * a vision encoder that is not loaded may have any tensors in any format.
 *
 * For a GGUF model, this adds the mtp- and mmproj files that it needs to the checkpoint. The list borrows
 * from the checkpoint, and the caller frees it even after a failure. With `logs`, it logs what is loaded. */
bool checkpoint_validate(tensor_list *list, const model_config *config, checkpoint *files, bool logs,
                         error *err);

/* Opens a checkpoint, validates it silently, and closes it. Only the files' headers are read. */
bool checkpoint_validate_headers(const model_config *config, const char *path, error *err);
