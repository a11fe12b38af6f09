/* The dialect of /v1/chat/completions. */
#include "base/common.h"
#include "server/api/content.h"
#include "server/api/dialect.h"
#include "server/api/generation_fields.h"
#include "server/api/openai.h"
#include "server/api/response_writer.h"
#include "server/api/tools.h"

static const unsupported_field unsupported[] = {
    {"functions", "[]"}, {"function_call", "\"none\""}, {"echo", "false"}, {"modalities", "[\"text\"]"},
    {"audio", NULL},     {"web_search_options", NULL},
};

/* ---- Reading ---- */

static bool read_function_call(chat_request *chat, span id, const json_object *function, error *err)
{
    span name;
    if (!field_require_string(function, "name", &name, err))
        return false;
    chat_add_call(chat, id, name, json_field(function, "arguments"));
    return true;
}

static bool read_call(chat_request *chat, const json_object *call, error *err)
{
    const json_object *custom = json_field(call, "custom");
    span id = {0}, name, input = span_of("");
    if (!json_get_string(call, "id", &id, err))
        return false;
    if (!custom)
        return json_require(call, "function", err) &&
               read_function_call(chat, id, json_field(call, "function"), err);
    if (!field_require_string(custom, "name", &name, err) || !json_get_string(custom, "input", &input, err))
        return false;
    chat_add_custom_call(chat, id, name, input);
    return true;
}

/* An entry of OpenRouter's reasoning_details. */
static bool read_reasoning_detail(chat_request *chat, const json_object *detail, error *err)
{
    (void)err;
    const json_object *text = json_field(detail, json_field(detail, "text") ? "text" : "summary");
    if (text)
        conversation_add_reasoning(&chat->conversation, json_span(text));
    else
        chat_count_substitution(chat, SUBSTITUTED_REASONING, "reasoning_details");
    return true;
}

/* Gateways send the same reasoning in several fields, so only the first that has any is read. */
static bool read_assistant_reasoning(chat_request *chat, const json_object *message, error *err)
{
    conversation *c = &chat->conversation;
    span text = {0};
    if (!json_get_string(message, "reasoning_content", &text, err) ||
        !json_get_string(message, "reasoning", &text, err))
        return false;
    if (text.data && !conversation_has_reasoning(c))
        conversation_add_reasoning(c, text);
    return (conversation_has_reasoning(c) || chat_read_content(chat, message, "thinking_blocks", err)) &&
           (conversation_has_reasoning(c) ||
            chat_read_items(chat, message, "reasoning_details", read_reasoning_detail, err));
}

static bool read_assistant_fields(chat_request *chat, const json_object *message, error *err)
{
    const json_object *legacy_call = json_field(message, "function_call");
    if (json_field(message, "audio"))
        chat_add_placeholder(chat, SUBSTITUTED_AUDIO, "audio");
    chat_continue_assistant(chat);
    return read_assistant_reasoning(chat, message, err) && chat_read_content(chat, message, "refusal", err) &&
           (!legacy_call || read_function_call(chat, (span){0}, legacy_call, err)) &&
           chat_read_items(chat, message, "tool_calls", read_call, err);
}

static bool read_message(chat_request *chat, const json_object *message, error *err)
{
    const json_object *role = json_field(message, "role");
    span name = {0}, call_id = {0};
    if (!json_get_string(message, "name", &name, err) ||
        !json_get_string(message, "tool_call_id", &call_id, err))
        return false;
    if (json_is_text(role, "tool") || json_is_text(role, "function"))
        chat_begin_tool_result(chat, call_id);
    else if (conversation_is_valid_role(json_span(role)))
        chat_begin_message(chat, json_span(role).data);
    else
        return fail(err, "role must be system, developer, user, assistant or tool");
    conversation_set_name(&chat->conversation, name);
    return chat_read_content(chat, message, "content", err) &&
           (!json_is_text(role, "assistant") || read_assistant_fields(chat, message, err));
}

static bool read_ending(conversation *c, fields f)
{
    bool continues = false;
    if (!field_read_bool(f, "continue_final_message", &continues))
        return false;
    bool asks = !continues;
    if (!field_read_bool(f, "add_generation_prompt", &asks))
        return false;
    c->end = continues ? CONVERSATION_CONTINUE_FINAL_MESSAGE
             : asks    ? CONVERSATION_ADD_GENERATION_PROMPT
                       : CONVERSATION_NO_GENERATION_PROMPT;
    return !(continues && asks) ||
           fail(set_error_param(f, "continue_final_message"),
                "continue_final_message and add_generation_prompt cannot both be true");
}

bool openai_read_chat_request(chat_request *chat, fields f)
{
    return chat_read_items(chat, f.body, "tools", chat_read_openai_tool, set_error_param(f, "tools")) &&
           chat_read_messages(chat, f, "messages", read_message) && chat_read_openai_tool_choice(chat, f) &&
           chat_read_setting(chat, f, "thinking", chat_read_thinking) &&
           chat_read_setting(chat, f, "reasoning", chat_read_reasoning) &&
           chat_read_effort(chat, f.body, "reasoning_effort", set_error_param(f, "reasoning_effort")) &&
           read_ending(&chat->conversation, f);
}

static bool read_logprobs(generation_request *gen, fields f)
{
    bool is_wanted = false;
    int32_t n_top = 0;
    if (!field_read_bool(f, "logprobs", &is_wanted) ||
        !field_read_int(f, "top_logprobs", 0, gen->service->options.max_logprobs, &n_top))
        return false;
    if (is_wanted)
        gen->request.logprobs = n_top;
    return is_wanted || n_top == 0 ||
           fail(set_error_param(f, "top_logprobs"), "top_logprobs needs logprobs to be true");
}

static bool read_request(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    return openai_read_common(gen, f) && fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           generation_read_max_tokens(gen, f, "max_tokens", 1) &&
           generation_read_max_tokens(gen, f, "max_completion_tokens", 1) &&
           field_read_bool(f, "return_prompt_text", &gen->returns_prompt_text) &&
           field_read_bool(f, "include_reasoning", &gen->shows_reasoning) && read_logprobs(gen, f) &&
           openai_read_logprob_token_ids(gen, f) &&
           chat_request_read(gen, f, "messages", openai_read_chat_request);
}

/* ---- Writing ---- */

/* Writes a token and its log-probability, and leaves the object open. `name` is scratch space. */
static void open_token(buffer *out, const generation_request *gen, int32_t id, float logprob, buffer *name)
{
    openai_name_token(name, gen, id);
    buffer_append_text(out, "{\"token\":");
    json_write_string(out, buffer_span(name));
    buffer_append_text(out, ",\"logprob\":");
    openai_write_logprob(out, logprob);
    buffer_append_text(out, ",\"bytes\":[");
    span bytes = tokenizer_bytes(gen->tokenizer, id);
    for (size_t i = 0; i < bytes.length; i++)
        buffer_printf(out, "%s%d", i ? "," : "", (unsigned char)bytes.data[i]);
    buffer_append_byte(out, ']');
}

static bool is_among_alternatives(const glim_token *token)
{
    for (int32_t k = 0; k < token->n_top; k++)
        if (token->top_ids[k] == token->id)
            return true;
    return false;
}

static void write_logprobs(buffer *out, const generation_request *gen, const scored_tokens *tokens)
{
    buffer name = {0};
    buffer_append_text(out, "{\"content\":[");
    for (size_t i = 0; i < tokens->count; i++) {
        const glim_token *token = &tokens->items[i];
        if (i > 0)
            buffer_append_byte(out, ',');
        open_token(out, gen, token->id, token->logprob, &name);
        buffer_append_text(out, ",\"top_logprobs\":[");
        /* With logprob_token_ids, vLLM lists the sampled token too. */
        if (gen->request.n_logprob_token_ids > 0 && !is_among_alternatives(token)) {
            open_token(out, gen, token->id, token->logprob, &name);
            buffer_append_text(out, "},");
        }
        for (int32_t k = 0; k < token->n_top; k++) {
            open_token(out, gen, token->top_ids[k], token->top_logprobs[k], &name);
            buffer_append_text(out, k + 1 < token->n_top ? "}," : "}");
        }
        buffer_append_text(out, "]}");
    }
    buffer_append_text(out, "]}");
    buffer_free(&name);
}

/* Joins the unsent text of one kind of block. False if no such block has changed. */
static bool collect_unsent_text(buffer *text, const choice *c, block_kind kind)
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

/* A call's id and name go only with its first part, since clients concatenate whatever they are sent. The
 * call of a custom tool is written once, when it has ended. */
static void write_call(buffer *out, const generation_request *gen, const choice *c,
                       const reply_change *change, bool is_custom)
{
    const char *type = is_custom ? "custom" : "function";
    buffer_append_byte(out, '{');
    if (gen->is_streamed)
        buffer_printf(out, "\"index\":%zu,", change->block->call_index);
    if (change->begins || is_custom) {
        buffer_append_text(out, "\"id\":");
        generation_write_block_id(out, "call", gen, c, change->index);
        buffer_printf(out, ",\"type\":\"%s\",\"%s\":{\"name\":", type, type);
        json_write_string(out, buffer_span(&change->block->name));
        buffer_append_byte(out, ',');
    } else {
        buffer_append_text(out, "\"function\":{");
    }
    buffer_append_text(out, is_custom ? "\"input\":" : "\"arguments\":");
    if (is_custom)
        tool_write_custom_input(out, change->block);
    else
        json_write_string(out, change->text);
    buffer_append_text(out, "}}");
}

/* The fields of a message or a delta, each followed by a comma. */
static void write_message_fields(buffer *out, const generation_request *gen, choice *c)
{
    /* The role goes with the first token. Load generators would mistake a separate chunk for that token. */
    if (!c->has_begun)
        buffer_append_text(out, "\"role\":\"assistant\",");
    buffer text = {0};
    if (gen->shows_reasoning && collect_unsent_text(&text, c, BLOCK_REASONING)) {
        /* vLLM calls the field `reasoning`. Other clients read `reasoning_content`. */
        response_write_text_field(out, "\"reasoning\":", buffer_span(&text));
        response_write_text_field(out, ",\"reasoning_content\":", buffer_span(&text));
        buffer_append_byte(out, ',');
    }
    if (collect_unsent_text(&text, c, BLOCK_TEXT)) {
        response_write_text_field(out, "\"content\":", buffer_span(&text));
        buffer_append_byte(out, ',');
    } else if (!gen->is_streamed) {
        buffer_append_text(out, "\"content\":null,");
    }
    buffer_free(&text);

    bool has_calls = false;
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);) {
        if (change.block->kind != BLOCK_CALL)
            continue;
        bool is_custom = tool_of_call(gen, change.block).is_custom;
        if (is_custom ? !change.ends : change.text.length == 0)
            continue;
        buffer_append_text(out, has_calls ? "," : "\"tool_calls\":[");
        write_call(out, gen, c, &change, is_custom);
        has_calls = true;
    }
    if (has_calls)
        buffer_append_text(out, "],");
}

static void write_choice(buffer *out, const generation_request *gen, choice *c)
{
    buffer_append_text(out, gen->is_streamed ? ",\"delta\":{" : ",\"message\":{");
    write_message_fields(out, gen, c);
    if (out->data[out->length - 1] == ',')
        buffer_truncate(out, out->length - 1);
    buffer_append_text(out, "},\"logprobs\":");
    if (gen->request.logprobs == GLIM_NO_LOGPROBS)
        buffer_append_text(out, "null");
    else
        write_logprobs(out, gen, &c->unsent.tokens);
}

static const openai_format format = {"chatcmpl", "chat.completion", "chat.completion.chunk", write_choice,
                                     true};

static void write_reply(buffer *out, generation_request *gen)
{
    openai_write_reply(out, &format, gen);
}

static void write_update(buffer *out, generation_request *gen, choice *c)
{
    /* Some clients run a call as soon as they see the finish reason, without the rest of that chunk. */
    glim_finish finish = c->unsent.finish;
    if (finish != GLIM_UNFINISHED && c->parser.reply.n_calls > 0) {
        c->unsent.finish = GLIM_UNFINISHED;
        openai_write_update(out, &format, gen, c);
        choice_mark_sent(c);
        c->unsent.finish = finish;
    }
    openai_write_update(out, &format, gen, c);
}

static void write_stream_end(buffer *out, generation_request *gen, const api_error *why)
{
    openai_write_stream_end(out, &format, gen, why);
}

const dialect openai_chat = {read_request, write_reply,      openai_write_error,
                             write_update, write_stream_end, openai_write_keep_alive};
