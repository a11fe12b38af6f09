/* Turns a call's arguments into JSON. The model writes strings raw and everything else as JSON, so only the
 * tool's schema can tell the string 6 from the number. */
#pragma once

#include "base/json.h"

/* A bit set of the JSON types that an argument may have. */
typedef unsigned argument_types;

/* The types that the schema allows for a key, which is every type if it does not say. Here and below,
 * `parameters` may be null. */
argument_types argument_types_of(const json_object *parameters, const char *key);

/* Whether the schema lists the key among its properties. */
bool argument_is_declared(const json_object *parameters, const char *key);
/* Whether the schema lists no properties, or describes further ones. */
bool arguments_are_open(const json_object *parameters);

bool argument_may_be_string(argument_types types);
/* Whether a value that begins with this text is a string, whatever follows. */
bool argument_is_surely_string(argument_types types, span beginning);

/* Appends the value as JSON. Text that is not JSON of an allowed type becomes a string. */
void argument_write(buffer *out, argument_types types, span text);

/* Whether argument_write() would make a string of this text as the value of that argument. A grammar for a
 * call must know, or a value that it allows could be read as one of another type. */
bool argument_is_read_as_string(const json_object *parameters, const char *key, span text);
