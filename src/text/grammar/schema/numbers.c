/* A number with constraints is written without an exponent, so that comparing it with a bound is a matter of
 * comparing digits. One with a fraction has at most 15 digits, all of which survive in a double: otherwise
 * 0.99999999999999999 would pass as less than 1, and then be read as 1. */
#include "text/grammar/schema/numbers.h"

#include "text/grammar/regex/parse.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INTEGER "0|-?[1-9][0-9]*"

/* A bound beyond this magnitude is tightened to it, which keeps the automata small. */
static const long double LARGEST = 0x1p64L;

enum { MAX_FRACTION_DIGITS = 40 };

/* The digits of a magnitude. The fraction has no trailing zeros. */
typedef struct {
    char whole[32], fraction[MAX_FRACTION_DIGITS + 1];
} decimal;

/* A fraction gets the fewest digits that read back as the same double. A magnitude too small for those to fit
 * lies between 0 and every fraction that is generated, as does the one that it gets instead. */
static decimal decimal_of(long double magnitude)
{
    decimal d = {0};
    snprintf(d.whole, sizeof d.whole, "%.0Lf", truncl(magnitude));
    for (int n_digits = 1; magnitude != truncl(magnitude) && n_digits <= MAX_FRACTION_DIGITS; n_digits++) {
        char text[sizeof d];
        snprintf(text, sizeof text, "%.*f", n_digits, fmax((double)magnitude, 1e-20));
        snprintf(d.fraction, sizeof d.fraction, "%s", strchr(text, '.') + 1);
        if (strtod(text, NULL) == fmax((double)magnitude, 1e-20))
            break;
    }
    return d;
}

static void append_equal(buffer *out, const decimal *d)
{
    buffer_printf(out, *d->fraction ? "%s\\.%s0*" : "%s(\\.%s0*)?", d->whole, d->fraction);
}

/* A greater magnitude has more whole digits, or a greater digit after a shared start. */
static void append_greater(buffer *out, const decimal *d)
{
    int n_whole = (int)strlen(d->whole);
    buffer_printf(out, "[0-9]{%d,}(\\..*)?", n_whole + 1);
    for (int i = 0; i < n_whole; i++)
        if (d->whole[i] < '9')
            buffer_printf(out, "|%.*s[%c-9][0-9]{%d}(\\..*)?", i, d->whole, d->whole[i] + 1, n_whole - i - 1);
    for (int i = 0; d->fraction[i]; i++)
        if (d->fraction[i] < '9')
            buffer_printf(out, "|%s\\.%.*s[%c-9].*", d->whole, i, d->fraction, d->fraction[i] + 1);
    buffer_printf(out, "|%s\\.%s0*[1-9].*", d->whole, d->fraction);
}

/* Of the texts that are numbers, those above a value, or also equal to it. */
static const regex *numbers_above(regex_pool *pool, long double value, bool or_equal)
{
    decimal d = decimal_of(fabsl(value));
    buffer pattern = {0};
    buffer_append_text(&pattern, value < 0 ? "-(" : "(");
    append_greater(&pattern, &d);
    if (or_equal != (value < 0)) {
        buffer_append_byte(&pattern, '|');
        append_equal(&pattern, &d);
    }
    buffer_append_byte(&pattern, ')');
    const regex *r = regex_builtin(pool, pattern.data);
    buffer_free(&pattern);
    return value < 0 ? regex_not(pool, r) : r; /* for a negative value, the pattern finds those below it */
}

static const regex *numbers_of_types(regex_pool *pool, value_types types)
{
    const regex *integers = types & TYPE_INTEGER ? regex_builtin(pool, INTEGER) : pool->nothing;
    if (!(types & TYPE_FRACTION))
        return integers;
    _Static_assert(DBL_DIG == 15, "the pattern below allows 15 digits and the point");
    const regex *fractions = regex_builtin(pool, "(?!-0\\.0*$)-?(?=.{3,16}$)(0|[1-9][0-9]*)\\.[0-9]+");
    if (!(types & TYPE_INTEGER))
        fractions = regex_and(pool, fractions, regex_builtin(pool, ".*\\.0*[1-9].*"));
    return regex_or(pool, integers, fractions);
}

static const regex *within_bounds(regex_pool *pool, number_bound minimum, number_bound maximum)
{
    if (minimum.value > LARGEST || maximum.value < -LARGEST)
        return pool->nothing;
    const regex *r = pool->any_text;
    if (isfinite(minimum.value))
        r = numbers_above(pool, fmaxl(minimum.value, -LARGEST), !minimum.is_exclusive);
    if (isfinite(maximum.value))
        r = regex_and(
            pool, r,
            regex_not(pool, numbers_above(pool, fminl(maximum.value, LARGEST), maximum.is_exclusive)));
    return r;
}

const regex *number_regex(schema_compiler *c, schema_list parts)
{
    regex_pool *pool = &c->builder->regexes;
    value_limits limits = conjunction_limits(c, parts);
    const regex *r = within_bounds(pool, limits.minimum, limits.maximum);
    for (int32_t i = 0; i < parts.count; i++) {
        const schema *s = parts.items[i];
        if (s->multiple_of > 1)
            r = regex_and(pool, r, regex_multiple_of(pool, s->multiple_of));
        if (s->not_multiple_of)
            r = regex_and(pool, r, regex_not(pool, regex_multiple_of(pool, s->not_multiple_of)));
        for (int32_t j = 0; s->excluded_literals && j < s->excluded_literals->list.count; j++) {
            const scalar *value = s->excluded_literals->list.items[j];
            number_bound at = {.value = value->number};
            if (value->type & TYPE_NUMBER)
                r = regex_and(pool, r, regex_not(pool, within_bounds(pool, at, at)));
        }
    }
    if (r == pool->any_text && (limits.types & TYPE_NUMBER) == TYPE_NUMBER)
        return regex_builtin(pool, "-?(0|[1-9][0-9]*)(\\.[0-9]+)?([eE][+-]?[0-9]{1,2})?");
    return regex_and(pool, r, numbers_of_types(pool, limits.types));
}
