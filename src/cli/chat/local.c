/* Answers from a model that this process loads. */
#include "cli/chat/backend.h"
#include "cli/local_model.h"

#include <math.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

typedef struct {
    chat_backend backend;
    const settings *settings;
    local_model model;
} local_chat;

/* Output that the engine's thread parses and the main thread prints, since a terminal may block. */
typedef struct {
    pthread_mutex_t lock;
    reply_parser parser;
    int64_t n_tokens;
    glim_finish finish;
    error failure;
} generation;

/* This is a semaphore, and not a condition variable, so that the SIGINT handler can post to it too. */
static sem_t output_ready;

static void wake(void)
{
    sem_post(&output_ready);
}

static void on_event(void *user, const glim_event *event)
{
    generation *g = user;
    pthread_mutex_lock(&g->lock);
    for (size_t i = 0; i < event->n_tokens; i++)
        reply_parser_add_token(&g->parser, event->tokens[i].id, event->tokens[i].text_length);
    reply_parser_add_text(&g->parser, (span){event->text.data, event->text.length});
    g->n_tokens += (int64_t)event->n_tokens;
    g->finish = event->finish;
    if (event->finish != GLIM_UNFINISHED)
        reply_parser_finish(&g->parser, event->finish != GLIM_FINISH_STOP);
    if (event->finish == GLIM_FINISH_ERROR)
        fail(&g->failure, "%s", event->error);
    wake();
    pthread_mutex_unlock(&g->lock);
}

static void stream(glim_engine *engine, glim_request_id id, generation *g, chat_answer *a)
{
    reply_cursor cursor = {0};
    for (bool is_finished = false; !is_finished;) {
        sem_wait(&output_ready);
        if (chat_is_interrupted())
            glim_cancel(engine, id);
        buffer reasoning = {0}, text = {0};
        pthread_mutex_lock(&g->lock);
        for (reply_change change; reply_read(&g->parser.reply, &cursor, &change);)
            buffer_append(change.block->kind == BLOCK_REASONING ? &reasoning : &text, change.text.data,
                          change.text.length);
        is_finished = g->finish != GLIM_UNFINISHED;
        pthread_mutex_unlock(&g->lock);
        chat_answer_add(a, BLOCK_REASONING, buffer_span(&reasoning));
        chat_answer_add(a, BLOCK_TEXT, buffer_span(&text));
        buffer_free(&reasoning);
        buffer_free(&text);
    }
    a->n_tokens = g->n_tokens;
    a->is_cut_short = g->finish == GLIM_FINISH_LENGTH;
}

static bool generate(const local_chat *chat, const token_list *prompt, const reply_parser_config *setup,
                     chat_answer *a, error *err)
{
    glim_engine *engine = chat->model.engine;
    glim_request request = glim_request_defaults(engine);
    request.prompt = prompt->ids;
    request.n_prompt = prompt->count;
    if (!isnan(chat->settings->temperature))
        request.sampling.temperature = (float)chat->settings->temperature;
    generation g = {.lock = PTHREAD_MUTEX_INITIALIZER, .parser = reply_parser_new(setup)};
    glim_error cause;
    glim_request_id id = glim_submit(engine, &request, on_event, &g, &cause);
    if (id)
        stream(engine, id, &g, a);
    reply_parser_free(&g.parser);
    if (!id)
        return fail(err, "%s", cause.message);
    return g.finish != GLIM_FINISH_ERROR || fail(err, "%s", g.failure.message);
}

static bool answer(chat_backend *self, conversation *c, chat_answer *a, error *err)
{
    const local_chat *chat = (const local_chat *)self;
    const local_model *m = &chat->model;
    reply_parser_config setup = {.tokenizer = glim_describe(m->engine)->tokenizer};
    token_list prompt = {0};
    bool ok = chat_template_reply_format(m->template, setup.tokenizer, &setup.format, err) &&
              chat_template_encode(m->template, c, setup.tokenizer, &prompt, NULL, err);
    setup.starts_in_reasoning =
        ok && reasoning_state_after_prompt(&setup.format, setup.tokenizer, &prompt) == REASONING_OPEN;
    ok = ok && generate(chat, &prompt, &setup, a, err);
    token_list_free(&prompt);
    return ok;
}

static void close_chat(chat_backend *self)
{
    local_model_close(&((local_chat *)self)->model);
    sem_destroy(&output_ready);
    free(self);
}

chat_backend *chat_open_local(const settings *s, error *err)
{
    settings text_only = *s;
    text_only.engine.language_model_only = true;
    if (s->engine.host_cache_bytes == 0)
        text_only.engine.host_cache_bytes = -1; /* one conversation never leaves the device */
    local_chat *chat = xcalloc(1, sizeof *chat);
    if (!local_model_open(&chat->model, &text_only, NULL, err)) {
        free(chat);
        return NULL;
    }
    sem_init(&output_ready, 0, 0);
    chat->backend = (chat_backend){.answer = answer, .close = close_chat, .wake = wake};
    chat->settings = s;
    return &chat->backend;
}
