/* What a request says its output must look like. Reading that is quick, and compiling it may not be. */
#pragma once

#include "server/api/fields.h"

/* Reads `format`, which is in the field `key`: {"type": "text"}, {"type": "json_object"}, or
 * {"type": "json_schema"} with a schema, beside the type or under "json_schema". Accepts null. */
bool constraint_read_format(generation_request *gen, fields f, const char *key, const json_object *format);
/* Reads vLLM's `structured_outputs`. */
bool constraint_read_structured_outputs(generation_request *gen, fields f);

/* Lets the output hold calls of gen->parsing.tools, or makes it consist of them. `tool_name` has null data
 * unless one tool is required. Call this after the request's format and min_tokens have been read. */
void constraint_allow_calls(generation_request *gen, bool is_required, span tool_name, bool is_parallel);

/* Compiles the constraint into gen->request.grammar. This may take seconds. */
bool constraint_compile(generation_request *gen, api_error *why);
