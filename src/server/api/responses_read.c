/* Reads the request of /v1/responses. responses_input.c reads the items of its input. */
#include "server/api/responses.h"

#include "base/common.h"
#include "server/api/content.h"
#include "server/api/generation_fields.h"
#include "server/api/openai.h"
#include "server/api/tools.h"
#include "server/request/constraint.h"

static const unsupported_field unsupported[] = {
    {"previous_response_id", NULL},
    {"conversation", NULL},
    {"prompt", NULL},
    {"background", "false"},
    {"truncation", "\"disabled\""},
    {"top_logprobs", "0"},
    {"include_reasoning", "true"},
    {"enable_response_messages", "false"},
    {"previous_input_messages", "[]"},
};

/* The other things that `include` can ask for belong to hosted tools, or to reasoning that is not hidden
 * here. */
static bool check_include(fields f)
{
    json_object *include = NULL;
    if (!field_read_array(f, "include", &include))
        return false;
    for (size_t i = 0; i < json_count(include); i++)
        if (json_is_text(json_object_array_get_idx(include, i), "message.output_text.logprobs"))
            return fail(&f.why->cause,
                        "include cannot ask for log-probabilities; use /v1/chat/completions for those");
    return true;
}

static bool read_input(chat_request *chat, fields f)
{
    span instructions = {0};
    if (!field_read_string(f, "instructions", &instructions))
        return false;
    if (instructions.length > 0) {
        chat_begin_message(chat, "system");
        conversation_set_text(&chat->conversation, instructions);
    }
    if (json_object_is_type(json_field(f.body, "input"), json_type_array))
        return chat_read_messages(chat, f, "input", responses_read_item);
    chat_begin_message(chat, "user");
    return chat_read_content(chat, f.body, "input", set_error_param(f, "input"));
}

/* The settings come first, because items of the input may change the tools, the effort and the format. */
static bool read_chat_request(chat_request *chat, fields f)
{
    json_object *text = NULL;
    if (!chat_read_items(chat, f.body, "tools", chat_read_openai_tool, set_error_param(f, "tools")) ||
        !chat_read_openai_tool_choice(chat, f) ||
        !chat_read_setting(chat, f, "reasoning", chat_read_reasoning) ||
        !field_read_object(f, "text", &text) || !read_input(chat, f))
        return false;
    if (chat->updated_format)
        return constraint_read_format(chat->generation, f, "input", chat->updated_format);
    return constraint_read_format(chat->generation, f, "text", json_field(text, "format"));
}

/* Saves the request's fields that the response repeats, since the body is freed before the response is
 * written. */
static void save_echoed_fields(generation_request *gen, const json_object *body)
{
    static const char *const defaults[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"tools", "[]"},
        {"parallel_tool_calls", "true"},
        {"tool_choice", "\"auto\""},
        {"reasoning", "null"},
        {"text", "{\"format\":{\"type\":\"text\"}}"},
        {"temperature", "null"},
        {"top_p", "null"},
    };
    for (size_t i = 0; i < COUNT_OF(defaults); i++) {
        const json_object *value = json_field(body, defaults[i][0]);
        buffer_printf(&gen->settings, ",\"%s\":%s", defaults[i][0], value ? "" : defaults[i][1]);
        if (value)
            json_write(&gen->settings, value, NULL);
    }
}

bool responses_read_request(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    if (!generation_read_common(gen, f) ||
        !fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) || !check_include(f) ||
        !openai_read_stopping(gen, f) || !constraint_read_structured_outputs(gen, f) ||
        !generation_read_max_tokens(gen, f, "max_output_tokens", 1) ||
        !chat_request_read(gen, f, "input", read_chat_request))
        return false;
    save_echoed_fields(gen, body);
    return true;
}
