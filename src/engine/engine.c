/* Opening and closing an engine, and what other threads may ask about it. submit.c has its requests. */
#include "base/reclaimer.h"
#include "cluster/auth.h"
#include "engine/engine_internal.h"

#include <stdlib.h>

static void post_notice(void *engine, const transfer_result *notice)
{
    engine_post(engine, &engine_queue_of(engine, notice->request_id)->pending.notices, notice,
                sizeof *notice);
}

/* ---- Opening and closing ---- */

/* This comes before the weights are loaded, so that a busy port is reported at once. */
static bool open_publishers(glim_engine *e, const deployment *where, error *err)
{
    for (int32_t i = 0; i < MAX(where->site.place.dp_size, 1); i++) {
        const kv_events_options *options = &where->kv_events;
        if (where->kv_events_by_replica && where->kv_events_by_replica[i].is_enabled)
            options = &where->kv_events_by_replica[i];
        if (!options->is_enabled)
            continue;
        e->publishers[i] = kv_event_publisher_open(options, i, err);
        if (!e->publishers[i])
            return false;
    }
    return true;
}

static void *run_loop(void *loop)
{
    pthread_setname_np(pthread_self(), "glim-engine");
    return engine_loop_run(loop);
}

static bool start_loops(glim_engine *e, const glim_options *options, error *err)
{
    const glim_model *model = &e->worker.model_info;
    e->requests = (request_context){
        .model = model,
        .generation = &e->worker.config.checkpoint.generation,
        .lookahead = model_cache_lookahead(&e->worker.config),
        .lookup = e->worker.config.options.lookup,
        .has_cluster_key = auth_cluster_key().length > 0,
        .user_token_id =
            model->tokenizer ? tokenizer_find(model->tokenizer, span_of("<|user|>")) : GLIM_NO_TOKEN};
    e->n_replicas = e->worker.config.parallel.dp_size;
    e->n_loops = config_has_dp_moe(&e->worker.config) ? 1 : e->n_replicas;
    e->replicas = xcalloc((size_t)e->n_replicas, sizeof *e->replicas);
    e->loops = xcalloc((size_t)e->n_loops, sizeof *e->loops);
    e->affinity = e->n_replicas > 1 ? xcalloc(1, sizeof *e->affinity) : NULL;
    for (int32_t i = 0; i < e->n_replicas; i++)
        replica_init(&e->replicas[i], &e->worker, i, &e->sync.lock, &e->sync.has_input, options,
                     e->publishers[i]);
    cluster_on_transfer_result(e->worker.site.ranks, post_notice, e);
    int code = 0;
    for (int32_t i = 0; code == 0 && i < e->n_loops; i++) {
        engine_loop *loop = &e->loops[i];
        *loop = (engine_loop){
            .sync = &e->sync, .replicas = &e->replicas[i], .n_replicas = e->n_replicas / e->n_loops};
        code = pthread_create(&loop->thread, NULL, run_loop, loop);
        loop->has_thread = code == 0;
    }
    return code == 0 || fail(err, "cannot start the engine's thread: %s", strerror(code));
}

glim_engine *engine_open_at(device *dev, const glim_options *options, const deployment *where, error *err)
{
    glim_engine *e = xcalloc(1, sizeof *e);
    e->seed = options->seed;
    if (options->seed == 0 && !options->has_seed)
        os_random_bytes(&e->seed, sizeof e->seed);
    pthread_mutex_init(&e->sync.lock, NULL);
    pthread_cond_init(&e->sync.has_input, NULL);
    if (open_publishers(e, where, err) && worker_load(&e->worker, dev, options, where, err) &&
        start_loops(e, options, err))
        return e;
    glim_close(e);
    return NULL;
}

device *engine_open_device(const glim_options *options, error *err)
{
    static const device_kind kinds[] = {[GLIM_DEVICE_AUTO] = DEVICE_AUTO,
                                        [GLIM_DEVICE_CPU] = DEVICE_CPU,
                                        [GLIM_DEVICE_CUDA] = DEVICE_CUDA,
                                        [GLIM_DEVICE_ROCM] = DEVICE_ROCM};
    if ((size_t)options->device >= COUNT_OF(kinds)) {
        fail(err, "there is no device of kind %d", options->device);
        return NULL;
    }
    device *dev = device_open(kinds[options->device], err);
    if (!dev || !options->emulate_arch || device_emulate_arch(dev, options->emulate_arch, err))
        return dev;
    error_prefix(err, "--emulate-arch");
    device_close(dev);
    return NULL;
}

bool engine_export_error(glim_error *to, const error *from)
{
    _Static_assert(sizeof to->message == sizeof from->message, "a message is copied whole");
    memcpy(to->message, from->message, strlen(from->message) + 1);
    to->field = NULL;
    return false;
}

glim_engine *engine_lead(const glim_options *options, const deployment *where, error *err)
{
    device *dev = engine_open_device(options, err);
    glim_engine *e = dev ? engine_open_at(dev, options, where, err) : NULL;
    if (e)
        e->own_device = dev;
    else
        device_close(dev);
    return e;
}

bool engine_follow(const glim_options *options, const deployment *where, error *err)
{
    device *dev = engine_open_device(options, err);
    worker *w = xcalloc(1, sizeof *w);
    bool ok = dev && worker_load(w, dev, options, where, err);
    if (ok && where->on_follower_loaded)
        where->on_follower_loaded(where->user);
    if (ok)
        executor_follow(w);
    worker_unload(w);
    free(w);
    device_close(dev);
    return ok;
}

glim_engine *glim_open(const glim_options *options, glim_error *err)
{
    error cause;
    glim_engine *e = engine_lead(options, &(deployment){0}, &cause);
    if (!e)
        engine_export_error(err, &cause);
    return e;
}

void glim_close(glim_engine *engine)
{
    glim_engine *e = engine;
    if (!e)
        return;
    pthread_mutex_lock(&e->sync.lock);
    e->sync.is_closing = true;
    pthread_cond_broadcast(&e->sync.has_input);
    pthread_mutex_unlock(&e->sync.lock);
    for (const engine_loop *loop = e->loops; loop && loop < e->loops + e->n_loops && loop->has_thread; loop++)
        pthread_join(loop->thread, NULL);
    if (e->replicas) {
        cluster_on_transfer_result(e->worker.site.ranks, NULL, NULL);
        executor_shut_down(&e->worker);
    }
    worker_unload(&e->worker);
    for (int32_t i = 0; i < e->n_replicas; i++)
        replica_destroy(&e->replicas[i]);
    reclaimer_drain();
    for (size_t i = 0; i < COUNT_OF(e->publishers); i++)
        kv_event_publisher_close(e->publishers[i]);
    device_close(e->own_device);
    pthread_cond_destroy(&e->sync.has_input);
    pthread_mutex_destroy(&e->sync.lock);
    free(e->replicas);
    free(e->loops);
    free(e->affinity);
    free(e);
}

/* ---- Any thread ---- */

const worker *engine_worker(const glim_engine *engine)
{
    return &engine->worker;
}

const glim_model *glim_describe(const glim_engine *engine)
{
    return &engine->worker.model_info;
}

bool glim_healthy(glim_engine *engine, glim_error *err)
{
    error cause;
    return cluster_is_healthy(engine->worker.site.ranks, &cause) || engine_export_error(err, &cause);
}

bool engine_reset_prefix_cache(glim_engine *engine, cache_reset_options options)
{
    engine_sync *sync = &engine->sync;
    cache_reset reset = {.options = options, .n_unanswered = engine->n_replicas};
    pthread_mutex_lock(&sync->lock);
    while (engine->is_resetting_cache)
        pthread_cond_wait(&sync->has_input, &sync->lock);
    engine->is_resetting_cache = true;
    for (int32_t i = 0; i < engine->n_replicas; i++)
        engine->replicas[i].queue.pending.reset = &reset;
    pthread_cond_broadcast(&sync->has_input);
    while (reset.n_unanswered > 0)
        pthread_cond_wait(&sync->has_input, &sync->lock);
    engine->is_resetting_cache = false;
    pthread_cond_broadcast(&sync->has_input);
    pthread_mutex_unlock(&sync->lock);
    return !reset.has_failed;
}

int32_t engine_count_stalled_checks(glim_engine *engine)
{
    int32_t max_checks = 0;
    pthread_mutex_lock(&engine->sync.lock);
    for (int32_t i = 0; i < engine->n_loops; i++) {
        uint64_t n_iterations = engine->loops[i].n_iterations;
        bool is_stalled = n_iterations % 2 == 1 && n_iterations == engine->watchdog[i].n_iterations;
        engine->watchdog[i].n_checks = is_stalled ? engine->watchdog[i].n_checks + 1 : 0;
        engine->watchdog[i].n_iterations = n_iterations;
        max_checks = MAX(max_checks, engine->watchdog[i].n_checks);
    }
    pthread_mutex_unlock(&engine->sync.lock);
    return max_checks;
}

/* clang-format off */
#define FOR_EACH_STATISTIC(X) \
    X(n_running) X(n_waiting) X(n_pages) X(n_free_pages) X(n_slots) X(n_free_slots) X(n_steps) X(n_preemptions) \
    X(n_prompt_tokens) X(n_generated_tokens) X(n_prefix_queries) X(n_prefix_hits) X(n_rounds) X(n_drafts) \
    X(n_encoded_pictures) X(n_expert_uses) X(n_expert_misses) X(n_expert_swaps) X(n_held_prompts) \
    X(n_given_prompts) X(n_unclaimed_prompts) X(n_fetched_prompts) X(n_lost_prompts) X(n_prefill_tokens) \
    X(n_host_hits) X(n_disk_hits) X(n_lookup_rounds) X(n_lookup_drafts) X(n_accepted_lookup_drafts)
/* clang-format on */

glim_stats engine_read_replica_stats(glim_engine *engine, int32_t first, int32_t count)
{
    glim_stats total = {0};
    pthread_mutex_lock(&engine->sync.lock);
    for (const replica *rep = engine->replicas + first; rep < engine->replicas + first + count; rep++) {
#define ADD(name) total.name += rep->queue.stats.name;
        FOR_EACH_STATISTIC(ADD)
#undef ADD
        for (int32_t i = 0; i < GLIM_MAX_DRAFTS; i++)
            total.n_accepted_drafts[i] += rep->queue.stats.n_accepted_drafts[i];
    }
    pthread_mutex_unlock(&engine->sync.lock);
    return total;
}

glim_stats glim_read_stats(glim_engine *engine)
{
    return engine_read_replica_stats(engine, 0, engine->n_replicas);
}
