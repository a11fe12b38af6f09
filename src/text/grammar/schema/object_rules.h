/* Writes the grammar rules for the members of an object, as JSON or as the arguments of a tool call. */
#pragma once

#include "text/grammar/schema/conjunction.h"

/* How members are written. The strings are EBNF. */
typedef struct member_syntax member_syntax;
struct member_syntax {
    const char *before_name, *before_value, *separator, *closing;
    text_style name_style;      /* it includes what ends a name */
    const regex *allowed_names; /* for names that the schema does not list */
    bool is_closed;             /* a schema that describes no properties has none */
    /* Returns the EBNF for a value that matches all the schemas, and for what ends it. */
    const char *(*value)(schema_compiler *c, const member_syntax *syntax, property_key key,
                         schema_list schemas);
    const void *context;
};

/* Returns a rule for the members and the closing. Listed properties come in the schema's order, and any
 * others after them. */
rule_id object_members_rule(schema_compiler *c, conjunction all, const member_syntax *syntax);

/* Adds the alternative for a JSON object. */
void object_add_json(schema_compiler *c, rule_id rule, conjunction all);
