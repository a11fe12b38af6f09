/* The protocol of the one-shot all-reduce. Threads stand for ranks, and fall behind at every step of it. */
#include "ops/lamport.h"
#include "ops/random.h"

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>

#include <cmocka.h>

enum { N_RANKS = 4, N_VECTORS = 24, N_ROUNDS = 10000 };

typedef struct {
    lamport_view view;
    bool clears_the_wrong_stage;
    atomic_int *n_wrong;
} rank;

static lamport_vector term_of(int32_t sender, uint64_t round, int32_t index)
{
    uint64_t bits = random_bits(round, (uint64_t)sender * N_VECTORS + (uint64_t)index);
    return (lamport_vector){
        {bits % 8 == 0 ? LAMPORT_SENTINEL : bits, bits % 5 == 0 ? LAMPORT_SENTINEL : ~bits}};
}

static void dawdle(const rank *r, uint64_t round, uint64_t stage)
{
    for (uint64_t n = random_bits(round * 4 + stage, 1000 + (uint64_t)r->view.rank) % 16; n > 12; n--)
        sched_yield();
}

static void take_terms(rank *r, uint64_t round, int32_t index, lamport_vector own)
{
    uint8_t turn = *lamport_phase(&r->view, index);
    lamport_vector terms[MAX_LAMPORT_RANKS];
    for (double deadline = monotonic_seconds() + (r->clears_the_wrong_stage ? 1 : 20);
         !lamport_poll(&r->view, index, turn, own, terms) && !*r->n_wrong; sched_yield())
        *r->n_wrong += monotonic_seconds() > deadline;
    for (int32_t sender = 0; sender < N_RANKS; sender++)
        for (int word = 0; word < 2; word++)
            *r->n_wrong += terms[sender].words[word] !=
                           MIN(term_of(sender, round, index).words[word], LAMPORT_SENTINEL - 1);
    dawdle(r, round, 2 + (uint64_t)index % 2);
    lamport_clear(&r->view, index, turn ^ r->clears_the_wrong_stage);
    *lamport_phase(&r->view, index) = turn ^ 1;
}

static void *run_rank(void *argument)
{
    rank *r = argument;
    for (uint64_t round = 0; round < N_ROUNDS && !*r->n_wrong; round++) {
        int32_t count = 1 + (int32_t)(random_bits(round, 999) % N_VECTORS);
        lamport_vector sent[N_VECTORS];
        dawdle(r, round, 0);
        atomic_thread_fence(memory_order_seq_cst);
        for (int32_t i = 0; i < count; i++)
            sent[i] = lamport_send(&r->view, i, *lamport_phase(&r->view, i), term_of(r->view.rank, round, i));
        dawdle(r, round, 1);
        for (int32_t i = 0; i < count; i++)
            take_terms(r, round, i, sent[i]);
    }
    return NULL;
}

static int count_wrong_terms(bool clears_the_wrong_stage)
{
    static _Alignas(16) uint8_t memory[N_RANKS][4096];
    assert_true(lamport_buffer_bytes(N_RANKS, N_VECTORS) <= (int64_t)sizeof memory[0]);
    memset(memory, 0xFF, sizeof memory);
    atomic_int n_wrong = 0;
    rank ranks[N_RANKS];
    pthread_t threads[N_RANKS];
    for (int32_t i = 0; i < N_RANKS; i++) {
        ranks[i] = (rank){{{memory[0], memory[1], memory[2], memory[3]}, i, N_RANKS, N_VECTORS, NULL},
                          clears_the_wrong_stage,
                          &n_wrong};
        assert_int_equal(pthread_create(&threads[i], NULL, run_rank, &ranks[i]), 0);
    }
    for (int32_t i = 0; i < N_RANKS; i++)
        pthread_join(threads[i], NULL);
    return n_wrong;
}

static void test_every_rank_gets_every_term_of_its_own_round(void **state)
{
    (void)state;
    assert_int_equal(count_wrong_terms(false), 0);
}

static void test_clearing_the_stage_that_a_faster_rank_is_filling_is_noticed(void **state)
{
    (void)state;
    assert_true(count_wrong_terms(true) > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_rank_gets_every_term_of_its_own_round),
        cmocka_unit_test(test_clearing_the_stage_that_a_faster_rank_is_filling_is_noticed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
