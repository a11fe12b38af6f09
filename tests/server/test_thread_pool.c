/* The order in which the thread pool serves tasks. The tests wait for events, and assert no time. */
#include "server/request/thread_pool.h"

#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

typedef struct {
    pool_task task;
    sem_t has_started, may_go_on, is_done;
    task_verdict verdict;
} job;

static void on_done(void *owner)
{
    sem_post(&((job *)owner)->is_done);
}

static job *start(thread_pool *pool, void (*run)(void *owner))
{
    job *j = calloc(1, sizeof *j);
    sem_init(&j->has_started, 0, 0);
    sem_init(&j->may_go_on, 0, 0);
    sem_init(&j->is_done, 0, 0);
    pool_task_init(&j->task, pool, on_done, j);
    pool_task_post(&j->task, run);
    sem_wait(&j->has_started);
    return j;
}

static task_verdict finish(job *j)
{
    sem_wait(&j->is_done);
    task_verdict verdict = j->verdict;
    pool_task_destroy(&j->task);
    free(j);
    return verdict;
}

static thread_pool *open_pool(int max_long_tasks)
{
    error err;
    thread_pool *pool = thread_pool_open((const int[N_RESOURCES]){1, 1, 1}, max_long_tasks, &err);
    assert_non_null(pool);
    return pool;
}

/* Computes until it is cancelled, and never says that it is long. */
static void compute_forever(void *owner)
{
    job *j = owner;
    sem_post(&j->has_started);
    do
        j->verdict = pool_task_checkpoint(&j->task, false);
    while (j->verdict == TASK_CONTINUES);
}

static void take_one_turn(void *owner)
{
    job *j = owner;
    sem_post(&j->has_started);
    j->verdict = pool_task_checkpoint(&j->task, true);
}

static void block_with_cpu_slot(void *owner)
{
    job *j = owner;
    j->verdict = pool_task_checkpoint(&j->task, true);
    sem_post(&j->has_started);
    sem_wait(&j->may_go_on);
}

static void block_with_fetch_slot(void *owner)
{
    job *j = owner;
    j->verdict = pool_task_acquire(&j->task, RESOURCE_FETCH);
    sem_post(&j->has_started);
    sem_wait(&j->may_go_on);
}

static void wait_for_fetch_slot(void *owner)
{
    job *j = owner;
    sem_post(&j->has_started);
    j->verdict = pool_task_acquire(&j->task, RESOURCE_FETCH);
}

static void endless_tasks_keep_no_later_task_from_finishing(void **state)
{
    (void)state;
    enum { N_ENDLESS = 6 };
    thread_pool *pool = open_pool(N_ENDLESS + 1);
    job *endless[N_ENDLESS];
    for (int i = 0; i < N_ENDLESS; i++)
        endless[i] = start(pool, compute_forever);
    assert_int_equal(finish(start(pool, take_one_turn)), TASK_CONTINUES);
    for (int i = 0; i < N_ENDLESS; i++) {
        pool_task_cancel(&endless[i]->task);
        assert_int_equal(finish(endless[i]), TASK_CANCELLED);
    }
    thread_pool_close(pool);
}

static void a_task_without_checkpoints_does_not_keep_the_only_cpu_slot(void **state)
{
    (void)state;
    thread_pool *pool = open_pool(2);
    job *blocked = start(pool, block_with_cpu_slot);
    assert_int_equal(finish(start(pool, take_one_turn)), TASK_CONTINUES);
    sem_post(&blocked->may_go_on);
    assert_int_equal(finish(blocked), TASK_CONTINUES);
    thread_pool_close(pool);
}

static void a_waiter_gets_the_slot_when_it_is_free_unless_it_is_cancelled(void **state)
{
    (void)state;
    thread_pool *pool = open_pool(3);
    job *holder = start(pool, block_with_fetch_slot);
    job *leaving = start(pool, wait_for_fetch_slot), *patient = start(pool, wait_for_fetch_slot);
    pool_task_cancel(&leaving->task);
    assert_int_equal(finish(leaving), TASK_CANCELLED);
    assert_int_equal(sem_trywait(&patient->is_done), -1);
    sem_post(&holder->may_go_on);
    assert_int_equal(finish(holder), TASK_CONTINUES);
    assert_int_equal(finish(patient), TASK_CONTINUES);
    thread_pool_close(pool);
}

static void a_long_task_beyond_the_limit_is_refused(void **state)
{
    (void)state;
    thread_pool *pool = open_pool(1);
    job *holder = start(pool, block_with_fetch_slot);
    assert_int_equal(finish(start(pool, take_one_turn)), TASK_NO_THREAD);
    sem_post(&holder->may_go_on);
    assert_int_equal(finish(holder), TASK_CONTINUES);
    thread_pool_close(pool);
}

static pthread_key_t library_state;
static atomic_int n_states_freed;

static void free_library_state_slowly(void *n_freed)
{
    usleep(20000);
    ++*(atomic_int *)n_freed;
}

static void use_library(void *owner)
{
    pthread_setspecific(library_state, &n_states_freed);
    take_one_turn(owner);
}

/* OpenSSL keeps such state, and its clean-up at exit must not overlap a thread's. */
static void closing_waits_for_the_thread_local_destructors_of_every_thread(void **state)
{
    (void)state;
    enum { N_TASKS = 5 };
    assert_int_equal(pthread_key_create(&library_state, free_library_state_slowly), 0);
    thread_pool *pool = open_pool(N_TASKS);
    for (int i = 0; i < N_TASKS; i++)
        assert_int_equal(finish(start(pool, use_library)), TASK_CONTINUES);
    thread_pool_close(pool);
    assert_int_equal(n_states_freed, N_TASKS);
    pthread_key_delete(library_state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(endless_tasks_keep_no_later_task_from_finishing),
        cmocka_unit_test(a_task_without_checkpoints_does_not_keep_the_only_cpu_slot),
        cmocka_unit_test(a_waiter_gets_the_slot_when_it_is_free_unless_it_is_cancelled),
        cmocka_unit_test(a_long_task_beyond_the_limit_is_refused),
        cmocka_unit_test(closing_waits_for_the_thread_local_destructors_of_every_thread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
