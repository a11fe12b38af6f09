#include "server/request/loop_queue.h"

#include "base/common.h"

#include <errno.h>
#include <event2/event.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct loop_queue {
    pthread_mutex_t lock;
    loop_task *first, *last;
    int wake_fd; /* an eventfd, which is signalled when the queue stops being empty */
    struct event *wake_event;
};

static void run_tasks(evutil_socket_t wake_fd, short events, void *argument)
{
    (void)events;
    loop_queue *queue = argument;
    eventfd_t n_wakes;
    eventfd_read(wake_fd, &n_wakes);
    pthread_mutex_lock(&queue->lock);
    loop_task *next = queue->first;
    queue->first = NULL;
    pthread_mutex_unlock(&queue->lock);
    for (loop_task *task; (task = next);) {
        next = task->next; /* running the task may free it, or post it again */
        task->run(task->owner);
    }
}

loop_queue *loop_queue_open(struct event_base *loop, error *err)
{
    int wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0) {
        fail(err, "cannot create an eventfd: %s", strerror(errno));
        return NULL;
    }
    loop_queue *queue = xcalloc(1, sizeof *queue);
    pthread_mutex_init(&queue->lock, NULL);
    queue->wake_fd = wake_fd;
    queue->wake_event = event_new(loop, wake_fd, EV_READ | EV_PERSIST, run_tasks, queue);
    event_add(queue->wake_event, NULL);
    return queue;
}

void loop_queue_close(loop_queue *queue)
{
    if (!queue)
        return;
    INVARIANT(!queue->first);
    event_free(queue->wake_event);
    close(queue->wake_fd);
    pthread_mutex_destroy(&queue->lock);
    free(queue);
}

void loop_queue_post(loop_queue *queue, loop_task *task)
{
    task->next = NULL;
    pthread_mutex_lock(&queue->lock);
    bool was_empty = !queue->first;
    *(was_empty ? &queue->first : &queue->last->next) = task;
    queue->last = task;
    pthread_mutex_unlock(&queue->lock);
    if (was_empty)
        eventfd_write(queue->wake_fd, 1);
}
