/* The number formats, against their definitions. */
#include "weights/formats.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { FP8_GREATEST = 0x7E, FP8_SIGN = 0x80, BF16_INFINITY = 0x7F80 };

static void every_fp8_code_has_its_defined_value(void **state)
{
    (void)state;
    for (int code = 0; code < 256; code++) {
        int exponent = code >> 3 & 15, fraction = code & 7;
        float value = fp8_to_float((uint8_t)code);
        if (exponent == 15 && fraction == 7) {
            assert_true(isnan(value));
            continue;
        }
        double magnitude =
            exponent == 0 ? ldexp(fraction / 8.0, -6) : ldexp(1 + fraction / 8.0, exponent - 7);
        assert_true(fabsf(value) == magnitude);
        assert_int_equal(signbit(value) != 0, code >= FP8_SIGN);
        assert_int_equal(fp8_from_float(value), code);
    }
}

static void fp8_rounds_to_nearest_even_and_saturates(void **state)
{
    (void)state;
    for (int code = 0; code < FP8_GREATEST; code++) {
        float midway = (fp8_to_float(code) + fp8_to_float(code + 1)) / 2;
        assert_int_equal(fp8_from_float(nextafterf(midway, 0)), code);
        assert_int_equal(fp8_from_float(midway), code + code % 2);
        assert_int_equal(fp8_from_float(-nextafterf(midway, INFINITY)), FP8_SIGN + code + 1);
    }
    assert_int_equal(fp8_from_float(480), FP8_GREATEST);
    assert_int_equal(fp8_from_float(-INFINITY), FP8_SIGN + FP8_GREATEST);
    assert_true(isnan(fp8_to_float(fp8_from_float(NAN))));
}

static void bf16_rounds_to_nearest_even_and_keeps_nan(void **state)
{
    (void)state;
    assert_true(bf16_to_float(0xC049) == -3.140625F);
    for (int code = 0; code < BF16_INFINITY - 1; code++) {
        float midway = (float)(((double)bf16_to_float(code) + bf16_to_float(code + 1)) / 2);
        assert_int_equal(bf16_from_float(bf16_to_float(code)), code);
        assert_int_equal(bf16_from_float(nextafterf(midway, 0)), code);
        assert_int_equal(bf16_from_float(midway), code + code % 2);
        assert_int_equal(bf16_from_float(-nextafterf(midway, INFINITY)), 0x8000 + code + 1);
    }
    assert_int_equal(bf16_from_float(INFINITY), BF16_INFINITY);
    /* NaNs that rounding would carry into an infinity and into a zero. */
    assert_true(isnan(bf16_to_float(bf16_from_float(float_from_bits(0x7F800001)))));
    assert_true(isnan(bf16_to_float(bf16_from_float(float_from_bits(0xFFFFFFFF)))));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_fp8_code_has_its_defined_value),
        cmocka_unit_test(fp8_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(bf16_rounds_to_nearest_even_and_keeps_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
