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
        lamport_vector terms[N_VECTORS];
        for (int32_t i = 0; i < count; i++)
            terms[i] = term_of(r->view.rank, round, i);
        dawdle(r, round, 0);
        atomic_thread_fence(memory_order_seq_cst);
        /* Each rank has another number of GPU threads, and so sends and waits in an order of its own. */
        int32_t n_threads = 1 + r->view.rank;
        for (int32_t thread = 0; thread < n_threads; thread++)
            lamport_send_all(&r->view, terms, thread, n_threads, count);
        dawdle(r, round, 1);
        for (int32_t thread = n_threads - 1; thread >= 0; thread--)
            for (int32_t i = thread; i < count; i += n_threads)
                take_terms(r, round, i, terms[i]);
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

/* One thread plays all eight ranks, so none can have waited for another before it had sent everything. The
 * batches alternate between 64 tokens of GLM-5.3-Flash and one, which leaves the phases uneven. */
static void test_the_largest_batch_is_sent_without_waiting(void **state)
{
    (void)state;
    enum { TOKEN_VECTORS = 4096 * sizeof(bf16) / sizeof(lamport_vector), CAPACITY = 64 * TOKEN_VECTORS };
    size_t n_bytes = (size_t)lamport_buffer_bytes(MAX_LAMPORT_RANKS, CAPACITY);
    lamport_view view = {.n_ranks = MAX_LAMPORT_RANKS, .n_vectors = CAPACITY};
    for (int32_t i = 0; i < view.n_ranks; i++)
        view.lamport_buffers[i] = memset(xmalloc(n_bytes), 0xFF, n_bytes);
    lamport_vector(*sent)[CAPACITY] = xcalloc(MAX_LAMPORT_RANKS, sizeof *sent);

    for (uint64_t round = 0; round < 3; round++) {
        int32_t count = round % 2 ? TOKEN_VECTORS : CAPACITY, n_wrong = 0;
        lamport_vector terms[MAX_LAMPORT_RANKS];
        for (view.rank = 0; view.rank < view.n_ranks; view.rank++) {
            for (int32_t i = 0; i < count; i++)
                sent[view.rank][i] = term_of(view.rank, round, i);
            lamport_send_all(&view, sent[view.rank], 0, 1, count);
            assert_int_equal(lamport_poll(&view, 0, *lamport_phase(&view, 0), sent[view.rank][0], terms),
                             view.rank == view.n_ranks - 1);
        }
        for (view.rank = 0; view.rank < view.n_ranks; view.rank++) {
            for (int32_t i = 0; i < count; i++) {
                uint8_t phase = *lamport_phase(&view, i);
                n_wrong += !lamport_poll(&view, i, phase, sent[view.rank][i], terms);
                for (int32_t sender = 0; sender < view.n_ranks; sender++)
                    n_wrong += memcmp(&terms[sender], &sent[sender][i], sizeof *terms) != 0;
                lamport_clear(&view, i, phase);
                *lamport_phase(&view, i) = phase ^ 1;
            }
        }
        assert_int_equal(n_wrong, 0);
    }
    free(sent);
    for (int32_t i = 0; i < view.n_ranks; i++)
        free(view.lamport_buffers[i]);
}

static void test_half_a_vector_has_not_arrived(void **state)
{
    (void)state;
    _Alignas(lamport_vector) uint8_t memory[128];
    lamport_view view = {.lamport_buffers = {memory}, .n_ranks = 2, .n_vectors = 1};
    lamport_vector own = {{1, 2}}, terms[MAX_LAMPORT_RANKS];
    for (int first = 0; first < 2; first++) {
        memset(memory, 0xFF, sizeof memory);
        lamport_slot(&view, 0, 0, 1, 0)->words[first] = 3;
        assert_false(lamport_poll(&view, 0, 0, own, terms));
        lamport_slot(&view, 0, 0, 1, 0)->words[1 - first] = 4;
        assert_true(lamport_poll(&view, 0, 0, own, terms));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_rank_gets_every_term_of_its_own_round),
        cmocka_unit_test(test_clearing_the_stage_that_a_faster_rank_is_filling_is_noticed),
        cmocka_unit_test(test_the_largest_batch_is_sent_without_waiting),
        cmocka_unit_test(test_half_a_vector_has_not_arrived),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
