/* What the JSON reader refuses, and the typed getters. tests/text/test_json.py compares with Python. */
#include "base/common.h"
#include "base/json.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static void assert_refused(span text, const char *cause)
{
    error err;
    json_object *value;
    assert_false(json_parse(text, &value, &err));
    assert_null(value);
    if (!strstr(err.message, cause))
        fail_msg("\"%s\" lacks \"%s\"", err.message, cause);
}

static void near_misses_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "ends too soon"},
        {"[NaN]", "byte 1: expected a value"},
        {"[1.]", "after the point"},
        {"[01]", "expected ','"},
        {"[1,]", "expected a value"},
        {"[1e999]", "too large"},
        {"{'a': 1}", "double quotes"},
        {"\"a\nb\"", "control character"},
        {"{\"a\\u0000b\": 1}", "a key holds"},
        {"\"\xC0\xAF\"", "not UTF-8"},
        {"{} {}", "follows the value"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(span_of(cases[i][0]), cases[i][1]);
    assert_refused((span){"1\0", 2}, "follows the value");
}

static void nest(buffer *text, int depth)
{
    buffer_truncate(text, 0);
    buffer_append_text(text, "{\"unknown\":");
    for (int i = 0; i < 2 * (depth - 1); i++)
        buffer_append_byte(text, i < depth - 1 ? '[' : ']');
    buffer_append_byte(text, '}');
}

/* The fault: recursion that follows the input as deep as it goes, even in a field that nobody reads. */
static void nesting_stops_at_the_limit(void **state)
{
    (void)state;
    error err;
    buffer text = {0};
    nest(&text, JSON_MAX_DEPTH);
    json_object *deepest = json_parse_object(buffer_span(&text), &err);
    assert_non_null(deepest);
    json_object_put(deepest);
    nest(&text, JSON_MAX_DEPTH + 1);
    assert_refused(buffer_span(&text), "nested more than 128 deep");
    buffer_free(&text);
}

static void a_short_text_cannot_make_a_huge_tree(void **state)
{
    (void)state;
    buffer text = {0};
    buffer_append_text(&text, "{");
    for (int i = 0; i < 1000000; i++)
        buffer_append_text(&text, "\"\":{},");
    assert_refused(buffer_span(&text), "too many values");
    buffer_free(&text);
}

static void getters_keep_defaults_and_name_the_field(void **state)
{
    (void)state;
    error err;
    json_object *object = json_parse_object(
        span_of(
            "{\"n\": 3.0, \"x\": 0.5, \"null\": null, \"s\": \"a\\u0000b\", \"big\": 9223372036854775808}"),
        &err);
    int64_t n = -1;
    assert_true(json_get_int(object, "null", 0, 9, &n, &err) &&
                json_get_int(object, "absent", 0, 9, &n, &err));
    assert_int_equal(n, -1);
    assert_true(json_get_int(object, "n", 0, 3, &n, &err));
    assert_int_equal(n, 3);
    assert_false(json_get_int(object, "n", 0, 2, &n, &err));
    assert_string_equal(err.message, "'n' must be at most 2, not 3");
    assert_false(json_get_int(object, "x", 0, 9, &n, &err));
    assert_false(json_get_int(object, "big", INT64_MIN, INT64_MAX, &n, &err));

    double x;
    assert_false(json_get_number(object, "x", 1, 2, &x, &err));
    assert_string_equal(err.message, "'x' must be at least 1, not 0.5");
    bool flag;
    assert_false(json_get_bool(object, "s", &flag, &err));
    assert_string_equal(err.message, "'s' must be a boolean, not a string");
    assert_false(json_require(object, "null", &err));
    assert_string_equal(err.message, "'null' is missing");
    span s = {0};
    assert_true(json_get_string(object, "s", &s, &err) && span_equal(s, (span){"a\0b", 3}));
    json_object_put(object);
}

static void a_file_may_open_with_a_byte_order_mark(void **state)
{
    (void)state;
    char path[] = "/tmp/glim-json-XXXXXX";
    int file = mkstemp(path);
    assert_int_equal(write(file, "\xEF\xBB\xBF{}", 5), 5);
    error err;
    json_object *object = json_read_file(path, &err);
    assert_non_null(object);
    json_object_put(object);

    assert_int_equal(write(file, "x", 1), 1);
    assert_null(json_read_file(path, &err));
    assert_non_null(strstr(err.message, path));
    close(file);
    unlink(path);
}

static void the_writer_always_gives_valid_json(void **state)
{
    (void)state;
    buffer out = {0};
    json_write_string(&out, span_of("a\xE8\x8C\"\xFF"));
    json_write_double(&out, -INFINITY);
    assert_string_equal(out.data, "\"a\uFFFD\\\"\uFFFD\"null");
    buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(near_misses_are_refused),
        cmocka_unit_test(nesting_stops_at_the_limit),
        cmocka_unit_test(a_short_text_cannot_make_a_huge_tree),
        cmocka_unit_test(getters_keep_defaults_and_name_the_field),
        cmocka_unit_test(a_file_may_open_with_a_byte_order_mark),
        cmocka_unit_test(the_writer_always_gives_valid_json),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
