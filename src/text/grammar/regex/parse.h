/* Reads the syntax of regular expressions that ECMAScript, Python and PCRE share.
 *
 * Those dialects disagree about a few characters: whether \w matches "é", for example, or $ matches before a
 * final newline. glim cannot know which one will judge its output, so a pattern has two readings. */
#pragma once

#include "text/grammar/regex/regex.h"

typedef enum {
    IN_EVERY_DIALECT, /* use this to generate text that must match */
    IN_SOME_DIALECT,  /* use this to avoid text that might match */
} regex_reading;

typedef enum {
    REGEX_WHOLE,  /* the pattern must match all of the text */
    REGEX_SEARCH, /* it may match anywhere in the text, as in JSON Schema */
} regex_scope;

/* Returns null if the pattern is malformed, or has a lookbehind, a back-reference or a word boundary.
 * Unless it is null, `has_anchor` is set to whether the pattern has a ^ or a $. */
const regex *regex_parse(regex_pool *pool, span pattern, regex_scope scope, regex_reading reading,
                         bool *has_anchor, error *err);

/* For glim's own patterns, which match the whole text and are known to be valid. */
const regex *regex_builtin(regex_pool *pool, const char *pattern);
