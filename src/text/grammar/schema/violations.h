/* The ways in which a value can fail a schema, which is how `not`, `oneOf` and `if` are enforced. */
#pragma once

#include "text/grammar/schema/conjunction.h"

/* A value that matches any one of these nodes fails the schema. Some ways to fail may be missing. */
typedef struct {
    /* If this is not null, it bars only a property that would not be generated anyway, so it is enough. */
    const schema *free_of_cost;
    schema_list natural;
    /* These add a property that only the negated schema mentions, with a wrong value. They are a last resort.
     */
    schema_list contrived;
} violations;

/* `context` is what else the value must match. */
violations violations_of(schema_compiler *c, schema_negation negation, schema_list context);
