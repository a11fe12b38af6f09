/* Reads the requests of Anthropic's /v1/messages and /v1/messages/count_tokens. */
#include "server/api/anthropic.h"

#include "base/common.h"
#include "server/api/content.h"
#include "server/api/generation_fields.h"
#include "server/api/tools.h"
#include "server/request/constraint.h"

/* ---- The conversation ---- */

/* A system message without text is left out. One whose text has expired may still change the tools. */
static bool read_system(chat_request *chat, const json_object *holder, const char *key, error *err)
{
    conversation *c = &chat->conversation;
    chat_begin_message(chat, "system");
    if (!chat_read_content(chat, holder, key, err))
        return false;
    bool has_expired =
        json_is_text(json_field(holder, "clear_at"), "next_user_message") && chat->n_later_user_messages > 0;
    if (has_expired || conversation_last_message_is_empty(c))
        conversation_remove_last_message(c);
    return true;
}

static bool read_message(chat_request *chat, const json_object *message, error *err)
{
    const json_object *role = json_field(message, "role");
    if (json_is_text(role, "system"))
        return read_system(chat, message, "content", err) &&
               chat_read_reasoning(chat, json_field(message, "output_config"), err);
    if (!json_is_text(role, "user") && !json_is_text(role, "assistant"))
        return fail(err, "role must be user, assistant or system");
    chat_begin_message(chat, json_span(role).data);
    return json_require(message, "content", err) && chat_read_content(chat, message, "content", err);
}

static bool read_output_formats(chat_request *chat, fields f)
{
    const json_object *config = json_field(f.body, "output_config");
    return constraint_read_format(chat->generation, f, "output_config", json_field(config, "format")) &&
           constraint_read_format(chat->generation, f, "output_format", json_field(f.body, "output_format"));
}

/* The settings come first, because messages may change the tools and the effort. */
static bool read_chat_request(chat_request *chat, fields f)
{
    if (!chat_read_items(chat, f.body, "tools", chat_read_anthropic_tool, set_error_param(f, "tools")) ||
        !chat_read_setting(chat, f, "tool_choice", chat_read_anthropic_tool_choice) ||
        !chat_read_setting(chat, f, "thinking", chat_read_thinking) ||
        !chat_read_setting(chat, f, "output_config", chat_read_reasoning) || !read_output_formats(chat, f) ||
        !read_system(chat, f.body, "system", set_error_param(f, "system")) ||
        !chat_read_messages(chat, f, "messages", read_message))
        return false;
    /* In this API, a final assistant message is the beginning of the answer, which the model continues. */
    if (conversation_ends_with(&chat->conversation, "assistant"))
        chat->conversation.end = CONVERSATION_CONTINUE_FINAL_MESSAGE;
    return true;
}

/* ---- The request ---- */

bool anthropic_read_prompt(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    return generation_read_model(gen, f) && chat_request_read(gen, f, "messages", read_chat_request);
}

/* Claude Code asks for the same max_tokens however full the context is, so here that is only an upper bound.
 * When the prompt itself is too long, the wording of this error makes Claude Code compact the conversation.
 */
static bool fit_in_context(generation_request *gen, fields f)
{
    size_t n_prompt = gen->prompts[0].count,
           context = (size_t)glim_describe(gen->service->engine)->max_model_len;
    if (n_prompt >= context)
        return fail(set_error_param(f, NULL), "prompt is too long: %zu tokens > %zu maximum", n_prompt,
                    context - 1);
    gen->request.max_tokens = MIN(gen->request.max_tokens, (int32_t)(context - n_prompt));
    return true;
}

bool anthropic_read_request(generation_request *gen, json_object *body, api_error *why)
{
    static const unsupported_field unsupported[] = {
        {"mcp_servers", "[]"}, {"container", NULL}, {"compaction", NULL}, {"thread", NULL}};
    fields f = {body, why};
    return generation_read_common(gen, f) &&
           fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           json_require(body, "max_tokens", set_error_param(f, "max_tokens")) &&
           generation_read_max_tokens(gen, f, "max_tokens", 1) &&
           generation_read_stop_strings(gen, f, "stop_sequences") &&
           chat_request_read(gen, f, "messages", read_chat_request) && fit_in_context(gen, f);
}
