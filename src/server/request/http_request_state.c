/* Each event in a request's life, on whichever thread, is only recorded, and then wakes advance(). That one
 * function runs on the HTTP thread, decides what follows, and is the only one that ends the request. */
#include "server/request/http_request_state.h"

#include "base/common.h"
#include "base/host_limits.h"
#include "base/reclaimer.h"
#include "engine/engine.h"
#include "server/api/kv_transfer_params.h"
#include "server/http/access.h"
#include "server/http/client.h"
#include "server/request/memory_estimate.h"
#include "server/request/preparation.h"
#include "server/tracing/request_span.h"

#include <pthread.h>
#include <stdlib.h>

/* The HTTP thread writes the events of a stream itself up to this size, which takes it a few milliseconds. */
enum { MAX_INLINE_JSON_BYTES = 256 << 10 };
/* Each long task has a thread, though most of them are waiting for a slot. */
enum { MAX_LONG_TASKS = 4096, MAX_CPU_SLOTS = 8, FETCH_SLOTS = 128, DECODE_SLOTS = 4 };

typedef struct http_request_state http_request_state;

/* One choice's sequence in the engine. */
typedef struct {
    http_request_state *owner;
    glim_request_id id; /* 0 if it was never submitted, or has been cancelled */
    sequence_timing clock;
    size_t grammar_bytes;  /* the most that its grammar state has taken */
    choice_output arrived; /* the output that has not been collected, under the owner's lock */
    /* If the reply ends after one call, the engine's thread parses it too, to find that end at the same token
     * however fast the client reads. Otherwise this is zeroed. */
    reply_parser lookahead;
    atomic_bool has_ended_early; /* the sequence is to be cancelled, and its further output is dropped */
} submission;

struct http_request_state {
    active_requests *set;
    LIST_ENTRY(http_request_state) link;
    const dialect *dialect;
    access_entry entry;
    trace_context trace;
    double started_at;
    client client;
    loop_task wake;
    request_work work;

    /* These belong to the pool's thread while is_with_worker, and otherwise to the HTTP thread. */
    preparation preparation;
    generation_request generation;
    submission *submissions; /* [n_submissions]: one for each choice, once the request has been submitted */
    size_t n_submissions;
    glim_request_id first_id; /* for the log, which needs it even after a cancellation */
    buffer reply;             /* written, and not yet sent */
    size_t collected_bytes;   /* of work.memory, for collected output that a stream frees once it is sent */

    /* The lock guards the fields below it. */
    pthread_mutex_t lock;
    bool is_with_worker, is_waking;
    bool is_abandoned;
    size_t n_unfinished;  /* submissions whose final event is still to come */
    size_t arrived_bytes; /* as collected_bytes, for output that has not been collected */
    api_error failure;    /* the first one; its status is 0 until then, and it never changes afterwards */
};

/* ---- Any thread ---- */

static void wake_locked(http_request_state *state)
{
    if (state->is_with_worker || state->is_waking)
        return;
    state->is_waking = true;
    loop_queue_post(state->set->loop_queue, &state->wake);
}

static void fail_locked(http_request_state *state, const api_error *why)
{
    if (!state->failure.status)
        state->failure = *why;
    pool_task_cancel(&state->work.task);
    wake_locked(state);
}

static void fail_request(http_request_state *state, const api_error *why)
{
    pthread_mutex_lock(&state->lock);
    fail_locked(state, why);
    pthread_mutex_unlock(&state->lock);
}

/* ---- The engine's thread ---- */

/* Output cannot be reserved in advance, because most requests may fill the context and few do. */
static void count_output_locked(submission *s, const glim_event *event)
{
    http_request_state *state = s->owner;
    active_requests *set = state->set;
    output_bytes added = estimate_output_bytes(&state->generation, event);
    size_t grammar_growth = MAX(event->n_grammar_bytes, s->grammar_bytes) - s->grammar_bytes;
    s->grammar_bytes += grammar_growth;
    memory_account_add(&state->work.memory, added.until_sent + added.until_end + grammar_growth);
    state->arrived_bytes += added.until_sent;
    if (set->memory->used > memory_budget_eviction_level(set->memory) &&
        !atomic_exchange(&set->is_eviction_posted, true))
        loop_queue_post(set->loop_queue, &set->eviction);
}

static bool completes_only_call(submission *s, const glim_event *event)
{
    if (!s->lookahead.config || event->finish != GLIM_UNFINISHED)
        return false;
    for (size_t i = 0; i < event->n_tokens; i++)
        reply_parser_add_token(&s->lookahead, event->tokens[i].id, event->tokens[i].text_length);
    reply_parser_add_text(&s->lookahead, (span){event->text.data, event->text.length});
    return reply_parser_is_done(&s->lookahead);
}

static void record_event_locked(submission *s, const glim_event *event, glim_token *prompt_scores)
{
    choice_output_append(&s->arrived, event, prompt_scores);
    count_output_locked(s, event);
    if (event->finish == GLIM_FINISH_ERROR) {
        api_error why = {.status = HTTP_INTERNAL};
        fail(&why.cause, "%s", event->error);
        fail_locked(s->owner, &why);
    }
}

static void on_event(void *user, const glim_event *event)
{
    submission *s = user;
    http_request_state *state = s->owner;
    bool is_wanted = !s->has_ended_early;
    glim_event shown = *event;
    if (is_wanted && completes_only_call(s, event)) {
        shown.finish = GLIM_FINISH_STOP;
        s->has_ended_early = true;
    }
    if (is_wanted)
        metrics_observe(state->generation.service->metrics, &s->clock, &shown);
    pthread_mutex_lock(&state->lock);
    if (is_wanted)
        record_event_locked(s, &shown, event->n_prompt_scores > 0 ? engine_take_prompt_scores(event) : NULL);
    if (event->finish != GLIM_UNFINISHED)
        state->n_unfinished--;
    if (state->generation.is_streamed || state->n_unfinished == 0 || s->has_ended_early)
        wake_locked(state);
    pthread_mutex_unlock(&state->lock);
}

/* ---- The thread pool ---- */

static void leave_worker(void *owner)
{
    http_request_state *state = owner;
    pthread_mutex_lock(&state->lock);
    state->is_with_worker = false;
    wake_locked(state);
    pthread_mutex_unlock(&state->lock);
}

static bool submit(http_request_state *state, api_error *why)
{
    glim_engine *engine = state->set->service->engine;
    const generation_request *gen = &state->generation;
    glim_error cause;
    if (!glim_healthy(engine, &cause)) {
        *why = (api_error){.status = HTTP_SERVUNAVAIL};
        return fail(&why->cause, "%s", cause.message);
    }
    state->submissions = xcalloc(gen->n_choices, sizeof *state->submissions);
    state->n_unfinished = state->n_submissions = gen->n_choices;
    glim_submission *group = xcalloc(gen->n_choices, sizeof *group);
    for (size_t i = 0; i < gen->n_choices; i++) {
        submission *s = &state->submissions[i];
        group[i] = (glim_submission){.request = generation_engine_request(gen, &gen->choices[i]), .user = s};
        s->owner = state;
        if (gen->parsing.ends_after_first_call)
            s->lookahead = reply_parser_new(&gen->parsing);
        s->clock = (sequence_timing){.arrived_at = state->started_at, .n_prompt = group[i].request.n_prompt};
    }
    /* generation_create_choices() has validated them. */
    engine_submit_held(engine, group, gen->n_choices, on_event, &state->preparation.n_queued);
    for (size_t i = 0; i < gen->n_choices; i++)
        state->submissions[i].id = group[i].id;
    state->first_id = group[0].id;
    free(group);
    return true;
}

static void prepare(void *owner)
{
    http_request_state *state = owner;
    request_work *work = &state->work;
    api_error why = {.status = HTTP_BADREQUEST};
    work_monitor_set_current(&work->monitor);
    bool ok = preparation_run(&state->preparation, &why);
    work_monitor_set_current(NULL);
    ok = ok && (state->generation.n_choices == 0 || submit(state, &why));
    preparation_end(&state->preparation);
    /* Whatever cancelled the task has already recorded its own cause. */
    if (!ok && !work->task.is_cancelled)
        fail_request(state, work->failure.status ? &work->failure : &why);
}

static void write_stream_updates(http_request_state *state)
{
    generation_request *gen = &state->generation;
    for (choice *c = gen->choices; c < gen->choices + gen->n_choices && work_may_continue(); c++) {
        if (choice_output_is_empty(&c->unsent))
            continue;
        choice_parse(c);
        state->dialect->write_update(&state->reply, gen, c);
        choice_mark_sent(c);
    }
    memory_account_release(&state->work.memory, state->collected_bytes);
    state->collected_bytes = 0;
}

static void write_whole_reply(http_request_state *state)
{
    generation_request *gen = &state->generation;
    for (size_t i = 0; i < gen->n_choices; i++)
        choice_parse(&gen->choices[i]);
    state->dialect->write_reply(&state->reply, gen);
    kv_transfer_params_write(&state->reply, gen);
}

static void write_output(void *owner)
{
    http_request_state *state = owner;
    request_work *work = &state->work;
    error recorded_by_monitor;
    work_monitor_set_current(&work->monitor);
    if (estimate_unsent_json_bytes(&state->generation) <= MAX_INLINE_JSON_BYTES ||
        work_expect_long(&recorded_by_monitor))
        (state->generation.is_streamed ? write_stream_updates : write_whole_reply)(state);
    work_monitor_set_current(NULL);
    if (work->failure.status)
        fail_request(state, &work->failure);
}

/* ---- The HTTP thread ---- */

static void hand_to_worker(http_request_state *state, void (*run)(void *owner))
{
    pthread_mutex_lock(&state->lock);
    state->is_with_worker = true;
    pthread_mutex_unlock(&state->lock);
    pool_task_post(&state->work.task, run);
}

static void on_client_change(void *user)
{
    http_request_state *state = user;
    pthread_mutex_lock(&state->lock);
    state->is_abandoned = client_is_done(&state->client);
    if (state->is_abandoned)
        pool_task_cancel(&state->work.task);
    wake_locked(state);
    pthread_mutex_unlock(&state->lock);
}

/* Moves the output that has arrived to the choices. Their previous output must have been written. */
static void collect_locked(http_request_state *state)
{
    state->collected_bytes += state->arrived_bytes;
    state->arrived_bytes = 0;
    for (size_t i = 0; i < state->n_submissions; i++) {
        choice *c = &state->generation.choices[i];
        choice_output *arrived = &state->submissions[i].arrived, cleared = c->unsent;
        if (choice_output_is_empty(arrived))
            continue;
        c->n_generated += arrived->tokens.count;
        c->n_cached = arrived->n_cached;
        c->unsent = *arrived;
        *arrived = cleared;
    }
}

static void end_stream(http_request_state *state, const api_error *failure)
{
    state->dialect->write_stream_end(&state->reply, &state->generation, failure);
    client_stream(&state->client, &state->reply);
    client_end_stream(&state->client);
}

static void send_stream(http_request_state *state, bool is_last)
{
    /* This sends what the thread pool has written, if anything, and the headers of a new stream. */
    client_stream(&state->client, &state->reply);
    if (estimate_unsent_json_bytes(&state->generation) > MAX_INLINE_JSON_BYTES) {
        hand_to_worker(state, write_output);
        return;
    }
    write_stream_updates(state);
    if (is_last)
        end_stream(state, NULL);
    else
        client_stream(&state->client, &state->reply);
}

static void send_failure(http_request_state *state)
{
    /* The pool's thread may have stopped in the middle of a reply. */
    buffer_truncate(&state->reply, 0);
    if (state->client.is_streaming) {
        end_stream(state, &state->failure);
        return;
    }
    state->dialect->write_error(&state->reply, &state->failure);
    client_reply(&state->client, state->failure.status, &state->reply);
}

/* Cancels the sequences whose output nobody will read. */
static void cancel_unwanted(http_request_state *state)
{
    bool wants_none = client_is_done(&state->client);
    if (!wants_none && !state->generation.parsing.ends_after_first_call)
        return;
    for (submission *s = state->submissions; s < state->submissions + state->n_submissions; s++) {
        if (s->id && (wants_none || s->has_ended_early)) {
            glim_cancel(state->set->service->engine, s->id);
            s->id = 0;
        }
    }
}

static void report(const http_request_state *state)
{
    request_outcome outcome = {
        .failure = &state->failure,
        .is_abandoned = state->is_abandoned,
        .used = generation_usage(&state->generation),
        .seconds = monotonic_seconds() - state->started_at,
        .engine_id = state->first_id,
    };
    access_log_outcome(&state->entry, &outcome);
    if (state->n_submissions == 0)
        return;
    const generation_request *gen = &state->generation;
    sequence_timing whole = {0};
    for (size_t i = 0; i < state->n_submissions; i++)
        sequence_timing_join(&whole, &state->submissions[i].clock);
    metrics_observe_request(gen->service->metrics, &whole, gen->n_samples);
    if (state->trace.is_sampled)
        request_span_end(state->set->traces, &state->trace, gen, &outcome, &whole);
}

/* This runs on the reclaimer's thread. */
static void destroy(void *object)
{
    http_request_state *state = object;
    for (size_t i = 0; i < state->n_submissions; i++) {
        choice_output_free(&state->submissions[i].arrived);
        reply_parser_free(&state->submissions[i].lookahead);
    }
    free(state->submissions);
    generation_request_free(&state->generation);
    free_large(state->reply.data);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

/* The budget gets the memory back now, so that it cannot refuse this client's next request. Freeing is much
 * faster than that request can fill the memory again. */
static void finish(http_request_state *state)
{
    report(state);
    LIST_REMOVE(state, link);
    kv_transfer_params_release(&state->generation);
    request_work_destroy(&state->work);
    reclaimer_post(destroy, state);
}

static void advance(void *owner)
{
    http_request_state *state = owner;
    client *to = &state->client;
    pthread_mutex_lock(&state->lock);
    state->is_waking = false;
    /* This wake was posted just before the request went to the pool, which will post another. */
    if (state->is_with_worker) {
        pthread_mutex_unlock(&state->lock);
        return;
    }
    bool is_generating = state->n_unfinished > 0, has_failed = state->failure.status != 0;
    bool is_streamed = state->generation.is_streamed;
    /* While a reader is behind, its output stays in the compact form in which the engine gave it. */
    if (!is_generating || (is_streamed && !client_is_done(to) && !client_is_behind(to)))
        collect_locked(state);
    pthread_mutex_unlock(&state->lock);

    if (!client_is_done(to)) {
        if (has_failed)
            send_failure(state);
        else if (is_streamed)
            send_stream(state, !is_generating);
        else if (state->reply.length > 0)
            client_reply(to, HTTP_OK, &state->reply);
        else if (!is_generating)
            hand_to_worker(state, write_output);
    }
    if (is_generating)
        cancel_unwanted(state);
    else if (client_is_done(to))
        finish(state);
}

/* ---- The set of requests ---- */

static void evict_largest(void *owner)
{
    active_requests *set = owner;
    set->is_eviction_posted = false;
    http_request_state *largest = NULL;
    size_t n_leaving = 0, n_largest = 0; /* bytes */
    for (http_request_state *state = LIST_FIRST(&set->open); state; state = LIST_NEXT(state, link)) {
        size_t held = state->work.memory.held;
        if (state->work.task.is_cancelled) {
            n_leaving += held;
        } else if (held > n_largest) {
            largest = state;
            n_largest = held;
        }
    }
    if (!largest || set->memory->used <= n_leaving + memory_budget_eviction_level(set->memory))
        return;
    api_error why = request_memory_error(set->memory, n_largest > memory_budget_large_limit(set->memory));
    fail_request(largest, &why);
}

bool active_requests_open(active_requests *set, const service *s, memory_budget *memory,
                          span_exporter *traces, struct event_base *loop, error *err)
{
    /* Long tasks get half of the processors. The rest are for the engine and the HTTP thread. */
    int n_cpu_slots = host_usable_cpus() / 2;
    const int n_slots[N_RESOURCES] = {[RESOURCE_CPU] = MAX(1, MIN(n_cpu_slots, MAX_CPU_SLOTS)),
                                      [RESOURCE_FETCH] = FETCH_SLOTS,
                                      [RESOURCE_DECODE] = DECODE_SLOTS};
    set->service = s;
    set->memory = memory;
    set->traces = traces;
    set->eviction = (loop_task){.run = evict_largest, .owner = set};
    set->loop_queue = loop_queue_open(loop, err);
    set->workers = set->loop_queue ? thread_pool_open(n_slots, MAX_LONG_TASKS, err) : NULL;
    return set->workers != NULL;
}

void active_requests_close(active_requests *set)
{
    thread_pool_close(set->workers);
    loop_queue_close(set->loop_queue);
    reclaimer_drain();
}

void active_requests_add(active_requests *set, const service *s, connection *from,
                         struct evhttp_request *request, const access_entry *entry, const dialect *d,
                         const endpoint *replicas)
{
    http_request_state *state = xmalloc(sizeof *state);
    *state = (http_request_state){
        .set = set,
        .dialect = d,
        .entry = *entry,
        .trace = request_span_begin(set->traces, request),
        .started_at = monotonic_seconds(),
        .wake = {.run = advance, .owner = state},
        .preparation = {.dialect = d, .generation = &state->generation, .work = &state->work},
    };
    pthread_mutex_init(&state->lock, NULL);
    request_work_init(&state->work, set->workers, set->memory, leave_worker, state);
    generation_request_init(&state->generation, s);
    state->generation.request_id = state->entry.id;
    state->generation.request.replica = replicas->first_replica + 1;
    state->generation.request.n_replicas = replicas->n_replicas;
    state->generation.api_key = access_key_of(request, set->service->options.api_keys);
    client_hold(&state->client, from, request, on_client_change, state);
    LIST_INSERT_HEAD(&set->open, state, link);
    api_error why = {0};
    if (preparation_begin(&state->preparation, evhttp_request_get_input_buffer(request), &why)) {
        hand_to_worker(state, prepare);
    } else {
        preparation_end(&state->preparation);
        fail_request(state, &why);
    }
}

static bool is_with_worker(http_request_state *state)
{
    pthread_mutex_lock(&state->lock);
    bool is_away = state->is_with_worker;
    pthread_mutex_unlock(&state->lock);
    return is_away;
}

void active_requests_keep_alive(active_requests *set)
{
    int32_t interval = set->service->options.keep_alive_seconds;
    /* The half second picks the call that is nearest to the end of the interval. */
    double since = monotonic_seconds() - interval + 0.5;
    for (http_request_state *state = LIST_FIRST(&set->open); interval > 0 && state;
         state = LIST_NEXT(state, link)) {
        /* Output that is already written goes out through advance(), which may yet have to discard it. */
        if (client_is_silent_since(&state->client, since) && !is_with_worker(state) &&
            state->reply.length == 0) {
            state->dialect->write_keep_alive(&state->reply, &state->generation);
            client_stream(&state->client, &state->reply);
        }
    }
}

void active_requests_abort(active_requests *set, const api_error *why)
{
    for (http_request_state *state = LIST_FIRST(&set->open); state; state = LIST_NEXT(state, link))
        fail_request(state, why);
}
