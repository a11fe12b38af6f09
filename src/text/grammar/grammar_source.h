/* Writes what a request asks of its output as EBNF for XGrammar. */
#pragma once

#include "text/grammar/tool_calls.h"

enum { MAX_GRAMMAR_BYTES = 1 << 21 }; /* of EBNF */

/* A grammar that the client wrote is not included: the caller adds it as an alternative. If nothing else is
 * allowed, nothing is written.
 *
 * A match of a regex is followed by the token `end_marker`, which no model writes. Without it, every token
 * that overruns a match would have to be tried again for each mask, in case something could follow. */
bool grammar_source_write(buffer *out, const reply_format *format, int32_t end_marker,
                          const grammar_spec *spec, optional_checks *checks, error *err);
