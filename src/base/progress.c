#include "base/progress.h"

#include <pthread.h>

static struct {
    pthread_mutex_t lock;
    const char *stage;
    double done_bytes, total_bytes;
} latest = {.lock = PTHREAD_MUTEX_INITIALIZER, .stage = "finding the checkpoint"};

void progress_set(const char *stage, double done_bytes, double total_bytes)
{
    pthread_mutex_lock(&latest.lock);
    latest.stage = stage;
    latest.done_bytes = done_bytes;
    latest.total_bytes = total_bytes;
    pthread_mutex_unlock(&latest.lock);
}

void progress_describe(error *description)
{
    pthread_mutex_lock(&latest.lock);
    if (latest.total_bytes > 0)
        fail(description, "%s, %d%% of %.1f GB", latest.stage,
             (int)(100 * latest.done_bytes / latest.total_bytes), latest.total_bytes / 1e9);
    else
        fail(description, "%s", latest.stage);
    pthread_mutex_unlock(&latest.lock);
}
