/* The request fields that say how to generate, and are spelled alike in every dialect. */
#pragma once

#include "server/api/fields.h"

/* Refuses a model that is not served, with a 404. */
bool generation_read_model(const generation_request *gen, fields f);

/* Reads the model's name, `stream`, and the fields of sampling, vLLM's included. */
bool generation_read_common(generation_request *gen, fields f);

/* Reads stop strings from a field that is a string or an array of strings. */
bool generation_read_stop_strings(generation_request *gen, fields f, const char *key);
/* Reads the maximum number of output tokens, which the dialect calls `key`. */
bool generation_read_max_tokens(generation_request *gen, fields f, const char *key, int32_t lowest);
