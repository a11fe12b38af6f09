/* The request fields that say how to generate, and are spelled alike in every dialect. */
#pragma once

#include "server/fields.h"

/* Refuses a model that is not served, with a 404. */
bool read_model(const job *j, fields f);

/* Reads the model's name, `stream`, and the fields of sampling, vLLM's included. */
bool read_generation(job *j, fields f);

/* Reads a string or an array of them. */
bool read_stop_strings(job *j, fields f, const char *key);
/* Reads the most tokens that the output may have. */
bool read_max_tokens(job *j, fields f, const char *key, int32_t lowest);
