/* Values as text: Python's str(), repr() and json.dumps(). */
#include "text/jinja/value.h"

#include "base/common.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { STEPS_A_NUMBER = 32 };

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
        span character = {text.data + start, at - start};
        text_origin origin = jinja_origin(r, character);
        if (c == '\\' || c == *quote)
            jinja_emit_as(r, span_of("\\"), origin);
        if (is_printable(c)) {
            jinja_emit(r, character);
        } else if (c == '\t' || c == '\n' || c == '\r') {
            jinja_emit_as(r, span_of(c == '\t' ? "\\t" : c == '\n' ? "\\n" : "\\r"), origin);
        } else {
            char escape[16];
            snprintf(escape, sizeof escape, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
            jinja_emit_as(r, span_of(escape), origin);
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

static void print_number(run *r, value v)
{
    jinja_spend(r, STEPS_A_NUMBER);
    buffer_truncate(&r->scratch, 0);
    if (v.kind == VALUE_INT)
        buffer_printf(&r->scratch, "%" PRId64, v.integer);
    else if (v.spelling)
        buffer_append_text(&r->scratch, v.spelling);
    else
        json_write_double(&r->scratch, v.real);
    jinja_emit(r, buffer_span(&r->scratch));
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
    case VALUE_FLOAT:
        print_number(r, v);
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

/* ---- json.dumps() ----
 * The structure is written here, and not by json_write(), so that each string keeps its origins. */

static void dump_value(run *r, value v, const jinja_json_style *style, size_t depth);

static void dump_string(run *r, span text, const jinja_json_style *style)
{
    jinja_spend_bytes(r, text.length);
    jinja_emit_text(r, "\"");
    while (text.length > 0) {
        span uniform = {text.data, jinja_uniform_length(r, text)};
        json_object *string = json_object_new_string_len(uniform.data, (int)uniform.length);
        buffer_truncate(&r->scratch, 0);
        json_write(&r->scratch, string, &(json_style){.ensure_ascii = style->ensure_ascii});
        json_object_put(string);
        span without_quotes = {r->scratch.data + 1, r->scratch.length - 2};
        jinja_emit_as(r, without_quotes, jinja_origin(r, uniform));
        text = (span){text.data + uniform.length, text.length - uniform.length};
    }
    jinja_emit_text(r, "\"");
}

static void dump_line_break(run *r, const jinja_json_style *style, size_t depth)
{
    if (!style->indent.data)
        return;
    jinja_emit_text(r, "\n");
    for (size_t i = 0; i < depth; i++)
        jinja_emit(r, style->indent);
}

static void dump_item_start(run *r, const jinja_json_style *style, size_t index, size_t depth)
{
    if (index > 0)
        jinja_emit(r, style->item_separator);
    dump_line_break(r, style, depth);
}

static void dump_list(run *r, sequence list, const jinja_json_style *style, size_t depth)
{
    jinja_emit_text(r, "[");
    for (size_t i = 0; i < list.count; i++) {
        dump_item_start(r, style, i, depth + 1);
        dump_value(r, list.items[i], style, depth + 1);
    }
    if (list.count > 0)
        dump_line_break(r, style, depth);
    jinja_emit_text(r, "]");
}

/* As in Python, a number, a boolean or none becomes the string that spells it. */
static value key_as_string(run *r, value key, const jinja_json_style *style)
{
    if (key.kind == VALUE_STRING)
        return key;
    if (!jinja_is_number(key) && key.kind != VALUE_NONE)
        jinja_raise(r, "a key, %s, cannot be written as JSON", jinja_type_name(key));
    return STRING(jinja_dumps(r, key, style));
}

static int compare_string_keys(const void *first, const void *second)
{
    span a = ((const entry *)first)->key.string, b = ((const entry *)second)->key.string;
    int order = memcmp(a.data, b.data, MIN(a.length, b.length));
    return order != 0 ? order : (a.length > b.length) - (a.length < b.length);
}

static void dump_dict(run *r, const dict *d, const jinja_json_style *style, size_t depth)
{
    entry *entries = jinja_allocate(r, d->count, sizeof *entries);
    for (size_t i = 0; i < d->count; i++)
        entries[i] = (entry){key_as_string(r, d->entries[i].key, style), d->entries[i].value};
    if (style->sort_keys)
        qsort(entries, d->count, sizeof *entries, compare_string_keys);
    jinja_emit_text(r, "{");
    for (size_t i = 0; i < d->count; i++) {
        dump_item_start(r, style, i, depth + 1);
        dump_string(r, entries[i].key.string, style);
        jinja_emit(r, style->key_separator);
        dump_value(r, entries[i].value, style, depth + 1);
    }
    if (d->count > 0)
        dump_line_break(r, style, depth);
    jinja_emit_text(r, "}");
}

static void dump_value(run *r, value v, const jinja_json_style *style, size_t depth)
{
    jinja_enter(r);
    jinja_spend(r, STEPS_A_NUMBER);
    if (v.kind == VALUE_NONE)
        jinja_emit_text(r, "null");
    else if (v.kind == VALUE_BOOL)
        jinja_emit_text(r, v.integer ? "true" : "false");
    else if (jinja_is_number(v))
        print_number(r, v);
    else if (v.kind == VALUE_STRING)
        dump_string(r, v.string, style);
    else if (jinja_is_list(v))
        dump_list(r, v.sequence, style, depth);
    else if (v.kind == VALUE_DICT)
        dump_dict(r, v.dict, style, depth);
    else
        jinja_expected(r, "something that JSON can hold", v);
    jinja_leave(r);
}

span jinja_dumps(run *r, value v, const jinja_json_style *style)
{
    size_t mark = r->text.length;
    dump_value(r, v, style, 0);
    return jinja_pop_text(r, mark);
}
