/* --hf-overrides: the operator's changes to config.json. */
#pragma once

#include "base/json.h"

/* Puts the keys of a JSON object, given as text or as null for none, into the tree of a config.json. */
bool hf_overrides_apply(json_object *root, const char *overrides, error *err);
