/* Filters that convert or format one value. */
#include "text/jinja/builtins.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static value or_else(value argument, value fallback)
{
    return argument.kind != VALUE_ABSENT ? argument : fallback;
}

static value default_(run *r, const value *arg)
{
    (void)r;
    bool is_missing = arg[0].kind == VALUE_UNDEFINED || (jinja_is_true(arg[2]) && !jinja_is_true(arg[0]));
    return is_missing ? or_else(arg[1], TEXT("")) : arg[0];
}

static value string(run *r, const value *arg)
{
    return STRING(jinja_str(r, arg[0]));
}

static value absolute(run *r, const value *arg)
{
    return jinja_operate(r, OP_MULTIPLY, arg[0], INT(signbit(jinja_as_real(r, arg[0])) ? -1 : 1));
}

/* A number, or the one that a string spells in decimal. Otherwise absent. */
static value to_number(run *r, value v)
{
    jinja_require_defined(r, v);
    if (v.kind != VALUE_STRING)
        return jinja_is_number(v) ? v : (value){0};
    span text = jinja_copy(r, jinja_trim_end(jinja_trim_start(v.string)));
    jinja_spend_bytes(r, v.string.length);
    if (text.length == 0 || strspn(text.data, "0123456789+-.eE") < text.length)
        return (value){0};
    char *end;
    errno = 0;
    int64_t integer = strtoll(text.data, &end, 10);
    if (*end == '\0' && errno == 0)
        return INT(integer);
    double real = strtod(text.data, &end);
    return *end == '\0' ? jinja_float(r, real) : (value){0};
}

static value to_int(run *r, const value *arg)
{
    value number = to_number(r, arg[0]);
    if (number.kind == VALUE_ABSENT)
        return or_else(arg[1], INT(0));
    if (number.kind == VALUE_FLOAT && fabs(number.real) >= 0x1p63)
        jinja_raise(r, "%g does not fit in 64 bits", number.real);
    return number.kind == VALUE_FLOAT ? INT(number.real) : INT(number.integer);
}

static value to_float(run *r, const value *arg)
{
    value number = to_number(r, arg[0]);
    return number.kind == VALUE_ABSENT ? or_else(arg[1], jinja_float(r, 0))
                                       : jinja_float(r, jinja_as_real(r, number));
}

/* An indent is a string, or a number of spaces. */
static span indentation(run *r, value width)
{
    return width.kind == VALUE_STRING ? width.string : jinja_operate(r, OP_MULTIPLY, TEXT(" "), width).string;
}

static value indent(run *r, const value *arg)
{
    span spaces = indentation(r, or_else(arg[1], INT(4)));
    value whole[] = {jinja_operate(r, OP_ADD, arg[0], TEXT("\n")), BOOL(false)};
    sequence lines = jinja_splitlines(r, whole).sequence;
    size_t mark = r->text.length;
    for (size_t i = 0; i < lines.count; i++) {
        span line = lines.items[i].string;
        jinja_emit_text(r, i > 0 ? "\n" : "");
        if (i == 0 ? jinja_is_true(arg[2]) : line.length > 0 || jinja_is_true(arg[3]))
            jinja_emit(r, spaces);
        jinja_emit(r, line);
    }
    return STRING(jinja_pop_text(r, mark));
}

static value tojson(run *r, const value *arg)
{
    jinja_json_style style = {
        .ensure_ascii = jinja_is_true(arg[1]),
        .indent = jinja_is_given(arg[2]) ? indentation(r, arg[2]) : (span){0},
        .item_separator = span_of(jinja_is_given(arg[2]) ? "," : ", "),
        .key_separator = span_of(": "),
        .sort_keys = jinja_is_true(arg[4]),
    };
    if (jinja_is_given(arg[3])) {
        sequence separators = jinja_items(r, arg[3]);
        if (separators.count != 2)
            jinja_raise(r, "'tojson' needs two separators");
        style.item_separator = jinja_as_string(r, separators.items[0]);
        style.key_separator = jinja_as_string(r, separators.items[1]);
    }
    return STRING(jinja_dumps(r, arg[0], &style));
}

const builtin jinja_scalar_filters[] = {
    {"abs", absolute, 1, {"x"}},
    {"capitalize", jinja_capitalize, 1, {"s"}},
    {"d", default_, 1, {"value", "default_value", "boolean"}},
    {"default", default_, 1, {"value", "default_value", "boolean"}},
    {"float", to_float, 1, {"value", "default"}},
    {"indent", indent, 1, {"s", "width", "first", "blank"}},
    {"int", to_int, 1, {"value", "default"}},
    {"lower", jinja_lower, 1, {"s"}},
    {"replace", jinja_replace, 3, {"s", "old", "new", "count"}},
    {"safe", string, 1, {"value"}}, /* nothing is ever escaped */
    {"string", string, 1, {"value"}},
    {"title", jinja_title_words, 1, {"s"}},
    {"tojson", tojson, 1, {"x", "ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", jinja_strip, 1, {"value", "chars"}},
    {"upper", jinja_upper, 1, {"s"}},
    {0},
};
