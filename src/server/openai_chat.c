/* The dialect of /v1/chat/completions. A message's content is all the text that the model generates. */
#include "base/common.h"
#include "server/dialect.h"
#include "server/openai.h"

static const unsupported_field unsupported[] = {
    {"chat_template", NULL},
    {"documents", "[]"},
    {"functions", "[]"},
    {"echo", "false"},
    {"continue_final_message", "false"},
    {"parallel_tool_calls", "true"},
    {"include_reasoning", "true"},
    {"thinking_token_budget", NULL},
};

/* ---- Reading ---- */

static bool read_messages(conversation *c, fields f)
{
    json_object *messages = NULL;
    error *err = blame(f, "messages");
    if (!json_require(f.body, "messages", err) || !read_array(f, "messages", &messages))
        return false;
    if (json_object_array_length(messages) == 0)
        return fail(err, "messages must not be empty");
    return conversation_add_messages(c, messages, err);
}

static bool read_tools(conversation *c, fields f)
{
    const json_object *mode = json_field(f.body, "tool_choice");
    if (mode && !json_is_text(mode, "auto") && !json_is_text(mode, "none"))
        return fail(blame(f, "tool_choice"), "tool_choice is not supported, except as \"auto\" or \"none\"");
    json_object *tools = NULL;
    return read_array(f, "tools", &tools) && (!tools || conversation_add_tools(c, tools, blame(f, "tools")));
}

static bool read_template_options(conversation *c, fields f)
{
    json_object *options = NULL;
    span effort = {0};
    if (!read_object(f, "chat_template_kwargs", &options))
        return false;
    if (options && !conversation_set_options(c, options, &f.why->cause))
        return error_prefix(&f.why->cause, "chat_template_kwargs");
    if (!read_string(f, "reasoning_effort", &effort))
        return false;
    if (effort.data)
        conversation_set_effort(c, effort);
    return read_bool(f, "add_generation_prompt", &c->add_generation_prompt);
}

static bool read_prompt(job *j, fields f)
{
    if (!j->tokenizer)
        return fail(blame(f, "messages"),
                    "chat needs a tokenizer, and the server runs with --skip-tokenizer-init");
    conversation c = conversation_new();
    bool ok =
        read_messages(&c, f) && read_tools(&c, f) && read_template_options(&c, f) &&
        chat_template_encode(j->service->template, &c, j->tokenizer, job_add_prompt(j), blame(f, "messages"));
    conversation_free(&c);
    return ok;
}

static bool read_logprobs(job *j, fields f)
{
    bool is_wanted = false;
    int32_t n_top = 0;
    if (!read_bool(f, "logprobs", &is_wanted) || !read_int(f, "top_logprobs", 0, GLIM_MAX_LOGPROBS, &n_top))
        return false;
    if (is_wanted)
        j->request.logprobs = n_top;
    return is_wanted || n_top == 0 ||
           fail(blame(f, "top_logprobs"), "top_logprobs needs logprobs to be true");
}

static bool read_request(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    if (!openai_read_common(j, f) || !refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) ||
        !read_int(f, "max_completion_tokens", 1, INT32_MAX, &j->request.max_tokens))
        return false;
    if (j->request.max_tokens == 0)
        return fail(blame(f, "max_tokens"), "max_tokens must be at least 1");
    return read_logprobs(j, f) && read_prompt(j, f);
}

/* ---- Writing ---- */

/* Leaves the object open. `name` is scratch. */
static void open_token(buffer *out, const job *j, int32_t id, float logprob, buffer *name)
{
    openai_name_token(name, j, id);
    buffer_append_text(out, "{\"token\":");
    json_write_string(out, buffer_span(name));
    buffer_append_text(out, ",\"logprob\":");
    openai_write_logprob(out, logprob);
    buffer_append_text(out, ",\"bytes\":[");
    span bytes = tokenizer_bytes(j->tokenizer, id);
    for (size_t i = 0; i < bytes.length; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    buffer_append_byte(out, ']');
}

static void write_logprobs(buffer *out, const job *j, const scored_tokens *tokens)
{
    buffer name = {0};
    buffer_append_text(out, "{\"content\":[");
    for (size_t i = 0; i < tokens->count; i++) {
        const glim_token *token = &tokens->items[i];
        if (i > 0)
            buffer_append_byte(out, ',');
        open_token(out, j, token->id, token->logprob, &name);
        buffer_append_text(out, ",\"top_logprobs\":[");
        for (int32_t k = 0; k < token->n_top; k++) {
            open_token(out, j, token->top_ids[k], token->top_logprobs[k], &name);
            buffer_append_text(out, k + 1 < token->n_top ? "}," : "}");
        }
        buffer_append_text(out, "]}");
    }
    buffer_append_text(out, "]}");
    buffer_free(&name);
}

static void write_choice(buffer *out, const job *j, choice *c)
{
    buffer_append_text(out, j->is_streamed ? ",\"delta\":{" : ",\"message\":{");
    /* The role comes with the first token: load generators would time a chunk of its own as one. */
    if (!c->has_begun)
        buffer_append_text(out, "\"role\":\"assistant\",");
    buffer_append_text(out, "\"content\":");
    json_write_string(out, buffer_span(&c->unsent.text));
    buffer_append_text(out, "},\"logprobs\":");
    if (j->request.logprobs == GLIM_NO_LOGPROBS)
        buffer_append_text(out, "null");
    else
        write_logprobs(out, j, &c->unsent.tokens);
}

static const openai_format format = {"chatcmpl", "chat.completion", "chat.completion.chunk", write_choice,
                                     true};

static void write_reply(buffer *out, job *j)
{
    openai_write_reply(out, &format, j);
}

static void write_update(buffer *out, const job *j, choice *c)
{
    openai_write_update(out, &format, j, c);
}

static void write_stream_end(buffer *out, const job *j, const refusal *why)
{
    openai_write_stream_end(out, &format, j, why);
}

const dialect openai_chat = {read_request, write_reply, openai_write_error, write_update, write_stream_end};
