/* Opening libraries on first use, with the C library's own libm. */
#include "base/shared_library.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

static double (*square_root)(double);
static const library_function functions[] = {{"sqrt", (void *)&square_root}, {0}};

static void the_first_file_that_exists_is_loaded_once(void **state)
{
    (void)state;
    shared_library libm = {.name = "libm", .files = {"libabsent.so.1", "libm.so.6"}, .functions = functions};
    error err;
    assert_true(shared_library_load(&libm, &err));
    assert_true(square_root(49) == 7);
    square_root = NULL;
    assert_true(shared_library_load(&libm, &err));
    assert_true(square_root == NULL);
}

static void a_missing_library_is_named_on_every_call(void **state)
{
    (void)state;
    shared_library absent = {
        .name = "Absent", .files = {"libabsent.so.1", "libabsent.so.0"}, .functions = functions};
    for (int i = 0; i < 2; i++) {
        error err = {0};
        assert_false(shared_library_load(&absent, &err));
        assert_non_null(strstr(err.message, "cannot load Absent"));
        assert_non_null(strstr(err.message, "libabsent.so.1"));
    }
}

static void a_missing_function_is_named(void **state)
{
    (void)state;
    const library_function unknown[] = {{"no_such_function", (void *)&square_root}, {0}};
    shared_library libm = {.name = "libm", .files = {"libm.so.6"}, .functions = unknown};
    error err;
    assert_false(shared_library_load(&libm, &err));
    assert_non_null(strstr(err.message, "libm has no function no_such_function"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_file_that_exists_is_loaded_once),
        cmocka_unit_test(a_missing_library_is_named_on_every_call),
        cmocka_unit_test(a_missing_function_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
