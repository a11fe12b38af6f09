/* Reads a JSON Schema of any draft from 4 to 2020-12 into nodes. Only the parts that can apply to a value
 * are read, so an unused definition never causes a refusal. */
#include "text/grammar/regex/parse.h"
#include "text/grammar/schema/references.h"
#include "text/grammar/schema/schema.h"

#include <math.h>
#include <string.h>

typedef enum { DRAFT_4 = 1, DRAFT_6 = 2, DRAFT_7 = 4, DRAFT_2019 = 8, DRAFT_2020 = 16 } drafts;

enum {
    SINCE_2019 = DRAFT_2019 | DRAFT_2020,
    SINCE_7 = DRAFT_7 | SINCE_2019,
    SINCE_6 = DRAFT_6 | SINCE_7,
    ALL_DRAFTS = DRAFT_4 | SINCE_6,
    UNTIL_7 = ALL_DRAFTS & ~SINCE_2019,
};

enum { MAX_COUNT = 1 << 24, MAX_NESTING_IN_PLACE = 512 };

typedef struct {
    const json_object *json;
    schema *node;
    span reference; /* the first that led to it, if any */
    bool is_read;
} schema_entry;

typedef struct {
    schema_compiler *compiler;
    workspace *workspace;
    drafts draft;
    reference_index references;
    memo entries_by_json, formats;
    LIST_OF(schema_entry *) entries;
    error *err;
} reader;

/* One keyword of one schema. */
typedef struct {
    const char *name;
    const json_object *value;
    const json_object *holder;
} keyword;

static bool has(const json_object *json, const char *name)
{
    return json_object_object_get_ex(json, name, NULL);
}

static bool is_true(const json_object *value)
{
    return json_object_is_type(value, json_type_boolean) && json_object_get_boolean(value);
}

static bool is_number(const json_object *value)
{
    return json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
}

static bool must_be(const reader *r, keyword k, const char *what)
{
    return fail(r->err, "`%s` must be %s", k.name, what);
}

/* ---- Subschemas ---- */

static bool read_entry(reader *r, schema_entry *entry);

static schema_entry *entry_of(reader *r, const json_object *json)
{
    memo_value *slot = memo_slot(r->workspace, &r->entries_by_json, &json, sizeof json);
    if (!slot->pointer) {
        schema_entry entry = {.json = json, .node = schema_new(r->compiler, ANY_TYPE)};
        slot->pointer = workspace_copy(r->workspace, &entry, sizeof entry);
        LIST_APPEND(r->workspace, r->entries, slot->pointer);
    }
    return slot->pointer;
}

static bool read_subschema(reader *r, const json_object *json, const char *place, const schema **out)
{
    schema_entry *entry = entry_of(r, json);
    *out = entry->node;
    return read_entry(r, entry) || error_prefix(r->err, "%s", place);
}

static bool read_subschemas(reader *r, keyword k, schema_list *out)
{
    if (!json_object_is_type(k.value, json_type_array))
        return must_be(r, k, "an array of schemas");
    for (size_t i = 0; i < json_count(k.value) && !workspace_is_spent(r->workspace); i++) {
        const schema *item;
        if (!read_subschema(r, json_object_array_get_idx(k.value, i), k.name, &item))
            return false;
        LIST_APPEND(r->workspace, *out, item);
    }
    return true;
}

static bool read_reference(reader *r, schema *s, keyword k)
{
    const json_object *target = reference_resolve(&r->references, k.holder);
    if (!target)
        return fail(r->err, "`$ref` \"%.200s\" leads to no part of this schema", json_span(k.value).data);
    schema_entry *entry = entry_of(r, target); /* read later, so that a long chain needs no deep recursion */
    entry->reference = json_span(k.value);
    LIST_APPEND(r->workspace, s->all_of, entry->node);
    return true;
}

/* ---- Any value ---- */

static value_types type_named(const json_object *name)
{
    static const struct {
        const char *name;
        value_types types;
    } names[] = {
        {"string", TYPE_STRING},   {"null", TYPE_NULL},   {"boolean", TYPE_BOOLEAN}, {"number", TYPE_NUMBER},
        {"integer", TYPE_INTEGER}, {"array", TYPE_ARRAY}, {"object", TYPE_OBJECT},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (json_is_text(name, names[i].name))
            return names[i].types;
    return 0;
}

static bool read_type(reader *r, schema *s, keyword k)
{
    value_types types = type_named(k.value);
    for (size_t i = 0; i < json_count(k.value); i++)
        types |= type_named(json_object_array_get_idx(k.value, i));
    if (types == 0)
        return must_be(r, k, "string, number, integer, boolean, null, array or object");
    s->types &= types;
    s->declares_type = true;
    return true;
}

static bool is_container(const json_object *value)
{
    return json_object_is_type(value, json_type_array) || json_object_is_type(value, json_type_object);
}

static void add_scalar(reader *r, schema *s, scalar_set *set, const json_object *json)
{
    const scalar *value = schema_scalar(r->compiler, json);
    if (memo_slot(r->workspace, &set->members, &value, sizeof value)->number++ == 0)
        LIST_APPEND(r->workspace, set->list, value);
    s->types |= value->type;
    s->literals = set;
}

/* An array or an object is described member by member, so it can be combined like any other schema. */
static schema *schema_of_value(reader *r, const json_object *value)
{
    schema *s = schema_new(r->compiler, 0);
    s->declares_type = true;
    s->is_constant = true;
    if (json_object_is_type(value, json_type_array)) {
        s->types = s->constrained_types = TYPE_ARRAY;
        for (size_t i = 0; i < json_count(value) && !workspace_is_spent(r->workspace); i++)
            LIST_APPEND(r->workspace, s->prefix_items,
                        schema_of_value(r, json_object_array_get_idx(value, i)));
        s->n_items = (count_range){s->prefix_items.count, s->prefix_items.count};
    } else if (json_object_is_type(value, json_type_object)) {
        s->types = s->constrained_types = TYPE_OBJECT;
        json_object_object_foreach((json_object *)value, name, member)
        {
            if (!workspace_is_spent(r->workspace))
                schema_set_property(r->compiler, s, name, schema_of_value(r, member));
        }
        s->required = s->property_names;
        s->additional_properties = r->compiler->false_schema;
    } else {
        add_scalar(r, s, workspace_alloc(r->workspace, 1, sizeof(scalar_set)), value);
    }
    return s;
}

static bool read_const(reader *r, schema *s, keyword k)
{
    LIST_APPEND(r->workspace, s->all_of, schema_of_value(r, k.value));
    return true;
}

static bool read_enum(reader *r, schema *s, keyword k)
{
    if (!json_object_is_type(k.value, json_type_array))
        return must_be(r, k, "an array");
    schema *scalars = schema_new(r->compiler, 0);
    scalars->declares_type = true;
    scalar_set *set = workspace_alloc(r->workspace, 1, sizeof *set);
    schema_choice choice = {.keyword = k.name};
    LIST_APPEND(r->workspace, choice.branches, scalars);
    for (size_t i = 0; i < json_count(k.value) && !workspace_is_spent(r->workspace); i++) {
        const json_object *value = json_object_array_get_idx(k.value, i);
        if (is_container(value))
            LIST_APPEND(r->workspace, choice.branches, schema_of_value(r, value));
        else
            add_scalar(r, scalars, set, value);
    }
    if (choice.branches.count == 1)
        LIST_APPEND(r->workspace, s->all_of, scalars);
    else
        LIST_APPEND(r->workspace, s->choices, choice);
    return true;
}

static bool read_all_of(reader *r, schema *s, keyword k)
{
    return read_subschemas(r, k, &s->all_of);
}

static bool read_choice(reader *r, schema *s, keyword k)
{
    schema_choice choice = {.keyword = k.name, .is_exclusive = strcmp(k.name, "oneOf") == 0};
    if (!read_subschemas(r, k, &choice.branches))
        return false;
    LIST_APPEND(r->workspace, s->choices, choice);
    return true;
}

static bool read_not(reader *r, schema *s, keyword k)
{
    const schema *operand;
    if (!read_subschema(r, k.value, k.name, &operand))
        return false;
    LIST_APPEND(r->workspace, s->negations, {k.name, operand});
    return true;
}

static void add_either(reader *r, schema *s, const char *name, const schema *first, const schema *second)
{
    schema_choice choice = {.keyword = name};
    LIST_APPEND(r->workspace, choice.branches, first);
    LIST_APPEND(r->workspace, choice.branches, second);
    LIST_APPEND(r->workspace, s->choices, choice);
}

/* Either `if` and `then` both match, or `if` does not and `else` does. */
static bool read_if(reader *r, schema *s, keyword k)
{
    static const char *const names[] = {"then", "else"};
    if (!json_field(k.holder, names[0]) && !json_field(k.holder, names[1]))
        return true;
    const schema *condition;
    if (!read_subschema(r, k.value, k.name, &condition))
        return false;
    schema *branches[] = {schema_new(r->compiler, ANY_TYPE), schema_new(r->compiler, ANY_TYPE)};
    LIST_APPEND(r->workspace, branches[0]->all_of, condition);
    LIST_APPEND(r->workspace, branches[1]->negations, {k.name, condition});
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const schema *consequence;
        if (!json_field(k.holder, names[i]))
            continue;
        if (!read_subschema(r, json_field(k.holder, names[i]), names[i], &consequence))
            return false;
        LIST_APPEND(r->workspace, branches[i]->all_of, consequence);
    }
    add_either(r, s, k.name, branches[0], branches[1]);
    return true;
}

static bool refuse_keyword(reader *r, schema *s, keyword k)
{
    (void)s;
    return fail(r->err, "`%s` is not supported", k.name);
}

/* ---- Numbers and counts ---- */

/* In draft 4, exclusiveMinimum is a boolean beside minimum. Later it is a bound of its own. */
static bool read_bound(reader *r, schema *s, keyword k)
{
    bool is_upper = strstr(k.name, "aximum"), is_exclusive = k.name[0] == 'e';
    if (is_exclusive && json_object_is_type(k.value, json_type_boolean))
        return true;
    if (!is_number(k.value))
        return must_be(r, k, "a number");
    is_exclusive |= is_true(json_field(k.holder, is_upper ? "exclusiveMaximum" : "exclusiveMinimum"));
    number_bound *bound = is_upper ? &s->maximum : &s->minimum;
    long double value = schema_number(k.value);
    if (value == bound->value ? is_exclusive : is_upper == (value < bound->value))
        *bound = (number_bound){value, is_exclusive};
    return true;
}

/* Validators divide in floating point, where 0.07 is not a multiple of 0.01, so no fraction is safe. */
static bool read_multiple_of(reader *r, schema *s, keyword k)
{
    long double divisor = is_number(k.value) ? schema_number(k.value) : 0;
    if (divisor < 1 || divisor > MAX_COUNT || divisor != truncl(divisor))
        return fail(r->err, "`%s` is supported only with a whole number from 1 to %d", k.name, MAX_COUNT);
    s->multiple_of = (int32_t)divisor;
    return true;
}

/* minLength, maxItems and the like. No output could reach a maximum above MAX_COUNT. */
static bool read_count(reader *r, schema *s, keyword k)
{
    long double value = is_number(k.value) ? schema_number(k.value) : -1;
    if (value < 0 || value != truncl(value))
        return must_be(r, k, "a whole number that is not negative");
    count_range *range = k.name[3] == 'L' ? &s->length : k.name[3] == 'I' ? &s->n_items : &s->n_properties;
    if (k.name[1] == 'a')
        range->max = value > MAX_COUNT ? UNBOUNDED : (int32_t)value;
    else if (value <= MAX_COUNT)
        range->min = (int32_t)value;
    else
        return fail(r->err, "`%s` is supported only up to %d", k.name, MAX_COUNT);
    return true;
}

/* ---- Strings ---- */

static bool parse_pattern(reader *r, span text, string_pattern *out)
{
    regex_pool *pool = &r->compiler->builder->regexes;
    bool has_anchor;
    string_pattern parsed = {
        .sure = regex_parse(pool, text, REGEX_SEARCH, IN_EVERY_DIALECT, &has_anchor, r->err)};
    if (!parsed.sure)
        return false;
    parsed.possible = regex_parse(pool, text, REGEX_SEARCH, IN_SOME_DIALECT, NULL, r->err);
    if (!parsed.possible)
        return false;
    if (!has_anchor && text.length > 0)
        parsed.whole = regex_parse(pool, text, REGEX_WHOLE, IN_EVERY_DIALECT, NULL, r->err);
    *out = parsed;
    return true;
}

static bool read_pattern(reader *r, schema *s, keyword k)
{
    if (!json_object_is_type(k.value, json_type_string))
        return must_be(r, k, "a string");
    return parse_pattern(r, json_span(k.value), &s->pattern) ||
           error_prefix(r->err, "`%s` \"%.200s\"", k.name, json_span(k.value).data);
}

static bool read_format(reader *r, schema *s, keyword k)
{
    span name = json_span(k.value);
    memo_value *slot = memo_slot(r->workspace, &r->formats, name.data, name.length);
    if (!slot->constant)
        slot->constant = schema_format(&r->compiler->builder->regexes, name);
    s->format = slot->constant;
    return true;
}

/* ---- Arrays ---- */

static bool read_prefix_items(reader *r, schema *s, keyword k)
{
    return read_subschemas(r, k, &s->prefix_items);
}

/* Before 2020-12, a tuple is an array in `items`, and `additionalItems` describes what follows it. */
static bool read_items(reader *r, schema *s, keyword k)
{
    if (!json_object_is_type(k.value, json_type_array))
        return read_subschema(r, k.value, k.name, &s->items);
    schema *tuple = schema_new(r->compiler, ANY_TYPE);
    tuple->constrained_types = TYPE_ARRAY;
    const json_object *rest = json_field(k.holder, "additionalItems");
    if (!read_subschemas(r, k, &tuple->prefix_items) ||
        (rest && !read_subschema(r, rest, "additionalItems", &tuple->items)))
        return false;
    LIST_APPEND(r->workspace, s->all_of, tuple);
    return true;
}

/* It is applied after the schema's own prefix, even where a subschema has evaluated more items. That is
 * stricter than a validator, so it goes in the advisory node. */
static bool read_unevaluated_items(reader *r, schema *s, keyword k)
{
    if (has(k.holder, "items"))
        return true;
    schema *rest = schema_new(r->compiler, ANY_TYPE);
    const schema *anything = schema_new(r->compiler, ANY_TYPE);
    for (size_t i = 0; i < json_count(json_field(k.holder, "prefixItems")); i++)
        LIST_APPEND(r->workspace, rest->prefix_items, anything);
    LIST_APPEND(r->workspace, s->all_of, rest);
    return read_subschema(r, k.value, k.name, &rest->items);
}

/* No grammar can compare one item with another. */
static bool read_unique_items(reader *r, schema *s, keyword k)
{
    return !is_true(k.value) || s->n_items.max <= 1 || refuse_keyword(r, s, k);
}

/* ---- Objects ---- */

static bool read_names(reader *r, keyword k, name_list *out)
{
    name_list names = {0};
    for (size_t i = 0; i < json_count(k.value); i++) {
        const json_object *name = json_object_array_get_idx(k.value, i);
        if (!json_object_is_type(name, json_type_string) ||
            strlen(json_span(name).data) < json_span(name).length)
            return must_be(r, k, "an array of names");
        LIST_APPEND(r->workspace, names, json_span(name).data);
    }
    *out = names;
    return json_object_is_type(k.value, json_type_array) || must_be(r, k, "an array of names");
}

static bool read_required(reader *r, schema *s, keyword k)
{
    return read_names(r, k, &s->required);
}

static bool read_property(reader *r, schema *s, keyword k, const char *name, const json_object *json)
{
    const schema *value;
    if (!read_subschema(r, json, name, &value))
        return error_prefix(r->err, "%s", k.name);
    schema_set_property(r->compiler, s, name, value);
    return true;
}

static bool read_pattern_property(reader *r, schema *s, keyword k, const char *name, const json_object *json)
{
    pattern_property property;
    if (!parse_pattern(r, span_of(name), &property.names))
        return error_prefix(r->err, "`%s` \"%.200s\"", k.name, name);
    if (!read_subschema(r, json, name, &property.value))
        return error_prefix(r->err, "%s", k.name);
    LIST_APPEND(r->workspace, s->pattern_properties, property);
    return true;
}

/* Either the property is absent, or it is present and so is what depends on it. */
static bool read_dependency(reader *r, schema *s, keyword k, const char *name, const json_object *json)
{
    schema *absent = schema_new(r->compiler, ANY_TYPE), *present = schema_new(r->compiler, TYPE_OBJECT);
    absent->constrained_types = present->constrained_types = TYPE_OBJECT;
    schema_set_property(r->compiler, absent, name, r->compiler->false_schema);
    if (json_object_is_type(json, json_type_array)) {
        if (!read_names(r, (keyword){k.name, json, NULL}, &present->required))
            return false;
    } else {
        const schema *dependent;
        if (!read_subschema(r, json, name, &dependent))
            return error_prefix(r->err, "%s", k.name);
        LIST_APPEND(r->workspace, present->all_of, dependent);
    }
    LIST_APPEND(r->workspace, present->required, name);
    add_either(r, s, k.name, absent, present);
    return true;
}

/* `properties`, `patternProperties`, and the three keywords for dependencies. */
static bool read_members(reader *r, schema *s, keyword k)
{
    if (!json_object_is_type(k.value, json_type_object))
        return must_be(r, k, "an object");
    bool is_dependency = k.name[0] == 'd', is_pattern = strcmp(k.name, "patternProperties") == 0;
    s->lists_properties |= !is_dependency;
    json_object_object_foreach((json_object *)k.value, name, json)
    {
        if (workspace_is_spent(r->workspace))
            break;
        bool ok = is_dependency ? read_dependency(r, s, k, name, json)
                  : is_pattern  ? read_pattern_property(r, s, k, name, json)
                                : read_property(r, s, k, name, json);
        if (!ok && !r->compiler->is_lenient)
            return false;
    }
    return true;
}

static bool read_additional_properties(reader *r, schema *s, keyword k)
{
    return read_subschema(r, k.value, k.name, &s->additional_properties);
}

static bool read_unevaluated_properties(reader *r, schema *s, keyword k)
{
    return read_subschema(r, k.value, k.name, &s->unevaluated_properties);
}

static bool read_property_names(reader *r, schema *s, keyword k)
{
    return read_subschema(r, k.value, k.name, &s->names);
}

/* ---- Schemas ---- */

/* Any other keyword is an annotation. They are read in this order, whatever the schema's own. */
static const struct {
    const char *name;
    bool (*read)(reader *r, schema *s, keyword k);
    value_types applies_to;
    unsigned known_to; /* in other drafts the keyword is advisory */
} keywords[] = {
    {"$ref", read_reference, 0, ALL_DRAFTS},
    {"type", read_type, 0, ALL_DRAFTS},
    {"const", read_const, 0, SINCE_6},
    {"enum", read_enum, 0, ALL_DRAFTS},
    {"minimum", read_bound, TYPE_NUMBER, ALL_DRAFTS},
    {"maximum", read_bound, TYPE_NUMBER, ALL_DRAFTS},
    {"exclusiveMinimum", read_bound, TYPE_NUMBER, SINCE_6},
    {"exclusiveMaximum", read_bound, TYPE_NUMBER, SINCE_6},
    {"multipleOf", read_multiple_of, TYPE_NUMBER, ALL_DRAFTS},
    {"minLength", read_count, TYPE_STRING, ALL_DRAFTS},
    {"maxLength", read_count, TYPE_STRING, ALL_DRAFTS},
    {"pattern", read_pattern, TYPE_STRING, ALL_DRAFTS},
    {"format", read_format, 0, ALL_DRAFTS},
    {"minItems", read_count, TYPE_ARRAY, ALL_DRAFTS},
    {"maxItems", read_count, TYPE_ARRAY, ALL_DRAFTS},
    {"prefixItems", read_prefix_items, TYPE_ARRAY, DRAFT_2020},
    {"items", read_items, TYPE_ARRAY, ALL_DRAFTS},
    {"unevaluatedItems", read_unevaluated_items, TYPE_ARRAY, 0},
    {"uniqueItems", read_unique_items, 0, ALL_DRAFTS},
    {"contains", refuse_keyword, 0, ALL_DRAFTS},
    {"minProperties", read_count, TYPE_OBJECT, ALL_DRAFTS},
    {"maxProperties", read_count, TYPE_OBJECT, ALL_DRAFTS},
    {"properties", read_members, TYPE_OBJECT, ALL_DRAFTS},
    {"patternProperties", read_members, TYPE_OBJECT, ALL_DRAFTS},
    {"required", read_required, TYPE_OBJECT, ALL_DRAFTS},
    {"additionalProperties", read_additional_properties, TYPE_OBJECT, ALL_DRAFTS},
    {"unevaluatedProperties", read_unevaluated_properties, TYPE_OBJECT, ALL_DRAFTS},
    {"propertyNames", read_property_names, TYPE_OBJECT, SINCE_6},
    {"dependencies", read_members, TYPE_OBJECT, UNTIL_7},
    {"dependentRequired", read_members, TYPE_OBJECT, SINCE_2019},
    {"dependentSchemas", read_members, TYPE_OBJECT, SINCE_2019},
    {"allOf", read_all_of, 0, ALL_DRAFTS},
    {"anyOf", read_choice, 0, ALL_DRAFTS},
    {"oneOf", read_choice, 0, ALL_DRAFTS},
    {"not", read_not, 0, ALL_DRAFTS},
    {"if", read_if, 0, SINCE_7},
    {"$dynamicRef", refuse_keyword, 0, ALL_DRAFTS},
    {"$recursiveRef", refuse_keyword, 0, ALL_DRAFTS},
};

static bool read_entry(reader *r, schema_entry *entry)
{
    const json_object *json = entry->json;
    schema *s = entry->node, *advisory = NULL;
    if (entry->is_read || !workspace_spend(r->workspace, 2 * COUNT_OF(keywords)))
        return true;
    entry->is_read = true;
    if (json_object_is_type(json, json_type_boolean)) {
        s->types = is_true(json) ? ANY_TYPE : 0;
        return true;
    }
    if (!json_object_is_type(json, json_type_object))
        return r->compiler->is_lenient ||
               fail(r->err, "a schema must be an object or a boolean, not %s", json_describe(json));

    bool ignores_siblings = r->draft & UNTIL_7 && json_field(json, "$ref");
    for (size_t i = 0; i < COUNT_OF(keywords); i++) {
        keyword k = {.name = keywords[i].name, .holder = json};
        if (!json_object_object_get_ex(json, k.name, (json_object **)&k.value) ||
            (!k.value && keywords[i].read != read_const))
            continue;
        bool is_advisory = !(keywords[i].known_to & r->draft) || (ignores_siblings && i > 0);
        if (is_advisory && !advisory)
            s->advisory = advisory = schema_new(r->compiler, ANY_TYPE);
        schema *target = is_advisory ? advisory : s;
        target->constrained_types |= keywords[i].applies_to;
        if (!keywords[i].read(r, target, k) && !r->compiler->is_lenient)
            return false;
    }
    return true;
}

static drafts draft_of(const json_object *document)
{
    const char *uri = json_span(json_field(document, "$schema")).data;
    if (strstr(uri, "draft-04") || strstr(uri, "draft-03"))
        return DRAFT_4;
    if (strstr(uri, "draft-0"))
        return strstr(uri, "draft-06") ? DRAFT_6 : DRAFT_7;
    return strstr(uri, "2019-09") ? DRAFT_2019 : DRAFT_2020;
}

/* Returns how deeply the schemas that apply to the same value are nested. A cycle of them, which no validator
 * could finish, counts as too deep. */
static int32_t nesting_in_place(reader *r, memo *known, const schema *s, int32_t depth)
{
    memo_value *slot = memo_slot(r->workspace, known, &s, sizeof s);
    if (slot->number > 0 || depth > MAX_NESTING_IN_PLACE)
        return slot->number > 0 ? slot->number : depth;
    slot->number = MAX_NESTING_IN_PLACE + 1;
    int32_t deepest = s->advisory ? nesting_in_place(r, known, s->advisory, depth + 1) : 0;
    for (int32_t i = 0; i < s->all_of.count; i++) {
        int32_t nesting = nesting_in_place(r, known, s->all_of.items[i], depth + 1);
        deepest = MAX(deepest, nesting);
    }
    for (int32_t i = 0; i < s->negations.count; i++) {
        int32_t nesting = nesting_in_place(r, known, s->negations.items[i].operand, depth + 1);
        deepest = MAX(deepest, nesting);
    }
    for (int32_t i = 0; i < s->choices.count; i++) {
        for (int32_t j = 0; j < s->choices.items[i].branches.count; j++) {
            int32_t nesting = nesting_in_place(r, known, s->choices.items[i].branches.items[j], depth + 1);
            deepest = MAX(deepest, nesting);
        }
    }
    slot->number = deepest + 1;
    return slot->number;
}

const schema *schema_read(schema_compiler *c, const json_object *document, error *err)
{
    workspace *w = &c->builder->workspace;
    reader r = {.compiler = c, .workspace = w, .draft = draft_of(document), .err = err};
    r.references = (reference_index){
        .workspace = w, .document = document, .id_keyword = r.draft == DRAFT_4 ? "id" : "$id"};
    const schema *root = entry_of(&r, document)->node;
    for (int32_t i = 0; i < r.entries.count; i++) {
        if (!read_entry(&r, r.entries.items[i])) {
            if (i > 0)
                error_prefix(err, "%.200s", r.entries.items[i]->reference.data);
            return NULL;
        }
    }
    memo nestings = {0};
    for (int32_t i = 0; i < r.entries.count; i++) {
        if (nesting_in_place(&r, &nestings, r.entries.items[i]->node, 0) > MAX_NESTING_IN_PLACE) {
            fail(err,
                 "`$ref` leads back to itself, or through more than %d schemas, without entering a property "
                 "or an item",
                 MAX_NESTING_IN_PLACE);
            return NULL;
        }
    }
    return root;
}
