#include "cli/check/remote.h"

#include "base/common.h"
#include "base/http_client.h"
#include "base/utf8.h"

#include <string.h>

enum { STATUS_BAD_REQUEST = 400, N_ALTERNATIVES = 5, MAX_QUOTED_BYTES = 72 };

/* `body` is null for GET. Returns null on failure, when `status` tells whether the server replied. */
static json_object *call(const remote *r, const char *route, const char *body, int *status, error *err)
{
    buffer url = {0};
    buffer_printf(&url, "%s/v1/%s", r->url.data, route);
    http_request request = {
        .url = url.data, .token = r->api_key, .json = body, .idle_timeout_s = r->options->timeout_s};
    http_reply reply;
    json_object *object = NULL;
    if (http_send(&request, &reply, err) && http_check_status(&reply, err))
        object = json_parse_object(buffer_span(&reply.body), err);
    if (!object)
        error_prefix(err, "%s", url.data);
    *status = reply.status;
    http_reply_free(&reply);
    buffer_free(&url);
    return object;
}

/* Reads a count that a server may omit. Returns 0 if it is absent or invalid. */
static int32_t optional_count(const json_object *object, const char *key)
{
    int32_t count = 0;
    error ignored;
    return json_get_int32(object, key, 0, INT32_MAX, &count, &ignored) ? count : 0;
}

/* ---- Opening ---- */

static void set_url(buffer *url, const char *typed)
{
    size_t length = strlen(typed);
    while (length > 0 && typed[length - 1] == '/')
        length--;
    if (length >= 3 && strncmp(typed + length - 3, "/v1", 3) == 0)
        length -= 3;
    buffer_printf(url, "%s%.*s", strstr(typed, "://") ? "" : "http://", (int)length, typed);
}

/* A server may take a name that it does not list, and then its first model is the best guess. */
static const json_object *find_card(const json_object *cards, const char *model)
{
    for (size_t i = 0; model && i < json_count(cards); i++)
        if (json_is_text(json_field(json_object_array_get_idx(cards, i), "id"), model))
            return json_object_array_get_idx(cards, i);
    return json_count(cards) > 0 ? json_object_array_get_idx(cards, 0) : NULL;
}

bool remote_open(remote *r, const check_target *target, const check_options *options, error *err)
{
    *r = (remote){.options = options, .api_key = target->api_key};
    set_url(&r->url, target->url);
    int status;
    json_object *list = call(r, "models", NULL, &status, err);
    if (!list)
        return false;
    const json_object *card = find_card(json_field(list, "data"), target->model);
    buffer_append_text(&r->model, target->model ? target->model : json_span(json_field(card, "id")).data);
    r->context = optional_count(card, "max_model_len");
    r->selection_limit = optional_count(card, "selection_limit");
    json_object_put(list);
    return r->model.length > 0 ||
           fail(err, "%s lists no model; name one with --model or --against-model", r->url.data);
}

void remote_close(remote *r)
{
    buffer_free(&r->url);
    buffer_free(&r->model);
}

/* ---- Asking ---- */

/* Without `max_tokens`, the answer may take the rest of the context. */
static json_object *post_question(const remote *r, const char *question, int32_t max_tokens, int *status,
                                  error *err)
{
    buffer body = {0};
    buffer_append_text(&body, "{\"temperature\":0,\"model\":");
    json_write_string(&body, buffer_span(&r->model));
    if (max_tokens > 0)
        buffer_printf(&body, ",\"max_tokens\":%d", max_tokens);
    if (r->options->comparison_target.url)
        buffer_printf(&body, ",\"logprobs\":true,\"top_logprobs\":%d", N_ALTERNATIVES);
    buffer_append_text(&body, ",\"messages\":[{\"role\":\"user\",\"content\":");
    json_write_string(&body, span_of(question));
    buffer_append_text(&body, "}]}");
    json_object *reply = call(r, "chat/completions", body.data, status, err);
    buffer_free(&body);
    return reply;
}

/* A server without a reasoning parser leaves the reasoning in the content. */
static span after_reasoning(span text)
{
    static const char tag[] = "</think>";
    for (const char *end; (end = memmem(text.data, text.length, tag, strlen(tag)));) {
        end += strlen(tag);
        text = (span){end, text.length - (size_t)(end - text.data)};
    }
    size_t n_spaces = strspn(text.data, " \n");
    return (span){text.data + n_spaces, text.length - n_spaces};
}

bool remote_ask(const remote *r, const char *question, int32_t max_tokens, probe_answer *a, error *err)
{
    int status;
    *a = (probe_answer){.reply = post_question(r, question, max_tokens, &status, err)};
    /* Servers refuse a limit that their context has no room for. */
    if (status == STATUS_BAD_REQUEST)
        a->reply = post_question(r, question, 0, &status, err);
    if (!a->reply)
        return false;
    const json_object *choices = json_field(a->reply, "choices"), *usage = json_field(a->reply, "usage");
    if (json_count(choices) == 0)
        return fail(err, "the reply of %s has no choices", r->url.data);
    const json_object *choice = json_object_array_get_idx(choices, 0);
    const json_object *tokens = json_field(json_field(choice, "logprobs"), "content");
    a->text = after_reasoning(json_span(json_field(json_field(choice, "message"), "content")));
    a->is_cut_short = json_is_text(json_field(choice, "finish_reason"), "length");
    a->n_prompt_tokens = optional_count(usage, "prompt_tokens");
    a->n_output_tokens = optional_count(usage, "completion_tokens");
    a->tokens = json_count(tokens) > 0 ? tokens : NULL;
    return true;
}

void probe_answer_free(probe_answer *a)
{
    json_object_put(a->reply);
    *a = (probe_answer){0};
}

void check_append_quoted(buffer *out, span text)
{
    span start = {text.data, utf8_valid_length((span){text.data, MIN(text.length, MAX_QUOTED_BYTES)})};
    json_write_string(out, start);
    if (start.length < text.length)
        buffer_append_text(out, "...");
}
