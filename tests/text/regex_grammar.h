/* A shorthand for tests that need the grammar of a regex. */
#pragma once

#include "text/grammar.h"

static inline grammar *grammar_of_regex(grammar_compiler *compiler, span pattern, error *err)
{
    json_object *value = json_object_new_string_len(pattern.data, (int)pattern.length);
    grammar *g = grammar_compile(compiler, &(grammar_spec){.answer = ANSWER_REGEX, .value = value}, err);
    json_object_put(value);
    return g;
}
