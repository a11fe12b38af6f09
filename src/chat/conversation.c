#include "chat/conversation.h"

#include "base/common.h"
#include "base/work_monitor.h"

#include <stdio.h>
#include <string.h>

/* An object with its few fields, and perhaps an array. Four bytes of a request, as in "a", can make one. */
enum { ITEM_BYTES = 1280 };

/* After a failure, the next checkpoint fails too, and the conversation is discarded. */
static bool reserve(size_t n_bytes)
{
    error recorded_by_monitor;
    return work_reserve_memory(n_bytes, &recorded_by_monitor);
}

static json_object *new_text(span text)
{
    return json_object_new_string_len(text.data, reserve(text.length) ? (int)text.length : 0);
}

/* Moves `value` into a field of `object`, and returns it as a borrowed pointer. */
static json_object *set(json_object *object, const char *key, json_object *value)
{
    json_object_object_add(object, key, value);
    return value;
}

static void set_if_given(json_object *object, const char *key, span text)
{
    if (text.data)
        set(object, key, new_text(text));
}

/* Appends to the array an object with one string field, and returns that object. */
static json_object *append_object(json_object *array, const char *key, const char *value)
{
    reserve(ITEM_BYTES);
    json_object *item = json_object_new_object();
    json_object_array_add(array, item);
    set(item, key, json_object_new_string(value));
    return item;
}

/* The array in a field. If the field holds anything else, an empty array replaces it. */
static json_object *array_in(json_object *object, const char *key)
{
    json_object *array = json_field(object, key);
    return json_object_is_type(array, json_type_array) ? array : set(object, key, json_object_new_array());
}

static bool has_role(const json_object *message, const char *role)
{
    return json_is_text(json_field(message, "role"), role);
}

static json_object *last_message(const conversation *c)
{
    size_t count = json_object_array_length(c->messages);
    return count > 0 ? json_object_array_get_idx(c->messages, count - 1) : NULL;
}

conversation conversation_new(void)
{
    return (conversation){.messages = json_object_new_array(),
                          .tools = json_object_new_array(),
                          .template_kwargs = json_object_new_object(),
                          .end = CONVERSATION_ADD_GENERATION_PROMPT};
}

void conversation_free(conversation *c)
{
    json_object_put(c->messages);
    json_object_put(c->tools);
    json_object_put(c->template_kwargs);
}

/* ---- Messages ---- */

bool conversation_is_valid_role(span role)
{
    return span_equal(role, span_of("system")) || span_equal(role, span_of("developer")) ||
           span_equal(role, span_of("user")) || span_equal(role, span_of("assistant"));
}

void conversation_begin(conversation *c, const char *role)
{
    append_object(c->messages, "role", role);
    /* The content is never null, which some templates would print as "None". */
    conversation_set_text(c, span_of(""));
}

void conversation_begin_tool_result(conversation *c, span call_id)
{
    conversation_begin(c, "tool");
    set_if_given(last_message(c), "tool_call_id", call_id);
}

bool conversation_ends_with(const conversation *c, const char *role)
{
    return has_role(last_message(c), role);
}

bool conversation_last_message_is_empty(const conversation *c)
{
    return !last_message(c) || json_is_text(json_field(last_message(c), "content"), "");
}

void conversation_remove_last_message(conversation *c)
{
    json_object_array_del_idx(c->messages, json_object_array_length(c->messages) - 1, 1);
}

void conversation_set_name(conversation *c, span name)
{
    set_if_given(last_message(c), "name", name);
}

void conversation_set_text(conversation *c, span text)
{
    set(last_message(c), "content", new_text(text));
}

static void append_text_part(json_object *parts, span text)
{
    set(append_object(parts, "type", "text"), "text", new_text(text));
}

/* The last message's content as an array of parts. A string that it held becomes the first part. */
static json_object *content_parts(conversation *c)
{
    json_object *before = json_object_get(json_field(last_message(c), "content"));
    json_object *parts = array_in(last_message(c), "content");
    if (json_span(before).length > 0)
        append_text_part(parts, json_span(before));
    json_object_put(before);
    return parts;
}

void conversation_add_text_part(conversation *c, span text)
{
    append_text_part(content_parts(c), text);
}

void conversation_add_unseen_image(conversation *c)
{
    append_object(content_parts(c), "type", "image");
}

void conversation_add_image(conversation *c, const char *secret)
{
    char text[sizeof c->image_mark + 24];
    snprintf(c->image_mark, sizeof c->image_mark, "GLIM%.32s_", secret);
    snprintf(text, sizeof text, "%s%zu.", c->image_mark, c->n_images++);
    conversation_add_text_part(c, span_of(text));
    append_object(content_parts(c), "type", "image");
}

void conversation_add_tool_reference(conversation *c, span tool_name)
{
    set(append_object(content_parts(c), "type", "tool_reference"), "name", new_text(tool_name));
}

/* Reasoning stays in parts until conversation_normalize(), since joining each at once would take quadratic
 * time. */
void conversation_add_reasoning(conversation *c, span text)
{
    append_text_part(array_in(last_message(c), "reasoning_content"), text);
}

bool conversation_has_reasoning(const conversation *c)
{
    return json_field(last_message(c), "reasoning_content") != NULL;
}

/* ---- Tools and their calls ---- */

/* Appends {"type": "function", "function": {"name": ...}}, and returns the inner object. */
static json_object *append_function(json_object *array, span id, span name)
{
    json_object *item = append_object(array, "type", "function");
    set_if_given(item, "id", id);
    reserve(ITEM_BYTES);
    json_object *function = set(item, "function", json_object_new_object());
    set(function, "name", new_text(name));
    return function;
}

void conversation_add_call(conversation *c, span id, span name, json_object *arguments)
{
    set(append_function(array_in(last_message(c), "tool_calls"), id, name), "arguments", arguments);
}

void conversation_add_tool(conversation *c, span name, span description, json_object *parameters,
                           bool is_deferred)
{
    /* Templates print the keys in this order, and absent ones as null. */
    json_object *function = append_function(c->tools, (span){0}, name);
    set(function, "description", description.data ? new_text(description) : NULL);
    set(function, "parameters", json_object_get(parameters));
    if (is_deferred)
        set(function, "defer_loading", json_object_new_boolean(true));
}

static json_object *function_at(const json_object *tools, size_t index)
{
    return json_field(json_object_array_get_idx(tools, index), "function");
}

/* The number of tools if none has this name. */
static size_t tool_index(const json_object *tools, span name)
{
    size_t i = 0;
    while (i < json_count(tools) && !span_equal(json_span(json_field(function_at(tools, i), "name")), name))
        i++;
    return i;
}

json_object *conversation_find_tool(const json_object *tools, span name)
{
    return function_at(tools, tool_index(tools, name));
}

void conversation_remove_tool(conversation *c, span name)
{
    size_t index = tool_index(c->tools, name);
    if (index < json_count(c->tools))
        json_object_array_del_idx(c->tools, index, 1);
}

static void set_deferred(json_object *function, bool is_deferred)
{
    if (function && is_deferred)
        set(function, "defer_loading", json_object_new_boolean(true));
    else if (function)
        json_object_object_del(function, "defer_loading");
}

void conversation_defer_tool(conversation *c, span name)
{
    set_deferred(conversation_find_tool(c->tools, name), true);
}

void conversation_load_deferred_tool(conversation *c, span name)
{
    set_deferred(conversation_find_tool(c->tools, name), false);
}

void conversation_defer_all_tools(conversation *c, bool is_deferred)
{
    for (size_t i = 0; i < json_count(c->tools); i++)
        set_deferred(function_at(c->tools, i), is_deferred);
}

/* ---- The template's variables ---- */

static bool is_reserved_name(const char *name)
{
    static const char *const reserved[] = {
        "messages",
        "tools",
        "add_generation_prompt",
        "continue_final_message",
        "chat_template",
        "bos_token",
        "eos_token",
        "pad_token",
        "unk_token",
        "dict",
        "namespace",
        "raise_exception",
        "range",
        "strftime_now",
    };
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (strcmp(name, reserved[i]) == 0)
            return true;
    return false;
}

bool conversation_set_template_kwargs(conversation *c, json_object *kwargs, error *err)
{
    /* A template would silently misread these if they had another type: the string "false" is true. */
    span effort;
    bool flag;
    if (!json_get_string(kwargs, "reasoning_effort", &effort, err) ||
        !json_get_bool(kwargs, "enable_thinking", &flag, err) ||
        !json_get_bool(kwargs, "clear_thinking", &flag, err))
        return false;
    json_object_object_foreach(kwargs, name, value)
    {
        if (value && is_reserved_name(name))
            return fail(err, "%s cannot be set, since it is one of the template's own inputs", name);
        if (value)
            set(c->template_kwargs, name, json_object_get(value));
    }
    return true;
}

void conversation_default_flag(conversation *c, const char *name, bool value)
{
    if (!json_field(c->template_kwargs, name))
        set(c->template_kwargs, name, json_object_new_boolean(value));
}

void conversation_set_effort(conversation *c, span effort)
{
    set(c->template_kwargs, "reasoning_effort", new_text(effort));
    conversation_default_flag(c, "enable_thinking", !span_equal(effort, span_of("none")));
}

/* ---- Before rendering ---- */

/* Appends a string, or parts with a newline between them. */
static void append_joined(buffer *out, const json_object *content)
{
    bool has_parts = json_object_is_type(content, json_type_array);
    for (size_t i = 0; i < (has_parts ? json_object_array_length(content) : 1); i++) {
        span text =
            json_span(has_parts ? json_field(json_object_array_get_idx(content, i), "text") : content);
        if (i > 0)
            buffer_append_byte(out, '\n');
        buffer_append(out, text.data, text.length);
    }
}

static void join_if_all_text(json_object *message, const char *key)
{
    const json_object *parts = json_field(message, key);
    if (!json_object_is_type(parts, json_type_array))
        return;
    for (size_t i = 0; i < json_object_array_length(parts); i++)
        if (!json_field(json_object_array_get_idx(parts, i), "text"))
            return;
    buffer text = {0};
    append_joined(&text, parts);
    set(message, key, new_text(buffer_span(&text)));
    buffer_free(&text);
}

static bool has_type(const json_object *part, const char *type)
{
    return json_is_text(json_field(part, "type"), type);
}

/* Adds a system or developer message to the merged one. `text` holds the text since the last image. */
static void merge_instruction(json_object *merged_parts, buffer *text, const json_object *content)
{
    if (text->length > 0)
        buffer_append_text(text, "\n\n");
    if (!json_object_is_type(content, json_type_array))
        append_joined(text, content);
    for (size_t i = 0; i < json_count(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        if (has_type(part, "image")) {
            append_text_part(merged_parts, buffer_span(text));
            buffer_truncate(text, 0);
            json_object_array_add(merged_parts, json_object_get(part));
            continue;
        }
        if (i > 0)
            buffer_append_byte(text, '\n');
        append_joined(text, json_field(part, "text"));
    }
}

/* Templates drop developer messages, so as in vLLM these and the system messages become one system message at
 * the front. */
static void merge_instructions(conversation *c)
{
    json_object *old = c->messages;
    c->messages = json_object_new_array();
    json_object *merged = append_object(c->messages, "role", "system"), *parts = array_in(merged, "content");
    buffer text = {0};
    for (size_t i = 0; i < json_object_array_length(old); i++) {
        json_object *message = json_object_array_get_idx(old, i);
        if (has_role(message, "system") || has_role(message, "developer"))
            merge_instruction(parts, &text, json_field(message, "content"));
        else
            json_object_array_add(c->messages, json_object_get(message));
    }
    append_text_part(parts, buffer_span(&text));
    join_if_all_text(merged, "content");
    buffer_free(&text);
    json_object_put(old);
}

/* GLM's templates print a tool reference only in a tool's result that holds nothing else, and only if the
 * tool is listed. So the references that they can print move to a result of their own, which is returned, and
 * the others become text. Returns null if there is no such result. */
static json_object *separate_tool_references(json_object *message, const json_object *listed_names)
{
    json_object *parts = json_field(message, "content"), *references = NULL, *others = NULL;
    for (size_t i = 0; i < json_count(parts); i++) {
        json_object *part = json_object_array_get_idx(parts, i);
        bool is_reference = has_type(part, "tool_reference");
        span name = json_span(json_field(part, "name"));
        bool is_printable = is_reference && has_role(message, "tool") && json_field(listed_names, name.data);
        json_object **list = is_printable ? &references : &others;
        if (!*list)
            *list = json_object_new_array();
        if (is_reference && !is_printable)
            append_text_part(*list, name);
        else
            json_object_array_add(*list, json_object_get(part));
    }
    if (others || references)
        set(message, "content", others ? others : references);
    if (!others || !references)
        return NULL;
    json_object *result = json_object_new_object();
    json_object_object_foreach(message, key, value)
    {
        set(result, key, json_object_get(value));
    }
    set(result, "content", references);
    return result;
}

void conversation_normalize(conversation *c, bool joins_parts)
{
    json_object *listed_names = json_object_new_object(), *old = c->messages;
    for (size_t i = 0; i < json_count(c->tools); i++)
        set(listed_names, json_span(json_field(function_at(c->tools, i), "name")).data,
            json_object_new_boolean(true));
    c->messages = json_object_new_array();
    bool has_developer = false;
    for (size_t i = 0; i < json_object_array_length(old); i++) {
        json_object *message = json_object_array_get_idx(old, i);
        json_object *references = separate_tool_references(message, listed_names);
        has_developer |= has_role(message, "developer");
        join_if_all_text(message, "reasoning_content");
        /* Templates read a tool's array as structured results, and some would drop plain text in it. */
        if (joins_parts || has_role(message, "tool"))
            join_if_all_text(message, "content");
        json_object_array_add(c->messages, json_object_get(message));
        if (references)
            json_object_array_add(c->messages, references);
    }
    json_object_put(old);
    json_object_put(listed_names);
    if (has_developer)
        merge_instructions(c);
}

bool conversation_mark_end(conversation *c, const char *mark)
{
    json_object *holder = last_message(c), *content = json_field(holder, "content");
    bool has_parts = json_object_is_type(content, json_type_array);
    if (has_parts)
        holder = json_object_array_get_idx(content, json_object_array_length(content) - 1);
    const char *key = has_parts ? "text" : "content";
    if (!json_field(holder, key))
        return false;
    buffer text = {0};
    append_joined(&text, json_field(holder, key));
    buffer_append_text(&text, mark);
    set(holder, key, new_text(buffer_span(&text)));
    buffer_free(&text);
    return true;
}
