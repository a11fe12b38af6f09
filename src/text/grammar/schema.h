/* Rewrites a JSON Schema with only the keywords that XGrammar enforces, and refuses by name any other
 * that constrains a value. What the result allows, the original allows too. */
#pragma once

#include "base/json.h"

enum { MAX_GRAMMAR_BYTES = 1 << 18 }; /* of a grammar's source, once annotations are gone */

/* A set of these. */
typedef enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_INTEGER = 8,
    TYPE_FRACTION = 16,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    ANY_TYPE = 127,
} value_types;

/* Start it with `root` alone. It counts work over all calls, since references can multiply that. */
typedef struct {
    const json_object *root; /* where references lead */
    int32_t n_visits;
} schema_reader;

/* The types that the schema's values will have. */
value_types schema_types(schema_reader *r, const json_object *schema);

/* Appends a self-contained schema for those of the schema's values that have one of these types. */
bool schema_write(buffer *out, schema_reader *r, const json_object *schema, value_types types, error *err);
/* The same for its strings, to be matched raw: without quotes or escapes. */
bool schema_write_raw_strings(buffer *out, schema_reader *r, const json_object *schema, error *err);

/* Follows references to the schema of a tool's arguments, and checks that its `properties` and `required`
 * say all that must hold. Null on failure. */
const json_object *schema_of_arguments(schema_reader *r, error *err);
bool schema_requires(const json_object *schema, const char *property);
