/* Whatever happens to an exchange, on whichever thread, only records itself and wakes advance(). That one
 * function, on the HTTP thread, decides what follows, and is the only one that frees. */
#include "server/exchange.h"

#include "base/common.h"
#include "base/log.h"
#include "server/client.h"
#include "server/constraint.h"
#include "server/handovers.h"

#include <event2/buffer.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct exchange exchange;

/* A choice, as the engine's thread sees it. */
typedef struct {
    exchange *owner;
    glim_request_id id; /* 0 if it was never submitted, or has been cancelled */
    sequence_clock clock;
    output arrived; /* under the owner's lock */
} submission;

struct exchange {
    exchange_set *set;
    LIST_ENTRY(exchange) link;
    const dialect *dialect;
    const char *route;
    peer_address peer;
    double started_at;
    client client;
    task work, wake;

    /* The worker's while is_with_worker, and otherwise the HTTP thread's. */
    struct evbuffer *body;
    json_object *parsed_body; /* which the job borrows from until it is submitted */
    job job;
    submission *submissions; /* [job.n_choices] */
    buffer reply;

    pthread_mutex_t lock;
    bool is_with_worker, is_waking;
    bool is_abandoned;
    size_t n_unfinished; /* submissions whose final event is still to come */
    refusal failure;     /* the first; it has status 0 until then, and never changes afterwards */
};

/* ---- Any thread ---- */

static void wake_locked(exchange *x)
{
    if (x->is_with_worker || x->is_waking)
        return;
    x->is_waking = true;
    inbox_post(x->set->inbox, &x->wake);
}

static void fail_locked(exchange *x, const refusal *why)
{
    if (!x->failure.status)
        x->failure = *why;
    wake_locked(x);
}

static void fail_exchange(exchange *x, const refusal *why)
{
    pthread_mutex_lock(&x->lock);
    fail_locked(x, why);
    pthread_mutex_unlock(&x->lock);
}

/* ---- The engine's thread ---- */

static void on_event(void *user, const glim_event *event)
{
    submission *s = user;
    exchange *x = s->owner;
    metrics_observe(x->set->service->metrics, &s->clock, event);
    pthread_mutex_lock(&x->lock);
    output_append(&s->arrived, event);
    if (event->finish != GLIM_UNFINISHED)
        x->n_unfinished--;
    if (event->finish == GLIM_FINISH_ERROR) {
        refusal why = {.status = HTTP_INTERNAL};
        fail(&why.cause, "%s", event->error);
        fail_locked(x, &why);
    }
    if (x->job.is_streamed || x->n_unfinished == 0)
        wake_locked(x);
    pthread_mutex_unlock(&x->lock);
}

/* ---- A worker ---- */

static void leave_worker(exchange *x)
{
    pthread_mutex_lock(&x->lock);
    x->is_with_worker = false;
    wake_locked(x);
    pthread_mutex_unlock(&x->lock);
}

static bool is_wanted(exchange *x)
{
    pthread_mutex_lock(&x->lock);
    bool wanted = !x->is_abandoned && !x->failure.status;
    pthread_mutex_unlock(&x->lock);
    return wanted;
}

static bool submit(exchange *x, refusal *why)
{
    glim_engine *engine = x->set->service->engine;
    const job *j = &x->job;
    glim_error cause;
    if (!glim_healthy(engine, &cause)) {
        *why = (refusal){.status = HTTP_SERVUNAVAIL};
        return fail(&why->cause, "%s", cause.message);
    }
    x->n_unfinished = j->n_choices;
    for (size_t i = 0; i < j->n_choices; i++) {
        submission *s = &x->submissions[i];
        glim_request request = job_request(j, &j->choices[i]);
        s->owner = x;
        s->clock = (sequence_clock){.arrived_at = x->started_at, .n_prompt = request.n_prompt};
        s->id = glim_submit(engine, &request, on_event, s, &cause);
        INVARIANT(s->id != 0); /* job_lay_out() has validated it */
    }
    return true;
}

/* Asked before the body is parsed, so that a refusal costs an overloaded server little. */
static bool has_room(const service *s, refusal *why)
{
    int32_t most = s->options.max_queued;
    if (most == 0 || glim_read_stats(s->engine).n_waiting < most)
        return true;
    why->status = STATUS_TOO_MANY;
    return fail(&why->cause, "the queue is full (--max-num-queued-seqs is %d); try again later", most);
}

static bool read_job(exchange *x, refusal *why)
{
    if (x->dialect->write_update && !has_room(x->set->service, why))
        return false;
    span text = {(const char *)evbuffer_pullup(x->body, -1), evbuffer_get_length(x->body)};
    x->parsed_body =
        json_parse_object(text.data ? span_without_byte_order_mark(text) : span_of(""), &why->cause);
    if (!x->parsed_body)
        return error_prefix(&why->cause, "the request's body");
    if (!x->dialect->read(&x->job, x->parsed_body, why))
        return false;
    if (!x->dialect->write_update)
        return true;
    if (!handovers_read(&x->job, x->parsed_body, why) || !job_lay_out(&x->job, why))
        return false;
    x->submissions = xcalloc(x->job.n_choices, sizeof *x->submissions);
    return true;
}

static void launch(void *owner)
{
    exchange *x = owner;
    job *j = &x->job;
    refusal why = {.status = HTTP_BADREQUEST};
    if (is_wanted(x) && j->n_choices > 0) {
        bool is_ready = j->constraint.kind == CONSTRAINT_NONE || constraint_compile(j, &why);
        if (!is_ready || !submit(x, &why))
            fail_exchange(x, &why);
    }
    json_object_put(x->parsed_body);
    leave_worker(x);
}

static void prepare(void *owner)
{
    exchange *x = owner;
    refusal why = {.status = HTTP_BADREQUEST};
    if (is_wanted(x) && !read_job(x, &why))
        fail_exchange(x, &why);
    evbuffer_free(x->body);
    if (x->job.n_choices > 0 && x->job.constraint.kind != CONSTRAINT_NONE) {
        x->work.run = launch;
        worker_pool_post(x->set->compilers, &x->work);
    } else {
        launch(x);
    }
}

static void compose_reply(void *owner)
{
    exchange *x = owner;
    for (size_t i = 0; i < x->job.n_choices; i++)
        choice_parse(&x->job.choices[i]);
    x->dialect->write_reply(&x->reply, &x->job);
    handovers_write(&x->reply, &x->job);
    leave_worker(x);
}

/* ---- The HTTP thread ---- */

static void hand_to_worker(exchange *x, void (*run)(void *owner))
{
    pthread_mutex_lock(&x->lock);
    x->is_with_worker = true;
    pthread_mutex_unlock(&x->lock);
    x->work = (task){.run = run, .owner = x};
    worker_pool_post(x->set->workers, &x->work);
}

static void on_client_change(void *user)
{
    exchange *x = user;
    pthread_mutex_lock(&x->lock);
    x->is_abandoned = client_is_done(&x->client);
    wake_locked(x);
    pthread_mutex_unlock(&x->lock);
}

/* Hands what has arrived to the choices, whose last output has been sent and cleared. */
static void collect_locked(exchange *x)
{
    for (size_t i = 0; i < x->job.n_choices; i++) {
        choice *c = &x->job.choices[i];
        output *arrived = &x->submissions[i].arrived, cleared = c->unsent;
        if (output_is_empty(arrived))
            continue;
        c->n_generated += arrived->tokens.count;
        c->n_cached = arrived->n_cached;
        c->unsent = *arrived;
        *arrived = cleared;
    }
}

static void send_stream(exchange *x, bool is_last, const refusal *failure)
{
    for (choice *c = x->job.choices; c < x->job.choices + x->job.n_choices && !failure; c++) {
        if (output_is_empty(&c->unsent))
            continue;
        choice_parse(c);
        x->dialect->write_update(&x->reply, &x->job, c);
        choice_mark_sent(c);
    }
    if (is_last)
        x->dialect->write_stream_end(&x->reply, &x->job, failure);
    client_stream(&x->client, buffer_span(&x->reply));
    buffer_truncate(&x->reply, 0);
    if (is_last)
        client_end_stream(&x->client);
}

static void send_failure(exchange *x)
{
    if (x->client.is_streaming) {
        send_stream(x, true, &x->failure);
        return;
    }
    buffer_truncate(&x->reply, 0);
    x->dialect->write_error(&x->reply, &x->failure);
    client_reply(&x->client, x->failure.status, &x->reply);
}

static void cancel(exchange *x)
{
    for (submission *s = x->submissions; s < x->submissions + x->job.n_choices; s++) {
        if (s->id)
            glim_cancel(x->set->service->engine, s->id);
        s->id = 0;
    }
}

static void log_outcome(const exchange *x)
{
    usage used = job_usage(&x->job);
    /* The cause of a bad request may quote it. */
    if (x->failure.status == HTTP_BADREQUEST)
        log_info("%s POST %s 400%s%s", x->peer.text, x->route, x->failure.param ? ", for " : "",
                 x->failure.param ? x->failure.param : "");
    else if (x->failure.status)
        log_info("%s POST %s %d: %s", x->peer.text, x->route, x->failure.status, x->failure.cause.message);
    else
        log_info("%s POST %s %s: %zu prompt tokens, %zu generated, %zu cached, %.3f s", x->peer.text,
                 x->route, x->is_abandoned ? "abandoned" : "200", used.prompt_tokens, used.completion_tokens,
                 used.cached_tokens, monotonic_seconds() - x->started_at);
}

static void finish(exchange *x)
{
    if (!x->set->service->options.disable_access_log)
        log_outcome(x);
    LIST_REMOVE(x, link);
    for (size_t i = 0; i < x->job.n_choices; i++)
        output_free(&x->submissions[i].arrived);
    free(x->submissions);
    job_free(&x->job);
    buffer_free(&x->reply);
    pthread_mutex_destroy(&x->lock);
    free(x);
}

static void advance(void *owner)
{
    exchange *x = owner;
    /* For a reader that is behind, output stays in its compact form, which max_tokens bounds. */
    bool wants_more = x->job.is_streamed && !client_is_done(&x->client) && !client_is_behind(&x->client);
    pthread_mutex_lock(&x->lock);
    x->is_waking = false;
    bool is_generating = x->n_unfinished > 0, has_failed = x->failure.status != 0;
    if (wants_more || !is_generating)
        collect_locked(x);
    pthread_mutex_unlock(&x->lock);

    if (!client_is_done(&x->client)) {
        if (has_failed)
            send_failure(x);
        else if (x->job.is_streamed)
            send_stream(x, !is_generating, NULL);
        else if (x->reply.length > 0)
            client_reply(&x->client, HTTP_OK, &x->reply);
        else if (!is_generating)
            hand_to_worker(x, compose_reply);
    }
    if (!client_is_done(&x->client))
        return;
    if (is_generating)
        cancel(x);
    else
        finish(x);
}

void exchange_begin(exchange_set *set, struct evhttp_request *request, const char *route, const dialect *d,
                    int32_t replica)
{
    exchange *x = xmalloc(sizeof *x);
    *x = (exchange){
        .set = set,
        .dialect = d,
        .route = route,
        .peer = peer_of(request),
        .started_at = monotonic_seconds(),
        .wake = {.run = advance, .owner = x},
        .body = evbuffer_new(),
    };
    pthread_mutex_init(&x->lock, NULL);
    job_init(&x->job, set->service);
    x->job.request.replica = replica;
    /* Moved out, because the request is freed as soon as its client leaves. */
    evbuffer_add_buffer(x->body, evhttp_request_get_input_buffer(request));
    client_hold(&x->client, request, on_client_change, x);
    LIST_INSERT_HEAD(&set->open, x, link);
    hand_to_worker(x, prepare);
}

void exchanges_abort(exchange_set *set, const refusal *why)
{
    for (exchange *x = LIST_FIRST(&set->open); x; x = LIST_NEXT(x, link))
        fail_exchange(x, why);
}
