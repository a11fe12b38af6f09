#include "server/responses.h"

#include "base/common.h"
#include "server/constraint.h"
#include "server/generation.h"
#include "server/turn.h"

#include <string.h>

static const unsupported_field unsupported[] = {
    {"previous_response_id", NULL}, {"conversation", NULL},         {"prompt", NULL},
    {"background", "false"},        {"truncation", "\"disabled\""}, {"top_logprobs", "0"},
};

/* ---- Input ---- */

/* Items of the assistant's that follow one another are one message. */
static void continue_assistant(conversation *c)
{
    if (!conversation_ends_with(c, "assistant"))
        conversation_begin(c, "assistant");
}

static bool read_message(turn *t, const json_object *item, error *err)
{
    conversation *c = &t->conversation;
    span role = json_span(json_field(item, "role"));
    if (!conversation_has_role(role))
        return fail(err, "role must be system, developer, user or assistant");
    if (!json_require(item, "content", err))
        return false;
    if (span_equal(role, span_of("assistant")) && conversation_ends_blank(c))
        continue_assistant(c);
    else
        conversation_begin(c, role.data);
    return read_content(t, item, "content", read_content_part, err);
}

static bool read_thought(turn *t, const json_object *part, error *err)
{
    span text;
    if (!require_string(part, "text", &text, err))
        return false;
    conversation_add_reasoning(&t->conversation, text);
    return true;
}

static bool read_call(turn *t, const json_object *item, error *err)
{
    span id, name, space = {0};
    if (!require_string(item, "call_id", &id, err) || !require_string(item, "name", &name, err) ||
        !json_get_string(item, "namespace", &space, err))
        return false;
    buffer full_name = {0};
    if (space.length > 0)
        buffer_printf(&full_name, "%s" NAMESPACE_SEPARATOR, space.data);
    buffer_append(&full_name, name.data, name.length);
    bool ok = conversation_add_call(&t->conversation, id, buffer_span(&full_name),
                                    json_field(item, "arguments"), err);
    buffer_free(&full_name);
    return ok;
}

static bool read_result(turn *t, const json_object *item, error *err)
{
    span id;
    if (!require_string(item, "call_id", &id, err) || !json_require(item, "output", err))
        return false;
    conversation_begin_result(&t->conversation, id);
    return read_content(t, item, "output", read_content_part, err);
}

static bool read_item(turn *t, const json_object *item, error *err)
{
    span type = span_of("message");
    if (!json_get_string(item, "type", &type, err))
        return false;
    if (span_equal(type, span_of("message")))
        return read_message(t, item, err);
    if (has_type(item, "function_call_output"))
        return read_result(t, item, err);
    continue_assistant(&t->conversation);
    if (has_type(item, "function_call"))
        return read_call(t, item, err);
    if (has_type(item, "reasoning"))
        return read_items(t, item, json_field(item, "content") ? "content" : "summary", read_thought, err);
    return fail(err, "items of type '%.64s' are not supported", type.data);
}

static bool read_input(turn *t, fields f)
{
    conversation *c = &t->conversation;
    span instructions = {0};
    if (!read_string(f, "instructions", &instructions))
        return false;
    if (instructions.length > 0) {
        conversation_begin(c, "system");
        conversation_set_text(c, instructions);
    }
    if (json_object_is_type(json_field(f.body, "input"), json_type_array))
        return read_items(t, f.body, "input", read_item, blame(f, "input"));
    conversation_begin(c, "user");
    return read_content(t, f.body, "input", read_content_part, blame(f, "input"));
}

/* ---- Tools ---- */

static bool read_function(turn *t, const json_object *tool, span prefix, error *err)
{
    if (!has_type(tool, "function"))
        return fail(err, "tools of type '%.64s' are not supported", json_span(json_field(tool, "type")).data);
    return read_tool(t, tool, prefix, "parameters", err);
}

/* Bounded, because it is repeated in the name of each of its tools. */
enum { MAX_NAMESPACE_BYTES = 256 };

static bool read_namespace(turn *t, const json_object *space, error *err)
{
    span name;
    json_object *tools = NULL;
    if (!require_string(space, "name", &name, err) || !json_require(space, "tools", err) ||
        !json_get_array(space, "tools", &tools, err))
        return false;
    if (name.length == 0 || name.length > MAX_NAMESPACE_BYTES)
        return fail(err, "name must have 1 to %d bytes", MAX_NAMESPACE_BYTES);
    buffer text = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_object_array_length(tools); i++) {
        const json_object *tool = json_object_array_get_idx(tools, i);
        buffer_truncate(&text, 0);
        buffer_printf(&text, "%s" NAMESPACE_SEPARATOR, name.data);
        ok = read_function(t, tool, buffer_span(&text), err) || error_prefix(err, "tools[%zu]", i);
        buffer_append_text(&text, json_span(json_field(tool, "name")).data);
        json_object_object_add(t->job->namespaces, text.data, json_object_new_string(name.data));
    }
    buffer_free(&text);
    return ok;
}

static bool read_any_tool(turn *t, const json_object *tool, error *err)
{
    span type;
    if (!require_string(tool, "type", &type, err))
        return false;
    /* Codex always offers it, for the server to run. The model is not told of it. */
    if (strncmp(type.data, "web_search", strlen("web_search")) == 0)
        return true;
    return has_type(tool, "namespace") ? read_namespace(t, tool, err)
                                       : read_function(t, tool, span_of(""), err);
}

/* ---- The request ---- */

static bool read_whole_turn(turn *t, fields f)
{
    json_object *reasoning = NULL, *text = NULL;
    return read_input(t, f) && read_items(t, f.body, "tools", read_any_tool, blame(f, "tools")) &&
           read_openai_tool_choice(t, f) && read_object(f, "reasoning", &reasoning) &&
           read_effort(t, f, "reasoning", reasoning, "effort") && read_object(f, "text", &text) &&
           constraint_read_format(t->job, f, "text", json_field(text, "format"));
}

static void note_settings(job *j, const json_object *body)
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
        buffer_printf(&j->settings, ",\"%s\":%s", defaults[i][0], value ? "" : defaults[i][1]);
        if (value)
            json_write(&j->settings, value, NULL);
    }
}

bool responses_read_request(job *j, json_object *body, refusal *why)
{
    fields f = {body, why};
    j->namespaces = json_object_new_object();
    if (!read_generation(j, f) || !refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) ||
        !read_max_tokens(j, f, "max_output_tokens", 1) || !read_turn(j, f, "input", read_whole_turn))
        return false;
    note_settings(j, body);
    return true;
}
