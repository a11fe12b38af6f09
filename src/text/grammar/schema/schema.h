/* A JSON Schema after its drafts' differences, references and shorthands have been resolved.
 *
 * A schema becomes a grammar in three steps:
 *   1. read.c turns the JSON into the nodes below.
 *   2. normalise.c turns a list of nodes into alternatives, each a conjunction of nodes whose own keywords
 *      all apply. `allOf`, `anyOf`, `oneOf`, `not` and `if` end there.
 *   3. value_rules.c and its neighbours write grammar rules for each conjunction.
 * Each step may leave out valid values, but none lets in an invalid one. */
#pragma once

#include "base/json.h"
#include "text/grammar/text_rules.h"

/* A set of these. */
typedef enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_INTEGER = 8,
    TYPE_FRACTION = 16, /* a number that is not whole */
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    ANY_TYPE = 127,
} value_types;

/* A value of `const` or `enum` that is neither an array nor an object. Equal ones are one object. */
typedef struct {
    value_types type;
    span json;
    span string;
    long double number; /* exact for every int64_t and every double */
} scalar;

typedef struct {
    LIST_OF(const scalar *) list;
    memo members;
} scalar_set;

typedef struct {
    long double value; /* infinite if there is no bound */
    bool is_exclusive;
} number_bound;

typedef struct {
    const regex *sure;     /* the strings that every validator accepts */
    const regex *possible; /* those that some validator might */
    const regex *whole;    /* for a pattern without anchors, the strings that it matches in full; or null */
} string_pattern;

typedef struct schema schema;
typedef LIST_OF(const schema *) schema_list;
typedef LIST_OF(const char *) name_list;

typedef struct {
    string_pattern names;
    const schema *value;
} pattern_property;

/* One of the branches must match. */
typedef struct {
    const char *keyword;
    schema_list branches;
    bool is_exclusive; /* and no other may */
} schema_choice;

/* The schema must not match. */
typedef struct {
    const char *keyword;
    const schema *operand;
} schema_negation;

struct schema {
    value_types types;
    value_types constrained_types; /* those to which its other keywords apply */
    bool declares_type;
    bool is_constant;                               /* it stands for a value of `const` or `enum` */
    const scalar_set *literals, *excluded_literals; /* may be null */

    number_bound minimum, maximum;
    int32_t multiple_of, not_multiple_of; /* 0 if absent */

    count_range length;
    string_pattern pattern; /* its expressions are null if it is absent */
    const regex *format;    /* may be null; validators need not check it */

    count_range n_items;
    schema_list prefix_items;
    const schema *items; /* those after the prefix; may be null */

    count_range n_properties;
    name_list property_names, required;
    memo properties; /* schemas by name */
    LIST_OF(pattern_property) pattern_properties;
    const schema *additional_properties, *unevaluated_properties, *names; /* may be null */
    bool lists_properties; /* so other properties are generated only if a keyword describes them */

    schema_list all_of;
    LIST_OF(schema_choice) choices;
    LIST_OF(schema_negation) negations;
    /* The keywords that the schema's draft ignores, or null. The author meant them, so they are obeyed, but
     * a validator ignores them, so breaking one does not make a value fail the schema. */
    const schema *advisory;
};

/* The state of compiling one JSON document. */
typedef struct {
    grammar_builder *builder;
    bool is_lenient; /* skips what it cannot enforce, and does not refuse it */
    const schema *false_schema;
    const scalar *constants[3]; /* null, false and true */
    memo scalars, negations;

    schema_list scratch;             /* a stack, for conjunction.c */
    const char *unsatisfied_keyword; /* the last one for which normalise.c found no value */
    const char *last_branching_keyword;
    memo value_rules, conjunction_rules;
    struct pending_value *first_pending;

    bool has_failed;
    error failure;
} schema_compiler;

void schema_compiler_init(schema_compiler *c, grammar_builder *b, bool is_lenient);
/* Keeps only the first failure. */
void schema_refuse(schema_compiler *c, const char *keyword, const char *reason);
/* False after a failure, or once the budget is spent. */
bool schema_can_go_on(const schema_compiler *c);

/* Returns a node that allows any value of these types. */
schema *schema_new(schema_compiler *c, value_types types);
/* Returns the node that matches whatever `s` does not. */
const schema *schema_negated(schema_compiler *c, const schema *s, const char *keyword);

void schema_set_property(schema_compiler *c, schema *s, const char *name, const schema *value);
/* Null if `properties` does not list the name. */
const schema *schema_property(schema_compiler *c, const schema *s, const char *name);

const scalar *schema_scalar(schema_compiler *c, const json_object *value);
/* The exact value of a JSON number. */
long double schema_number(const json_object *value);
bool scalar_set_has(schema_compiler *c, const scalar_set *set, const scalar *value);

/* Returns null on failure. Errors give the path to the keyword. */
const schema *schema_read(schema_compiler *c, const json_object *document, error *err);

/* The strings of a `format`, or null if glim does not know it. */
const regex *schema_format(regex_pool *pool, span name);
