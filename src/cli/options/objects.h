/* Options whose value is a JSON object. */
#pragma once

#include "cli/options.h"

/* Applies `--OPTION.a.b text`, whose path is "a.b". The text is read as JSON, else as a size, else as a
 * string. After a path that ends in '+', it is a list with commas, which is appended to an array. */
bool object_set_path(json_object *object, span path, const char *text, error *err);

/* Fails if a key that is not null is missing from `known`, which ends in a null. */
bool object_check_keys(json_object *object, const char *const *known, error *err);
/* Where one of `keys`, which ends in a null, holds a string such as "3" or "True", this puts the number or
 * the switch in its place, as vLLM's validation does. */
void object_unquote(json_object *object, const char *const *keys);
/* Removes the keys in `ignored`, which ends in a null, and names those that it found in one warning. */
void object_ignore_keys(json_object *object, const char *const *ignored, const char *owner);
/* Fails if the key has any value but these. `other` may be null. */
bool object_check_text(const json_object *object, const char *key, const char *one, const char *other,
                       error *err);

/* --kv-transfer-config. */
bool option_read_kv_transfer_config(json_object *config, settings *s, error *err);

/* --kv-events-config. */
bool option_read_kv_events_config(json_object *config, settings *s, error *err);

/* --speculative-config. */
bool option_read_speculative_config(json_object *config, settings *s, error *err);

/* --limit-mm-per-prompt. */
bool option_read_mm_limits(json_object *limits, settings *s, error *err);
/* --mm-processor-kwargs. */
bool option_read_mm_processor_kwargs(json_object *kwargs, settings *s, error *err);
/* --override-generation-config. */
bool option_read_generation_overrides(json_object *overrides, settings *s, error *err);

/* --logging-config. */
bool option_read_logging_config(json_object *config, settings *s, error *err);

/* These three are ignored, once their keys are known to ask for nothing that glim does not do. */
bool option_read_media_io_kwargs(json_object *kwargs, settings *s, error *err);
bool option_read_structured_outputs_config(json_object *config, settings *s, error *err);
bool option_read_reasoning_config(json_object *config, settings *s, error *err);
