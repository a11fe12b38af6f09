/* Options whose value is a JSON object. */
#pragma once

#include "cli/options.h"

/* Applies `--OPTION.a.b text`, whose path is "a.b". The text is read as JSON, else as a size, else as a
 * string. After a path that ends in '+', it is a list with commas, which is appended to an array. */
bool object_set_path(json_object *object, span path, const char *text, error *err);

/* --kv-transfer-config. */
bool read_transfer_config(json_object *config, settings *s, error *err);

/* --speculative-config. */
bool read_speculative_config(json_object *config, settings *s, error *err);

/* --limit-mm-per-prompt. */
bool read_media_limits(json_object *limits, settings *s, error *err);
