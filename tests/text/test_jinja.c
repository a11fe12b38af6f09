/* What a comparison with jinja2 cannot show: limits, failures, and threads. */
#include "base/common.h"
#include "text/jinja.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void assert_refused(const char *source, const char *cause)
{
    error err;
    buffer out = {0};
    buffer_append_text(&out, "kept");
    json_object *context = json_object_new_object();
    jinja_template *template = jinja_compile(span_of(source), &err);
    assert_false(template && jinja_render(template, context, NULL, &out, NULL, &err));
    if (!strstr(err.message, cause))
        fail_msg("\"%s\" lacks \"%s\"", err.message, cause);
    assert_string_equal(out.data, "kept");
    jinja_free(template);
    json_object_put(context);
    buffer_free(&out);
}

static void deep_nesting_does_not_overflow_the_stack(void **state)
{
    (void)state;
    static const char *const shapes[][3] = {
        {"{{ ", "(", " }}"},
        {"{{ ", "[", " }}"},
        {"{{ ", "not ", " }}"},
        {"{{ ", "-", " }}"},
        {"{{ ", "1 if 1 else ", " }}"},
        {"{{ ", "f(", " }}"},
        {"{{ 1", " + 1", " }}"},
        {"{{ 1", "|abs", " }}"},
        {"", "{% if 1 %}", ""},
        {"{% set ", "(", " %}"},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        buffer source = {0};
        buffer_append_text(&source, shapes[i][0]);
        for (int n = 0; n < 50000; n++)
            buffer_append_text(&source, shapes[i][1]);
        buffer_append_text(&source, shapes[i][2]);
        assert_refused(source.data, "1000 deep");
        buffer_free(&source);
    }
}

#define GROW(start, step, times)                                                                             \
    "{% set ns = namespace(v=" start ") %}{% for i in range(" #times ") %}{% set ns.v = " step               \
    " %}{% endfor %}"

static void deep_and_circular_values_do_not_overflow_the_stack(void **state)
{
    (void)state;
    assert_refused(GROW("1", "[ns.v]", 50000) "{{ ns.v }}", "1000 deep");
    assert_refused(GROW("1", "[ns.v]", 50000) "{{ ns.v|tojson }}", "1000 deep");
    assert_refused(GROW("1", "{'k': ns.v}", 50000) "{{ ns.v == ns.v.k }}", "1000 deep");
    assert_refused(GROW("1", "ns", 1) "{{ ns }}", "1000 deep");
}

static void work_and_memory_are_bounded(void **state)
{
    (void)state;
    assert_refused("{% set s = 'x' * 1000000 %}{% for i in range(100000) %}{{ 'y' in s }}{% endfor %}",
                   "steps");
    assert_refused("{% for i in range(100000) %}{% set r = range(0, 200000, 2) %}{% endfor %}",
                   "MiB of memory");
    assert_refused(GROW("'x'", "ns.v ~ ns.v", 64), "MiB");
    assert_refused(GROW("1", "[ns.v, ns.v]", 64) "{{ ns.v|tojson }}", "steps");
}

/* The fault: each range is written out, so that a long conversation takes quadratic time and memory. */
static void a_range_that_is_left_early_costs_only_what_was_used(void **state)
{
    (void)state;
    assert_refused(
        "{% for i in range(100000) %}{% for j in range(i, 100000) %}{% break %}{% endfor %}{% endfor %}"
        "{{ raise_exception('reached ' ~ range(99998, 100000) ~ range(2)) }}",
        "reached [99998, 99999][0, 1]");
}

static void what_python_would_do_differently_is_refused(void **state)
{
    (void)state;
    assert_refused("{{ 2 ** 64 }}", "64 bits");
    assert_refused("{{ (-9223372036854775807 - 1) // -1 }}", "64 bits");
    assert_refused("{{ 1e308 * 10 }}", "finite");
    assert_refused("{{ range }}", "cannot print a function");
    assert_refused("\n\xFF", "line 2: the template is not UTF-8");
}

typedef struct {
    const jinja_template *template;
    const json_object *context;
    int n_right;
} job;

enum { N_THREADS = 4, N_RENDERS = 500 };

static void *render_many(void *data)
{
    job *j = data;
    for (int i = 0; i < N_RENDERS; i++) {
        error err;
        buffer out = {0};
        j->n_right +=
            jinja_render(j->template, j->context, NULL, &out, NULL, &err) && strcmp(out.data, "[1, 2]3") == 0;
        buffer_free(&out);
    }
    return NULL;
}

static void threads_share_a_template_and_a_context(void **state)
{
    (void)state;
    error err;
    json_object *context = json_parse_object(span_of("{\"xs\": [1, 2]}"), &err);
    jinja_template *template = jinja_compile(
        span_of(GROW("0", "ns.v + xs[i]", 2) "{{ xs|tojson }}{% set xs = ns.v %}{{ xs }}"), &err);
    assert_non_null(template);
    pthread_t threads[N_THREADS];
    job jobs[N_THREADS];
    for (int i = 0; i < N_THREADS; i++) {
        jobs[i] = (job){template, context, 0};
        assert_int_equal(pthread_create(&threads[i], NULL, render_many, &jobs[i]), 0);
    }
    for (int i = 0; i < N_THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(jobs[i].n_right, N_RENDERS);
    }
    jinja_free(template);
    json_object_put(context);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(deep_nesting_does_not_overflow_the_stack),
        cmocka_unit_test(deep_and_circular_values_do_not_overflow_the_stack),
        cmocka_unit_test(work_and_memory_are_bounded),
        cmocka_unit_test(a_range_that_is_left_early_costs_only_what_was_used),
        cmocka_unit_test(what_python_would_do_differently_is_refused),
        cmocka_unit_test(threads_share_a_template_and_a_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
