/* Attributes, items, slices and membership. As in Jinja, a.b tries Python's attribute and then the item,
 * and a['b'] the reverse: so `schema.items` is the method, even when the dict has that key. */
#include "base/common.h"
#include "base/utf8.h"
#include "text/jinja/builtins.h"

static value loop_attribute(const loop *l, span name)
{
    size_t i = l->index, count = l->over.count;
    const struct {
        const char *name;
        value value;
    } attributes[] = {
        {"index0", INT(i)},
        {"index", INT(i + 1)},
        {"first", BOOL(i == 0)},
        {"last", BOOL(i + 1 == count)},
        {"length", INT(count)},
        {"revindex", INT(count - i)},
        {"revindex0", INT(count - i - 1)},
        {"previtem", i > 0 ? l->over.items[i - 1] : UNDEFINED(name)},
        {"nextitem", i + 1 < count ? l->over.items[i + 1] : UNDEFINED(name)},
        {"depth", INT(1)},
        {"depth0", INT(0)},
    };
    for (size_t a = 0; a < COUNT_OF(attributes); a++)
        if (span_equal(name, span_of(attributes[a].name)))
            return attributes[a].value;
    return UNDEFINED(name);
}

value jinja_attribute(run *r, value v, span name)
{
    jinja_require_defined(r, v);
    const builtin *method = jinja_find_method(v.kind, name);
    if (method) {
        value *self = jinja_allocate(r, 1, sizeof *self);
        *self = v;
        return (value){.kind = VALUE_FUNCTION, .function = method, .self = self};
    }
    if (v.kind == VALUE_LOOP)
        return loop_attribute(v.loop, name);
    bool has_entries = v.kind == VALUE_DICT || v.kind == VALUE_NAMESPACE;
    const value *found = has_entries ? jinja_dict_find(r, v.dict, STRING(name)) : NULL;
    return found ? *found : UNDEFINED(name);
}

/* The offset of the character at an index, or the text's length if there is none. */
static size_t offset_of(run *r, span text, int64_t index)
{
    size_t at = 0;
    for (int64_t i = 0; i < index && at < text.length; i++)
        utf8_next(text, &at);
    jinja_spend_bytes(r, at);
    return at;
}

static value item_at(run *r, value v, int64_t index)
{
    int64_t from_start = index < 0 ? index + (int64_t)jinja_length(r, v) : index;
    if (from_start >= 0 && v.kind == VALUE_STRING) {
        size_t start = offset_of(r, v.string, from_start);
        span rest = {v.string.data + start, v.string.length - start};
        if (rest.length > 0)
            return STRING(((span){rest.data, offset_of(r, rest, 1)}));
    } else if (from_start >= 0 && (size_t)from_start < v.sequence.count) {
        return v.sequence.items[from_start];
    }
    return UNDEFINED(jinja_str(r, INT(index)));
}

value jinja_item(run *r, value v, value key)
{
    jinja_require_defined(r, v);
    const value *found = v.kind == VALUE_DICT ? jinja_dict_find(r, v.dict, key) : NULL;
    if (found)
        return *found;
    if (key.kind == VALUE_STRING)
        return jinja_attribute(r, v, key.string);
    if ((key.kind == VALUE_INT || key.kind == VALUE_BOOL) && (jinja_is_list(v) || v.kind == VALUE_STRING))
        return item_at(r, v, key.integer);
    return UNDEFINED(jinja_str(r, key));
}

static int64_t slice_bound(run *r, value bound, int64_t fallback, int64_t length, int64_t step)
{
    if (!jinja_is_given(bound))
        return fallback;
    int64_t index = jinja_as_int(r, bound), shift = step < 0 ? -1 : 0;
    return index < 0 ? MAX(index + length, shift) : MIN(index, length + shift);
}

value jinja_slice(run *r, value v, value start, value stop, value step)
{
    if (!jinja_is_list(v) && v.kind != VALUE_STRING)
        jinja_expected(r, "a list or a string to slice", v);
    int64_t length = (int64_t)jinja_length(r, v), stride = jinja_is_given(step) ? jinja_as_int(r, step) : 1;
    if (stride == 0)
        jinja_raise(r, "a slice's step cannot be zero");
    stride = stride > 0 ? MIN(stride, length + 1) : MAX(stride, -length - 1);
    int64_t first = slice_bound(r, start, stride > 0 ? 0 : length - 1, length, stride);
    int64_t end = slice_bound(r, stop, stride > 0 ? length : -1, length, stride);

    if (v.kind == VALUE_STRING && stride == 1) {
        size_t from = offset_of(r, v.string, first), to = offset_of(r, v.string, MAX(first, end));
        return STRING(((span){v.string.data + from, to - from}));
    }
    sequence all = jinja_items(r, v);
    list_builder chosen = {0};
    size_t mark = r->text.length;
    for (int64_t i = first; stride > 0 ? i < end : i > end; i += stride) {
        if (v.kind == VALUE_STRING)
            jinja_emit(r, all.items[i].string);
        else
            jinja_push(r, &chosen, all.items[i]);
    }
    return v.kind == VALUE_STRING ? STRING(jinja_pop_text(r, mark)) : jinja_finish_list(chosen, v.kind);
}

bool jinja_contains(run *r, value container, value item)
{
    if (container.kind == VALUE_STRING)
        return jinja_search(r, container.string, jinja_as_string(r, item), 0) != NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return jinja_dict_find(r, container.dict, item) != NULL;
    sequence all = jinja_items(r, container);
    for (size_t i = 0; i < all.count; i++)
        if (jinja_equal(r, all.items[i], item))
            return true;
    return false;
}
