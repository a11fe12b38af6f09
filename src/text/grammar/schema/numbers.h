/* The JSON spellings of the numbers that a conjunction allows. */
#pragma once

#include "text/grammar/schema/conjunction.h"

const regex *number_regex(schema_compiler *c, schema_list parts);
