/* Removes the keywords that combine schemas, by listing the ways in which a value can satisfy them. */
#pragma once

#include "text/grammar/schema/conjunction.h"

typedef LIST_OF(conjunction) conjunction_list;

/* Returns alternatives for the values that match all the schemas and have one of the types. A value that
 * obeys the own keywords of every part of one alternative is valid. Some alternatives may allow no value. */
conjunction_list schema_normalise(schema_compiler *c, schema_list schemas, value_types types);
