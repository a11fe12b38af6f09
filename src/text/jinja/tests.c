/* Jinja's tests, which follow `is` or are named in `select` and `reject`. */
#include "text/jinja/builtins.h"

#define KIND_TEST(name, condition)                                                                           \
    static value name(run *r, const value *arg)                                                              \
    {                                                                                                        \
        (void)r;                                                                                             \
        value v = arg[0];                                                                                    \
        return BOOL(condition);                                                                              \
    }

#define OPERATOR_TEST(name, op)                                                                              \
    static value name(run *r, const value *arg)                                                              \
    {                                                                                                        \
        return jinja_operate(r, op, arg[0], arg[1]);                                                         \
    }

KIND_TEST(is_defined, v.kind != VALUE_UNDEFINED)
KIND_TEST(is_undefined, v.kind == VALUE_UNDEFINED)
KIND_TEST(is_none, v.kind == VALUE_NONE)
KIND_TEST(is_boolean, v.kind == VALUE_BOOL)
KIND_TEST(is_true, v.kind == VALUE_BOOL && v.integer)
KIND_TEST(is_false, v.kind == VALUE_BOOL && !v.integer)
KIND_TEST(is_integer, v.kind == VALUE_INT)
KIND_TEST(is_float, v.kind == VALUE_FLOAT)
KIND_TEST(is_number, jinja_is_number(v))
KIND_TEST(is_string, v.kind == VALUE_STRING)
KIND_TEST(is_mapping, v.kind == VALUE_DICT)
KIND_TEST(is_iterable, jinja_is_iterable(v))
KIND_TEST(is_sequence, jinja_is_iterable(v) && v.kind != VALUE_GENERATOR)
KIND_TEST(is_callable, v.kind == VALUE_MACRO || v.kind == VALUE_FUNCTION || v.kind == VALUE_UNDEFINED)

OPERATOR_TEST(is_equal, OP_EQUAL)
OPERATOR_TEST(is_not_equal, OP_NOT_EQUAL)
OPERATOR_TEST(is_less, OP_LESS)
OPERATOR_TEST(is_less_equal, OP_LESS_EQUAL)
OPERATOR_TEST(is_greater, OP_GREATER)
OPERATOR_TEST(is_greater_equal, OP_GREATER_EQUAL)
OPERATOR_TEST(is_in, OP_IN)

static value leaves(run *r, value dividend, value divisor, int remainder)
{
    return BOOL(jinja_equal(r, jinja_operate(r, OP_MODULO, dividend, divisor), INT(remainder)));
}

static value is_divisible_by(run *r, const value *arg)
{
    return leaves(r, arg[0], arg[1], 0);
}

static value is_even(run *r, const value *arg)
{
    return leaves(r, arg[0], INT(2), 0);
}

static value is_odd(run *r, const value *arg)
{
    return leaves(r, arg[0], INT(2), 1);
}

/* Templates use `sameas` only with true, false and none, for which it means equal in both type and value. */
static value is_same_as(run *r, const value *arg)
{
    return BOOL(arg[0].kind == arg[1].kind && jinja_equal(r, arg[0], arg[1]));
}

const builtin jinja_tests[] = {
    {"!=", is_not_equal, 2, {"a", "b"}},
    {"<", is_less, 2, {"a", "b"}},
    {"<=", is_less_equal, 2, {"a", "b"}},
    {"==", is_equal, 2, {"a", "b"}},
    {">", is_greater, 2, {"a", "b"}},
    {">=", is_greater_equal, 2, {"a", "b"}},
    {"boolean", is_boolean, 1, {"value"}},
    {"callable", is_callable, 1, {"value"}},
    {"defined", is_defined, 1, {"value"}},
    {"divisibleby", is_divisible_by, 2, {"value", "num"}},
    {"eq", is_equal, 2, {"a", "b"}},
    {"equalto", is_equal, 2, {"a", "b"}},
    {"even", is_even, 1, {"value"}},
    {"false", is_false, 1, {"value"}},
    {"float", is_float, 1, {"value"}},
    {"ge", is_greater_equal, 2, {"a", "b"}},
    {"greaterthan", is_greater, 2, {"a", "b"}},
    {"gt", is_greater, 2, {"a", "b"}},
    {"in", is_in, 2, {"value", "seq"}},
    {"integer", is_integer, 1, {"value"}},
    {"iterable", is_iterable, 1, {"value"}},
    {"le", is_less_equal, 2, {"a", "b"}},
    {"lessthan", is_less, 2, {"a", "b"}},
    {"lt", is_less, 2, {"a", "b"}},
    {"mapping", is_mapping, 1, {"value"}},
    {"ne", is_not_equal, 2, {"a", "b"}},
    {"none", is_none, 1, {"value"}},
    {"number", is_number, 1, {"value"}},
    {"odd", is_odd, 1, {"value"}},
    {"sameas", is_same_as, 2, {"value", "other"}},
    {"sequence", is_sequence, 1, {"value"}},
    {"string", is_string, 1, {"value"}},
    {"true", is_true, 1, {"value"}},
    {"undefined", is_undefined, 1, {"value"}},
    {0},
};
