#include "cluster/kv_transfer/peer_allowlist.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static void test_subnets_include_their_own_addresses_only(void **state)
{
    (void)state;
    peer_allowlist list = {0};
    error err;
    assert_true(peer_allowlist_add(&list, "10.1.2.0/23", &err) &&
                peer_allowlist_add(&list, "192.0.2.7", &err) &&
                peer_allowlist_add(&list, "2001:db8::/33", &err));
    const char *inside[] = {"10.1.3.255", "192.0.2.7", "::ffff:10.1.2.1", "2001:db8:7fff::1"};
    const char *outside[] = {"10.1.4.0",  "192.0.2.6", "2001:db8:8000::", "127.0.0.1",
                             "localhost", "10.1.2",    "10.1.2.1 ",       ""};
    for (size_t i = 0; i < COUNT_OF(inside); i++)
        assert_true(peer_allowlist_contains(&list, inside[i]));
    for (size_t i = 0; i < COUNT_OF(outside); i++)
        assert_false(peer_allowlist_contains(&list, outside[i]));

    const char *malformed[] = {"10.0.0.0/33", "10.0.0.0/", "10.0.0.0/-1", "::/129", "10.0.0.0/8x",
                               "a.example",   ""};
    for (size_t i = 0; i < COUNT_OF(malformed); i++)
        assert_false(peer_allowlist_add(&list, malformed[i], &err));
}

static void test_a_server_on_loopback_trusts_only_loopback(void **state)
{
    (void)state;
    peer_allowlist list = peer_allowlist_default("127.0.0.1");
    assert_true(peer_allowlist_contains(&list, "127.8.0.1") && peer_allowlist_contains(&list, "::1"));
    assert_false(peer_allowlist_contains(&list, "192.0.2.1") || peer_allowlist_contains(&list, "0.0.0.0"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_subnets_include_their_own_addresses_only),
        cmocka_unit_test(test_a_server_on_loopback_trusts_only_loopback),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
