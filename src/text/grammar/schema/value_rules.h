/* Writes the grammar rules for the JSON values that schemas allow. */
#pragma once

#include "text/grammar/schema/conjunction.h"

/* Returns the rule for the values that match all the schemas and have one of the types. Its alternatives are
 * added by value_rules_finish(), so a recursive schema needs no recursion here. */
rule_id value_rule(schema_compiler *c, schema_list schemas, value_types types);
/* Completes every rule that value_rule() has returned. Fails if the compiler has refused something, or if no
 * value matches `root`. */
bool value_rules_finish(schema_compiler *c, rule_id root, error *err);

/* Optional white space between two JSON tokens. */
rule_id white_space_rule(grammar_builder *b);
/* Any JSON string, from after its opening quote. */
rule_id any_string_rule(grammar_builder *b);

/* The strings that a conjunction allows, apart from its limits on length and its format. */
const regex *string_regex(schema_compiler *c, schema_list parts);
/* The strings that a conjunction without literals allows, and that also match `filter`. */
rule_id string_rule(schema_compiler *c, schema_list parts, const regex *filter, text_style style);
