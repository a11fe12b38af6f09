/* The dialect of /v1/chat/completions. */
#include "base/common.h"
#include "server/dialect.h"
#include "server/generation.h"
#include "server/openai.h"
#include "server/wire.h"

static const unsupported_field unsupported[] = {
    {"documents", "[]"},          {"functions", "[]"}, {"function_call", "\"none\""}, {"echo", "false"},
    {"modalities", "[\"text\"]"}, {"audio", NULL},     {"web_search_options", NULL},
};

/* ---- Reading ---- */

/* The inner object of {"type": "function", "function": {...}}, or null. */
static json_object *function_in(const json_object *item, error *err)
{
    json_object *function = NULL;
    if (json_field(item, "type") && !has_type(item, "function"))
        fail(err, "type must be 'function'");
    else if (json_require(item, "function", err))
        json_get_object(item, "function", &function, err);
    return function;
}

static bool read_function_tool(turn *t, const json_object *tool, error *err)
{
    const json_object *function = function_in(tool, err);
    return function && read_tool(t, function, span_of(""), "parameters", err);
}

static bool read_call(turn *t, const json_object *call, error *err)
{
    const json_object *function = function_in(call, err);
    span id = {0}, name;
    return function && json_get_string(call, "id", &id, err) &&
           require_string(function, "name", &name, err) &&
           conversation_add_call(&t->conversation, id, name, json_field(function, "arguments"), err);
}

static bool read_assistant_fields(turn *t, const json_object *message, error *err)
{
    span reasoning = {0};
    if (!json_get_string(message, "reasoning_content", &reasoning, err) ||
        !json_get_string(message, "reasoning", &reasoning, err))
        return false;
    if (reasoning.data)
        conversation_add_reasoning(&t->conversation, reasoning);
    return read_items(t, message, "tool_calls", read_call, err);
}

static bool read_message(turn *t, const json_object *message, error *err)
{
    conversation *c = &t->conversation;
    const json_object *role = json_field(message, "role");
    span name = {0}, call_id = {0};
    if (!json_get_string(message, "name", &name, err) ||
        !json_get_string(message, "tool_call_id", &call_id, err))
        return false;
    if (json_is_text(role, "tool"))
        conversation_begin_result(c, call_id);
    else if (conversation_has_role(json_span(role)))
        conversation_begin(c, json_span(role).data);
    else
        return fail(err, "role must be system, developer, user, assistant or tool");
    conversation_set_name(c, name);
    return read_content(t, message, "content", read_content_part, err) &&
           (!json_is_text(role, "assistant") || read_assistant_fields(t, message, err));
}

static bool read_ending(conversation *c, fields f)
{
    bool continues = false;
    if (!read_bool(f, "continue_final_message", &continues))
        return false;
    bool asks = !continues;
    if (!read_bool(f, "add_generation_prompt", &asks))
        return false;
    c->end = continues ? CONVERSATION_CONTINUES : asks ? CONVERSATION_ASKS : CONVERSATION_ENDS;
    return !(continues && asks) ||
           fail(blame(f, "continue_final_message"),
                "continue_final_message and add_generation_prompt cannot both be true");
}

bool openai_read_chat_turn(turn *t, fields f)
{
    return read_items(t, f.body, "messages", read_message, blame(f, "messages")) &&
           read_items(t, f.body, "tools", read_function_tool, blame(f, "tools")) &&
           read_openai_tool_choice(t, f) &&
           read_effort(t, f, "reasoning_effort", f.body, "reasoning_effort") &&
           read_ending(&t->conversation, f);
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
    return openai_read_common(j, f) && refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           read_max_tokens(j, f, "max_tokens", 1) && read_max_tokens(j, f, "max_completion_tokens", 1) &&
           read_int(f, "thinking_token_budget", GLIM_NO_BUDGET, INT32_MAX,
                    &j->request.thinking_token_budget) &&
           read_bool(f, "include_reasoning", &j->shows_reasoning) && read_logprobs(j, f) &&
           read_turn(j, f, "messages", openai_read_chat_turn);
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

/* Joins the unsent text of one kind of block. False if no such block has changed. */
static bool gather(buffer *text, const choice *c, block_kind kind)
{
    bool has_changed = false;
    reply_change change;
    buffer_truncate(text, 0);
    for (reply_cursor at = c->sent; reply_read(&c->parser.reply, &at, &change);) {
        if (change.block->kind == kind && (change.begins || change.text.length > 0)) {
            buffer_append(text, change.text.data, change.text.length);
            has_changed = true;
        }
    }
    return has_changed;
}

/* Its id and name go with a call's first part only, since clients join whatever they are sent. */
static void write_call(buffer *out, const job *j, const choice *c, const reply_change *change)
{
    buffer_append_byte(out, '{');
    if (j->is_streamed)
        buffer_printf(out, "\"index\":%zu,", change->block->call_index);
    if (change->begins) {
        buffer_append_text(out, "\"id\":");
        job_write_block_id(out, "call", j, c, change->index);
        buffer_append_text(out, ",\"type\":\"function\",\"function\":{\"name\":");
        json_write_string(out, buffer_span(&change->block->name));
        buffer_append_text(out, ",\"arguments\":");
    } else {
        buffer_append_text(out, "\"function\":{\"arguments\":");
    }
    json_write_string(out, change->text);
    buffer_append_text(out, "}}");
}

/* The fields of a message or a delta, each followed by a comma. */
static void write_message_fields(buffer *out, const job *j, choice *c)
{
    /* The role comes with the first token: load generators would time a chunk of its own as one. */
    if (!c->has_begun)
        buffer_append_text(out, "\"role\":\"assistant\",");
    buffer text = {0};
    if (j->shows_reasoning && gather(&text, c, BLOCK_REASONING)) {
        /* vLLM's name, and the one that older clients read. */
        write_text_field(out, "\"reasoning\":", buffer_span(&text));
        write_text_field(out, ",\"reasoning_content\":", buffer_span(&text));
        buffer_append_byte(out, ',');
    }
    if (gather(&text, c, BLOCK_TEXT)) {
        write_text_field(out, "\"content\":", buffer_span(&text));
        buffer_append_byte(out, ',');
    } else if (!j->is_streamed) {
        buffer_append_text(out, "\"content\":null,");
    }
    buffer_free(&text);

    bool has_calls = false;
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);) {
        if (change.block->kind != BLOCK_CALL || change.text.length == 0)
            continue;
        buffer_append_text(out, has_calls ? "," : "\"tool_calls\":[");
        write_call(out, j, c, &change);
        has_calls = true;
    }
    if (has_calls)
        buffer_append_text(out, "],");
}

static void write_choice(buffer *out, const job *j, choice *c)
{
    buffer_append_text(out, j->is_streamed ? ",\"delta\":{" : ",\"message\":{");
    write_message_fields(out, j, c);
    if (out->data[out->length - 1] == ',')
        buffer_truncate(out, out->length - 1);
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

static void write_update(buffer *out, job *j, choice *c)
{
    /* Some clients run a call as soon as they see the finish reason, without the rest of that chunk. */
    glim_finish finish = c->unsent.finish;
    if (finish != GLIM_UNFINISHED && c->parser.reply.n_calls > 0) {
        c->unsent.finish = GLIM_UNFINISHED;
        openai_write_update(out, &format, j, c);
        choice_mark_sent(c);
        c->unsent.finish = finish;
    }
    openai_write_update(out, &format, j, c);
}

static void write_stream_end(buffer *out, job *j, const refusal *why)
{
    openai_write_stream_end(out, &format, j, why);
}

const dialect openai_chat = {read_request, write_reply, openai_write_error, write_update, write_stream_end};
