/* Answers from any server that streams OpenAI's chat completions. */
#include "cli/check/remote.h"
#include "base/http_client.h"
#include "base/log.h"
#include "base/work_monitor.h"
#include "cli/chat/backend.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_EVENT_BYTES = 16 << 20 };

typedef struct {
    chat_backend backend;
    const settings *settings;
    remote server;
} remote_chat;

typedef struct {
    chat_answer *answer;
    buffer line; /* of the stream, as far as it has come */
    bool has_finished;
} event_reader;

/* ---- Reading the stream ---- */

static bool take_chunk(event_reader *r, const json_object *chunk, error *err)
{
    const json_object *problem = json_field(chunk, "error"), *choices = json_field(chunk, "choices");
    if (problem) {
        const json_object *message = json_field(problem, "message");
        return fail(err, "the server failed: %s", json_span(message ? message : problem).data);
    }
    const json_object *choice = json_count(choices) > 0 ? json_object_array_get_idx(choices, 0) : NULL;
    const json_object *delta = json_field(choice, "delta"), *ending = json_field(choice, "finish_reason");
    /* Servers use either name, or both for the same text. */
    const json_object *reasoning = json_field(delta, "reasoning");
    chat_answer_add(r->answer, BLOCK_REASONING,
                    json_span(reasoning ? reasoning : json_field(delta, "reasoning_content")));
    chat_answer_add(r->answer, BLOCK_TEXT, json_span(json_field(delta, "content")));
    r->has_finished |= ending != NULL;
    r->answer->is_cut_short |= json_is_text(ending, "length");
    return json_get_int(json_field(chunk, "usage"), "completion_tokens", 0, INT64_MAX, &r->answer->n_tokens,
                        err);
}

static bool take_line(event_reader *r, error *err)
{
    static const char field[] = "data:";
    const char *line = buffer_span(&r->line).data;
    if (strncmp(line, field, strlen(field)) != 0)
        return true;
    const char *data = line + strlen(field) + strspn(line + strlen(field), " ");
    if (strncmp(data, "[DONE]", strlen("[DONE]")) == 0) {
        r->has_finished = true;
        return true;
    }
    json_object *chunk = json_parse_object(span_of(data), err);
    bool ok = chunk ? take_chunk(r, chunk, err) : error_prefix(err, "an event of the stream");
    json_object_put(chunk);
    return ok;
}

static bool take_bytes(void *user, int status, span bytes, error *err)
{
    (void)status;
    event_reader *r = user;
    for (size_t i = 0; i < bytes.length; i++) {
        if (r->line.length >= MAX_EVENT_BYTES)
            return fail(err, "an event of the stream is longer than %d MiB", MAX_EVENT_BYTES >> 20);
        buffer_append_byte(&r->line, bytes.data[i]);
        if (bytes.data[i] != '\n')
            continue;
        if (!take_line(r, err))
            return false;
        buffer_truncate(&r->line, 0);
    }
    return true;
}

/* ---- Asking ---- */

static void write_request(buffer *body, const remote_chat *chat, conversation *c)
{
    const settings *s = chat->settings;
    buffer_append_text(body, "{\"stream\":true,\"stream_options\":{\"include_usage\":true},\"model\":");
    json_write_string(body, buffer_span(&chat->server.model));
    if (!isnan(s->temperature)) {
        buffer_append_text(body, ",\"temperature\":");
        json_write_double(body, s->temperature);
    }
    if (s->engine.has_seed)
        buffer_printf(body, ",\"seed\":%llu", (unsigned long long)s->engine.seed);
    if (s->reasoning_effort) {
        buffer_append_text(body, ",\"reasoning_effort\":");
        json_write_string(body, span_of(s->reasoning_effort));
    }
    if (s->chat.template_kwargs)
        buffer_printf(body, ",\"chat_template_kwargs\":%s", s->chat.template_kwargs);
    buffer_append_text(body, ",\"messages\":");
    conversation_normalize(c, true);
    json_write(body, c->messages, NULL);
    buffer_append_byte(body, '}');
}

/* The HTTP client calls this at least once a second. Closing the connection stops the server's work too. */
static bool stop_if_interrupted(work_monitor *monitor, bool expects_long_work, error *err)
{
    (void)monitor, (void)expects_long_work;
    return !chat_is_interrupted() || fail(err, "interrupted");
}

static bool reserve_any_memory(work_monitor *monitor, size_t n_bytes, error *err)
{
    (void)monitor, (void)n_bytes, (void)err;
    return true;
}

static bool answer(chat_backend *self, conversation *c, chat_answer *a, error *err)
{
    const remote_chat *chat = (const remote_chat *)self;
    buffer url = {0}, body = {0};
    buffer_printf(&url, "%s/v1/chat/completions", chat->server.url.data);
    write_request(&body, chat, c);
    event_reader reader = {.answer = a};
    http_request request = {.url = url.data,
                            .token = chat->server.api_key,
                            .json = body.data,
                            .idle_timeout_s = chat->server.options->timeout_s,
                            .sink = take_bytes,
                            .user = &reader};
    work_monitor monitor = {.checkpoint = stop_if_interrupted, .reserve_memory = reserve_any_memory};
    work_monitor_set_current(&monitor);
    http_reply response;
    bool ok = http_send(&request, &response, err) && http_check_status(&response, err) &&
              (reader.has_finished || fail(err, "the stream closed before the answer ended"));
    work_monitor_set_current(NULL);
    ok = ok || chat_is_interrupted() || error_prefix(err, "%s", url.data);
    http_reply_free(&response);
    buffer_free(&reader.line);
    buffer_free(&body);
    buffer_free(&url);
    return ok;
}

static void close_chat(chat_backend *self)
{
    remote_close(&((remote_chat *)self)->server);
    free(self);
}

chat_backend *chat_open_remote(const settings *s, error *err)
{
    remote_chat *chat = xcalloc(1, sizeof *chat);
    chat->backend = (chat_backend){.answer = answer, .close = close_chat};
    chat->settings = s;
    check_target target = {.url = s->chat_url, .model = s->engine.model, .api_key = s->chat_api_key};
    if (!remote_open(&chat->server, &target, &s->check, err)) {
        close_chat(&chat->backend);
        return NULL;
    }
    log_info("talking to %s at %s", chat->server.model.data, chat->server.url.data);
    return &chat->backend;
}
