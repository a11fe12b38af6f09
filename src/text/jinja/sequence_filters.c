/* Filters over the items of a list, a dict or a string. */
#include "text/jinja/builtins.h"

#include <string.h>

/* Cuts the text at the first separator, and returns what came before it. */
static span next_field(span *text, char separator)
{
    const char *end = memchr(text->data, separator, text->length);
    span field = {text->data, end ? (size_t)(end - text->data) : text->length};
    size_t n_used = field.length + (end != NULL);
    *text = (span){text->data + n_used, text->length - n_used};
    return field;
}

static value path_step(span name)
{
    int64_t index = 0;
    for (size_t i = 0; i < name.length; i++) {
        if (name.data[i] < '0' || name.data[i] > '9' || index > INT32_MAX)
            return STRING(name);
        index = index * 10 + (name.data[i] - '0');
    }
    return INT(index);
}

/* Follows an `attribute` argument, such as "function.name" or 0, if there is one. */
static value follow(run *r, value item, value path)
{
    if (path.kind != VALUE_STRING)
        return jinja_is_given(path) ? jinja_item(r, item, path) : item;
    jinja_spend_bytes(r, path.string.length);
    while (path.string.length > 0)
        item = jinja_item(r, item, path_step(next_field(&path.string, '.')));
    return item;
}

static value key_of(run *r, value item, value path, value case_sensitive)
{
    value key = follow(r, item, path);
    return key.kind == VALUE_STRING && !jinja_is_true(case_sensitive) ? jinja_lower(r, &key) : key;
}

static value length(run *r, const value *arg)
{
    return INT(jinja_length(r, arg[0]));
}

static value list(run *r, const value *arg)
{
    return (value){.kind = VALUE_LIST, .sequence = jinja_items(r, arg[0])};
}

static value first(run *r, const value *arg)
{
    return jinja_item(r, list(r, arg), INT(0));
}

static value last(run *r, const value *arg)
{
    return jinja_item(r, list(r, arg), INT(-1));
}

static value reverse(run *r, const value *arg)
{
    if (arg[0].kind == VALUE_STRING)
        return jinja_slice(r, arg[0], NONE, NONE, INT(-1));
    value backwards = jinja_slice(r, list(r, arg), NONE, NONE, INT(-1));
    backwards.kind = arg[0].kind == VALUE_GENERATOR ? VALUE_LIST : VALUE_GENERATOR;
    return backwards;
}

static value items(run *r, const value *arg)
{
    sequence pairs = arg[0].kind == VALUE_UNDEFINED ? (sequence){0} : jinja_dict_items(r, arg).sequence;
    return (value){.kind = VALUE_GENERATOR, .sequence = pairs};
}

static value join(run *r, const value *arg)
{
    sequence all = jinja_items(r, arg[0]);
    span separator = jinja_str(r, arg[1]);
    size_t mark = r->text.length;
    for (size_t i = 0; i < all.count; i++) {
        jinja_emit(r, i > 0 ? separator : span_of(""));
        jinja_print(r, follow(r, all.items[i], arg[2]));
    }
    return STRING(jinja_pop_text(r, mark));
}

static value sum(run *r, const value *arg)
{
    sequence all = jinja_items(r, arg[0]);
    value total = jinja_is_given(arg[2]) ? arg[2] : INT(0);
    for (size_t i = 0; i < all.count; i++)
        total = jinja_operate(r, OP_ADD, total, follow(r, all.items[i], arg[1]));
    return total;
}

static value extreme(run *r, const value *arg, binary_op beats)
{
    sequence all = jinja_items(r, arg[0]);
    entry best = {.value = UNDEFINED(span_of("an empty list's extreme"))};
    for (size_t i = 0; i < all.count; i++) {
        value key = key_of(r, all.items[i], arg[2], arg[1]);
        if (i == 0 || jinja_operate(r, beats, key, best.key).integer)
            best = (entry){key, all.items[i]};
    }
    return best.value;
}

static value minimum(run *r, const value *arg)
{
    return extreme(r, arg, OP_LESS);
}

static value maximum(run *r, const value *arg)
{
    return extreme(r, arg, OP_GREATER);
}

static value unique(run *r, const value *arg)
{
    sequence all = jinja_items(r, arg[0]);
    dict seen = {0};
    list_builder kept = {0};
    for (size_t i = 0; i < all.count; i++) {
        jinja_dict_set(r, &seen, key_of(r, all.items[i], arg[2], arg[1]), NONE);
        if (seen.count > kept.count)
            jinja_push(r, &kept, all.items[i]);
    }
    return jinja_finish_list(kept, VALUE_GENERATOR);
}

/* Not qsort(): Python's sort is stable, and a comparison may raise. */
static void merge_sort(run *r, entry *entries, entry *spare, size_t count, binary_op precedes)
{
    if (count < 2)
        return;
    size_t half = count / 2, left = 0, right = half;
    merge_sort(r, entries, spare, half, precedes);
    merge_sort(r, entries + half, spare, count - half, precedes);
    jinja_spend(r, count);
    for (size_t i = 0; i < count; i++) {
        bool takes_right =
            left == half ||
            (right < count && jinja_operate(r, precedes, entries[right].key, entries[left].key).integer);
        spare[i] = entries[takes_right ? right++ : left++];
    }
    memcpy(entries, spare, count * sizeof *entries);
}

/* A list with one key for each path in, say, "age,name". */
static value sort_key(run *r, value item, value paths, value case_sensitive)
{
    list_builder keys = {0};
    do {
        value path = paths.kind == VALUE_STRING ? STRING(next_field(&paths.string, ',')) : paths;
        jinja_push(r, &keys, key_of(r, item, path, case_sensitive));
    } while (paths.kind == VALUE_STRING && paths.string.length > 0);
    return jinja_finish_list(keys, VALUE_LIST);
}

static value sort(run *r, const value *arg)
{
    sequence all = jinja_items(r, arg[0]);
    entry *entries = jinja_allocate(r, 2 * all.count, sizeof *entries);
    for (size_t i = 0; i < all.count; i++)
        entries[i] = (entry){sort_key(r, all.items[i], arg[3], arg[2]), all.items[i]};
    merge_sort(r, entries, entries + all.count, all.count, jinja_is_true(arg[1]) ? OP_GREATER : OP_LESS);
    list_builder sorted = {0};
    for (size_t i = 0; i < all.count; i++)
        jinja_push(r, &sorted, entries[i].value);
    return jinja_finish_list(sorted, VALUE_LIST);
}

static value dictsort(run *r, const value *arg)
{
    bool by_value = jinja_equal(r, arg[2], TEXT("value"));
    if (jinja_is_given(arg[2]) && !by_value && !jinja_equal(r, arg[2], TEXT("key")))
        jinja_raise(r, "'dictsort' sorts by 'key' or 'value'");
    return sort(r, (value[]){jinja_dict_items(r, arg), arg[3], arg[1], INT(by_value)});
}

/* Calls the filter or test that rest[0] names on an item, with the remaining arguments. */
static value call_on(run *r, const builtin *b, value item, sequence rest, const dict *named)
{
    arguments given;
    given.count = 0;
    jinja_add_argument(r, &given, NULL, item);
    for (size_t i = 1; i < rest.count; i++)
        jinja_add_argument(r, &given, NULL, rest.items[i]);
    for (size_t i = 0; named && i < named->count; i++)
        jinja_add_argument(r, &given, named->entries[i].key.string.data, named->entries[i].value);
    return jinja_call_builtin(r, b, &given);
}

/* These filters take anything false, none included, as empty. */
static sequence items_if_any(run *r, value v)
{
    return jinja_is_true(v) ? jinja_items(r, v) : (sequence){0};
}

static value map(run *r, const value *arg)
{
    sequence all = items_if_any(r, arg[0]), rest = arg[1].sequence;
    const value *path = jinja_dict_find(r, arg[2].dict, TEXT("attribute"));
    const value *fallback = jinja_dict_find(r, arg[2].dict, TEXT("default"));
    if (rest.count == 0 && !path)
        jinja_raise(r, "'map' needs a filter or an attribute");
    const builtin *filter = rest.count > 0 ? jinja_find_filter(r, jinja_as_string(r, rest.items[0])) : NULL;
    list_builder results = {0};
    for (size_t i = 0; i < all.count; i++) {
        value v = rest.count > 0 ? call_on(r, filter, all.items[i], rest, arg[2].dict)
                                 : follow(r, all.items[i], *path);
        jinja_push(r, &results,
                   v.kind == VALUE_UNDEFINED && fallback && jinja_is_given(*fallback) ? *fallback : v);
    }
    return jinja_finish_list(results, VALUE_GENERATOR);
}

static value keep(run *r, value v, value path, sequence rest, bool wanted)
{
    sequence all = items_if_any(r, v);
    const builtin *test = rest.count > 0 ? jinja_find_test(r, jinja_as_string(r, rest.items[0])) : NULL;
    list_builder kept = {0};
    for (size_t i = 0; i < all.count; i++) {
        value subject = follow(r, all.items[i], path);
        if (jinja_is_true(test ? call_on(r, test, subject, rest, NULL) : subject) == wanted)
            jinja_push(r, &kept, all.items[i]);
    }
    return jinja_finish_list(kept, VALUE_GENERATOR);
}

static value select_(run *r, const value *arg)
{
    return keep(r, arg[0], NONE, arg[1].sequence, true);
}

static value reject(run *r, const value *arg)
{
    return keep(r, arg[0], NONE, arg[1].sequence, false);
}

static value selectattr(run *r, const value *arg)
{
    return keep(r, arg[0], arg[1], arg[2].sequence, true);
}

static value rejectattr(run *r, const value *arg)
{
    return keep(r, arg[0], arg[1], arg[2].sequence, false);
}

const builtin jinja_sequence_filters[] = {
    {"count", length, 1, {"value"}},
    {"dictsort", dictsort, 1, {"value", "case_sensitive", "by", "reverse"}},
    {"first", first, 1, {"value"}},
    {"items", items, 1, {"value"}},
    {"join", join, 1, {"value", "d", "attribute"}},
    {"last", last, 1, {"value"}},
    {"length", length, 1, {"value"}},
    {"list", list, 1, {"value"}},
    {"map", map, 1, {"value", "*", "**"}},
    {"max", maximum, 1, {"value", "case_sensitive", "attribute"}},
    {"min", minimum, 1, {"value", "case_sensitive", "attribute"}},
    {"reject", reject, 1, {"value", "*"}},
    {"rejectattr", rejectattr, 2, {"value", "attribute", "*"}},
    {"reverse", reverse, 1, {"value"}},
    {"select", select_, 1, {"value", "*"}},
    {"selectattr", selectattr, 2, {"value", "attribute", "*"}},
    {"sort", sort, 1, {"value", "reverse", "case_sensitive", "attribute"}},
    {"sum", sum, 1, {"value", "attribute", "start"}},
    {"unique", unique, 1, {"value", "case_sensitive", "attribute"}},
    {0},
};
