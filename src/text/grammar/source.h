/* Writes each kind of grammar as XGrammar's source text: the JSON of a "structural tag" format.
 * After a failure, the buffer holds nothing of use. */
#pragma once

#include "text/grammar.h"
#include "text/reply_format.h"

bool source_of_schema(buffer *out, const json_object *schema, error *err);
void source_of_regex(buffer *out, span pattern);
bool source_of_choices(buffer *out, const json_object *choices, error *err);
bool source_of_tool_calls(buffer *out, const reply_format *format, const grammar_tool *tools, size_t n_tools,
                          bool is_parallel, error *err);
