#include "server/turn.h"

#include "base/common.h"
#include "server/constraint.h"

#include <stdlib.h>
#include <string.h>

/* ---- The parts of a conversation ---- */

bool read_items(turn *t, const json_object *holder, const char *key, item_reader *read, error *err)
{
    json_object *array = NULL;
    if (!json_get_array(holder, key, &array, err))
        return false;
    for (size_t i = 0; array && i < json_object_array_length(array); i++) {
        const json_object *item = json_object_array_get_idx(array, i);
        if (!json_object_is_type(item, json_type_object))
            return fail(err, "%s[%zu] must be an object, not %s", key, i, json_describe(item));
        if (!read(t, item, err))
            return error_prefix(err, "%s[%zu]", key, i);
    }
    return true;
}

bool read_content(turn *t, const json_object *holder, const char *key, item_reader *read_part, error *err)
{
    const json_object *content = json_field(holder, key);
    if (json_object_is_type(content, json_type_string)) {
        conversation_set_text(&t->conversation, json_span(content));
        return true;
    }
    if (content && !json_object_is_type(content, json_type_array))
        return fail(err, "%s must be a string or an array, not %s", key, json_describe(content));
    return read_items(t, holder, key, read_part, err);
}

bool read_content_part(turn *t, const json_object *part, error *err)
{
    span type, text;
    if (!require_string(part, "type", &type, err))
        return false;
    if (has_type(part, "text") || has_type(part, "input_text") || has_type(part, "output_text")) {
        if (!require_string(part, "text", &text, err))
            return false;
        conversation_add_text_part(&t->conversation, text);
        return true;
    }
    if (has_type(part, "tool_reference")) {
        if (!require_string(part, json_field(part, "name") ? "name" : "tool_name", &text, err))
            return false;
        conversation_add_tool_reference(&t->conversation, text);
        return true;
    }
    if (has_type(part, "image") || has_type(part, "image_url") || has_type(part, "input_image")) {
        conversation_add_picture(&t->conversation, t->job->id);
        return read_picture(&t->pictures, t->job->service, part, err);
    }
    if (strstr(type.data, "video") || strstr(type.data, "audio"))
        return fail(
            err, "content of type '%.64s' is not supported: glim takes text and images, not video or audio",
            type.data);
    return fail(err, "content of type '%.64s' is not supported", type.data);
}

/* Agents that defer loading list several hundred. */
enum { MAX_TOOLS = 4096 };

bool read_tool(turn *t, const json_object *tool, span prefix, const char *schema_key, error *err)
{
    if (json_object_array_length(t->conversation.tools) == MAX_TOOLS)
        return fail(err, "a request may have at most %d tools", MAX_TOOLS);
    span name, description = {0};
    json_object *schema = NULL;
    bool is_deferred = false;
    if (!require_string(tool, "name", &name, err) ||
        !json_get_string(tool, "description", &description, err) ||
        !json_get_object(tool, schema_key, &schema, err) ||
        !json_get_bool(tool, "defer_loading", &is_deferred, err))
        return false;
    if (name.length == 0)
        return fail(err, "name must not be empty");
    buffer full_name = {0};
    buffer_append(&full_name, prefix.data, prefix.length);
    buffer_append(&full_name, name.data, name.length);
    conversation_add_tool(&t->conversation, buffer_span(&full_name), description, schema, is_deferred);
    buffer_free(&full_name);
    return true;
}

bool read_openai_tool_choice(turn *t, fields f)
{
    if (!read_bool(f, "parallel_tool_calls", &t->is_parallel))
        return false;
    const json_object *asked = json_field(f.body, "tool_choice"), *function = json_field(asked, "function");
    if (!asked || json_is_text(asked, "auto"))
        return true;
    t->mode = json_is_text(asked, "none") ? TOOLS_NONE : TOOLS_REQUIRED;
    if (t->mode == TOOLS_NONE || json_is_text(asked, "required"))
        return true;
    error *err = blame(f, "tool_choice");
    if (!has_type(asked, "function"))
        return fail(err, "tool_choice must be none, auto, required or an object of type function");
    return require_string(function ? function : asked, "name", &t->tool_name, err) ||
           error_prefix(err, "tool_choice");
}

bool read_effort(turn *t, fields f, const char *key, const json_object *holder, const char *effort_key)
{
    static const char *const efforts[] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
    const json_object *effort = json_field(holder, effort_key);
    for (size_t i = 0; i < COUNT_OF(efforts); i++) {
        if (json_is_text(effort, efforts[i])) {
            conversation_set_effort(&t->conversation, json_span(effort));
            return true;
        }
    }
    if (!effort)
        return true;
    error *err = blame(f, key);
    fail(err, "%s must be none, minimal, low, medium, high, xhigh or max", effort_key);
    return holder != f.body && error_prefix(err, "%s", key);
}

/* ---- From a turn to a job ---- */

static bool read_template_options(conversation *c, fields f)
{
    /* A template is a program, and so only the operator's to give. */
    static const unsupported_field unsupported[] = {{"chat_template", NULL}};
    json_object *options = NULL;
    return refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           read_object(f, "chat_template_kwargs", &options) &&
           (!options || conversation_set_options(c, options, &f.why->cause) ||
            error_prefix(&f.why->cause, "chat_template_kwargs"));
}

static bool require_calls(const turn *t, fields f)
{
    json_object *tools = t->conversation.tools;
    error *err = blame(f, "tool_choice");
    if (json_object_array_length(tools) == 0)
        return fail(err, "tool_choice asks for a call, but there are no tools");
    if (t->tool_name.data && !conversation_find_tool(tools, t->tool_name))
        return fail(err, "tool_choice names '%.256s', which is not among the tools", t->tool_name.data);
    if (!t->job->service->format.has_calls)
        return fail(err, "tool_choice asks for a call, but the server has no parser for this model's calls");
    return constraint_set(t->job, f,
                          (constraint){CONSTRAINT_CALLS, "tool_choice", tools, t->tool_name,
                                       t->is_parallel && !t->tool_name.data});
}

static bool set_up_calls(const turn *t, fields f)
{
    job *j = t->job;
    const reply_format *format = &j->service->format;
    if (t->mode == TOOLS_REQUIRED && !require_calls(t, f))
        return false;
    if (!format->has_calls || json_object_array_length(t->conversation.tools) == 0)
        return true;
    /* The tools stay in the prompt, so that the conversation's cached prefix does too. */
    if (t->mode == TOOLS_NONE)
        job_bias_token(j, format->ids[TAG_CALL], -JOB_MAX_BIAS);
    else
        j->parsing.tools = json_object_get(t->conversation.tools);
    if (t->mode == TOOLS_AUTO && !t->is_parallel)
        token_list_append(&j->stop_token_ids, format->ids[TAG_CALL_END]);
    return true;
}

static void set_up_reasoning(const turn *t, token_list *prompt)
{
    job *j = t->job;
    const reply_format *format = &j->service->format;
    thought_state thought = thought_after(format, j->tokenizer, prompt);
    /* The engine counts a budget from the start of the output, so the thought must be open by then. */
    if (thought == THOUGHT_UNDECIDED && t->conversation.end == CONVERSATION_ASKS &&
        j->request.thinking_token_budget != GLIM_NO_BUDGET) {
        token_list_append(prompt, format->ids[TAG_THINK]);
        thought = THOUGHT_OPEN;
    }
    j->parsing.starts_in_reasoning = thought == THOUGHT_OPEN;
}

static bool render(turn *t, fields f, const char *key)
{
    job *j = t->job;
    error *err = blame(f, key);
    token_list *prompt = job_add_prompt(j);
    picture_marks marks = {xcalloc(t->pictures.count + 1, sizeof *marks.items), 0};
    bool ok =
        chat_template_encode(j->service->template, &t->conversation, j->tokenizer, prompt, &marks, err) &&
        place_pictures(j, &t->pictures, &marks, prompt, err);
    free(marks.items);
    if (!ok)
        return error_prefix(err, "%s", key);
    set_up_reasoning(t, prompt);
    return true;
}

bool read_turn(job *j, fields f, const char *key, turn_reader *read)
{
    if (!need_tokenizer(j, f, key) || !json_require(f.body, key, blame(f, key)))
        return false;
    const json_object *history = json_field(f.body, key);
    if (json_object_is_type(history, json_type_array) && json_object_array_length(history) == 0)
        return fail(blame(f, key), "%s must not be empty", key);
    j->names.prompt = key;
    j->parsing = (parser_setup){
        .format = j->service->format,
        .tokenizer = j->tokenizer,
        .skips_special_tokens = j->request.skip_special_tokens,
    };
    turn t = {.job = j, .conversation = conversation_new(), .is_parallel = true};
    bool ok =
        read_template_options(&t.conversation, f) && read(&t, f) && set_up_calls(&t, f) && render(&t, f, key);
    conversation_free(&t.conversation);
    picture_list_free(&t.pictures);
    return ok;
}
