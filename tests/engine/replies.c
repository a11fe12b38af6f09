#include "replies.h"

#include "base/log.h"
#include "base/utf8.h"

#include <semaphore.h>
#include <stdlib.h>

static sem_t finished;

static token_list read_ids(const json_object *fields, const char *key)
{
    token_list list = {0};
    const json_object *ids = json_field(fields, key);
    for (size_t i = 0; i < json_object_array_length(ids); i++)
        token_list_append(&list, json_object_get_int(json_object_array_get_idx(ids, i)));
    return list;
}

reference reference_read(const char *model, const char *name)
{
    buffer path = {0}, text = {0};
    reference r = {0};
    error err;
    buffer_printf(&path, "%s/expected.json", model);
    assert_true(buffer_read_file(&text, path.data, 1 << 24, &err));
    assert_true(json_parse(buffer_span(&text), &r.all, &err));
    for (size_t i = 0; i < json_object_array_length(r.all); i++)
        if (json_is_text(json_field(json_object_array_get_idx(r.all, i), "name"), name))
            r.fields = json_object_array_get_idx(r.all, i);
    assert_non_null(r.fields);
    r.prompt = read_ids(r.fields, "prompt_ids");
    r.output = read_ids(r.fields, "output_ids");
    buffer_free(&path);
    buffer_free(&text);
    return r;
}

void reference_free(reference *r)
{
    token_list_free(&r->prompt);
    token_list_free(&r->output);
    json_object_put(r->all);
}

glim_engine *open_tiny(device *dev, glim_options options)
{
    log_set_level(LOG_LEVEL_ERROR);
    options.dtype = GLIM_DTYPE_FLOAT32;
    options.host_cache_bytes = options.host_cache_bytes ? options.host_cache_bytes : -1;
    options.max_num_seqs = options.max_num_seqs ? options.max_num_seqs : 8;
    options.max_num_batched_tokens = options.max_num_batched_tokens ? options.max_num_batched_tokens : 256;
    options.max_model_len = options.max_model_len || options.num_pages ? options.max_model_len : 512;
    error err;
    glim_engine *engine = engine_open_at(dev, &options, &(deployment){0}, &err);
    if (!engine)
        die("%s", err.message);
    return engine;
}

reply reply_to_ids(glim_engine *engine, const token_list *prompt, int32_t max_tokens)
{
    reply r = {.request = glim_request_defaults(engine), .engine = engine};
    for (size_t i = 0; i < prompt->count; i++)
        token_list_append(&r.prompt, prompt->ids[i]);
    r.request.prompt = r.prompt.ids;
    r.request.n_prompt = r.prompt.count;
    r.request.max_tokens = max_tokens;
    r.request.sampling.temperature = 0;
    return r;
}

reply reply_to_text(glim_engine *engine, const char *prompt, int32_t max_tokens)
{
    token_list ids = {0};
    error err;
    assert_true(tokenizer_encode(glim_describe(engine)->tokenizer, span_of(prompt), &ids, &err));
    reply r = reply_to_ids(engine, &ids, max_tokens);
    token_list_free(&ids);
    return r;
}

void reply_release(reply *r)
{
    token_list_free(&r->prompt);
    buffer_free(&r->text);
    buffer_free(&r->error);
    free(r->prompt_scores);
}

void reply_record(void *user, const glim_event *event)
{
    reply *r = user;
    INVARIANT(!r->finish);
    INVARIANT(utf8_is_valid((span){event->text.data, event->text.length}));
    INVARIANT((event->finish == GLIM_FINISH_ERROR) == (event->error != NULL));
    if (event->n_prompt_scores > 0) {
        INVARIANT(!r->prompt_scores && r->n_tokens == 0);
        r->n_prompt_scores = event->n_prompt_scores;
        r->prompt_scores = xcalloc(r->n_prompt_scores, sizeof(glim_token));
        memcpy(r->prompt_scores, event->prompt_scores, r->n_prompt_scores * sizeof(glim_token));
    }
    for (size_t i = 0; i < event->n_tokens; i++) {
        INVARIANT(r->n_tokens < MAX_REPLY_TOKENS);
        r->tokens[r->n_tokens++] = event->tokens[i];
    }
    buffer_append(&r->text, event->text.data, event->text.length);
    buffer_append_text(&r->error, event->error ? event->error : "");
    r->finish = event->finish;
    r->n_cached = event->n_cached_tokens;
    if (r->after_event)
        r->after_event(r);
}

static void record_and_count(void *user, const glim_event *event)
{
    reply_record(user, event);
    if (event->finish)
        sem_post(&finished);
}

typedef struct {
    reply *replies;
    size_t count;
} reply_list;

static void submit_all(void *user, const glim_event *event)
{
    (void)event;
    reply_list list = *(reply_list *)user;
    for (reply *r = list.replies; r < list.replies + list.count; r++) {
        glim_error err;
        r->id = glim_submit(r->engine, &r->request, record_and_count, r, &err);
        if (!r->id)
            die("%s", err.message);
    }
}

void run_together(reply *replies, size_t count)
{
    /* A request for nothing ends at once, which gets submit_all() onto the engine's thread. */
    glim_request nothing = glim_request_defaults(replies->engine);
    nothing.prompt = &(int32_t){0};
    nothing.n_prompt = 1;
    nothing.max_tokens = 0;
    reply_list list = {replies, count};
    glim_error err;
    sem_init(&finished, 0, 0);
    assert_true(glim_submit(replies->engine, &nothing, submit_all, &list, &err));
    for (size_t i = 0; i < count; i++)
        sem_wait(&finished);
    sem_destroy(&finished);
}

void assert_same_tokens(const reply *a, const reply *b)
{
    assert_int_equal(a->finish, b->finish);
    assert_int_equal(a->n_tokens, b->n_tokens);
    for (int32_t i = 0; i < a->n_tokens; i++) {
        assert_int_equal(a->tokens[i].id, b->tokens[i].id);
        assert_float_equal(a->tokens[i].logprob, b->tokens[i].logprob, 1e-3);
    }
    assert_string_equal(a->text.data, b->text.data);
}

void assert_nothing_is_held(glim_engine *engine)
{
    glim_stats stats = glim_read_stats(engine);
    assert_int_equal(stats.n_running, 0);
    assert_int_equal(stats.n_waiting, 0);
    assert_int_equal(stats.n_free_pages, stats.n_pages);
    assert_int_equal(stats.n_free_slots, stats.n_slots);
}
