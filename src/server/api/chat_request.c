#include "server/api/chat_request.h"

#include "base/common.h"
#include "base/work_monitor.h"
#include "chat/effort.h"
#include "server/api/tools.h"
#include "server/api/truncation.h"
#include "server/request/constraint.h"

#include <stdlib.h>

/* ---- Lists and settings ---- */

static bool read_item(chat_request *chat, const json_object *array, size_t index, const char *key,
                      item_reader *read, error *err)
{
    const json_object *item = json_object_array_get_idx(array, index);
    if (!json_object_is_type(item, json_type_object))
        return fail(err, "%s[%zu] must be an object, not %s", key, index, json_describe(item));
    return (work_checkpoint(err) && read(chat, item, err)) || error_prefix(err, "%s[%zu]", key, index);
}

bool chat_read_items(chat_request *chat, const json_object *holder, const char *key, item_reader *read,
                     error *err)
{
    json_object *array = NULL;
    if (!json_get_array(holder, key, &array, err))
        return false;
    for (size_t i = 0; i < json_count(array); i++)
        if (!read_item(chat, array, i, key, read, err))
            return false;
    return true;
}

static bool has_role(const json_object *messages, size_t index, const char *role)
{
    return json_is_text(json_field(json_object_array_get_idx(messages, index), "role"), role);
}

bool chat_read_messages(chat_request *chat, fields f, const char *key, item_reader *read)
{
    json_object *messages = NULL;
    if (!field_read_array(f, key, &messages))
        return false;
    size_t n_in_history = 0;
    for (size_t i = 0; i < json_count(messages); i++) {
        span type = json_span(json_field(json_object_array_get_idx(messages, i), "type"));
        if (has_role(messages, i, "assistant") || text_ends_with(type.data, "_call"))
            n_in_history = i + 1;
        chat->n_later_user_messages += has_role(messages, i, "user");
    }
    for (size_t i = 0; i < json_count(messages); i++) {
        chat->is_in_history = i < n_in_history;
        chat->n_later_user_messages -= has_role(messages, i, "user");
        if (!read_item(chat, messages, i, key, read, set_error_param(f, key)))
            return false;
    }
    return true;
}

bool chat_read_setting(chat_request *chat, fields f, const char *key, item_reader *read)
{
    json_object *setting = NULL;
    return field_read_object(f, key, &setting) &&
           (!setting || read(chat, setting, &f.why->cause) || error_prefix(&f.why->cause, "%s", key));
}

void chat_count_substitution(const chat_request *chat, substitution_kind kind, const char *detail)
{
    substitution_count(metrics_substitutions(chat->generation->service->metrics), kind, detail);
}

/* ---- Reasoning controls ---- */

bool chat_read_effort(chat_request *chat, const json_object *holder, const char *key, error *err)
{
    const json_object *effort = json_field(holder, key);
    if (effort && effort_from_name(json_span(effort)) == N_EFFORTS)
        return fail(err, "%s must be none, minimal, low, medium, high, xhigh or max", key);
    if (effort)
        json_object_object_add(chat->conversation.template_kwargs, "reasoning_effort",
                               json_object_get((json_object *)effort));
    return true;
}

bool chat_read_reasoning(chat_request *chat, const json_object *item, error *err)
{
    /* OpenRouter's clients turn reasoning off with "enabled": false. */
    bool is_enabled = true;
    if (!json_get_bool(item, "enabled", &is_enabled, err))
        return false;
    if (!is_enabled) {
        conversation_default_flag(&chat->conversation, "enable_thinking", false);
        chat->disables_thinking = true;
    }
    return chat_read_effort(chat, item, "effort", err);
}

bool chat_read_thinking(chat_request *chat, const json_object *item, error *err)
{
    bool is_disabled = field_has_type(item, "disabled"), clears = false;
    if (!is_disabled && !field_has_type(item, "enabled") && !field_has_type(item, "adaptive") &&
        !field_has_type(item, "between_tools"))
        return fail(err, "type must be enabled, adaptive, between_tools or disabled");
    if (!json_get_bool(item, "clear_thinking", &clears, err))
        return false;
    if (json_field(item, "clear_thinking"))
        conversation_default_flag(&chat->conversation, "clear_thinking", clears);
    conversation_default_flag(&chat->conversation, "enable_thinking", !is_disabled);
    chat->disables_thinking = is_disabled;
    return is_disabled || json_get_int32(item, "budget_tokens", 0, INT32_MAX,
                                         &chat->generation->request.thinking_token_budget, err);
}

/* Several fields can set the effort, and the last one wins, so the effort is applied only after all have been
 * read. */
static void apply_reasoning_controls(chat_request *chat)
{
    conversation *c = &chat->conversation;
    const json_object *effort = json_field(c->template_kwargs, "reasoning_effort");
    bool has_no_effort = json_is_text(effort, "none");
    if (effort)
        conversation_default_flag(c, "enable_thinking", !has_no_effort);
    /* Some templates open the reasoning whatever they are told. A budget of zero closes it at once. */
    if (chat->disables_thinking || has_no_effort)
        chat->generation->request.thinking_token_budget = 0;
}

/* ---- From a chat request to a prompt ---- */

static bool read_template_options(conversation *c, fields f)
{
    static const unsupported_field unsupported[] = {
        {"chat_template", NULL}, /* a template is a program, so only the operator may supply one */
        {"documents", "[]"},
        {"mm_processor_kwargs", "{}"},
        {"media_io_kwargs", "{}"},
    };
    json_object *options = NULL;
    return fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           field_read_object(f, "chat_template_kwargs", &options) &&
           (!options || conversation_set_template_kwargs(c, options, &f.why->cause) ||
            error_prefix(&f.why->cause, "chat_template_kwargs"));
}

static bool check_required_calls(const chat_request *chat, fields f)
{
    json_object *tools = chat->conversation.tools;
    error *err = set_error_param(f, "tool_choice");
    if (json_object_array_length(tools) == 0)
        return fail(err, "tool_choice asks for a call, but there are no tools");
    if (chat->tool_name.data && !conversation_find_tool(tools, chat->tool_name))
        return fail(err, "tool_choice names '%.256s', which is not among the tools", chat->tool_name.data);
    return chat->generation->service->format.has_calls ||
           fail(err, "tool_choice asks for a call, but the server has no parser for this model's calls");
}

static bool set_up_calls(const chat_request *chat, fields f)
{
    generation_request *gen = chat->generation;
    const reply_format *format = &gen->service->format;
    if (chat->mode == TOOLS_REQUIRED && !check_required_calls(chat, f))
        return false;
    if (!format->has_calls || json_object_array_length(chat->conversation.tools) == 0)
        return true;
    if (chat->mode == TOOLS_NONE) {
        generation_bias_token(gen, format->ids[TAG_CALL], -REQUEST_MAX_BIAS);
        return true;
    }
    gen->parsing.tools = json_object_get(chat->conversation.tools);
    constraint_allow_calls(gen, chat->mode == TOOLS_REQUIRED, chat->tool_name, chat->is_parallel);
    return true;
}

/* The engine counts a budget from the start of the output, so the reasoning must be open by then. */
static void open_reasoning_for_budget(const chat_request *chat, token_list *prompt)
{
    const generation_request *gen = chat->generation;
    const reply_format *format = &gen->service->format;
    if (gen->request.thinking_token_budget != GLIM_NO_BUDGET &&
        chat->conversation.end == CONVERSATION_ADD_GENERATION_PROMPT &&
        reasoning_state_after_prompt(format, gen->tokenizer, prompt) == REASONING_UNDECIDED)
        token_list_append(prompt, format->ids[TAG_THINK]);
}

static bool render(chat_request *chat, fields f, const char *key)
{
    generation_request *gen = chat->generation;
    apply_reasoning_controls(chat);
    /* By default the tools stay in the prompt, so that the conversation's cached prefix does too. */
    json_object *tools = chat->conversation.tools;
    if (chat->mode == TOOLS_NONE && gen->service->options.excludes_unused_tools && json_count(tools) > 0)
        json_object_array_del_idx(tools, 0, json_count(tools));
    bool adds_special_tokens = false;
    if (!field_read_bool(f, "add_special_tokens", &adds_special_tokens))
        return false;
    error *err = set_error_param(f, key);
    token_list *prompt = generation_add_prompt(gen);
    if (adds_special_tokens)
        tokenizer_begin_prompt(gen->tokenizer, prompt);
    size_t n_added = prompt->count;
    image_marks marks = {xcalloc(chat->images.count + 1, sizeof *marks.items), 0};
    bool ok = chat_template_encode(gen->service->template, &chat->conversation, gen->tokenizer, prompt,
                                   &marks, err) &&
              image_list_place_in_prompt(gen, &chat->images, &marks, prompt, err);
    free(marks.items);
    if (!ok)
        return error_prefix(err, "%s", key);
    open_reasoning_for_budget(chat, prompt);
    if (!truncate_prompt(gen, f, prompt, n_added))
        return false;
    gen->parsing.starts_in_reasoning =
        reasoning_state_after_prompt(&gen->service->format, gen->tokenizer, prompt) == REASONING_OPEN;
    return true;
}

bool chat_request_read(generation_request *gen, fields f, const char *key, chat_request_reader *read)
{
    if (!field_require_tokenizer(gen, f, key) || !json_require(f.body, key, set_error_param(f, key)))
        return false;
    const json_object *history = json_field(f.body, key);
    if (json_object_is_type(history, json_type_array) && json_object_array_length(history) == 0)
        return fail(set_error_param(f, key), "%s must not be empty", key);
    gen->names.prompt = key;
    gen->parsing = (reply_parser_config){
        .format = gen->service->format,
        .tokenizer = gen->tokenizer,
    };
    gen->tool_info = json_object_new_object();
    chat_request chat = {
        .generation = gen, .why = f.why, .conversation = conversation_new(), .is_parallel = true};
    bool ok = read_template_options(&chat.conversation, f) && read(&chat, f) && chat_finish_tools(&chat, f) &&
              set_up_calls(&chat, f) && render(&chat, f, key);
    conversation_free(&chat.conversation);
    image_list_free(&chat.images);
    return ok;
}
