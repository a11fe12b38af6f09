/* Binary operators, with Python's meaning. Integers have 64 bits, and overflow is an error. */
#include "text/jinja/value.h"

#include <math.h>

const char *jinja_symbol(binary_op op)
{
    static const char *const symbols[] = {
        [OP_ADD] = "+",           [OP_SUBTRACT] = "-",       [OP_MULTIPLY] = "*", [OP_DIVIDE] = "/",
        [OP_FLOOR_DIVIDE] = "//", [OP_MODULO] = "%",         [OP_POWER] = "**",   [OP_CONCAT] = "~",
        [OP_EQUAL] = "==",        [OP_NOT_EQUAL] = "!=",     [OP_LESS] = "<",     [OP_LESS_EQUAL] = "<=",
        [OP_GREATER] = ">",       [OP_GREATER_EQUAL] = ">=", [OP_IN] = "in",      [OP_NOT_IN] = "not in",
    };
    return symbols[op];
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result)
{
    for (*result = 1; exponent > 0; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Division rounds down, and a remainder has the divisor's sign. */
static bool division_overflows(binary_op op, int64_t a, int64_t b, int64_t *result)
{
    if (b == -1)
        return __builtin_mul_overflow(a, op == OP_MODULO ? 0 : -1, result);
    bool was_rounded_up = a % b != 0 && (a < 0) != (b < 0);
    *result = op == OP_MODULO ? a % b + (was_rounded_up ? b : 0) : a / b - was_rounded_up;
    return false;
}

static value integer_arithmetic(run *r, binary_op op, int64_t a, int64_t b)
{
    int64_t result;
    bool overflows = op == OP_ADD        ? __builtin_add_overflow(a, b, &result)
                     : op == OP_SUBTRACT ? __builtin_sub_overflow(a, b, &result)
                     : op == OP_MULTIPLY ? __builtin_mul_overflow(a, b, &result)
                     : op == OP_POWER    ? power_overflows(a, b, &result)
                                         : division_overflows(op, a, b, &result);
    if (overflows)
        jinja_raise(r, "the result of '%s' does not fit in 64 bits", jinja_symbol(op));
    return INT(result);
}

static double floored_remainder(double a, double b)
{
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double real_arithmetic(binary_op op, double a, double b)
{
    switch (op) {
    case OP_ADD:
        return a + b;
    case OP_SUBTRACT:
        return a - b;
    case OP_MULTIPLY:
        return a * b;
    case OP_DIVIDE:
        return a / b;
    case OP_FLOOR_DIVIDE:
        return copysign(round((a - floored_remainder(a, b)) / b), a / b);
    case OP_MODULO:
        return floored_remainder(a, b);
    default:
        return pow(a, b);
    }
}

static value arithmetic(run *r, binary_op op, value a, value b)
{
    if ((op == OP_DIVIDE || op == OP_FLOOR_DIVIDE || op == OP_MODULO) && !jinja_is_true(b))
        jinja_raise(r, "division by zero");
    if (a.kind == VALUE_FLOAT || b.kind == VALUE_FLOAT || op == OP_DIVIDE ||
        (op == OP_POWER && b.integer < 0))
        return jinja_float(r, real_arithmetic(op, jinja_as_real(r, a), jinja_as_real(r, b)));
    return integer_arithmetic(r, op, a.integer, b.integer);
}

static value concatenate(run *r, value a, value b)
{
    size_t mark = r->text.length;
    jinja_print(r, a);
    jinja_print(r, b);
    return STRING(jinja_pop_text(r, mark));
}

static void push_all(run *r, list_builder *list, sequence more)
{
    for (size_t i = 0; i < more.count; i++)
        jinja_push(r, list, more.items[i]);
}

static value repeat(run *r, value v, int64_t count)
{
    list_builder list = {0};
    size_t mark = r->text.length;
    for (int64_t i = 0; i < count && jinja_is_true(v); i++) {
        if (v.kind == VALUE_STRING)
            jinja_emit(r, v.string);
        else
            push_all(r, &list, v.sequence);
    }
    return v.kind == VALUE_STRING ? STRING(jinja_pop_text(r, mark)) : jinja_finish_list(list, v.kind);
}

static bool can_repeat(value v, value count)
{
    return (v.kind == VALUE_STRING || jinja_is_list(v)) &&
           (count.kind == VALUE_INT || count.kind == VALUE_BOOL);
}

static value calculate(run *r, binary_op op, value a, value b)
{
    if (jinja_is_number(a) && jinja_is_number(b))
        return arithmetic(r, op, a, b);
    if (op == OP_ADD && a.kind == b.kind && a.kind == VALUE_STRING)
        return concatenate(r, a, b);
    if (op == OP_ADD && a.kind == b.kind && jinja_is_list(a)) {
        list_builder list = {0};
        push_all(r, &list, a.sequence);
        push_all(r, &list, b.sequence);
        return jinja_finish_list(list, a.kind);
    }
    if (op == OP_MULTIPLY && can_repeat(a, b))
        return repeat(r, a, b.integer);
    if (op == OP_MULTIPLY && can_repeat(b, a))
        return repeat(r, b, a.integer);
    jinja_require_defined(r, a);
    jinja_require_defined(r, b);
    jinja_raise(r, "cannot apply '%s' to %s and %s", jinja_symbol(op), jinja_type_name(a),
                jinja_type_name(b));
}

value jinja_operate(run *r, binary_op op, value a, value b)
{
    switch (op) {
    case OP_CONCAT:
        return concatenate(r, a, b);
    case OP_EQUAL:
        return BOOL(jinja_equal(r, a, b));
    case OP_NOT_EQUAL:
        return BOOL(!jinja_equal(r, a, b));
    case OP_LESS:
        return BOOL(jinja_compare(r, a, b) < 0);
    case OP_LESS_EQUAL:
        return BOOL(jinja_compare(r, a, b) <= 0);
    case OP_GREATER:
        return BOOL(jinja_compare(r, a, b) > 0);
    case OP_GREATER_EQUAL:
        return BOOL(jinja_compare(r, a, b) >= 0);
    case OP_IN:
        return BOOL(jinja_contains(r, b, a));
    case OP_NOT_IN:
        return BOOL(!jinja_contains(r, b, a));
    default:
        return calculate(r, op, a, b);
    }
}
