/* The calls that a communicator makes into NCCL, against a mock of the library. */
#include "mock_nccl.h"
#include "ops/communicator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <unistd.h>

#include <cmocka.h>

static int reset_mock(void **state)
{
    (void)state;
    mock_nccl.calls[0] = 0;
    mock_nccl.n_aborted = 0;
    mock_nccl.error_description = NULL;
    return sem_init(&mock_nccl.abort_began, 0, 0) || sem_init(&mock_nccl.graphs_freed, 0, 0);
}

static communicator *join(int32_t rank, int32_t n_ranks)
{
    error err;
    communicator *c =
        nccl_join(DEVICE_CUDA, (communicator){.rank = rank, .n_ranks = n_ranks}, (nccl_id){{0}}, &err);
    assert_non_null(c);
    return c;
}

static void free_graphs_and_communicator(communicator *c)
{
    sem_post(&mock_nccl.graphs_freed);
    communicator_free(c);
}

static void test_an_all_to_all_is_one_group_without_its_empty_messages(void **state)
{
    (void)state;
    static char from[64], to[64];
    const token_range sent[] = {{0, 2}, {2, 1}, {3, 0}}, received[] = {{0, 0}, {0, 1}, {1, 5}};
    mock_nccl.from = from;
    mock_nccl.to = to;
    communicator *c = join(1, 3);
    c->run(c,
           &(collective){.kind = COLLECTIVE_ALL_TO_ALL,
                         .in = from,
                         .out = to,
                         .n_bytes = 8,
                         .sent = sent,
                         .received = received},
           1, NULL);
    assert_string_equal(mock_nccl.calls, "start\n"
                                         "send 16 at 0, peer 0\n"
                                         "send 8 at 16, peer 1\n"
                                         "receive 8 at 0, peer 1\n"
                                         "receive 40 at 8, peer 2\n"
                                         "end\n");
    free_graphs_and_communicator(c);
}

/* A rank with two communicators may be waiting in either when another rank fails. */
static void test_abandoning_does_not_wait_for_the_graphs(void **state)
{
    (void)state;
    communicator *both[] = {join(0, 2), join(0, 2)};
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        both[i]->abandon(both[i]);
        assert_int_equal(sem_wait(&mock_nccl.abort_began), 0);
        both[i]->run(both[i], &(collective){.kind = COLLECTIVE_ALL_GATHER}, 1, NULL);
    }
    assert_string_equal(mock_nccl.calls, "");
    assert_int_equal(mock_nccl.n_aborted, 0);

    sem_post(&mock_nccl.graphs_freed);
    free_graphs_and_communicator(both[0]);
    communicator_free(both[1]);
    assert_int_equal(mock_nccl.n_aborted, 2);
}

/* Both descriptions are NCCL's own. */
static void test_an_error_advises_nccl_debug_once(void **state)
{
    (void)state;
    const char *const descriptions[][2] = {
        {"invalid usage (run with NCCL_DEBUG=WARN for details)",
         "NCCL failed to join a group: invalid usage (run with NCCL_DEBUG=WARN for details)"},
        {"remote process exited or there was a network error",
         "NCCL failed to join a group: remote process exited or there was a network error (run with "
         "NCCL_DEBUG=WARN for details)"},
    };
    for (size_t i = 0; i < COUNT_OF(descriptions); i++) {
        error err;
        mock_nccl.error_description = descriptions[i][0];
        assert_null(nccl_join(DEVICE_CUDA, (communicator){.n_ranks = 2}, (nccl_id){{0}}, &err));
        assert_string_equal(err.message, descriptions[i][1]);
    }
}

int main(void)
{
    alarm(300); /* so that a deadlock fails the test */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_an_all_to_all_is_one_group_without_its_empty_messages, reset_mock),
        cmocka_unit_test_setup(test_abandoning_does_not_wait_for_the_graphs, reset_mock),
        cmocka_unit_test_setup(test_an_error_advises_nccl_debug_once, reset_mock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
