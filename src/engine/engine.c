/* An engine's lanes and their threads, and the desks through which other threads reach them. */
#include "engine/engine.h"

#include "engine/lane_choice.h"
#include "engine/shift.h"
#include "engine/validation.h"
#include "ops/random.h"

#include <stdlib.h>

/* A request's id is its number times the lanes, plus its lane. */
struct glim_engine {
    /* Constant once open. */
    device *own_device; /* null if it is borrowed */
    loaded_model model;
    uint64_t seed;
    lane *lanes;
    shift *shifts;
    int32_t n_lanes, n_shifts;

    office office; /* whose lock the rest is under */
    uint64_t n_submitted;
    lane_memory *lane_memory; /* null with one lane */
    struct {
        uint64_t n_turns;
        int32_t n_looks;
    } still[MAX_RANKS]; /* by shift */
};

static desk *desk_of(const glim_engine *e, glim_request_id id)
{
    return &e->lanes[id % (uint64_t)e->n_lanes].desk;
}

static void post(glim_engine *e, buffer *list, const void *item, size_t n_bytes)
{
    pthread_mutex_lock(&e->office.lock);
    buffer_append(list, item, n_bytes);
    pthread_cond_broadcast(&e->office.has_mail);
    pthread_mutex_unlock(&e->office.lock);
}

static void post_notice(void *engine, const rank_notice *notice)
{
    post(engine, &desk_of(engine, notice->subject)->mail.notices, notice, sizeof *notice);
}

/* ---- Opening and closing ---- */

static bool start_shifts(glim_engine *e, const glim_options *options, error *err)
{
    e->n_lanes = e->model.config.rank.n_groups;
    e->n_shifts = config_exchanges_rows(&e->model.config) ? 1 : e->n_lanes;
    e->lanes = xcalloc((size_t)e->n_lanes, sizeof *e->lanes);
    e->shifts = xcalloc((size_t)e->n_shifts, sizeof *e->shifts);
    e->lane_memory = e->n_lanes > 1 ? xcalloc(1, sizeof *e->lane_memory) : NULL;
    for (int32_t i = 0; i < e->n_lanes; i++)
        lane_init(&e->lanes[i], &e->model, i, &e->office.lock, options);
    cluster_listen(e->model.site.ranks, post_notice, e);
    int code = 0;
    for (int32_t i = 0; code == 0 && i < e->n_shifts; i++) {
        shift *s = &e->shifts[i];
        *s = (shift){&e->office, &e->lanes[i], .n_lanes = e->n_lanes / e->n_shifts};
        code = pthread_create(&s->thread, NULL, shift_run, s);
        s->has_thread = code == 0;
    }
    return code == 0 || fail(err, "cannot start the engine's thread: %s", strerror(code));
}

glim_engine *engine_open_at(device *dev, const glim_options *options, const deployment *where, error *err)
{
    glim_engine *e = xcalloc(1, sizeof *e);
    e->seed = options->seed;
    pthread_mutex_init(&e->office.lock, NULL);
    pthread_cond_init(&e->office.has_mail, NULL);
    if (model_load(&e->model, dev, options, where, err) && start_shifts(e, options, err))
        return e;
    glim_close(e);
    return NULL;
}

glim_engine *engine_open(device *dev, const glim_options *options, error *err)
{
    return engine_open_at(dev, options, &(deployment){0}, err);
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

glim_engine *engine_lead(const glim_options *options, const deployment *where, error *err)
{
    device *dev = engine_open_device(options->device, err);
    glim_engine *e = dev ? engine_open_at(dev, options, where, err) : NULL;
    if (e)
        e->own_device = dev;
    else
        device_close(dev);
    return e;
}

bool engine_follow(const glim_options *options, const deployment *where, error *err)
{
    device *dev = engine_open_device(options->device, err);
    loaded_model *model = xcalloc(1, sizeof *model);
    bool ok = dev && model_load(model, dev, options, where, err);
    if (ok)
        crew_follow(model);
    model_unload(model);
    free(model);
    device_close(dev);
    return ok;
}

glim_engine *glim_open(const glim_options *options, glim_error *err)
{
    error cause;
    glim_engine *e = engine_lead(options, &(deployment){0}, &cause);
    if (!e)
        export_error(err, &cause);
    return e;
}

void glim_close(glim_engine *engine)
{
    glim_engine *e = engine;
    if (!e)
        return;
    pthread_mutex_lock(&e->office.lock);
    e->office.is_closing = true;
    pthread_cond_broadcast(&e->office.has_mail);
    pthread_mutex_unlock(&e->office.lock);
    for (const shift *s = e->shifts; s && s < e->shifts + e->n_shifts && s->has_thread; s++)
        pthread_join(s->thread, NULL);
    if (e->lanes) {
        cluster_listen(e->model.site.ranks, NULL, NULL);
        crew_dismiss(&e->model);
    }
    model_unload(&e->model);
    for (int32_t i = 0; i < e->n_lanes; i++)
        lane_destroy(&e->lanes[i]);
    device_close(e->own_device);
    pthread_cond_destroy(&e->office.has_mail);
    pthread_mutex_destroy(&e->office.lock);
    free(e->lanes);
    free(e->shifts);
    free(e->lane_memory);
    free(e);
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

static int32_t lane_for(glim_engine *e, const sequence *seq, int32_t demanded)
{
    int32_t loads[MAX_RANKS];
    for (int32_t i = 0; i < e->n_lanes; i++)
        loads[i] = e->lanes[i].desk.stats.n_running + e->lanes[i].desk.stats.n_waiting;
    return e->lane_memory ? choose_lane(e->lane_memory, seq, loads, e->n_lanes, demanded) : 0;
}

glim_request_id glim_submit(glim_engine *engine, const glim_request *asked, glim_callback *callback,
                            void *user, glim_error *err)
{
    if (!glim_validate(engine, asked, err))
        return 0;
    request *r = request_create(asked, &engine->model.facts, &engine->model.config.generation);
    r->callback = callback;
    r->user = user;

    pthread_mutex_lock(&engine->office.lock);
    uint64_t number = ++engine->n_submitted;
    glim_request_id id = r->seq.id =
        number * (uint64_t)engine->n_lanes + (uint64_t)lane_for(engine, &r->seq, asked->replica);
    if (!asked->has_seed)
        r->seq.sampling.seed = random_bits(engine->seed, number);
    desk *d = desk_of(engine, id);
    *(d->mail.last ? &d->mail.last->next_submitted : &d->mail.first) = r;
    d->mail.last = r;
    d->mail.n_requests++;
    d->stats.n_waiting++;
    pthread_cond_broadcast(&engine->office.has_mail);
    pthread_mutex_unlock(&engine->office.lock);
    return id;
}

void glim_cancel(glim_engine *engine, glim_request_id id)
{
    post(engine, &desk_of(engine, id)->mail.cancelled, &id, sizeof id);
}

bool glim_healthy(glim_engine *engine, glim_error *err)
{
    error cause;
    return cluster_is_healthy(engine->model.site.ranks, &cause) || export_error(err, &cause);
}

int32_t engine_count_still_looks(glim_engine *engine)
{
    int32_t most = 0;
    pthread_mutex_lock(&engine->office.lock);
    for (int32_t i = 0; i < engine->n_shifts; i++) {
        uint64_t n_turns = engine->shifts[i].n_turns;
        bool is_still = n_turns % 2 == 1 && n_turns == engine->still[i].n_turns;
        engine->still[i].n_looks = is_still ? engine->still[i].n_looks + 1 : 0;
        engine->still[i].n_turns = n_turns;
        most = MAX(most, engine->still[i].n_looks);
    }
    pthread_mutex_unlock(&engine->office.lock);
    return most;
}

/* clang-format off */
#define FOR_EACH_STATISTIC(X) \
    X(n_running) X(n_waiting) X(n_pages) X(n_free_pages) X(n_slots) X(n_free_slots) X(n_steps) X(n_preemptions) \
    X(n_prompt_tokens) X(n_generated_tokens) X(n_prefix_queries) X(n_prefix_hits) X(n_rounds) X(n_drafts) \
    X(n_encoded_pictures) X(n_expert_uses) X(n_expert_misses) X(n_expert_swaps) X(n_held_prompts) \
    X(n_given_prompts) X(n_unclaimed_prompts) X(n_fetched_prompts) X(n_lost_prompts)
/* clang-format on */

glim_stats glim_read_stats(glim_engine *engine)
{
    glim_stats total = {0};
    pthread_mutex_lock(&engine->office.lock);
    for (const lane *l = engine->lanes; l < engine->lanes + engine->n_lanes; l++) {
#define ADD(name) total.name += l->desk.stats.name;
        FOR_EACH_STATISTIC(ADD)
#undef ADD
        for (int32_t i = 0; i < GLIM_MAX_DRAFTS; i++)
            total.n_accepted_drafts[i] += l->desk.stats.n_accepted_drafts[i];
    }
    pthread_mutex_unlock(&engine->office.lock);
    return total;
}
