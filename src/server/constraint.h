/* What a request says its output must look like. Reading that is quick, and compiling it may not be. */
#pragma once

#include "server/fields.h"

/* Reads `format`, which is in the field `key`: {"type": "text"}, {"type": "json_object"}, or
 * {"type": "json_schema"} with a schema, beside the type or under "json_schema". Accepts null. */
bool constraint_read_format(job *j, fields f, const char *key, const json_object *format);
/* Reads vLLM's `structured_outputs`. */
bool constraint_read_structured_outputs(job *j, fields f);

/* Fails if the job already has a constraint. */
bool constraint_set(job *j, fields f, constraint c);

/* Gives the job's request its grammar. It may take seconds. */
bool constraint_compile(job *j, refusal *why);
