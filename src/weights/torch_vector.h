/* Reads a file that torch.save() wrote, if it holds one small tensor of floats. Such a file is a ZIP archive
 * of a pickle and of each tensor's bytes. The pickle is never run: it is only searched for the tensor's type.
 */
#pragma once

#include "base/error.h"

#include <stdint.h>

/* Fails unless the file's only tensor has exactly `count` values in BF16, F16 or F32. Errors name the path.
 */
bool torch_vector_read(const char *path, float *out, int32_t count, error *err);
