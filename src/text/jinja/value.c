/* Making, converting and comparing values. */
#include "text/jinja/value.h"

#include "base/common.h"
#include "base/utf8.h"

#include <math.h>
#include <string.h>

value jinja_float(run *r, double number)
{
    if (!isfinite(number))
        jinja_raise(r, "the result is not a finite number");
    return (value){.kind = VALUE_FLOAT, .real = number};
}

value jinja_pair(run *r, value first, value second)
{
    value *items = jinja_allocate(r, 2, sizeof *items);
    items[0] = first;
    items[1] = second;
    return (value){.kind = VALUE_TUPLE, .sequence = {items, 2}};
}

void jinja_push(run *r, list_builder *list, value item)
{
    list->items = jinja_grow(r, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

value jinja_finish_list(list_builder list, value_kind kind)
{
    return (value){.kind = kind, .sequence = {list.items, list.count}};
}

value jinja_new_dict(run *r, value_kind kind)
{
    return (value){.kind = kind, .dict = jinja_allocate(r, 1, sizeof(dict))};
}

value *jinja_dict_find(run *r, const dict *d, value key)
{
    jinja_spend(r, d->count / 4);
    for (size_t i = 0; i < d->count; i++) {
        const value *other = &d->entries[i].key;
        /* This is also how variables are looked up, and comparing lengths first skips most names. */
        if (key.kind == VALUE_STRING && other->kind == VALUE_STRING &&
            key.string.length != other->string.length)
            continue;
        if (jinja_equal(r, key, *other))
            return &d->entries[i].value;
    }
    return NULL;
}

static void append_entry(run *r, dict *d, value key, value item)
{
    d->entries = jinja_grow(r, d->entries, d->count, &d->capacity, sizeof *d->entries);
    d->entries[d->count++] = (entry){key, item};
}

void jinja_dict_set(run *r, dict *d, value key, value item)
{
    value *existing = jinja_dict_find(r, d, key);
    if (existing)
        *existing = item;
    else
        append_entry(r, d, key, item);
}

static value string_from_json(run *r, span text, text_origin origin)
{
    if (!utf8_is_valid(text))
        jinja_raise(r, "a variable holds text that is not UTF-8");
    return STRING(origin == ORIGIN_TEMPLATE ? text : jinja_copy_as(r, text, origin));
}

static value list_from_json(run *r, const json_object *array, text_origin origin,
                            const jinja_classifier *classifier)
{
    size_t count = json_object_array_length(array);
    value *items = jinja_allocate(r, count, sizeof *items);
    for (size_t i = 0; i < count; i++)
        items[i] = jinja_from_json(r, json_object_array_get_idx(array, i), origin, classifier);
    return (value){.kind = VALUE_LIST, .sequence = {items, count}};
}

static value dict_from_json(run *r, const json_object *object, text_origin origin,
                            const jinja_classifier *classifier)
{
    value result = jinja_new_dict(r, VALUE_DICT);
    for (const struct lh_entry *field = json_object_get_object(object)->head; field; field = field->next) {
        text_origin own =
            classifier ? classifier->classify(classifier->user, object, field->k, origin) : origin;
        value key = string_from_json(r, span_of(field->k), origin);
        append_entry(r, result.dict, key, jinja_from_json(r, field->v, own, classifier));
    }
    return result;
}

value jinja_from_json(run *r, const json_object *json, text_origin origin, const jinja_classifier *classifier)
{
    value result = NONE;
    jinja_enter(r);
    switch (json_object_get_type(json)) {
    case json_type_null:
        break;
    case json_type_boolean:
        result = BOOL(json_object_get_boolean(json));
        break;
    case json_type_int:
        result = INT(json_object_get_int64(json));
        break;
    case json_type_double:
        result = jinja_float(r, json_object_get_double(json));
        result.spelling = json_object_get_userdata((json_object *)json);
        break;
    case json_type_string:
        result = string_from_json(r, json_span(json), origin);
        break;
    case json_type_array:
        result = list_from_json(r, json, origin, classifier);
        break;
    case json_type_object:
        result = dict_from_json(r, json, origin, classifier);
        break;
    }
    jinja_leave(r);
    return result;
}

const char *jinja_type_name(value v)
{
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",        [VALUE_UNDEFINED] = "undefined", [VALUE_NONE] = "none",
        [VALUE_BOOL] = "a boolean",        [VALUE_INT] = "an integer",      [VALUE_FLOAT] = "a float",
        [VALUE_STRING] = "a string",       [VALUE_LIST] = "a list",         [VALUE_TUPLE] = "a tuple",
        [VALUE_GENERATOR] = "a generator", [VALUE_DICT] = "a dict",         [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",           [VALUE_MACRO] = "a macro",       [VALUE_FUNCTION] = "a function",
    };
    return names[v.kind];
}

bool jinja_is_given(value argument)
{
    return argument.kind != VALUE_ABSENT && argument.kind != VALUE_NONE;
}

bool jinja_is_number(value v)
{
    return v.kind == VALUE_BOOL || v.kind == VALUE_INT || v.kind == VALUE_FLOAT;
}

bool jinja_is_list(value v)
{
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

bool jinja_is_iterable(value v)
{
    return jinja_is_list(v) || v.kind == VALUE_GENERATOR || v.kind == VALUE_STRING || v.kind == VALUE_DICT ||
           v.kind == VALUE_UNDEFINED;
}

bool jinja_is_true(value v)
{
    switch (v.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        return false;
    case VALUE_BOOL:
    case VALUE_INT:
        return v.integer != 0;
    case VALUE_FLOAT:
        return v.real != 0;
    case VALUE_STRING:
        return v.string.length > 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
        return v.sequence.count > 0;
    case VALUE_DICT:
        return v.dict->count > 0;
    default:
        return true;
    }
}

/* The index of the first difference, or the shorter length. */
static size_t common_prefix(run *r, sequence a, sequence b)
{
    size_t i = 0;
    jinja_enter(r);
    while (i < MIN(a.count, b.count) && jinja_equal(r, a.items[i], b.items[i]))
        i++;
    jinja_leave(r);
    return i;
}

static bool dicts_equal(run *r, const dict *a, const dict *b)
{
    bool equal = a->count == b->count;
    jinja_enter(r);
    for (size_t i = 0; equal && i < a->count; i++) {
        const value *other = jinja_dict_find(r, b, a->entries[i].key);
        equal = other && jinja_equal(r, a->entries[i].value, *other);
    }
    jinja_leave(r);
    return equal;
}

bool jinja_equal(run *r, value a, value b)
{
    jinja_spend(r, 1);
    if (a.kind != b.kind && !(jinja_is_number(a) && jinja_is_number(b)))
        return false;
    switch (a.kind) {
    case VALUE_BOOL:
    case VALUE_INT:
    case VALUE_FLOAT:
        return jinja_compare(r, a, b) == 0;
    case VALUE_STRING:
        return a.string.length == b.string.length && jinja_compare(r, a, b) == 0;
    case VALUE_LIST:
    case VALUE_TUPLE:
        return a.sequence.count == b.sequence.count &&
               common_prefix(r, a.sequence, b.sequence) == a.sequence.count;
    case VALUE_GENERATOR:
        return a.sequence.items == b.sequence.items;
    case VALUE_DICT:
        return a.dict == b.dict || dicts_equal(r, a.dict, b.dict);
    case VALUE_NAMESPACE:
        return a.dict == b.dict;
    case VALUE_LOOP:
        return a.loop == b.loop;
    case VALUE_MACRO:
        return a.definition == b.definition;
    case VALUE_FUNCTION:
        return a.function == b.function && a.self == b.self;
    default:
        return true;
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int jinja_compare(run *r, value a, value b)
{
    if (jinja_is_number(a) && jinja_is_number(b)) {
        if (a.kind != VALUE_FLOAT && b.kind != VALUE_FLOAT)
            return ORDER(a.integer, b.integer);
        return ORDER(jinja_as_real(r, a), jinja_as_real(r, b));
    }
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        size_t n_shared = MIN(a.string.length, b.string.length);
        jinja_spend(r, n_shared / 64);
        int order = memcmp(a.string.data, b.string.data, n_shared);
        return order != 0 ? order : ORDER(a.string.length, b.string.length);
    }
    if (jinja_is_list(a) && a.kind == b.kind) {
        size_t i = common_prefix(r, a.sequence, b.sequence);
        if (i == MIN(a.sequence.count, b.sequence.count))
            return ORDER(a.sequence.count, b.sequence.count);
        return jinja_compare(r, a.sequence.items[i], b.sequence.items[i]);
    }
    jinja_require_defined(r, a);
    jinja_require_defined(r, b);
    jinja_raise(r, "cannot order %s and %s", jinja_type_name(a), jinja_type_name(b));
}

void jinja_require_defined(run *r, value v)
{
    if (v.kind == VALUE_UNDEFINED)
        jinja_raise(r, "'%.*s' is undefined", (int)v.missing_name.length, v.missing_name.data);
}

void jinja_expected(run *r, const char *what, value found)
{
    jinja_require_defined(r, found);
    jinja_raise(r, "expected %s, not %s", what, jinja_type_name(found));
}

int64_t jinja_as_int(run *r, value v)
{
    if (v.kind != VALUE_INT && v.kind != VALUE_BOOL)
        jinja_expected(r, "an integer", v);
    return v.integer;
}

double jinja_as_real(run *r, value v)
{
    if (!jinja_is_number(v))
        jinja_expected(r, "a number", v);
    return v.kind == VALUE_FLOAT ? v.real : (double)v.integer;
}

span jinja_as_string(run *r, value v)
{
    if (v.kind != VALUE_STRING)
        jinja_expected(r, "a string", v);
    return v.string;
}

const dict *jinja_as_dict(run *r, value v)
{
    if (v.kind != VALUE_DICT)
        jinja_expected(r, "a dict", v);
    return v.dict;
}

sequence jinja_items(run *r, value v)
{
    if (!jinja_is_iterable(v))
        jinja_expected(r, "something iterable", v);
    if (jinja_is_list(v) || v.kind == VALUE_GENERATOR) {
        jinja_spend(r, v.sequence.count / 4);
        return v.sequence;
    }
    size_t count = jinja_length(r, v), at = 0;
    value *items = jinja_allocate(r, count, sizeof *items);
    for (size_t i = 0; i < count; i++) {
        if (v.kind == VALUE_DICT) {
            items[i] = v.dict->entries[i].key;
        } else {
            size_t start = at;
            utf8_next(v.string, &at);
            items[i] = STRING(((span){v.string.data + start, at - start}));
        }
    }
    return (sequence){items, count};
}

size_t jinja_length(run *r, value v)
{
    switch (v.kind) {
    case VALUE_UNDEFINED:
        return 0;
    case VALUE_STRING:
        jinja_spend_bytes(r, v.string.length);
        return utf8_count(v.string);
    case VALUE_LIST:
    case VALUE_TUPLE:
        return v.sequence.count;
    case VALUE_DICT:
        return v.dict->count;
    default:
        jinja_expected(r, "something with a length", v);
    }
}
