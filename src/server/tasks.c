#include "server/tasks.h"

#include "base/common.h"

#include <errno.h>
#include <event2/event.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

typedef struct {
    task *first, *last;
} task_queue;

static void queue_push(task_queue *queue, task *t)
{
    t->next = NULL;
    *(queue->first ? &queue->last->next : &queue->first) = t;
    queue->last = t;
}

static task *queue_pop(task_queue *queue)
{
    task *t = queue->first;
    if (t)
        queue->first = t->next;
    return t;
}

/* ---- Workers ---- */

struct worker_pool {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    task_queue queue;
    bool is_closing;
    int niceness;
    int n_unfinished; /* tasks, queued or running */
    int n_threads, max_threads;
    pthread_t threads[];
};

/* Null once the pool is closing and has run dry. */
static task *wait_for_task(worker_pool *pool, bool has_finished_one)
{
    pthread_mutex_lock(&pool->lock);
    pool->n_unfinished -= has_finished_one;
    while (!pool->queue.first && !pool->is_closing)
        pthread_cond_wait(&pool->changed, &pool->lock);
    task *t = queue_pop(&pool->queue);
    pthread_mutex_unlock(&pool->lock);
    return t;
}

static void *work(void *argument)
{
    worker_pool *pool = argument;
    /* On Linux this is the calling thread's alone. */
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + pool->niceness);
    for (task *t = wait_for_task(pool, false); t; t = wait_for_task(pool, true))
        t->run(t->owner);
    return NULL;
}

/* Returns 0, or the cause of failure. */
static int add_thread(worker_pool *pool)
{
    int cause = pthread_create(&pool->threads[pool->n_threads], NULL, work, pool);
    pool->n_threads += cause == 0;
    return cause;
}

worker_pool *worker_pool_open(int max_threads, int niceness, error *err)
{
    worker_pool *pool = xcalloc(1, sizeof *pool + (size_t)max_threads * sizeof *pool->threads);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pool->max_threads = max_threads;
    pool->niceness = niceness;
    int cause = add_thread(pool);
    if (cause == 0)
        return pool;
    fail(err, "cannot start a worker thread: %s", strerror(cause));
    worker_pool_close(pool);
    return NULL;
}

void worker_pool_close(worker_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->n_threads; i++)
        pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void worker_pool_post(worker_pool *pool, task *t)
{
    pthread_mutex_lock(&pool->lock);
    queue_push(&pool->queue, t);
    /* If no thread can be added, the task waits for one of the others. */
    if (++pool->n_unfinished > pool->n_threads && pool->n_threads < pool->max_threads)
        add_thread(pool);
    pthread_cond_signal(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* ---- The inbox ---- */

struct inbox {
    pthread_mutex_t lock;
    task_queue queue;
    int bell; /* an eventfd, rung when the queue stops being empty */
    struct event *ringing;
};

static void empty_inbox(evutil_socket_t bell, short events, void *argument)
{
    (void)events;
    inbox *box = argument;
    eventfd_t n_rings;
    eventfd_read(bell, &n_rings);
    pthread_mutex_lock(&box->lock);
    task_queue burst = box->queue;
    box->queue = (task_queue){0};
    pthread_mutex_unlock(&box->lock);
    for (task *t; (t = queue_pop(&burst));)
        t->run(t->owner);
}

inbox *inbox_open(struct event_base *loop, error *err)
{
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell < 0) {
        fail(err, "cannot create an eventfd: %s", strerror(errno));
        return NULL;
    }
    inbox *box = xcalloc(1, sizeof *box);
    pthread_mutex_init(&box->lock, NULL);
    box->bell = bell;
    box->ringing = event_new(loop, bell, EV_READ | EV_PERSIST, empty_inbox, box);
    event_add(box->ringing, NULL);
    return box;
}

void inbox_close(inbox *box)
{
    if (!box)
        return;
    INVARIANT(!box->queue.first);
    event_free(box->ringing);
    close(box->bell);
    pthread_mutex_destroy(&box->lock);
    free(box);
}

void inbox_post(inbox *box, task *t)
{
    pthread_mutex_lock(&box->lock);
    bool was_empty = !box->queue.first;
    queue_push(&box->queue, t);
    pthread_mutex_unlock(&box->lock);
    if (was_empty)
        eventfd_write(box->bell, 1);
}
