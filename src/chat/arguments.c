#include "chat/arguments.h"

#include "base/common.h"

#include <string.h>

enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_NUMBER = 8,
    TYPE_ARRAY = 16,
    TYPE_OBJECT = 32,
    ANY_TYPE = 63,
};

/* The search of a schema is bounded, because references may form cycles and other streams wait while it runs.
 */
enum { MAX_VISITS = 2048, MAX_DEPTH = 16, MAX_REFERENCE_BYTES = 1024 };

static const struct {
    const char *name;
    json_type parsed;
    argument_types bit;
    const char *first_bytes;
} types_by_name[] = {
    {"string", json_type_string, TYPE_STRING, ""},
    {"null", json_type_null, TYPE_NULL, "n"},
    {"boolean", json_type_boolean, TYPE_BOOLEAN, "tf"},
    {"integer", json_type_int, TYPE_NUMBER, "-0123456789"},
    {"number", json_type_double, TYPE_NUMBER, "-0123456789"},
    {"array", json_type_array, TYPE_ARRAY, "["},
    {"object", json_type_object, TYPE_OBJECT, "{"},
};

static argument_types type_of_value(const json_object *value)
{
    size_t i = 0;
    while (!json_object_is_type(value, types_by_name[i].parsed))
        i++;
    return types_by_name[i].bit;
}

static argument_types type_called(const json_object *name)
{
    for (size_t i = 0; i < COUNT_OF(types_by_name); i++)
        if (json_is_text(name, types_by_name[i].name))
            return types_by_name[i].bit;
    return 0;
}

/* ---- Reading a schema ---- */

typedef struct {
    const json_object *root;
    const char *key;
    int n_visits_left;
} search;

/* Steps through the items of an array in a field. It stops early when the search has used up its visits. */
static bool next_item(search *s, const json_object *schema, const char *field, size_t *at,
                      const json_object **item)
{
    const json_object *array = json_field(schema, field);
    if (!json_object_is_type(array, json_type_array) || *at == json_object_array_length(array) ||
        s->n_visits_left <= 0)
        return false;
    s->n_visits_left--;
    *item = json_object_array_get_idx(array, (*at)++);
    return true;
}

static const json_object *follow_reference(search *s, const json_object *schema)
{
    span reference = json_span(json_field(schema, "$ref"));
    json_object *target = NULL;
    bool is_found = reference.length <= MAX_REFERENCE_BYTES && reference.data[0] == '#' &&
                    s->n_visits_left-- > 0 &&
                    json_pointer_get((json_object *)s->root, reference.data + 1, &target) == 0;
    return is_found ? target : NULL;
}

typedef argument_types schema_reader(search *s, const json_object *schema, int depth);

/* Applies `read` to the schemas that this one refers to or combines, and returns the union of the results. */
static argument_types read_parts(search *s, const json_object *schema, int depth, schema_reader *read)
{
    static const char *const combinations[] = {"anyOf", "oneOf", "allOf"};
    if (!schema || depth == MAX_DEPTH)
        return 0;
    argument_types types = read(s, follow_reference(s, schema), depth + 1);
    const json_object *part;
    for (size_t i = 0; i < COUNT_OF(combinations); i++)
        for (size_t at = 0; next_item(s, schema, combinations[i], &at, &part);)
            types |= read(s, part, depth + 1);
    return types;
}

static argument_types types_of_value(search *s, const json_object *schema, int depth)
{
    argument_types types = type_called(json_field(schema, "type"));
    const json_object *item;
    for (size_t at = 0; next_item(s, schema, "type", &at, &item);)
        types |= type_called(item);
    for (size_t at = 0; next_item(s, schema, "enum", &at, &item);)
        types |= type_of_value(item);
    if (json_field(schema, "const"))
        types |= type_of_value(json_field(schema, "const"));
    return types ? types : read_parts(s, schema, depth, types_of_value);
}

static argument_types types_of_property(search *s, const json_object *schema, int depth)
{
    const json_object *property = json_field(json_field(schema, "properties"), s->key);
    argument_types types =
        property ? types_of_value(s, property, depth) : read_parts(s, schema, depth, types_of_property);
    return types || property ? types : types_of_value(s, json_field(schema, "additionalProperties"), depth);
}

argument_types argument_types_of(const json_object *parameters, const char *key)
{
    argument_types types = types_of_property(&(search){parameters, key, MAX_VISITS}, parameters, 0);
    return types ? types : ANY_TYPE;
}

/* These two readers return 1 for yes, so that read_parts() combines their answers by "or". */

static argument_types has_property(search *s, const json_object *schema, int depth)
{
    return json_field(json_field(schema, "properties"), s->key) ? 1
                                                                : read_parts(s, schema, depth, has_property);
}

static argument_types has_any_property(search *s, const json_object *schema, int depth)
{
    const json_object *properties = json_field(schema, "properties");
    bool has_own =
        json_object_is_type(properties, json_type_object) && json_object_object_length(properties) > 0;
    return has_own ? 1 : read_parts(s, schema, depth, has_any_property);
}

bool argument_is_declared(const json_object *parameters, const char *key)
{
    return has_property(&(search){parameters, key, MAX_VISITS}, parameters, 0);
}

bool arguments_are_open(const json_object *parameters)
{
    const json_object *additional = json_field(parameters, "additionalProperties");
    return json_object_is_type(additional, json_type_object) || json_object_get_boolean(additional) ||
           json_field(parameters, "patternProperties") ||
           !has_any_property(&(search){parameters, NULL, MAX_VISITS}, parameters, 0);
}

/* ---- Writing a value ---- */

bool argument_may_be_string(argument_types types)
{
    return types & TYPE_STRING;
}

bool argument_is_surely_string(argument_types types, span beginning)
{
    if (types == TYPE_STRING)
        return true;
    if (!(types & TYPE_STRING) || beginning.length == 0 || strchr(" \t\r\n", beginning.data[0]))
        return false;
    for (size_t i = 0; i < COUNT_OF(types_by_name); i++)
        if ((types & types_by_name[i].bit) && strchr(types_by_name[i].first_bytes, beginning.data[0]))
            return false;
    return true;
}

void argument_write(buffer *out, argument_types types, span text)
{
    json_object *value;
    error ignored;
    /* If the schema allows no string, JSON of the wrong type is still closer to what the model meant than a
     * string. */
    argument_types read_as_json = types & TYPE_STRING ? types & ~TYPE_STRING : ANY_TYPE;
    if (json_parse(text, &value, &ignored) && (type_of_value(value) & read_as_json))
        json_write(out, value, &(json_style){.item_separator = ", ", .key_separator = ": "});
    else
        json_write_string(out, text);
    json_object_put(value);
}

bool argument_is_read_as_string(const json_object *parameters, const char *key, span text)
{
    buffer value = {0};
    argument_write(&value, argument_types_of(parameters, key), text);
    bool is_string = value.data[0] == '"';
    buffer_free(&value);
    return is_string;
}
