/* What several schemas that all apply to one value say about it, by their own keywords. */
#pragma once

#include "text/grammar/schema/schema.h"

typedef struct {
    schema_list parts;
    /* For each part, the index of the one that brought it in, or -1. `unevaluatedProperties` needs these. */
    int_list parents;
} conjunction;

/* The tightest of each of the parts' limits. */
typedef struct {
    value_types types, constrained_types;
    const scalar_set *literals; /* the smallest set, or null */
    number_bound minimum, maximum;
    count_range length, n_items, n_properties;
} value_limits;

value_limits conjunction_limits(schema_compiler *c, schema_list parts);

/* Where regex dialects disagree, generating a value needs SURELY, and proving that none exists POSSIBLY. */
typedef enum { SURELY, POSSIBLY } certainty;

bool conjunction_accepts(schema_compiler *c, schema_list parts, const scalar *value, certainty how);

/* A property's name; or, if that is null, any unlisted name that matches just these patterns. */
typedef struct {
    const char *name;
    LIST_OF(const pattern_property *) patterns;
} property_key;

/* Appends the schemas of one part that surely or possibly apply to a property's value. */
void schema_add_property_schemas(schema_compiler *c, const schema *s, property_key key, certainty how,
                                 schema_list *out);
/* All that a property's value must match. */
schema_list conjunction_property_schemas(schema_compiler *c, conjunction all, property_key key);

/* A quick proof that no value matches all the parts and also `other`, which may be null. False means only
 * that no proof was found. */
bool conjunction_is_surely_empty(schema_compiler *c, schema_list parts, const schema *other);
