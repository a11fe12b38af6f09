/* Submitting and cancelling requests. Any thread may. */
#include "engine/engine_internal.h"
#include "engine/request/validation.h"
#include "ops/random.h"

#include <stdlib.h>

glim_request glim_request_defaults(const glim_engine *engine)
{
    return (glim_request){
        .max_tokens = GLIM_REST_OF_CONTEXT,
        .sampling = engine->requests.model->sampling,
        .min_p = engine->requests.generation->min_p,
        .repetition_penalty = engine->requests.generation->repetition_penalty,
        .presence_penalty = engine->requests.generation->presence_penalty,
        .frequency_penalty = engine->requests.generation->frequency_penalty,
        .reasoning_end_id = GLIM_NO_TOKEN,
        .answer_start_id = GLIM_NO_TOKEN,
        .thinking_token_budget = GLIM_NO_BUDGET,
        .skip_special_tokens = !engine->requests.generation->keeps_special_tokens,
        .logprobs = GLIM_NO_LOGPROBS,
        .prompt_logprobs = GLIM_NO_LOGPROBS,
    };
}

bool glim_validate(const glim_engine *engine, const glim_request *asked, glim_error *err)
{
    return request_validate(asked, engine->requests.model, err);
}

static bool have_same_bytes(const void *a, const void *b, size_t n_bytes)
{
    return a == b || n_bytes == 0 || memcmp(a, b, n_bytes) == 0;
}

static bool have_same_text(glim_text a, glim_text b)
{
    return a.length == b.length && have_same_bytes(a.data, b.data, a.length);
}

/* Whether the two would prefill exactly the same. A request with a ticket fetches its prefill instead. */
static bool have_same_prefill(const glim_request *a, const glim_request *b)
{
    bool is_same = !a->ticket && !b->ticket && a->n_prompt == b->n_prompt && a->n_pictures == b->n_pictures &&
                   have_same_text(a->cache_salt, b->cache_salt) &&
                   have_same_text(a->cache_tenant, b->cache_tenant) &&
                   have_same_bytes(a->prompt, b->prompt, a->n_prompt * sizeof *a->prompt);
    for (size_t i = 0; is_same && i < a->n_pictures; i++)
        is_same = a->pictures[i].picture == b->pictures[i].picture &&
                  a->pictures[i].position == b->pictures[i].position;
    return is_same;
}

/* Returns the first of a list that is linked by next_submitted. */
static request *create_requests(glim_engine *e, const glim_submission *submissions, size_t count,
                                glim_callback *callback)
{
    request *first = NULL, *previous = NULL;
    for (size_t i = 0; i < count; i++) {
        const glim_request *asked = &submissions[i].request;
        request *same_prompt =
            i > 0 && have_same_prefill(&submissions[i - 1].request, asked) ? previous : NULL;
        request *r = request_create(asked, &e->requests, same_prompt);
        r->callback = callback;
        r->user = submissions[i].user;
        if (same_prompt && same_prompt->seq.prompt_number == 0)
            same_prompt->seq.prompt_number = (int32_t)i;
        r->seq.prompt_number = same_prompt ? same_prompt->seq.prompt_number : 0;
        *(previous ? &previous->next_submitted : &first) = r;
        previous = r;
    }
    return first;
}

static int32_t choose_replica(glim_engine *e, const sequence *seq, const glim_request *asked)
{
    int32_t first = MAX(asked->replica - 1, 0),
            count = asked->replica > 0 ? MAX(asked->n_replicas, 1) : e->n_replicas;
    int32_t loads[MAX_RANKS];
    for (int32_t i = 0; i < e->n_replicas; i++)
        loads[i] = e->replicas[i].queue.stats.n_running + e->replicas[i].queue.stats.n_waiting;
    return e->affinity ? dp_router_choose(e->affinity, seq, loads, first, count) : 0;
}

static void enqueue(request_queue *queue, request *r)
{
    r->next_submitted = NULL;
    *(queue->pending.last ? &queue->pending.last->next_submitted : &queue->pending.first) = r;
    queue->pending.last = r;
    queue->pending.n_requests++;
    queue->stats.n_waiting++;
}

bool engine_hold_places(glim_engine *engine, size_t *n_held, size_t n_wanted, size_t limit)
{
    if (n_wanted == *n_held)
        return true;
    pthread_mutex_lock(&engine->sync.lock);
    size_t n_others = engine->n_held_places - *n_held;
    for (int32_t i = 0; i < engine->n_replicas; i++)
        n_others += (size_t)engine->replicas[i].queue.stats.n_waiting;
    bool has_room = n_wanted < *n_held || n_others < limit;
    if (has_room) {
        engine->n_held_places = engine->n_held_places - *n_held + n_wanted;
        *n_held = n_wanted;
    }
    pthread_mutex_unlock(&engine->sync.lock);
    return has_room;
}

void engine_submit_held(glim_engine *engine, glim_submission *submissions, size_t count,
                        glim_callback *callback, size_t *n_held)
{
    request *r = create_requests(engine, submissions, count, callback);
    sequence_group *groups[MAX_RANKS] = {NULL}; /* for each replica */

    /* All are queued under one hold of the lock, so that a scheduler sees all samples of a prompt at once. */
    pthread_mutex_lock(&engine->sync.lock);
    for (glim_submission *s = submissions; r; s++) {
        request *next = r->next_submitted;
        uint64_t number = ++engine->n_submitted;
        int32_t dp_rank = choose_replica(engine, &r->seq, &s->request);
        r->seq.id = number * (uint64_t)engine->n_replicas + (uint64_t)dp_rank;
        s->id = r->seq.id;
        if (!s->request.has_seed)
            r->seq.sampling.seed = random_bits(engine->seed, number);
        if (count > 1)
            sequence_join_group(&r->seq, &groups[dp_rank]);
        enqueue(&engine->replicas[dp_rank].queue, r);
        r = next;
    }
    engine->n_held_places -= *n_held;
    *n_held = 0;
    pthread_cond_broadcast(&engine->sync.has_input);
    pthread_mutex_unlock(&engine->sync.lock);
}

bool glim_submit_group(glim_engine *engine, glim_submission *submissions, size_t count,
                       glim_callback *callback, glim_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (!glim_validate(engine, &submissions[i].request, err))
            return false;
    engine_submit_held(engine, submissions, count, callback, &(size_t){0});
    return true;
}

glim_request_id glim_submit(glim_engine *engine, const glim_request *asked, glim_callback *callback,
                            void *user, glim_error *err)
{
    glim_submission only = {.request = *asked, .user = user};
    return glim_submit_group(engine, &only, 1, callback, err) ? only.id : 0;
}

void glim_cancel(glim_engine *engine, glim_request_id id)
{
    engine_post(engine, &engine_queue_of(engine, id)->pending.cancelled, &id, sizeof id);
}
