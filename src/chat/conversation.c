/* Normalises messages, tools and options as vLLM does before it renders them. */
#include "chat/conversation.h"

#include "base/common.h"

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

static json_object *append_object(json_object *array)
{
    json_object *item = json_object_new_object();
    json_object_array_add(array, item);
    return item;
}

static bool is_one_of(const json_object *value, const char *const *texts)
{
    while (*texts && !json_is_text(value, *texts))
        texts++;
    return *texts;
}

static bool copy_string(json_object *to, const json_object *from, const char *key, error *err)
{
    span text = {0};
    if (!json_get_string(from, key, &text, err))
        return false;
    if (text.data)
        set(to, key, new_text(text));
    return true;
}

static bool copy_required_string(json_object *to, const json_object *from, const char *key, error *err)
{
    return json_require(from, key, err) && copy_string(to, from, key, err);
}

typedef bool item_copier(json_object *to, const json_object *from, error *err);

/* Appends a normalised copy of each object in the array `from`. */
static bool copy_items(json_object *to, const json_object *from, const char *name, item_copier *copy,
                       error *err)
{
    for (size_t i = 0; i < json_object_array_length(from); i++) {
        const json_object *item = json_object_array_get_idx(from, i);
        if (!json_object_is_type(item, json_type_object))
            return fail(err, "%s[%zu] must be an object, not %s", name, i, json_describe(item));
        if (!copy(append_object(to), item, err))
            return error_prefix(err, "%s[%zu]", name, i);
    }
    return true;
}

/* ---- Content ---- */

static bool copy_part(json_object *to, const json_object *from, error *err)
{
    static const char *const text_types[] = {"text", "input_text", "output_text", NULL};
    static const char *const image_types[] = {"image_url", "image", "input_image", "image_embeds", NULL};
    if (!copy_required_string(to, from, "type", err))
        return false;
    const json_object *type = json_field(from, "type");
    if (is_one_of(type, text_types)) {
        set(to, "type", json_object_new_string("text"));
        return copy_required_string(to, from, "text", err);
    }
    if (json_is_text(type, "tool_reference"))
        return copy_required_string(to, from, "name", err);
    if (is_one_of(type, image_types))
        return fail(err, "images are not supported");
    return fail(err, "content of type '%s' is not supported", json_span(type).data);
}

static bool is_all_text(const json_object *parts)
{
    for (size_t i = 0; i < json_object_array_length(parts); i++)
        if (!json_field(json_object_array_get_idx(parts, i), "text"))
            return false;
    return true;
}

/* Appends normalised content, with a newline between its parts. */
static void append_flattened(buffer *out, const json_object *content)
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

static bool copy_content(json_object *to, const json_object *from, error *err)
{
    const json_object *content = json_field(from, "content");
    /* Null becomes empty, which some templates would print as "None". */
    if (!content || json_object_is_type(content, json_type_string))
        return set(to, "content", new_text(content ? json_span(content) : span_of("")));
    if (!json_object_is_type(content, json_type_array))
        return fail(err, "content must be a string or an array, not %s", json_describe(content));
    json_object *parts = set(to, "content", json_object_new_array());
    if (!copy_items(parts, content, "content", copy_part, err))
        return false;
    /* Templates read a tool's array as structured results, and some would drop plain text in it. */
    if (json_is_text(json_field(from, "role"), "tool") && is_all_text(parts)) {
        buffer text = {0};
        append_flattened(&text, parts);
        set(to, "content", new_text(buffer_span(&text)));
        buffer_free(&text);
    }
    return true;
}

/* ---- Tools and their calls ---- */

/* Copies {"type": "function", "function": {"name": ...}}, and returns the copy's inner object. */
static json_object *copy_function(json_object *to, const json_object *from, error *err)
{
    const json_object *type = json_field(from, "type");
    json_object *function = NULL;
    if (type && !json_is_text(type, "function")) {
        fail(err, "type must be 'function'");
        return NULL;
    }
    if (!json_require(from, "function", err) || !json_get_object(from, "function", &function, err))
        return NULL;
    set(to, "type", json_object_new_string("function"));
    json_object *copy = set(to, "function", json_object_new_object());
    return copy_required_string(copy, function, "name", err) ? copy : NULL;
}

static bool copy_tool(json_object *to, const json_object *from, error *err)
{
    const json_object *function = json_field(from, "function");
    json_object *copy = copy_function(to, from, err), *parameters = NULL;
    bool is_deferred = false;
    if (!copy)
        return false;
    /* Templates print the keys in this order, and absent ones as null. */
    set(copy, "description", NULL);
    if (!copy_string(copy, function, "description", err) ||
        !json_get_object(function, "parameters", &parameters, err) ||
        !json_get_bool(function, "defer_loading", &is_deferred, err))
        return false;
    set(copy, "parameters", json_object_get(parameters));
    if (is_deferred)
        set(copy, "defer_loading", json_object_new_boolean(true));
    return true;
}

static bool copy_call(json_object *to, const json_object *from, error *err)
{
    json_object *copy = copy_string(to, from, "id", err) ? copy_function(to, from, err) : NULL;
    if (!copy)
        return false;
    json_object *arguments = json_field(json_field(from, "function"), "arguments");
    if (!arguments || json_is_text(arguments, ""))
        return set(copy, "arguments", json_object_new_object());
    if (json_object_is_type(arguments, json_type_object))
        return set(copy, "arguments", json_object_get(arguments));
    if (!json_object_is_type(arguments, json_type_string))
        return fail(err, "arguments must be a string of JSON, not %s", json_describe(arguments));
    return set(copy, "arguments", json_parse_object(json_span(arguments), err)) ||
           error_prefix(err, "arguments");
}

/* ---- Messages ---- */

static bool copy_assistant_fields(json_object *to, const json_object *from, error *err)
{
    span reasoning = {0};
    json_object *calls = NULL;
    if (!json_get_string(from, "reasoning_content", &reasoning, err) ||
        !json_get_string(from, "reasoning", &reasoning, err) ||
        !json_get_array(from, "tool_calls", &calls, err))
        return false;
    if (reasoning.data)
        set(to, "reasoning_content", new_text(reasoning));
    if (!calls || json_object_array_length(calls) == 0)
        return true;
    return copy_items(set(to, "tool_calls", json_object_new_array()), calls, "tool_calls", copy_call, err);
}

static bool copy_message(json_object *to, const json_object *from, error *err)
{
    static const char *const roles[] = {"system", "developer", "user", "assistant", "tool", NULL};
    const json_object *role = json_field(from, "role");
    if (!is_one_of(role, roles))
        return fail(err, "role must be system, developer, user, assistant or tool");
    return copy_string(to, from, "role", err) && copy_content(to, from, err) &&
           copy_string(to, from, "name", err) &&
           (!json_is_text(role, "tool") || copy_string(to, from, "tool_call_id", err)) &&
           (!json_is_text(role, "assistant") || copy_assistant_fields(to, from, err));
}

static json_object *append_message(json_object *messages, const char *role, span text)
{
    json_object *message = append_object(messages);
    set(message, "role", json_object_new_string(role));
    set(message, "content", new_text(text));
    return message;
}

static bool has_role(const json_object *message, const char *role)
{
    return json_is_text(json_field(message, "role"), role);
}

static bool has_developer_message(const json_object *messages)
{
    for (size_t i = 0; i < json_object_array_length(messages); i++)
        if (has_role(json_object_array_get_idx(messages, i), "developer"))
            return true;
    return false;
}

/* Templates drop the developer's turns, so those and the system's become one system turn at the front. */
static void merge_instructions(conversation *c)
{
    json_object *old = c->messages;
    c->messages = json_object_new_array();
    json_object *merged = append_message(c->messages, "system", span_of(""));
    buffer text = {0};
    for (size_t i = 0; i < json_object_array_length(old); i++) {
        json_object *message = json_object_array_get_idx(old, i);
        if (has_role(message, "system") || has_role(message, "developer")) {
            if (text.length > 0)
                buffer_append_text(&text, "\n\n");
            append_flattened(&text, json_field(message, "content"));
        } else {
            json_object_array_add(c->messages, json_object_get(message));
        }
    }
    set(merged, "content", new_text(buffer_span(&text)));
    buffer_free(&text);
    json_object_put(old);
}

/* ---- The conversation ---- */

conversation conversation_new(void)
{
    return (conversation){json_object_new_array(), json_object_new_array(), json_object_new_object(), true};
}

void conversation_free(conversation *c)
{
    json_object_put(c->messages);
    json_object_put(c->tools);
    json_object_put(c->options);
}

void conversation_add_text(conversation *c, const char *role, span text)
{
    append_message(c->messages, role, text);
}

void conversation_add_reply(conversation *c, span reasoning, span content)
{
    set(append_message(c->messages, "assistant", content), "reasoning_content", new_text(reasoning));
}

void conversation_retract(conversation *c)
{
    json_object_array_del_idx(c->messages, json_object_array_length(c->messages) - 1, 1);
}

bool conversation_add_messages(conversation *c, const json_object *messages, error *err)
{
    if (!copy_items(c->messages, messages, "messages", copy_message, err))
        return false;
    if (has_developer_message(c->messages))
        merge_instructions(c);
    return true;
}

bool conversation_add_tools(conversation *c, const json_object *tools, error *err)
{
    return copy_items(c->tools, tools, "tools", copy_tool, err);
}

static bool set_option(conversation *c, const json_object *options, const char *key, error *err)
{
    if (strcmp(key, "reasoning_effort") == 0)
        return copy_string(c->options, options, key, err);
    if (strcmp(key, "enable_thinking") != 0 && strcmp(key, "clear_thinking") != 0)
        return fail(err,
                    "%s cannot be set; the options are reasoning_effort, enable_thinking and clear_thinking",
                    key);
    bool value = false;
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

void conversation_set_effort(conversation *c, span effort)
{
    set(c->options, "reasoning_effort", new_text(effort));
    if (!json_field(c->options, "enable_thinking"))
        set(c->options, "enable_thinking", json_object_new_boolean(!span_equal(effort, span_of("none"))));
}
