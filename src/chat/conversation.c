#include "chat/conversation.h"

#include "base/common.h"

#include <stdio.h>
#include <string.h>

static json_object *new_text(span text)
{
    return json_object_new_string_len(text.data, (int)text.length);
}

/* Gives `value` to `object`, and returns it, now borrowed. */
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

/* Appends an object with one field, to an array. */
static json_object *append_object(json_object *array, const char *key, const char *value)
{
    json_object *item = json_object_new_object();
    json_object_array_add(array, item);
    set(item, key, json_object_new_string(value));
    return item;
}

/* The array in a field, which replaces anything else that was there. */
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
    return (conversation){json_object_new_array(), json_object_new_array(), json_object_new_object(),
                          .end = CONVERSATION_ASKS};
}

void conversation_free(conversation *c)
{
    json_object_put(c->messages);
    json_object_put(c->tools);
    json_object_put(c->options);
}

/* ---- Messages ---- */

bool conversation_has_role(span role)
{
    return span_equal(role, span_of("system")) || span_equal(role, span_of("developer")) ||
           span_equal(role, span_of("user")) || span_equal(role, span_of("assistant"));
}

void conversation_begin(conversation *c, const char *role)
{
    append_object(c->messages, "role", role);
    /* Not null, which some templates would print as "None". */
    conversation_set_text(c, span_of(""));
}

void conversation_begin_result(conversation *c, span call_id)
{
    conversation_begin(c, "tool");
    set_if_given(last_message(c), "tool_call_id", call_id);
}

bool conversation_ends_with(const conversation *c, const char *role)
{
    return has_role(last_message(c), role);
}

bool conversation_ends_blank(const conversation *c)
{
    return !last_message(c) || json_is_text(json_field(last_message(c), "content"), "");
}

void conversation_retract(conversation *c)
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

void conversation_add_text_part(conversation *c, span text)
{
    set(append_object(array_in(last_message(c), "content"), "type", "text"), "text", new_text(text));
}

void conversation_add_picture(conversation *c, const char *secret)
{
    char text[sizeof c->picture_mark + 24];
    snprintf(c->picture_mark, sizeof c->picture_mark, "GLIM%.32s_", secret);
    snprintf(text, sizeof text, "%s%zu.", c->picture_mark, c->n_pictures++);
    conversation_add_text_part(c, span_of(text));
    append_object(array_in(last_message(c), "content"), "type", "image");
}

void conversation_add_tool_reference(conversation *c, span tool_name)
{
    set(append_object(array_in(last_message(c), "content"), "type", "tool_reference"), "name",
        new_text(tool_name));
}

/* In pieces until the conversation is settled, since joining each at once would take quadratic time. */
void conversation_add_reasoning(conversation *c, span text)
{
    set(append_object(array_in(last_message(c), "reasoning_content"), "type", "text"), "text",
        new_text(text));
}

/* ---- Tools and their calls ---- */

/* Appends {"type": "function", "function": {"name": ...}}, and returns the inner object. */
static json_object *append_function(json_object *array, span id, span name)
{
    json_object *item = append_object(array, "type", "function");
    set_if_given(item, "id", id);
    json_object *function = set(item, "function", json_object_new_object());
    set(function, "name", new_text(name));
    return function;
}

bool conversation_add_call(conversation *c, span id, span name, json_object *arguments, error *err)
{
    json_object *function = append_function(array_in(last_message(c), "tool_calls"), id, name);
    if (!arguments || json_is_text(arguments, ""))
        return set(function, "arguments", json_object_new_object());
    if (json_object_is_type(arguments, json_type_object))
        return set(function, "arguments", json_object_get(arguments));
    if (!json_object_is_type(arguments, json_type_string))
        return fail(err, "arguments must be a string of JSON, not %s", json_describe(arguments));
    return set(function, "arguments", json_parse_object(json_span(arguments), err)) ||
           error_prefix(err, "arguments");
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

const json_object *conversation_find_tool(const json_object *tools, span name)
{
    for (size_t i = 0; i < json_object_array_length(tools); i++) {
        const json_object *function = json_field(json_object_array_get_idx(tools, i), "function");
        if (span_equal(json_span(json_field(function, "name")), name))
            return function;
    }
    return NULL;
}

/* ---- Options ---- */

static bool set_option(conversation *c, const json_object *options, const char *key, error *err)
{
    span effort = {0};
    bool value = false;
    if (strcmp(key, "reasoning_effort") == 0)
        return json_get_string(options, key, &effort, err) && set(c->options, key, new_text(effort));
    if (strcmp(key, "enable_thinking") != 0 && strcmp(key, "clear_thinking") != 0)
        return fail(err,
                    "%s cannot be set; the options are reasoning_effort, enable_thinking and clear_thinking",
                    key);
    return json_get_bool(options, key, &value, err) && set(c->options, key, json_object_new_boolean(value));
}

bool conversation_set_options(conversation *c, json_object *options, error *err)
{
    json_object_object_foreach(options, key, value)
    {
        if (value && !set_option(c, options, key, err))
            return false;
    }
    return true;
}

void conversation_set_thinking(conversation *c, bool is_enabled)
{
    if (!json_field(c->options, "enable_thinking"))
        set(c->options, "enable_thinking", json_object_new_boolean(is_enabled));
}

void conversation_set_effort(conversation *c, span effort)
{
    set(c->options, "reasoning_effort", new_text(effort));
    conversation_set_thinking(c, !span_equal(effort, span_of("none")));
}

/* ---- Settling ---- */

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

/* Templates drop the developer's turns, so those and the system's become one system turn at the front. */
static void merge_instructions(conversation *c)
{
    json_object *old = c->messages;
    c->messages = json_object_new_array();
    json_object *merged = append_object(c->messages, "role", "system");
    buffer text = {0};
    for (size_t i = 0; i < json_object_array_length(old); i++) {
        json_object *message = json_object_array_get_idx(old, i);
        if (has_role(message, "system") || has_role(message, "developer")) {
            if (text.length > 0)
                buffer_append_text(&text, "\n\n");
            append_joined(&text, json_field(message, "content"));
        } else {
            json_object_array_add(c->messages, json_object_get(message));
        }
    }
    set(merged, "content", new_text(buffer_span(&text)));
    buffer_free(&text);
    json_object_put(old);
}

void conversation_settle(conversation *c, bool joins_parts)
{
    bool has_developer = false;
    for (size_t i = 0; i < json_object_array_length(c->messages); i++) {
        json_object *message = json_object_array_get_idx(c->messages, i);
        has_developer |= has_role(message, "developer");
        join_if_all_text(message, "reasoning_content");
        /* Templates read a tool's array as structured results, and some would drop plain text in it. */
        if (joins_parts || has_role(message, "tool"))
            join_if_all_text(message, "content");
    }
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
