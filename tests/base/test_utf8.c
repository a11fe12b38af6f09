/* UTF-8 against utf8proc. */
#include "base/utf8.h"

#include <setjmp.h>
#include <stdarg.h>
#include <utf8proc.h>

#include <cmocka.h>

static void every_character_is_written_and_read_back(void **state)
{
    (void)state;
    buffer text = {0};
    for (int32_t c = 0; c <= 0x10FFFF; c = c == 0xD7FF ? 0xE000 : c + 1) {
        uint8_t expected[4];
        size_t length = (size_t)utf8proc_encode_char(c, expected), at = 0;
        buffer_truncate(&text, 0);
        utf8_append(&text, c);
        assert_true(span_equal(buffer_span(&text), (span){(const char *)expected, length}));
        assert_int_equal(utf8_next(buffer_span(&text), &at), c);
        assert_int_equal(at, length);
    }
    buffer_free(&text);
}

static void every_pair_of_first_bytes_is_judged_rightly(void **state)
{
    (void)state;
    for (int pair = 0; pair < 1 << 16; pair++) {
        uint8_t bytes[] = {(uint8_t)(pair >> 8), (uint8_t)pair, 0x80, 0xBF};
        int32_t expected;
        size_t at = 0;
        utf8proc_iterate(bytes, sizeof bytes, &expected);
        assert_int_equal(utf8_next((span){(const char *)bytes, sizeof bytes}, &at), expected);
    }
}

static void each_bad_sequence_becomes_one_replacement(void **state)
{
    (void)state;
    buffer out = {0};
    utf8_append_repaired(&out, span_of("x\xF0\x9F\x8Dy\xED\xA0z\xE8\x8C"));
    assert_string_equal(out.data, "x\uFFFDy\uFFFD\uFFFDz\uFFFD");
    buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_character_is_written_and_read_back),
        cmocka_unit_test(every_pair_of_first_bytes_is_judged_rightly),
        cmocka_unit_test(each_bad_sequence_becomes_one_replacement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
