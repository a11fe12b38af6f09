/* Deciding whether to use the one-shot all-reduce. Threads stand for the ranks, on the CPU. */
#include "base/log.h"
#include "cluster/one_shot.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>

#include <cmocka.h>

enum { MAX_TEST_RANKS = 3 };

/* The linker sends the calls of these three functions here. */
static struct {
    bool lacks_nvlink;
    bool loses_writes;   /* a rank gets a private buffer in place of another's */
    atomic_int n_mapped; /* buffers of other ranks, over all ranks */
    atomic_int n_freed_while_mapped;
} machine;

bool fake_has_nvlink(device *d, int32_t other_gpu) __asm__("__wrap_device_has_nvlink");
void *real_map(device *d, size_t n_bytes, const memory_handle *handle,
               error *err) __asm__("__real_device_map_shared");
void *fake_map(device *d, size_t n_bytes, const memory_handle *handle,
               error *err) __asm__("__wrap_device_map_shared");
void real_unshare(device *d, void *memory, size_t n_bytes,
                  const memory_handle *own) __asm__("__real_device_unshare");
void fake_unshare(device *d, void *memory, size_t n_bytes,
                  const memory_handle *own) __asm__("__wrap_device_unshare");

bool fake_has_nvlink(device *d, int32_t other_gpu)
{
    (void)d, (void)other_gpu;
    return !machine.lacks_nvlink;
}

void *fake_map(device *d, size_t n_bytes, const memory_handle *handle, error *err)
{
    machine.n_mapped++;
    if (!machine.loses_writes)
        return real_map(d, n_bytes, handle, err);
    memory_handle other;
    void *own = device_alloc_shared(d, n_bytes, &other, err), *mapped = real_map(d, n_bytes, &other, err);
    real_unshare(d, own, n_bytes, &other);
    return mapped;
}

void fake_unshare(device *d, void *memory, size_t n_bytes, const memory_handle *own)
{
    if (memory && own)
        machine.n_freed_while_mapped += machine.n_mapped > 0;
    else if (memory)
        machine.n_mapped--;
    real_unshare(d, memory, n_bytes, own);
}

typedef struct {
    rank_context context;
    pthread_t thread;
    bool has_opened, is_used;
} test_rank;

static void *run_rank(void *argument)
{
    test_rank *r = argument;
    error err;
    one_shot_setup setup = {.context = &r->context,
                            .dev = device_open(DEVICE_CPU, &err),
                            .width = 16,
                            .n_streams = 4,
                            .activations = DTYPE_BF16,
                            .is_abandoned = &(int32_t){0},
                            .timeout_seconds = machine.loses_writes ? 0.05 : 300};
    one_shot o = {0};
    r->has_opened = one_shot_open(&o, &setup, NULL, &err);
    r->is_used = o.view.n_vectors > 0;
    one_shot_close(&o, setup.dev);
    device_close(setup.dev);
    cluster_close(r->context.ranks);
    return NULL;
}

/* Start-up must succeed in every case, and all ranks must decide alike. */
static bool is_used_by(int32_t n_ranks)
{
    test_rank ranks[MAX_TEST_RANKS];
    rank_channels to_followers[MAX_TEST_RANKS] = {0}, to_leader;
    for (int32_t rank = n_ranks - 1; rank >= 0; rank--) {
        for (int kind = 0; rank != LEADER && kind < N_CHANNELS; kind++) {
            int pair[2];
            assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
            to_followers[rank].sockets[kind] = pair[0];
            to_leader.sockets[kind] = pair[1];
        }
        ranks[rank].context =
            (rank_context){.ranks = cluster_create(rank, n_ranks, rank == LEADER ? to_followers : &to_leader),
                           .place = {.tp_size = n_ranks, .tp_rank = rank},
                           .peer_gpus = {1, 2, 3}};
        ranks[rank].context.peer_gpus[rank] = 0;
        assert_int_equal(pthread_create(&ranks[rank].thread, NULL, run_rank, &ranks[rank]), 0);
    }
    for (const test_rank *r = ranks; r < ranks + n_ranks; r++) {
        pthread_join(r->thread, NULL);
        assert_true(r->has_opened);
        assert_int_equal(r->is_used, ranks[0].is_used);
    }
    return ranks[0].is_used;
}

static void test_more_than_two_ranks_need_nvlink(void **state)
{
    (void)state;
    machine.loses_writes = machine.lacks_nvlink = false;
    assert_true(is_used_by(3));
    machine.lacks_nvlink = true;
    assert_false(is_used_by(3));
    assert_true(is_used_by(2));
}

static void test_writes_that_never_arrive_leave_it_to_nccl(void **state)
{
    (void)state;
    machine.loses_writes = true;
    machine.n_freed_while_mapped = 0;
    assert_false(is_used_by(2));
    assert_int_equal(machine.n_freed_while_mapped, 0);
    assert_int_equal(machine.n_mapped, 0);
}

static void test_it_takes_the_batches_below_its_first_loss(void **state)
{
    (void)state;
    all_reduce_times times[N_ONE_SHOT_SIZES];
    for (int32_t i = 0; i < N_ONE_SHOT_SIZES; i++)
        times[i] = (all_reduce_times){.one_shot_seconds = 1, .nccl_seconds = 2};
    assert_int_equal(one_shot_choose_max_tokens(times), 64);
    times[4].one_shot_seconds = 3;
    assert_int_equal(one_shot_choose_max_tokens(times), 8);
    times[2] = (all_reduce_times){0}; /* not timed */
    assert_int_equal(one_shot_choose_max_tokens(times), 2);
    times[0].nccl_seconds = 0.5;
    assert_int_equal(one_shot_choose_max_tokens(times), 0);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_more_than_two_ranks_need_nvlink),
        cmocka_unit_test(test_writes_that_never_arrive_leave_it_to_nccl),
        cmocka_unit_test(test_it_takes_the_batches_below_its_first_loss),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
