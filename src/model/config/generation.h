/* Reads the end-of-sequence tokens and the sampling defaults: the checkpoint's, and then the operator's. */
#pragma once

#include "base/json.h"
#include "model/config/config.h"

/* The defaults that leave the model's distribution as it is. */
static const generation_config NEUTRAL_GENERATION = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};

/* Reads one id or a list, which replaces any that were read before. Ids beyond the vocabulary are dropped,
 * since the model can never produce them. */
bool generation_read_eos_ids(checkpoint_config *c, const json_object *object, error *err);
/* Reads an object with the keys of generation_config.json. */
bool generation_read(checkpoint_config *c, const json_object *object, error *err);
/* Reads FOLDER/generation_config.json, if there is one. */
bool generation_read_folder(checkpoint_config *c, const char *folder, error *err);
/* Applies `generation_source`, and then `generation`. */
bool generation_override(checkpoint_config *c, const config_overrides *overrides, error *err);
