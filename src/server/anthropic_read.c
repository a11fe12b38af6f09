#include "server/anthropic.h"

#include "base/common.h"
#include "server/constraint.h"
#include "server/generation.h"
#include "server/turn.h"

#include <string.h>

/* ---- Messages ---- */

static bool read_system_block(turn *t, const json_object *block, error *err)
{
    /* It differs from one request to the next, and so would spoil the cached prefix. */
    static const char billing[] = "x-anthropic-billing-header";
    return strncmp(json_span(json_field(block, "text")).data, billing, strlen(billing)) == 0 ||
           read_content_part(t, block, err);
}

static bool read_system(turn *t, const json_object *holder, const char *key, error *err)
{
    conversation *c = &t->conversation;
    conversation_begin(c, "system");
    if (!read_content(t, holder, key, read_system_block, err))
        return false;
    if (conversation_ends_blank(c))
        conversation_retract(c);
    return true;
}

/* Results become messages of their own, between which the user's turn goes on. */
static bool read_user_block(turn *t, const json_object *block, error *err)
{
    conversation *c = &t->conversation;
    if (!has_type(block, "tool_result")) {
        if (!conversation_ends_with(c, "user"))
            conversation_begin(c, "user");
        return read_content_part(t, block, err);
    }
    span call_id;
    if (!require_string(block, "tool_use_id", &call_id, err))
        return false;
    if (conversation_ends_with(c, "user") && conversation_ends_blank(c))
        conversation_retract(c);
    conversation_begin_result(c, call_id);
    return read_content(t, block, "content", read_content_part, err);
}

static bool read_assistant_block(turn *t, const json_object *block, error *err)
{
    span text, id, name;
    json_object *input = NULL;
    if (has_type(block, "tool_use"))
        return require_string(block, "id", &id, err) && require_string(block, "name", &name, err) &&
               json_get_object(block, "input", &input, err) &&
               conversation_add_call(&t->conversation, id, name, input, err);
    if (!has_type(block, "thinking"))
        return has_type(block, "redacted_thinking") || read_content_part(t, block, err);
    if (!require_string(block, "thinking", &text, err))
        return false;
    conversation_add_reasoning(&t->conversation, text);
    return true;
}

static bool read_message(turn *t, const json_object *message, error *err)
{
    conversation *c = &t->conversation;
    const json_object *role = json_field(message, "role");
    bool is_user = json_is_text(role, "user");
    if (!json_require(message, "content", err))
        return false;
    if (json_is_text(role, "system"))
        return read_system(t, message, "content", err);
    if (!is_user && !json_is_text(role, "assistant"))
        return fail(err, "role must be user, assistant or system");
    conversation_begin(c, json_span(role).data);
    return read_content(t, message, "content", is_user ? read_user_block : read_assistant_block, err);
}

/* ---- Tools and thinking ---- */

static bool read_custom_tool(turn *t, const json_object *tool, error *err)
{
    const json_object *type = json_field(tool, "type");
    if (type && !json_is_text(type, "custom"))
        return fail(err, "tools of type '%.64s' are not supported", json_span(type).data);
    return read_tool(t, tool, span_of(""), "input_schema", err);
}

static bool read_tool_mode(turn *t, const json_object *asked, error *err)
{
    bool is_single = false;
    if (!json_get_bool(asked, "disable_parallel_tool_use", &is_single, err))
        return false;
    t->is_parallel = !is_single;
    if (has_type(asked, "auto"))
        return true;
    t->mode = has_type(asked, "none") ? TOOLS_NONE : TOOLS_REQUIRED;
    if (has_type(asked, "tool"))
        return require_string(asked, "name", &t->tool_name, err);
    return has_type(asked, "none") || has_type(asked, "any") ||
           fail(err, "type must be auto, any, tool or none");
}

static bool read_thinking(turn *t, const json_object *asked, error *err)
{
    bool is_disabled = has_type(asked, "disabled");
    if (!is_disabled && !has_type(asked, "enabled") && !has_type(asked, "adaptive"))
        return fail(err, "type must be enabled, adaptive or disabled");
    conversation_set_thinking(&t->conversation, !is_disabled);
    int32_t *budget = &t->job->request.thinking_token_budget;
    if (is_disabled)
        *budget = 0; /* for the templates that open a thought regardless */
    return is_disabled || json_get_int32(asked, "budget_tokens", 0, INT32_MAX, budget, err);
}

static bool read_setting(turn *t, fields f, const char *key, item_reader *read)
{
    json_object *asked = NULL;
    return read_object(f, key, &asked) &&
           (!asked || read(t, asked, &f.why->cause) || error_prefix(&f.why->cause, "%s", key));
}

static bool read_output_config(turn *t, fields f)
{
    json_object *config = NULL;
    return read_object(f, "output_config", &config) && read_effort(t, f, "output_config", config, "effort") &&
           constraint_read_format(t->job, f, "output_config", json_field(config, "format")) &&
           constraint_read_format(t->job, f, "output_format", json_field(f.body, "output_format"));
}

static bool read_whole_turn(turn *t, fields f)
{
    conversation *c = &t->conversation;
    if (!read_system(t, f.body, "system", blame(f, "system")) ||
        !read_items(t, f.body, "messages", read_message, blame(f, "messages")))
        return false;
    /* A last message of the assistant's is the beginning of its answer. */
    if (conversation_ends_with(c, "assistant"))
        c->end = CONVERSATION_CONTINUES;
    return read_items(t, f.body, "tools", read_custom_tool, blame(f, "tools")) &&
           read_setting(t, f, "tool_choice", read_tool_mode) &&
           read_setting(t, f, "thinking", read_thinking) && read_output_config(t, f);
}

/* ---- The request ---- */

bool anthropic_read_prompt(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    return read_model(j, f) && read_turn(j, f, "messages", read_whole_turn);
}

/* Claude Code asks for the same large output however full the context is, so that is only an upper bound.
 * It compacts the conversation when it reads these words. */
static bool fit_in_context(job *j, fields f)
{
    size_t n_prompt = j->prompts[0].count, context = (size_t)glim_describe(j->service->engine)->max_model_len;
    if (n_prompt >= context)
        return fail(blame(f, NULL), "prompt is too long: %zu tokens > %zu maximum", n_prompt, context - 1);
    j->request.max_tokens = MIN(j->request.max_tokens, (int32_t)(context - n_prompt));
    return true;
}

bool anthropic_read_request(job *j, json_object *body, refusal *why)
{
    static const unsupported_field unsupported[] = {{"mcp_servers", "[]"}, {"container", NULL}};
    fields f = {body, why};
    return read_generation(j, f) && refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           json_require(body, "max_tokens", blame(f, "max_tokens")) &&
           read_max_tokens(j, f, "max_tokens", 1) && read_stop_strings(j, f, "stop_sequences") &&
           read_turn(j, f, "messages", read_whole_turn) && fit_in_context(j, f);
}
