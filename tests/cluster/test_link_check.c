/* The check of the links must notice wrong results. A communicator of one rank only has to copy its input. */
#include "cluster/link_check.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* `user` points to the kind of collective whose last value is lost. */
static void copy_all_but_one_value(communicator *c, const collective *call, int32_t n_calls, void *stream)
{
    (void)n_calls, (void)stream;
    memcpy(call->out, call->in,
           call->n_bytes - (call->kind == *(collective_kind *)c->user ? sizeof(float) : 0));
}

static void test_one_lost_value_in_any_collective_is_named(void **state)
{
    (void)state;
    static const char *const names[] = {[COLLECTIVE_ALL_REDUCE] = "all-reduce",
                                        [COLLECTIVE_REDUCE_SCATTER] = "reduce-scatter",
                                        [COLLECTIVE_ALL_GATHER] = "all-gather",
                                        [COLLECTIVE_ALL_TO_ALL] = "all-to-all",
                                        [COLLECTIVE_SEND_NEXT] = NULL}; /* which only a pipeline runs */
    error err;
    device *cpu = device_open(DEVICE_CPU, &err);
    rank_context context = {.ranks = cluster_create(LEADER, 1, NULL)};
    for (collective_kind faulty = 0; faulty < COUNT_OF(names); faulty++) {
        communicator comm = {.run = copy_all_but_one_value, .n_ranks = 1, .user = &faulty};
        bool has_passed = link_check((checked_link){.name = "-tp", .comm = &comm}, &context, cpu, NULL, &err);
        assert_int_equal(has_passed, !names[faulty]);
        if (names[faulty])
            assert_non_null(strstr(err.message, names[faulty]));
    }
    cluster_close(context.ranks);
    device_close(cpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_one_lost_value_in_any_collective_is_named)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
