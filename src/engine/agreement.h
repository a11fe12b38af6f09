/* What the ranks of a cluster check and settle among themselves as they load. All make the same calls. */
#pragma once

#include "engine/loaded_model.h"

/* Before anything that one would wait for in vain: the model's config, the layout, the device and the
 * options. */
bool agree_on_settings(const loaded_model *model, const device_info *info, const glim_options *options,
                       error *err);
/* Lowers the plan, and the rows of the largest graph, to what every rank can do. */
bool agree_on_limits(loaded_model *model, int32_t *most_captured_rows, error *err);
/* Once loaded: compares the weights, starts any courier, and learns where the others' are. */
bool agree_on_weights(loaded_model *model, error *err);
