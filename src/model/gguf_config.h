/* A GGUF model's metadata, turned back into the settings that it was converted from. */
#pragma once

#include "base/json.h"

/* One object that serves as config.json and as generation_config.json. The caller releases it. Null on
 * failure, which names the key. */
json_object *config_from_gguf(const json_object *metadata, error *err);
