/* What routers and operators see of a replica's prefix cache: its KV events, and a reset. */
#include "engine/loop/replica.h"

void replica_publish_kv_events(replica *rep)
{
    buffer *log = &rep->scheduler.cache.events;
    if (!rep->publisher || log->length == 0)
        return;
    kv_event_publisher_send(rep->publisher, log, rep->worker->model_info.selection_limit > 0);
    cache_events_truncate(log, 0);
}

/* ---- Resetting ---- */

static void answer_reset(replica *rep, bool has_succeeded)
{
    replica_publish_kv_events(rep);
    pthread_mutex_lock(rep->queue.lock);
    rep->reset->has_failed |= !has_succeeded;
    rep->reset->n_unanswered--;
    pthread_cond_broadcast(rep->queue.has_input);
    pthread_mutex_unlock(rep->queue.lock);
    rep->reset = NULL;
    rep->has_erased_disk = false;
}

/* Whatever it waits for wakes the engine loop: the step in flight, or the end of a transfer between tiers. */
bool replica_is_resetting(replica *rep)
{
    if (!rep->reset)
        return false;
    scheduler *s = &rep->scheduler;
    cache_reset_options options = rep->reset->options;
    error cause;
    if (!cluster_is_healthy(rep->worker->site.ranks, &cause) || s->remote_kv_wait.length > 0 ||
        (s->running.length > 0 && !options.preempts)) {
        answer_reset(rep, false);
        return false;
    }
    if (s->running.length > 0) {
        scheduler_preempt_all(s, "the prefix cache is being reset");
        return true;
    }
    if (!prefix_cache_is_unused(&s->cache))
        return true;
    if (options.includes_disk && s->cache.pages.disk.size > 0 && !rep->has_erased_disk) {
        prefix_cache_erase_disk(&s->cache);
        rep->has_erased_disk = true;
        return true;
    }
    prefix_cache_clear(&s->cache, options.includes_disk);
    answer_reset(rep, true);
    return false;
}
