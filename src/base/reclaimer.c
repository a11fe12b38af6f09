#include "base/reclaimer.h"

#include "base/buffer.h"
#include "base/threads.h"

#include <sys/resource.h>

/* Like the threads that prepare large requests, this one gives way to those that every client waits for. */
enum { NICENESS = 5 };

typedef struct {
    void (*destroy)(void *object);
    void *object;
} posted_object;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_ended;
    buffer posted; /* of posted_object */
    bool has_thread, is_draining;
    thread_joiner joiner;
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER,
           .has_work = PTHREAD_COND_INITIALIZER,
           .has_ended = PTHREAD_COND_INITIALIZER};

/* Two buffers take turns, so that posting seldom allocates. */
static void *run_reclaimer(void *unused)
{
    pthread_setname_np(pthread_self(), "glim-reclaimer");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + NICENESS);
    buffer spare = {0};
    pthread_mutex_lock(&queue.lock);
    while (queue.posted.length > 0 || !queue.is_draining) {
        if (queue.posted.length == 0) {
            pthread_cond_wait(&queue.has_work, &queue.lock);
            continue;
        }
        buffer taken = queue.posted;
        queue.posted = spare;
        pthread_mutex_unlock(&queue.lock);
        const posted_object *items = (const posted_object *)taken.data;
        for (size_t i = 0; i < taken.length / sizeof *items; i++)
            items[i].destroy(items[i].object);
        buffer_truncate(&taken, 0);
        spare = taken;
        pthread_mutex_lock(&queue.lock);
    }
    buffer_free(&spare);
    buffer_free(&queue.posted);
    queue.has_thread = false;
    queue.is_draining = false;
    pthread_cond_broadcast(&queue.has_ended);
    thread_unlock_and_end(&queue.joiner, &queue.lock);
    return unused;
}

void reclaimer_post(void (*destroy)(void *object), void *object)
{
    pthread_mutex_lock(&queue.lock);
    queue.has_thread = queue.has_thread || thread_start(run_reclaimer, NULL) == 0;
    bool is_posted = queue.has_thread;
    if (is_posted)
        buffer_append(&queue.posted, &(posted_object){destroy, object}, sizeof(posted_object));
    pthread_mutex_unlock(&queue.lock);
    if (is_posted)
        pthread_cond_signal(&queue.has_work);
    else
        destroy(object);
}

void reclaimer_drain(void)
{
    pthread_mutex_lock(&queue.lock);
    queue.is_draining = queue.has_thread;
    pthread_cond_signal(&queue.has_work);
    while (queue.is_draining)
        pthread_cond_wait(&queue.has_ended, &queue.lock);
    thread_unlock_and_join_all(&queue.joiner, &queue.lock);
}
