/* The growing buffer against the C library. */
#include "base/buffer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

static void formatted_text_is_whole_however_much_room_was_left(void **state)
{
    (void)state;
    for (int first = 0; first < 80; first++) {
        for (int second = 0; second < 80; second++) {
            buffer text = {0};
            buffer_printf(&text, "%.*d", first, 0);
            buffer_printf(&text, "%*d", second, 7);
            char expected[160];
            assert_int_equal(text.length,
                             snprintf(expected, sizeof expected, "%.*d%*d", first, 0, second, 7));
            assert_string_equal(text.data, expected);
            buffer_free(&text);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(formatted_text_is_whole_however_much_room_was_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
