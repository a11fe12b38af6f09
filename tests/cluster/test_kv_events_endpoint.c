#include "cluster/kv_events/publisher.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* `expected` is null if the endpoint must be refused. */
static void assert_endpoint(const char *endpoint, int32_t dp_rank, const char *expected)
{
    buffer actual = {0};
    error err;
    assert_int_equal(kv_events_endpoint_of_rank(endpoint, dp_rank, &actual, &err), expected != NULL);
    if (expected)
        assert_string_equal(actual.data, expected);
    buffer_free(&actual);
}

static void test_each_rank_gets_its_own_endpoint(void **state)
{
    (void)state;
    assert_endpoint("tcp://*:5557", 0, "tcp://*:5557");
    assert_endpoint("tcp://*:9999", 3, "tcp://*:10002");
    assert_endpoint("tcp://[::1]:5557", 1, "tcp://[::1]:5558");
    assert_endpoint("tcp://*:0", 2, "tcp://*:0");
    assert_endpoint("tcp://*:65535", 1, NULL);
    assert_endpoint("tcp://*:", 0, NULL);
    assert_endpoint("tcp://router", 0, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_each_rank_gets_its_own_endpoint)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
