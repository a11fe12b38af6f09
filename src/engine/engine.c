/* The engine's thread and its step loop, and the mailbox through which other threads reach it. */
#include "engine/engine.h"

#include "base/log.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "engine/validation.h"
#include "ops/random.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

/* What other threads have asked for since the engine last looked. */
typedef struct {
    request *first, *last;
    int32_t n_requests;
    glim_request_id *cancelled;
    size_t n_cancelled;
} mail;

struct glim_engine {
    /* Constant once open. */
    device *own_device; /* null if it is borrowed */
    loaded_model model;
    uint64_t seed;
    pthread_t thread;

    /* The engine thread's. */
    scheduler scheduler;
    const step *in_flight;
    glim_stats tallies; /* of tokens and drafts */
    struct {
        double at;
        int32_t n_drafts;
    } latest_results;

    /* Under the lock, which is never held during a callback or a device call. */
    pthread_mutex_t lock;
    pthread_cond_t has_mail;
    mail mail;
    glim_request_id last_id;
    glim_stats stats;
    bool is_closing;
    bool has_failed; /* only the engine thread writes these two, so it reads them freely */
    error failure;
};

/* ---- The engine's thread ---- */

static void publish_stats(glim_engine *e)
{
    const scheduler *s = &e->scheduler;
    expert_tallies experts = runner_tally_experts(e->model.runner);
    pthread_mutex_lock(&e->lock);
    e->stats = (glim_stats){
        .n_running = s->running.length,
        .n_waiting = s->waiting.length + e->mail.n_requests,
        .n_pages = s->cache.pages.device.size,
        .n_free_pages = s->cache.pages.device.n_free,
        .n_slots = s->slots.size,
        .n_free_slots = s->slots.n_free,
        .n_steps = s->n_steps,
        .n_preemptions = s->n_preemptions,
        .n_prompt_tokens = e->tallies.n_prompt_tokens,
        .n_generated_tokens = e->tallies.n_generated_tokens,
        .n_prefix_queries = s->n_prefix_queries,
        .n_prefix_hits = s->n_prefix_hits,
        .n_rounds = e->tallies.n_rounds,
        .n_drafts = e->tallies.n_drafts,
        .n_encoded_pictures = runner_count_encoded_pictures(e->model.runner),
        .n_expert_uses = experts.n_uses,
        .n_expert_misses = experts.n_misses,
        .n_expert_swaps = experts.n_swaps,
    };
    memcpy(e->stats.n_accepted_drafts, e->tallies.n_accepted_drafts, sizeof e->stats.n_accepted_drafts);
    pthread_mutex_unlock(&e->lock);
}

static void send_final_event(glim_engine *e, request *r)
{
    publish_stats(e);
    request_send_event(r);
    request_free(r);
}

static void retire(glim_engine *e, request *r)
{
    scheduler_remove(&e->scheduler, &r->seq);
    send_final_event(e, r);
}

static void end_early(glim_engine *e, sequence *seq, glim_finish finish, const char *cause)
{
    request_end(request_of(seq), finish, cause);
    retire(e, request_of(seq));
}

static void end_all(glim_engine *e, glim_finish finish, const char *cause)
{
    while (scheduler_oldest(&e->scheduler))
        end_early(e, scheduler_oldest(&e->scheduler), finish, cause);
}

static void admit(glim_engine *e, request *r)
{
    if (e->has_failed)
        request_end(r, GLIM_FINISH_ERROR, e->failure.message);
    if (r->finish)
        send_final_event(e, r);
    else
        scheduler_add(&e->scheduler, &r->seq);
}

/* Sleeps while there is nothing to do. Returns false once the engine has closed. */
static bool read_mail(glim_engine *e)
{
    bool is_idle = !e->in_flight && !scheduler_oldest(&e->scheduler);
    pthread_mutex_lock(&e->lock);
    while (is_idle && !e->mail.first && e->mail.n_cancelled == 0 && !e->is_closing)
        pthread_cond_wait(&e->has_mail, &e->lock);
    mail m = e->mail;
    e->mail = (mail){0};
    bool is_closing = e->is_closing;
    pthread_mutex_unlock(&e->lock);

    for (request *r = m.first, *next; r; r = next) {
        next = r->next_submitted;
        admit(e, r);
    }
    for (size_t i = 0; i < m.n_cancelled; i++) {
        sequence *seq = scheduler_find(&e->scheduler, m.cancelled[i]);
        if (seq)
            end_early(e, seq, GLIM_FINISH_CANCELLED, NULL);
    }
    free(m.cancelled);
    if (is_closing)
        end_all(e, GLIM_FINISH_CANCELLED, NULL);
    /* A final event's callback may submit again, so the last look must find nothing. */
    return !(is_closing && is_idle && !m.first);
}

/* Each token has an event of its own. The last is left unsent, since a final one frees the sequence. */
static void take_results(glim_engine *e, const step_item *item, const sample_result *results, int32_t count)
{
    request *r = request_of(item->seq);
    int32_t position = item->position + item->n_rows - item->n_outputs + 1;
    for (int32_t i = 0; i < count && !r->finish; i++, position++) {
        request_send_event(r);
        request_accept(r, position, &results[i]);
        e->tallies.n_generated_tokens += r->has_token;
        if (position == MIN(r->seq.n_prompt, sequence_max_rows(&r->seq)))
            e->tallies.n_prompt_tokens += (uint64_t)r->seq.n_prompt;
    }
}

static void send_news(glim_engine *e, request *r)
{
    if (r->error)
        log_error("request %" PRIu64 " failed: %s", r->seq.id, r->error);
    if (r->finish)
        retire(e, r);
    else
        request_send_event(r);
}

static void fail_engine(glim_engine *e, error *cause)
{
    error_prefix(cause, "the device has failed");
    log_error("%s", cause->message);
    pthread_mutex_lock(&e->lock);
    e->failure = *cause;
    e->has_failed = true;
    pthread_mutex_unlock(&e->lock);
    end_all(e, GLIM_FINISH_ERROR, e->failure.message);
}

static void start_step(glim_engine *e, const step *next)
{
    double now = monotonic_seconds();
    runner_launch_forward(e->model.runner, next);
    for (int32_t i = next->n_generating; i < next->n_items; i++) {
        glim_times *times = &request_of(next->items[i].seq)->times;
        if (times->first_scheduled == 0)
            times->first_scheduled = now;
    }
}

/* Every earlier token of the step's sequences must have come. */
static void write_masks(glim_engine *e, const step *next)
{
    for (const step_item *item = next->items; item < next->items + next->n_items; item++) {
        if (!item->seq || !item->mask)
            continue;
        request *r = request_of(item->seq);
        int32_t drafts[MAX_DRAFTS] = {0}, n_drafts = next->round_rows > 0 ? item->n_rows - 1 : 0;
        if (n_drafts > 0 && !runner_read_drafts(e->model.runner, item, drafts))
            return;
        uint32_t *masks = runner_mask(e->model.runner, item->mask);
        if (!steering_fill_masks(&r->steering, &r->seq, drafts, n_drafts, masks, &r->failure))
            end_early(e, &r->seq, GLIM_FINISH_ERROR, r->failure.message);
    }
}

static int32_t count_results(const glim_engine *e, const step *done, int32_t item)
{
    return done->round_rows > 0 ? runner_count_kept(e->model.runner, item) : done->items[item].n_outputs;
}

static void weigh_drafts(glim_engine *e, const step *done)
{
    draft_length *drafting = &e->scheduler.drafting;
    double now = monotonic_seconds();
    if (done->n_generating == done->n_items)
        draft_length_note_step(drafting, done->n_items, e->latest_results.n_drafts,
                               now - e->latest_results.at);
    e->latest_results.at = now;
    e->latest_results.n_drafts = done->n_drafts;
    for (int32_t i = 0; done->round_rows > 0 && i < done->n_items; i++) {
        int32_t n_drafts = done->items[i].n_rows - 1, n_accepted = count_results(e, done, i) - 1;
        draft_length_note_sequence(drafting, n_drafts, n_accepted);
        e->tallies.n_rounds += n_drafts > 0;
        e->tallies.n_drafts += (uint64_t)n_drafts;
        for (int32_t draft = 0; draft < n_accepted; draft++)
            e->tallies.n_accepted_drafts[draft]++;
    }
}

static void finish_step(glim_engine *e, const step *done)
{
    error err;
    const sample_result *results = runner_collect(e->model.runner, &err);
    if (!results) {
        if (!e->has_failed)
            fail_engine(e, &err);
        return;
    }
    if (e->scheduler.drafting.most > 0)
        weigh_drafts(e, done);
    for (int32_t i = 0; i < done->n_items; i++) {
        const step_item *item = &done->items[i];
        if (item->seq)
            take_results(e, item, results, count_results(e, done, i));
        results += done->round_rows > 0 ? done->round_rows : item->n_outputs;
    }
    scheduler_complete(&e->scheduler, done);
    for (const step_item *item = done->items; item < done->items + done->n_items; item++)
        if (item->seq)
            send_news(e, request_of(item->seq));
    publish_stats(e);
}

/* The next step is queued before the current one's tokens are read, so the device never waits for the
 * host. The price is one wasted row for a request that stops before max_tokens. Masks depend on those
 * tokens, so they are made while the next forward pass runs, and only the choices wait for them.
 * A step that drafts is read at once: its drafts keep the device busy, and the next needs their positions. */
static void *run_steps(void *engine)
{
    glim_engine *e = engine;
    while (read_mail(e)) {
        const step *next = scheduler_plan(&e->scheduler);
        publish_stats(e);
        if (next)
            start_step(e, next);
        if (next && next->n_masks == 0)
            runner_launch_choices(e->model.runner, next);
        if (e->in_flight)
            finish_step(e, e->in_flight);
        if (next && next->n_masks > 0) {
            write_masks(e, next);
            runner_launch_choices(e->model.runner, next);
        }
        bool drafts = e->scheduler.drafting.most > 0;
        if (next && drafts)
            finish_step(e, next);
        e->in_flight = drafts ? NULL : next;
    }
    return NULL;
}

/* ---- Opening and closing ---- */

static void engine_free(glim_engine *e)
{
    scheduler_destroy(&e->scheduler);
    model_unload(&e->model);
    device_close(e->own_device);
    pthread_cond_destroy(&e->has_mail);
    pthread_mutex_destroy(&e->lock);
    free(e->mail.cancelled);
    free(e);
}

static bool start_thread(glim_engine *e, const glim_options *options, error *err)
{
    const memory_plan *plan = &e->model.plan;
    scheduler_init(&e->scheduler, e->model.facts.max_num_batched_tokens,
                   (cache_sizes){.n_pages = plan->n_pages,
                                 .n_slots = plan->n_slots,
                                 .n_snapshots = plan->n_snapshots,
                                 .n_host_pages = plan->n_host_pages,
                                 .n_host_snapshots = plan->n_host_snapshots});
    draft_length_init(&e->scheduler.drafting, options->num_speculative_tokens, options->fixed_draft_length,
                      plan->n_slots);
    publish_stats(e);
    int code = pthread_create(&e->thread, NULL, run_steps, e);
    return code == 0 || fail(err, "cannot start the engine's thread: %s", strerror(code));
}

glim_engine *engine_open(device *dev, const glim_options *options, error *err)
{
    glim_engine *e = xcalloc(1, sizeof *e);
    e->seed = options->seed;
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->has_mail, NULL);
    if (!model_load(&e->model, dev, options, err) || !start_thread(e, options, err)) {
        engine_free(e);
        return NULL;
    }
    return e;
}

device *engine_open_device(glim_device which, error *err)
{
    static const device_kind kinds[] = {[GLIM_DEVICE_AUTO] = DEVICE_AUTO,
                                        [GLIM_DEVICE_CPU] = DEVICE_CPU,
                                        [GLIM_DEVICE_CUDA] = DEVICE_CUDA,
                                        [GLIM_DEVICE_ROCM] = DEVICE_ROCM};
    if ((size_t)which < COUNT_OF(kinds))
        return device_open(kinds[which], err);
    fail(err, "there is no device of kind %d", which);
    return NULL;
}

bool export_error(glim_error *to, const error *from)
{
    _Static_assert(sizeof to->message == sizeof from->message, "a message is copied whole");
    memcpy(to->message, from->message, strlen(from->message) + 1);
    to->field = NULL;
    return false;
}

glim_engine *glim_open(const glim_options *options, glim_error *err)
{
    error cause;
    device *dev = engine_open_device(options->device, &cause);
    glim_engine *e = dev ? engine_open(dev, options, &cause) : NULL;
    if (!e) {
        device_close(dev);
        export_error(err, &cause);
        return NULL;
    }
    e->own_device = dev;
    return e;
}

void glim_close(glim_engine *engine)
{
    if (!engine)
        return;
    pthread_mutex_lock(&engine->lock);
    engine->is_closing = true;
    pthread_cond_signal(&engine->has_mail);
    pthread_mutex_unlock(&engine->lock);
    pthread_join(engine->thread, NULL);
    engine_free(engine);
}

/* ---- Any thread ---- */

const loaded_model *engine_model(const glim_engine *engine)
{
    return &engine->model;
}

const glim_model *glim_describe(const glim_engine *engine)
{
    return &engine->model.facts;
}

glim_request glim_request_defaults(const glim_engine *engine)
{
    return (glim_request){
        .max_tokens = GLIM_REST_OF_CONTEXT,
        .sampling = engine->model.facts.sampling,
        .min_p = engine->model.config.generation.min_p,
        .repetition_penalty = engine->model.config.generation.repetition_penalty,
        .reasoning_end_id = GLIM_NO_TOKEN,
        .answer_start_id = GLIM_NO_TOKEN,
        .thinking_token_budget = GLIM_NO_BUDGET,
        .skip_special_tokens = true,
        .logprobs = GLIM_NO_LOGPROBS,
        .prompt_logprobs = GLIM_NO_LOGPROBS,
    };
}

bool glim_validate(const glim_engine *engine, const glim_request *asked, glim_error *err)
{
    return validate_request(asked, &engine->model.facts, err);
}

glim_request_id glim_submit(glim_engine *engine, const glim_request *asked, glim_callback *callback,
                            void *user, glim_error *err)
{
    if (!glim_validate(engine, asked, err))
        return 0;
    request *r = request_create(asked, &engine->model.facts, &engine->model.config.generation);
    r->callback = callback;
    r->user = user;

    pthread_mutex_lock(&engine->lock);
    glim_request_id id = r->seq.id = ++engine->last_id;
    if (!asked->has_seed)
        r->seq.sampling.seed = random_bits(engine->seed, id);
    mail *m = &engine->mail;
    *(m->last ? &m->last->next_submitted : &m->first) = r;
    m->last = r;
    m->n_requests++;
    engine->stats.n_waiting++;
    pthread_cond_signal(&engine->has_mail);
    pthread_mutex_unlock(&engine->lock);
    return id;
}

void glim_cancel(glim_engine *engine, glim_request_id id)
{
    pthread_mutex_lock(&engine->lock);
    mail *m = &engine->mail;
    m->cancelled = xrealloc(m->cancelled, m->n_cancelled + 1, sizeof *m->cancelled);
    m->cancelled[m->n_cancelled++] = id;
    pthread_cond_signal(&engine->has_mail);
    pthread_mutex_unlock(&engine->lock);
}

bool glim_healthy(glim_engine *engine, glim_error *err)
{
    pthread_mutex_lock(&engine->lock);
    bool is_healthy = !engine->has_failed || export_error(err, &engine->failure);
    pthread_mutex_unlock(&engine->lock);
    return is_healthy;
}

glim_stats glim_read_stats(glim_engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    glim_stats stats = engine->stats;
    pthread_mutex_unlock(&engine->lock);
    return stats;
}
