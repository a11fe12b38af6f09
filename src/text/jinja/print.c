/* Values as text: Python's str(), repr() and json.dumps(). */
#include "text/jinja/value.h"

#include "base/utf8.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

enum { STEPS_A_NUMBER = 32, JSON_VALUE_BYTES = 96 };

static bool is_printable(int32_t character)
{
    const char *category = utf8proc_category_string(character);
    return character == ' ' || (category[0] != 'C' && category[0] != 'Z');
}

static void print_quoted(run *r, span text)
{
    bool prefers_double = memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length);
    const char *quote = prefers_double ? "\"" : "'";
    jinja_emit_text(r, quote);
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        int32_t c = utf8_next(text, &at);
        if (c == '\\' || c == *quote)
            jinja_emit_text(r, "\\");
        if (is_printable(c)) {
            jinja_emit(r, (span){text.data + start, at - start});
        } else if (c == '\t' || c == '\n' || c == '\r') {
            jinja_emit_text(r, c == '\t' ? "\\t" : c == '\n' ? "\\n" : "\\r");
        } else {
            jinja_emit_text(r, "\\");
            buffer_printf(&r->text, c < 0x100 ? "x%02x" : c < 0x10000 ? "u%04x" : "U%08x", c);
        }
    }
    jinja_emit_text(r, quote);
}

static void print_repr(run *r, value v)
{
    jinja_enter(r);
    if (v.kind == VALUE_STRING)
        print_quoted(r, v.string);
    else if (v.kind == VALUE_UNDEFINED)
        jinja_emit_text(r, "Undefined");
    else
        jinja_print(r, v);
    jinja_leave(r);
}

static void print_items(run *r, const char *open, sequence list, const char *close)
{
    jinja_emit_text(r, open);
    for (size_t i = 0; i < list.count; i++) {
        jinja_emit_text(r, i > 0 ? ", " : "");
        print_repr(r, list.items[i]);
    }
    jinja_emit_text(r, close);
}

static void print_entries(run *r, const char *open, const dict *d, const char *close)
{
    jinja_emit_text(r, open);
    for (size_t i = 0; i < d->count; i++) {
        jinja_emit_text(r, i > 0 ? ", " : "");
        print_repr(r, d->entries[i].key);
        jinja_emit_text(r, ": ");
        print_repr(r, d->entries[i].value);
    }
    jinja_emit_text(r, close);
}

void jinja_print(run *r, value v)
{
    switch (v.kind) {
    case VALUE_ABSENT:
    case VALUE_UNDEFINED:
        break;
    case VALUE_NONE:
        jinja_emit_text(r, "None");
        break;
    case VALUE_BOOL:
        jinja_emit_text(r, v.integer ? "True" : "False");
        break;
    case VALUE_INT:
        jinja_spend(r, STEPS_A_NUMBER);
        buffer_printf(&r->text, "%" PRId64, v.integer);
        break;
    case VALUE_FLOAT:
        jinja_spend(r, STEPS_A_NUMBER);
        if (v.spelling)
            jinja_emit_text(r, v.spelling);
        else
            json_write_double(&r->text, v.real);
        break;
    case VALUE_STRING:
        jinja_emit(r, v.string);
        break;
    case VALUE_LIST:
        print_items(r, "[", v.sequence, "]");
        break;
    case VALUE_TUPLE:
        print_items(r, "(", v.sequence, v.sequence.count == 1 ? ",)" : ")");
        break;
    case VALUE_DICT:
        print_entries(r, "{", v.dict, "}");
        break;
    case VALUE_NAMESPACE:
        print_entries(r, "<Namespace {", v.dict, "}>");
        break;
    default: /* Python prints an address, which no prompt can mean to hold */
        jinja_raise(r, "cannot print %s", jinja_type_name(v));
    }
}

span jinja_str(run *r, value v)
{
    if (v.kind == VALUE_STRING)
        return v.string;
    size_t mark = r->text.length;
    jinja_print(r, v);
    return jinja_pop_text(r, mark);
}

/* Nothing may raise while a json-c tree exists, so this finds every fault and counts the cost first.
 * `line_bytes` is what the style puts around a value at this depth. */
static void check_json(run *r, value v, size_t line_bytes, size_t indent_bytes)
{
    jinja_enter(r);
    jinja_count_memory(r, JSON_VALUE_BYTES + line_bytes + (v.kind == VALUE_STRING ? v.string.length : 0));
    if (jinja_is_list(v)) {
        for (size_t i = 0; i < v.sequence.count; i++)
            check_json(r, v.sequence.items[i], line_bytes + indent_bytes, indent_bytes);
    } else if (v.kind == VALUE_DICT) {
        for (size_t i = 0; i < v.dict->count; i++) {
            const entry *e = &v.dict->entries[i];
            if (e->key.kind == VALUE_STRING ? memchr(e->key.string.data, 0, e->key.string.length) != NULL
                                            : !jinja_is_number(e->key) && e->key.kind != VALUE_NONE)
                jinja_raise(r, "a key, %s, cannot be written as JSON", jinja_type_name(e->key));
            check_json(r, e->key, 0, 0);
            check_json(r, e->value, line_bytes + indent_bytes, indent_bytes);
        }
    } else if (v.kind != VALUE_NONE && v.kind != VALUE_STRING && !jinja_is_number(v)) {
        jinja_expected(r, "something that JSON can hold", v);
    }
    jinja_leave(r);
}

static json_object *to_json(value v);

static json_object *dict_to_json(const dict *d)
{
    json_object *object = json_object_new_object();
    buffer key = {0};
    for (size_t i = 0; i < d->count; i++) {
        const entry *e = &d->entries[i];
        buffer_truncate(&key, 0);
        if (e->key.kind == VALUE_STRING) {
            buffer_append(&key, e->key.string.data, e->key.string.length);
        } else {
            json_object *scalar = to_json(e->key);
            json_write(&key, scalar, NULL);
            json_object_put(scalar);
        }
        json_object_object_add(object, key.data, to_json(e->value));
    }
    buffer_free(&key);
    return object;
}

static json_object *to_json(value v)
{
    switch (v.kind) {
    case VALUE_BOOL:
        return json_object_new_boolean(v.integer != 0);
    case VALUE_INT:
        return json_object_new_int64(v.integer);
    case VALUE_FLOAT:
        return v.spelling ? json_object_new_double_s(v.real, v.spelling) : json_object_new_double(v.real);
    case VALUE_STRING:
        return json_object_new_string_len(v.string.data, (int)v.string.length);
    case VALUE_DICT:
        return dict_to_json(v.dict);
    case VALUE_LIST:
    case VALUE_TUPLE: {
        json_object *array = json_object_new_array_ext((int)v.sequence.count + 1);
        for (size_t i = 0; i < v.sequence.count; i++)
            json_object_array_add(array, to_json(v.sequence.items[i]));
        return array;
    }
    default:
        return NULL;
    }
}

span jinja_dumps(run *r, value v, const json_style *style)
{
    check_json(r, v, strlen(style->item_separator) + strlen(style->key_separator),
               style->indent ? strlen(style->indent) : 0);
    size_t mark = r->text.length;
    json_object *tree = to_json(v);
    json_write(&r->text, tree, style);
    json_object_put(tree);
    return jinja_pop_text(r, mark);
}
