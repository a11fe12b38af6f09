#include "server/startup_thread.h"

#include "base/common.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A model that loads within this time refuses nobody, since its first clients wait in the backlog. */
enum { QUIET_SECONDS = 1 };

/* Handlers of fork() take no argument, so the state is static. */
static struct {
    pthread_mutex_t lock;
    struct event_base *loop; /* null if there is no thread */
    pthread_t thread;
    int stop_fd; /* an eventfd */
    struct event *stop_event;
    double answers_from; /* by monotonic_seconds() */
} startup = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void on_stop(evutil_socket_t fd, short events, void *loop)
{
    (void)fd, (void)events;
    event_base_loopbreak(loop);
}

static void *run_loop(void *loop)
{
    int quiet_ms = (int)(1e3 * MAX(startup.answers_from - monotonic_seconds(), 0));
    if (poll(&(struct pollfd){.fd = startup.stop_fd, .events = POLLIN}, 1, quiet_ms) <= 0)
        event_base_dispatch(loop);
    return NULL;
}

static void create_thread(void)
{
    if (pthread_create(&startup.thread, NULL, run_loop, startup.loop) != 0)
        die("cannot start the thread that answers requests during start-up");
}

static void join_thread(void)
{
    eventfd_t n_stops;
    eventfd_write(startup.stop_fd, 1);
    pthread_join(startup.thread, NULL);
    eventfd_read(startup.stop_fd, &n_stops);
}

static void before_fork(void)
{
    pthread_mutex_lock(&startup.lock);
    if (startup.loop)
        join_thread();
}

static void after_fork_in_parent(void)
{
    if (startup.loop)
        create_thread();
    pthread_mutex_unlock(&startup.lock);
}

static void after_fork_in_child(void)
{
    startup.loop = NULL;
    pthread_mutex_unlock(&startup.lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

bool startup_thread_start(struct event_base *loop, error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    int stop_fd = eventfd(0, EFD_CLOEXEC);
    if (stop_fd < 0)
        return fail(err, "cannot create an eventfd: %s", strerror(errno));
    pthread_mutex_lock(&startup.lock);
    INVARIANT(!startup.loop);
    startup.loop = loop;
    startup.stop_fd = stop_fd;
    startup.stop_event = event_new(loop, stop_fd, EV_READ | EV_PERSIST, on_stop, loop);
    startup.answers_from = monotonic_seconds() + QUIET_SECONDS;
    event_add(startup.stop_event, NULL);
    create_thread();
    pthread_mutex_unlock(&startup.lock);
    return true;
}

void startup_thread_stop(void)
{
    pthread_mutex_lock(&startup.lock);
    if (startup.loop) {
        join_thread();
        event_free(startup.stop_event);
        close(startup.stop_fd);
        startup.loop = NULL;
    }
    pthread_mutex_unlock(&startup.lock);
}
