#include "text/grammar/schema.h"

#include "base/common.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Bounds on the work of reading a schema, which references can multiply. */
enum { MAX_VISITS = 1 << 20, MAX_HOPS = 32, MAX_REFERENCE_BYTES = 1024, MAX_REQUIRED = 1 << 14 };

/* ---- Keywords ---- */

typedef enum {
    HOLDS_VALUE,
    HOLDS_SCHEMA,
    HOLDS_SCHEMA_LIST,
    HOLDS_SCHEMA_MAP,
    DECIDES_ALONE, /* XGrammar reads nothing beside it */
    UNSUPPORTED,
} keyword_kind;

typedef struct {
    const char *name;
    keyword_kind kind;
    value_types applies_to;
} keyword;

/* Apart from `type`, any other is an annotation. */
static const keyword keywords[] = {
    {"$ref", DECIDES_ALONE, 0},
    {"const", DECIDES_ALONE, 0},
    {"enum", DECIDES_ALONE, 0},
    {"anyOf", DECIDES_ALONE, 0},
    {"oneOf", DECIDES_ALONE, 0},
    {"allOf", DECIDES_ALONE, 0},
    {"format", HOLDS_VALUE, 0},
    {"pattern", HOLDS_VALUE, TYPE_STRING},
    {"minLength", HOLDS_VALUE, TYPE_STRING},
    {"maxLength", HOLDS_VALUE, TYPE_STRING},
    {"minimum", HOLDS_VALUE, TYPE_NUMBER},
    {"maximum", HOLDS_VALUE, TYPE_NUMBER},
    {"exclusiveMinimum", HOLDS_VALUE, TYPE_NUMBER},
    {"exclusiveMaximum", HOLDS_VALUE, TYPE_NUMBER},
    {"multipleOf", HOLDS_VALUE, TYPE_NUMBER},
    {"prefixItems", HOLDS_SCHEMA_LIST, TYPE_ARRAY},
    {"items", HOLDS_SCHEMA, TYPE_ARRAY},
    {"unevaluatedItems", HOLDS_SCHEMA, TYPE_ARRAY},
    {"minItems", HOLDS_VALUE, TYPE_ARRAY},
    {"maxItems", HOLDS_VALUE, TYPE_ARRAY},
    {"properties", HOLDS_SCHEMA_MAP, TYPE_OBJECT},
    {"required", HOLDS_VALUE, TYPE_OBJECT},
    {"additionalProperties", HOLDS_SCHEMA, TYPE_OBJECT},
    {"unevaluatedProperties", HOLDS_SCHEMA, TYPE_OBJECT},
    {"patternProperties", HOLDS_SCHEMA_MAP, TYPE_OBJECT},
    {"propertyNames", HOLDS_SCHEMA, TYPE_OBJECT},
    {"minProperties", HOLDS_VALUE, TYPE_OBJECT},
    {"maxProperties", HOLDS_VALUE, TYPE_OBJECT},
    {"not", UNSUPPORTED, 0},
    {"if", UNSUPPORTED, 0},
    {"uniqueItems", UNSUPPORTED, 0},
    {"contains", UNSUPPORTED, 0},
    {"dependencies", UNSUPPORTED, 0},
    {"dependentRequired", UNSUPPORTED, 0},
    {"dependentSchemas", UNSUPPORTED, 0},
    {"$dynamicRef", UNSUPPORTED, 0},
    {"$recursiveRef", UNSUPPORTED, 0},
};

static const keyword *const keywords_end = keywords + COUNT_OF(keywords);

static const struct {
    const char *name;
    json_type parsed;
    value_types types;
} type_names[] = {
    {"string", json_type_string, TYPE_STRING},    {"null", json_type_null, TYPE_NULL},
    {"boolean", json_type_boolean, TYPE_BOOLEAN}, {"number", json_type_double, TYPE_NUMBER},
    {"integer", json_type_int, TYPE_INTEGER},     {"array", json_type_array, TYPE_ARRAY},
    {"object", json_type_object, TYPE_OBJECT},
};

static bool is_false(const json_object *value)
{
    return json_object_is_type(value, json_type_boolean) && !json_object_get_boolean(value);
}

/* Unlike json_field(), it sees `"const": null`. */
static bool has(const json_object *schema, const char *name)
{
    return json_object_object_get_ex(schema, name, NULL);
}

static size_t length_of(const json_object *array)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static bool is_listed(const json_object *array, span text)
{
    for (size_t i = 0; i < length_of(array); i++)
        if (span_equal(json_span(json_object_array_get_idx(array, i)), text))
            return true;
    return false;
}

bool schema_requires(const json_object *schema, const char *property)
{
    return is_listed(json_field(schema, "required"), span_of(property));
}

/* ---- Reading ---- */

static bool may_visit(schema_reader *r)
{
    r->n_visits += r->n_visits < MAX_VISITS;
    return r->n_visits < MAX_VISITS;
}

static const json_object *target_of(const schema_reader *r, const json_object *schema)
{
    span reference = json_span(json_field(schema, "$ref"));
    json_object *target = NULL;
    if (reference.length > MAX_REFERENCE_BYTES || reference.data[0] != '#' ||
        json_pointer_get((json_object *)r->root, reference.data + 1, &target) != 0)
        return NULL;
    return target;
}

static const json_object *resolved(const schema_reader *r, const json_object *schema)
{
    for (int hop = 0; hop < MAX_HOPS && has(schema, "$ref"); hop++)
        schema = target_of(r, schema);
    return schema;
}

static const json_object *branches_of(const json_object *schema)
{
    return json_field(schema, has(schema, "anyOf") ? "anyOf" : has(schema, "oneOf") ? "oneOf" : "allOf");
}

/* The values of `const` or `enum`. */
static size_t count_literals(const json_object *schema)
{
    return has(schema, "const") ? 1 : length_of(json_field(schema, "enum"));
}

static json_object *literal_at(const json_object *schema, size_t i)
{
    return has(schema, "const") ? json_field(schema, "const")
                                : json_object_array_get_idx(json_field(schema, "enum"), i);
}

static value_types type_of_literal(const json_object *value)
{
    size_t i = 0;
    while (!json_object_is_type(value, type_names[i].parsed))
        i++;
    if (type_names[i].types != TYPE_NUMBER)
        return type_names[i].types;
    double number = json_object_get_double(value);
    return number == trunc(number) ? TYPE_INTEGER : TYPE_FRACTION;
}

static value_types declared_types(const json_object *schema)
{
    const json_object *type = json_field(schema, "type");
    value_types types = type ? 0 : ANY_TYPE;
    for (size_t i = 0; i < COUNT_OF(type_names) && length_of(type) <= COUNT_OF(type_names); i++)
        if (json_is_text(type, type_names[i].name) || is_listed(type, span_of(type_names[i].name)))
            types |= type_names[i].types;
    return types;
}

/* Without `type`, a schema that speaks of objects is taken to mean an object. */
static value_types implied_types(const json_object *schema)
{
    value_types types = 0;
    for (const keyword *k = keywords; k < keywords_end; k++)
        types |= has(schema, k->name) ? k->applies_to : 0;
    return types == 0 || has(schema, "type") ? ANY_TYPE : types;
}

/* Doubt, as over a broken reference, counts as any type; writing the schema then names the fault. */
static value_types types_within(schema_reader *r, const json_object *schema, int n_hops)
{
    if (is_false(schema) || n_hops == MAX_HOPS)
        return 0;
    if (!may_visit(r))
        return ANY_TYPE;
    const json_object *branches = branches_of(schema);
    value_types types = 0;
    if (has(schema, "$ref")) {
        types = types_within(r, target_of(r, schema), n_hops + 1);
    } else if (has(schema, "const") || has(schema, "enum")) {
        for (size_t i = 0; i < count_literals(schema) && may_visit(r); i++)
            types |= type_of_literal(literal_at(schema, i));
    } else if (branches) {
        for (size_t i = 0; i < length_of(branches) && may_visit(r); i++)
            types |= types_within(r, json_object_array_get_idx(branches, i), n_hops + 1);
    } else {
        types = implied_types(schema);
    }
    return types & declared_types(schema);
}

value_types schema_types(schema_reader *r, const json_object *schema)
{
    return types_within(r, schema, 0);
}

/* ---- Checking ---- */

/* 2 equals 2.0, in arrays and objects too. */
static bool surely_differ(json_object *a, json_object *b)
{
    value_types types = type_of_literal(a) | type_of_literal(b);
    if (!(types & ~TYPE_NUMBER))
        return json_object_get_double(a) != json_object_get_double(b);
    return types != TYPE_ARRAY && types != TYPE_OBJECT && !json_object_equal(a, b);
}

static bool have_distinct_literals(schema_reader *r, const json_object *a, const json_object *b)
{
    for (size_t i = 0; i < count_literals(a); i++)
        for (size_t j = 0; j < count_literals(b); j++)
            if (!may_visit(r) || !surely_differ(literal_at(a, i), literal_at(b, j)))
                return false;
    return count_literals(a) > 0 && count_literals(b) > 0;
}

/* Whether no value that is made for `a` can match `b`: by type, by literal, or by a tag that `a` requires. */
static bool excludes(schema_reader *r, const json_object *a, const json_object *b)
{
    value_types shared = schema_types(r, a) & declared_types(b);
    if (shared == 0 || have_distinct_literals(r, a, b))
        return true;
    const json_object *required = json_field(a, "required");
    for (size_t i = 0; shared == TYPE_OBJECT && i < length_of(required) && may_visit(r); i++) {
        const char *tag = json_span(json_object_array_get_idx(required, i)).data;
        if (have_distinct_literals(r, resolved(r, json_field(json_field(a, "properties"), tag)),
                                   resolved(r, json_field(json_field(b, "properties"), tag))))
            return true;
    }
    return false;
}

static bool check_one_of(schema_reader *r, const json_object *branches, error *err)
{
    for (size_t i = 0; i < length_of(branches); i++)
        for (size_t j = 0; j < length_of(branches); j++)
            if (i != j && (!may_visit(r) || !excludes(r, resolved(r, json_object_array_get_idx(branches, i)),
                                                      resolved(r, json_object_array_get_idx(branches, j)))))
                return fail(err, "`oneOf` is supported only if its branches differ in type or in a constant; "
                                 "use `anyOf`");
    return true;
}

static bool check_object(const json_object *schema, error *err)
{
    const json_object *properties = json_field(schema, "properties"),
                      *required = json_field(schema, "required");
    const json_object *patterns = json_field(schema, "patternProperties");
    if ((required && !json_object_is_type(required, json_type_array)) || length_of(required) > MAX_REQUIRED)
        return fail(err, "`required` must be an array of at most %d names", MAX_REQUIRED);
    for (size_t i = 0; i < length_of(required); i++) {
        const json_object *name = json_object_array_get_idx(required, i);
        if (!json_object_is_type(name, json_type_string))
            return fail(err, "`required` must list strings");
        if (!has(properties, json_span(name).data))
            return fail(err, "`required` lists \"%s\", which is not in `properties`", json_span(name).data);
    }
    /* XGrammar lets a key meet any one of these rules, where it must meet all. */
    int n_key_rules =
        has(schema, "properties") + has(schema, "propertyNames") +
        (json_object_is_type(patterns, json_type_object) ? json_object_object_length(patterns) : 0);
    if (n_key_rules > 1)
        return fail(err, "only one of `properties`, `propertyNames` and a pattern of `patternProperties` is "
                         "supported in an object");
    /* Free keys can repeat, and would then count once. */
    const json_object *more = json_field(
        schema, has(schema, "additionalProperties") ? "additionalProperties" : "unevaluatedProperties");
    if (json_object_get_int64(json_field(schema, "minProperties")) > 1 &&
        (!properties || (more && !is_false(more))))
        return fail(err, "`minProperties` above 1 is supported only if all keys are in `properties`");
    return true;
}

static bool check_keywords(schema_reader *r, const json_object *schema, error *err)
{
    if (!json_object_is_type(schema, json_type_object) && !json_object_is_type(schema, json_type_boolean))
        return fail(err, "a schema must be an object or a boolean, not %s", json_describe(schema));
    if (declared_types(schema) == 0)
        return fail(err, "`type` must be string, number, integer, boolean, null, array or object");
    const keyword *decider = NULL;
    for (const keyword *k = keywords; k < keywords_end; k++) {
        if (!has(schema, k->name) || strcmp(k->name, "format") == 0 ||
            (strcmp(k->name, "uniqueItems") == 0 && is_false(json_field(schema, k->name))))
            continue;
        if (k->kind == UNSUPPORTED)
            return fail(err, "`%s` is not supported", k->name);
        /* Older generators of schemas spell one constant both ways. */
        bool is_repeat = strcmp(k->name, "enum") == 0 && has(schema, "const") &&
                         length_of(json_field(schema, "enum")) == 1 &&
                         json_object_equal(json_object_array_get_idx(json_field(schema, "enum"), 0),
                                           literal_at(schema, 0));
        if (decider && !is_repeat)
            return fail(err, "`%s` is not supported beside `%s`", k->name, decider->name);
        decider = k->kind == DECIDES_ALONE ? k : NULL;
    }
    if (has(schema, "$ref") && !target_of(r, schema))
        return fail(err, "`$ref` \"%s\" leads to no part of this schema",
                    json_span(json_field(schema, "$ref")).data);
    if (has(schema, "pattern") && !json_object_is_type(json_field(schema, "pattern"), json_type_string))
        return fail(err, "`pattern` must be a string");
    if (length_of(json_field(schema, "allOf")) > 1)
        return fail(err, "`allOf` is supported only with one schema");
    return check_one_of(r, json_field(schema, "oneOf"), err) && check_object(schema, err);
}

const json_object *schema_of_arguments(schema_reader *r, error *err)
{
    static const char *const followed[] = {"properties", "required", "additionalProperties",
                                           "unevaluatedProperties"};
    const json_object *schema = r->root;
    for (int hop = 0;; hop++) {
        if (!check_keywords(r, schema, err))
            return NULL;
        if (!has(schema, "$ref") || hop == MAX_HOPS)
            break;
        schema = target_of(r, schema);
    }
    for (const keyword *k = keywords; k < keywords_end; k++) {
        bool is_followed = false;
        for (size_t i = 0; i < COUNT_OF(followed); i++)
            is_followed |= strcmp(k->name, followed[i]) == 0;
        if (has(schema, k->name) && !is_followed) {
            fail(err, "`%s` is not supported at the top of a tool's parameters", k->name);
            return NULL;
        }
    }
    json_object *properties;
    if (!(schema_types(r, schema) & TYPE_OBJECT)) {
        fail(err, "a tool's parameters must be of type object");
        return NULL;
    }
    return json_get_object(schema, "properties", &properties, err) ? schema : NULL;
}

/* ---- Writing ---- */

typedef struct {
    const json_object *schema;
    value_types types;
} definition;

/* Every reference is renamed to a place in a new `$defs`, which has just those that are reached. */
typedef struct {
    buffer *out;
    schema_reader *reader;
    bool are_strings_raw;
    definition *definitions;
    size_t n_definitions;
    error *err;
} writer;

static bool write_schema(writer *w, const json_object *schema, value_types types);

/* Unless the item is the first of its array or object. */
static void write_comma(writer *w)
{
    if (!strchr("[{", w->out->data[w->out->length - 1]))
        buffer_append_byte(w->out, ',');
}

static void write_key(writer *w, const char *key)
{
    write_comma(w);
    json_write_string(w->out, span_of(key));
    buffer_append_byte(w->out, ':');
}

static void write_reference(writer *w, definition target)
{
    size_t i = 0;
    while (i < w->n_definitions &&
           (w->definitions[i].schema != target.schema || w->definitions[i].types != target.types))
        i++;
    if (i == w->n_definitions) {
        w->definitions = xrealloc(w->definitions, ++w->n_definitions, sizeof target);
        w->definitions[i] = target;
    }
    buffer_printf(w->out, "\"$ref\":\"#/$defs/%zu\"", i);
}

static void write_literals(writer *w, const json_object *schema, value_types types)
{
    buffer_append_text(w->out, "\"enum\":[");
    for (size_t i = 0; i < count_literals(schema); i++) {
        if (type_of_literal(literal_at(schema, i)) & types) {
            write_comma(w);
            json_write(w->out, literal_at(schema, i), NULL);
        }
    }
    buffer_append_byte(w->out, ']');
}

/* Leaves out the schemas that have none of the types. */
static bool write_list(writer *w, const json_object *schemas, value_types types)
{
    if (!json_object_is_type(schemas, json_type_array))
        return fail(w->err, "must be an array");
    buffer_append_byte(w->out, '[');
    for (size_t i = 0; i < length_of(schemas); i++) {
        const json_object *schema = json_object_array_get_idx(schemas, i);
        value_types own = schema_types(w->reader, schema);
        if (own != 0 && !(own & types))
            continue;
        write_comma(w);
        if (!write_schema(w, schema, types))
            return false;
    }
    buffer_append_byte(w->out, ']');
    return true;
}

static bool write_map(writer *w, const json_object *schemas)
{
    if (!json_object_is_type(schemas, json_type_object))
        return fail(w->err, "must be an object");
    buffer_append_byte(w->out, '{');
    json_object_object_foreach((json_object *)schemas, key, schema)
    {
        write_key(w, key);
        if (!write_schema(w, schema, ANY_TYPE))
            return error_prefix(w->err, "%s", key);
    }
    buffer_append_byte(w->out, '}');
    return true;
}

static bool write_keyword(writer *w, const keyword *k, const json_object *value)
{
    write_key(w, k->name);
    if (k->kind == HOLDS_VALUE || is_false(value)) {
        json_write(w->out, value, NULL);
        return true;
    }
    bool ok = k->kind == HOLDS_SCHEMA_MAP ? write_map(w, value)
              : k->kind == HOLDS_SCHEMA_LIST
                  ? write_list(w, value, ANY_TYPE)
                  : write_schema(w, value, strcmp(k->name, "propertyNames") == 0 ? TYPE_STRING : ANY_TYPE);
    return ok || error_prefix(w->err, "%s", k->name);
}

static bool has_any_schema_for(const json_object *schema, value_types type)
{
    for (const keyword *k = keywords; k < keywords_end; k++)
        if (k->applies_to == type && k->kind != HOLDS_VALUE && has(schema, k->name))
            return true;
    return false;
}

static bool write_constraints(writer *w, const json_object *schema, value_types types)
{
    buffer_append_text(w->out, "\"type\":[");
    value_types left = types;
    for (size_t i = 0; i < COUNT_OF(type_names); i++) {
        if ((left & type_names[i].types) == type_names[i].types) {
            write_comma(w);
            json_write_string(w->out, span_of(type_names[i].name));
            left &= ~type_names[i].types;
        }
    }
    buffer_append_byte(w->out, ']');
    for (const keyword *k = keywords; k < keywords_end; k++)
        if (k->applies_to & types && has(schema, k->name) &&
            !write_keyword(w, k, json_field(schema, k->name)))
            return false;

    /* A format would displace the pattern. One that XGrammar does not know keeps a raw string to UTF-8. */
    span format = json_span(json_field(schema, "format"));
    if (types & TYPE_STRING && !has(schema, "pattern") && (format.length > 0 || w->are_strings_raw)) {
        write_key(w, "format");
        json_write_string(w->out, format);
    }
    /* XGrammar allows only what is described, which would leave these empty. */
    if (types & TYPE_OBJECT && !has_any_schema_for(schema, TYPE_OBJECT))
        buffer_append_text(w->out, ",\"additionalProperties\":true");
    if (types & TYPE_ARRAY && !has_any_schema_for(schema, TYPE_ARRAY))
        buffer_append_text(w->out, ",\"items\":true");
    return true;
}

/* Without its braces. */
static bool write_members(writer *w, const json_object *schema, value_types types)
{
    if (!check_keywords(w->reader, schema, w->err))
        return false;
    types &= declared_types(schema);
    value_types own = schema_types(w->reader, schema) & types;
    if (w->out->length > MAX_GRAMMAR_BYTES || !may_visit(w->reader))
        return fail(w->err, "the schema is too large");
    if (own == 0)
        return fail(w->err, "the schema allows no value");
    if (has(schema, "$ref")) {
        write_reference(w, (definition){target_of(w->reader, schema), types});
    } else if (count_literals(schema) > 0) {
        write_literals(w, schema, types);
    } else if (branches_of(schema)) {
        write_key(w, "anyOf");
        return write_list(w, branches_of(schema), types);
    } else if (own != ANY_TYPE || has(schema, "type")) {
        return write_constraints(w, schema, own);
    }
    return true;
}

static bool write_schema(writer *w, const json_object *schema, value_types types)
{
    buffer_append_byte(w->out, '{');
    bool ok = write_members(w, schema, types);
    buffer_append_byte(w->out, '}');
    return ok;
}

static bool write_document(writer w, const json_object *schema, value_types types)
{
    buffer_append_byte(w.out, '{');
    bool ok = write_members(&w, schema, types);
    write_key(&w, "$defs");
    buffer_append_byte(w.out, '{');
    for (size_t i = 0; ok && i < w.n_definitions; i++) {
        write_comma(&w);
        buffer_printf(w.out, "\"%zu\":", i);
        ok = write_schema(&w, w.definitions[i].schema, w.definitions[i].types);
    }
    buffer_append_text(w.out, "}}");
    free(w.definitions);
    return ok;
}

bool schema_write(buffer *out, schema_reader *r, const json_object *schema, value_types types, error *err)
{
    return write_document((writer){out, r, .err = err}, schema, types);
}

bool schema_write_raw_strings(buffer *out, schema_reader *r, const json_object *schema, error *err)
{
    return write_document((writer){out, r, .are_strings_raw = true, .err = err}, schema, TYPE_STRING);
}
