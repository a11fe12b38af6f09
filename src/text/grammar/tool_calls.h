/* Writes the grammar rules for tool calls in GLM's format:
 *
 *     <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>
 *
 * Each tag is one token. A string value is written as it is, and any other value as JSON. */
#pragma once

#include "text/grammar.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/text_rules.h"
#include "text/reply_format.h"

/* What the tools that are not strict are held to. Otherwise they take any arguments. */
typedef struct {
    bool has_schemas;              /* as much of each schema as can be enforced */
    bool has_formats;              /* each custom tool's grammar, if all of it can be enforced */
    const char *unenforced_format; /* set to the reason if it cannot */
} optional_checks;

/* Returns the rule for one call of any of the tools, or 0 on failure. */
rule_id tool_call_rule(grammar_builder *b, const reply_format *format, const grammar_spec *spec,
                       optional_checks *checks, error *err);
