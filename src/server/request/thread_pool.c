#include "server/request/thread_pool.h"

#include "base/common.h"
#include "base/threads.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

enum { MAX_SHORT_THREADS = 4 };
/* Long tasks give way to the HTTP thread and the engine's threads, which every client waits for. */
enum { LONG_TASK_NICENESS = 10 };

static const double SHORT_TASK_SECONDS = 0.005;
/* Tasks with less service than this are in the first class. Each later class is twice as long. */
static const double FIRST_CLASS_SECONDS = 0.05;
/* Some library calls have no checkpoints, and a task may block on a lock that a paused task holds. So when
 * no holder of a CPU slot has reached a checkpoint for this long, the first waiter runs without a free slot.
 */
static const double STALL_SECONDS = 0.1;

typedef TAILQ_HEAD(task_list, pool_task) task_list;

typedef struct {
    int n_slots;
    task_list waiters; /* by class of service, and then by age */
    /* Checkpoints read these without the lock. */
    atomic_int n_holders;
    atomic_int first_waiter_class; /* INT_MAX if no task waits */
} resource_queue;

struct thread_pool {
    pthread_mutex_t lock;
    pthread_cond_t has_task, has_no_thread;
    task_list posted;
    uint64_t n_posted;
    bool is_closing;
    int n_short_tasks; /* queued or running */
    int n_short_threads, n_long_threads, max_long_threads;
    thread_joiner joiner;
    resource_queue resources[N_RESOURCES];
    _Atomic double last_progress_at; /* when a task last took a CPU slot, or passed a checkpoint with one */
};

static double thread_cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* ---- Slots. The caller holds the lock. ---- */

static int service_class(const pool_task *task)
{
    return task->service_seconds < FIRST_CLASS_SECONDS
               ? 0
               : 1 + ilogb(task->service_seconds / FIRST_CLASS_SECONDS);
}

static bool goes_before(const pool_task *a, const pool_task *b)
{
    return service_class(a) != service_class(b) ? service_class(a) < service_class(b) : a->number < b->number;
}

static void notify_first_waiter(resource_queue *queue)
{
    pool_task *first = TAILQ_FIRST(&queue->waiters);
    queue->first_waiter_class = first ? service_class(first) : INT_MAX;
    if (first)
        pthread_cond_signal(&first->wake);
}

static void add_waiter(resource_queue *queue, pool_task *task)
{
    pool_task *later = TAILQ_FIRST(&queue->waiters);
    while (later && goes_before(later, task))
        later = TAILQ_NEXT(later, link);
    if (later)
        TAILQ_INSERT_BEFORE(later, task, link);
    else
        TAILQ_INSERT_TAIL(&queue->waiters, task, link);
    notify_first_waiter(queue);
}

/* Waits until the task is woken or the holders of the CPU slots may have stalled. Returns whether they have.
 */
static bool wait_unless_stalled(pool_task *task)
{
    thread_pool *pool = task->pool;
    double deadline = pool->last_progress_at + STALL_SECONDS;
    struct timespec until = {.tv_sec = (time_t)deadline,
                             .tv_nsec = (long)(1e9 * (deadline - floor(deadline)))};
    pthread_cond_timedwait(&task->wake, &pool->lock, &until);
    return monotonic_seconds() >= pool->last_progress_at + STALL_SECONDS;
}

/* Returns false, without the slot, if the task is cancelled. */
static bool take_slot(pool_task *task, pool_resource resource)
{
    resource_queue *queue = &task->pool->resources[resource];
    add_waiter(queue, task);
    for (bool has_stalled = false; !task->is_cancelled;) {
        bool is_first = TAILQ_FIRST(&queue->waiters) == task;
        if (is_first && (queue->n_holders < queue->n_slots || has_stalled)) {
            task->holds[resource] = true;
            queue->n_holders++;
            break;
        }
        has_stalled = false;
        if (is_first && resource == RESOURCE_CPU)
            has_stalled = wait_unless_stalled(task);
        else
            pthread_cond_wait(&task->wake, &task->pool->lock);
    }
    TAILQ_REMOVE(&queue->waiters, task, link);
    notify_first_waiter(queue);
    task->service_counted_at = monotonic_seconds();
    if (task->holds[RESOURCE_CPU])
        task->pool->last_progress_at = task->service_counted_at;
    return task->holds[resource];
}

static void give_up_slot(pool_task *task, pool_resource resource)
{
    if (!task->holds[resource])
        return;
    resource_queue *queue = &task->pool->resources[resource];
    task->holds[resource] = false;
    queue->n_holders--;
    notify_first_waiter(queue);
}

/* ---- Threads ---- */

/* Returns null once the pool is closing and has no tasks left. The caller holds the lock. */
static pool_task *wait_for_task(thread_pool *pool)
{
    while (TAILQ_EMPTY(&pool->posted) && !pool->is_closing)
        pthread_cond_wait(&pool->has_task, &pool->lock);
    pool_task *task = TAILQ_FIRST(&pool->posted);
    if (task)
        TAILQ_REMOVE(&pool->posted, task, link);
    return task;
}

/* Returns whether the task became a long one. */
static bool run_task(thread_pool *pool, pool_task *task)
{
    task->service_counted_at = monotonic_seconds();
    task->cpu_seconds_at_start = thread_cpu_seconds();
    task->run(task->owner);

    bool was_long = task->is_long;
    pthread_mutex_lock(&pool->lock);
    pool->n_short_tasks -= !was_long;
    for (int resource = 0; resource < N_RESOURCES; resource++)
        give_up_slot(task, (pool_resource)resource);
    pthread_mutex_unlock(&pool->lock);
    task->on_done(task->owner);
    return was_long;
}

/* A thread ends with its first long task, since it could not raise its priority again without privileges. */
static void *run_thread(void *argument)
{
    thread_pool *pool = argument;
    pthread_setname_np(pthread_self(), "glim-requests");
    bool was_long = false;
    pthread_mutex_lock(&pool->lock);
    for (pool_task *task; !was_long && (task = wait_for_task(pool));) {
        pthread_mutex_unlock(&pool->lock);
        was_long = run_task(pool, task);
        pthread_mutex_lock(&pool->lock);
    }
    pool->n_long_threads -= was_long;
    pool->n_short_threads -= !was_long;
    pthread_cond_signal(&pool->has_no_thread);
    thread_unlock_and_end(&pool->joiner, &pool->lock);
    return NULL;
}

/* Returns 0, or the errno of a failure. The caller holds the lock. */
static int add_short_thread(thread_pool *pool)
{
    int failure = thread_start(run_thread, pool);
    pool->n_short_threads += failure == 0;
    return failure;
}

static bool become_long(pool_task *task)
{
    thread_pool *pool = task->pool;
    pthread_mutex_lock(&pool->lock);
    /* The replacement starts first, because it inherits this thread's priority. */
    task->is_long = pool->n_long_threads < pool->max_long_threads && add_short_thread(pool) == 0;
    if (task->is_long) {
        pool->n_short_tasks--;
        pool->n_short_threads--;
        pool->n_long_threads++;
    }
    pthread_mutex_unlock(&pool->lock);
    /* On Linux, this changes the priority of the calling thread alone. */
    if (task->is_long)
        setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + LONG_TASK_NICENESS);
    return task->is_long;
}

/* ---- The pool ---- */

thread_pool *thread_pool_open(const int n_slots[N_RESOURCES], int max_long_tasks, error *err)
{
    thread_pool *pool = xcalloc(1, sizeof *pool);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_task, NULL);
    pthread_cond_init(&pool->has_no_thread, NULL);
    TAILQ_INIT(&pool->posted);
    pool->max_long_threads = max_long_tasks;
    for (int resource = 0; resource < N_RESOURCES; resource++) {
        resource_queue *queue = &pool->resources[resource];
        queue->n_slots = n_slots[resource];
        queue->first_waiter_class = INT_MAX;
        TAILQ_INIT(&queue->waiters);
    }
    pthread_mutex_lock(&pool->lock);
    int failure = add_short_thread(pool);
    pthread_mutex_unlock(&pool->lock);
    if (failure == 0)
        return pool;
    fail(err, "cannot start a worker thread: %s", strerror(failure));
    thread_pool_close(pool);
    return NULL;
}

void thread_pool_close(thread_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_cond_broadcast(&pool->has_task);
    while (pool->n_short_threads + pool->n_long_threads > 0)
        pthread_cond_wait(&pool->has_no_thread, &pool->lock);
    thread_unlock_and_join_all(&pool->joiner, &pool->lock);
    pthread_cond_destroy(&pool->has_task);
    pthread_cond_destroy(&pool->has_no_thread);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

/* ---- Tasks ---- */

void pool_task_init(pool_task *task, thread_pool *pool, void (*on_done)(void *owner), void *owner)
{
    *task = (pool_task){.on_done = on_done, .owner = owner, .pool = pool};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&task->wake, &attributes);
    pthread_condattr_destroy(&attributes);
}

void pool_task_destroy(pool_task *task)
{
    pthread_cond_destroy(&task->wake);
}

void pool_task_post(pool_task *task, void (*run)(void *owner))
{
    thread_pool *pool = task->pool;
    task->run = run;
    task->is_long = false;
    task->service_seconds = 0;
    pthread_mutex_lock(&pool->lock);
    task->number = pool->n_posted++;
    TAILQ_INSERT_TAIL(&pool->posted, task, link);
    /* If no thread can be added, the task waits for one of the others. */
    if (++pool->n_short_tasks > pool->n_short_threads && pool->n_short_threads < MAX_SHORT_THREADS)
        add_short_thread(pool);
    pthread_cond_signal(&pool->has_task);
    pthread_mutex_unlock(&pool->lock);
}

void pool_task_cancel(pool_task *task)
{
    if (atomic_exchange(&task->is_cancelled, true))
        return;
    pthread_mutex_lock(&task->pool->lock);
    pthread_cond_signal(&task->wake);
    pthread_mutex_unlock(&task->pool->lock);
}

/* Returns the seconds that it has added. */
static double count_service(pool_task *task)
{
    double now = monotonic_seconds(), elapsed = now - task->service_counted_at;
    task->service_seconds += elapsed;
    task->service_counted_at = now;
    return elapsed;
}

/* Processor time decides, so that a small task stays short on a busy machine. Reading it is a system call,
 * which is needed only once that much real time has passed. */
static bool has_outgrown_short(const pool_task *task)
{
    return task->service_seconds > SHORT_TASK_SECONDS &&
           thread_cpu_seconds() - task->cpu_seconds_at_start > SHORT_TASK_SECONDS;
}

/* Gives up any CPU slot, and waits for a slot of the resource. */
static task_verdict requeue_for(pool_task *task, pool_resource resource)
{
    if (!task->is_long && !become_long(task))
        return TASK_NO_THREAD;
    pthread_mutex_lock(&task->pool->lock);
    give_up_slot(task, RESOURCE_CPU);
    bool has_slot = take_slot(task, resource);
    pthread_mutex_unlock(&task->pool->lock);
    return has_slot ? TASK_CONTINUES : TASK_CANCELLED;
}

task_verdict pool_task_checkpoint(pool_task *task, bool expects_long_work)
{
    if (task->is_cancelled)
        return TASK_CANCELLED;
    double elapsed = count_service(task);
    if (task->holds[RESOURCE_FETCH] || (!task->is_long && !expects_long_work && !has_outgrown_short(task)))
        return TASK_CONTINUES;
    if (task->holds[RESOURCE_CPU]) {
        const resource_queue *cpu = &task->pool->resources[RESOURCE_CPU];
        task->pool->last_progress_at = task->service_counted_at;
        bool has_been_replaced = elapsed >= STALL_SECONDS && cpu->n_holders > cpu->n_slots;
        if (cpu->first_waiter_class >= service_class(task) && !has_been_replaced)
            return TASK_CONTINUES;
    }
    return requeue_for(task, RESOURCE_CPU);
}

task_verdict pool_task_acquire(pool_task *task, pool_resource resource)
{
    count_service(task);
    task_verdict verdict = requeue_for(task, resource);
    return verdict == TASK_CONTINUES ? pool_task_checkpoint(task, false) : verdict;
}

void pool_task_release(pool_task *task, pool_resource resource)
{
    if (!task->holds[resource])
        return;
    count_service(task);
    pthread_mutex_lock(&task->pool->lock);
    give_up_slot(task, resource);
    pthread_mutex_unlock(&task->pool->lock);
}
