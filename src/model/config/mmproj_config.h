/* A GGUF model's vision encoder is in a file of its own, whose name contains "mmproj". */
#pragma once

#include "model/config/checkpoint_config.h"
#include "weights/shard.h"

/* Opens the best of the mmproj files near the model that have one of the architecture's projector types.
 * Returns null, with the reason, if there is none. */
shard *mmproj_open(const model_architecture *architecture, const char *model_path, error *err);

/* Sets c->vision from that file, given the rest of `c`. If mmproj files are there but cannot be used, the
 * model still runs on text, and this logs a warning that says why. */
void mmproj_read_config(checkpoint_config *c, const char *model_path);
