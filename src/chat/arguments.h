/* Turns a call's arguments into JSON. The model writes strings raw and everything else as JSON, so only the
 * tool's schema can tell the string 6 from the number. */
#pragma once

#include "base/json.h"

/* Bits, one for each type of JSON value that an argument may have. */
typedef unsigned argument_types;

/* Every type, if the schema does not say. `parameters` may be null. */
argument_types argument_types_of(const json_object *parameters, const char *key);

/* Whether a value that begins so is a string, whatever follows. */
bool argument_is_surely_string(argument_types types, span beginning);

/* Appends the value as JSON. What does not parse, or not as an allowed type, is a string. */
void argument_write(buffer *out, argument_types types, span text);
