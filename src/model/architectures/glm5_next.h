/* The part of GLM-5.3-Flash's architecture that its variants reuse. */
#pragma once

#include "model/config/checkpoint_config.h"

/* Reads the language model, without the vision encoder. */
bool glm5_next_read_text(checkpoint_config *c, const json_object *text, error *err);
