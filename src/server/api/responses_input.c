/* Reads the items in the `input` of /v1/responses into a conversation. */
#include "base/common.h"
#include "server/api/content.h"
#include "server/api/responses.h"
#include "server/api/tools.h"

#include <string.h>

static const char *type_of(const json_object *item)
{
    return json_span(json_field(item, "type")).data;
}

/* ---- Messages and reasoning ---- */

static bool read_message(chat_request *chat, const json_object *item, error *err)
{
    span role = json_span(json_field(item, "role"));
    if (!conversation_is_valid_role(role))
        return fail(err, "role must be system, developer, user or assistant");
    if (!json_require(item, "content", err))
        return false;
    /* The assistant's reasoning, text and calls are separate items, but one message. */
    if (span_equal(role, span_of("assistant")) && conversation_last_message_is_empty(&chat->conversation))
        chat_continue_assistant(chat);
    else
        chat_begin_message(chat, role.data);
    return chat_read_content(chat, item, "content", err);
}

static bool read_reasoning_part(chat_request *chat, const json_object *part, error *err)
{
    span text;
    if (!field_require_string(part, "text", &text, err))
        return false;
    chat_continue_assistant(chat);
    conversation_add_reasoning(&chat->conversation, text);
    return true;
}

static bool read_reasoning(chat_request *chat, const json_object *item, error *err)
{
    const char *key = json_count(json_field(item, "content")) > 0 ? "content" : "summary";
    if (json_count(json_field(item, key)) == 0 && json_field(item, "encrypted_content"))
        chat_count_substitution(chat, SUBSTITUTED_REASONING, "encrypted_content");
    return chat_read_items(chat, item, key, read_reasoning_part, err);
}

/* ---- Calls of the client's tools, and their outputs ---- */

static bool read_named_call(chat_request *chat, const json_object *item, error *err)
{
    span id, name, space = {0}, input = span_of("");
    bool is_custom = field_has_type(item, "custom_tool_call");
    if (!field_require_string(item, "call_id", &id, err) || !field_require_string(item, "name", &name, err) ||
        !json_get_string(item, "namespace", &space, err) ||
        (is_custom && !json_get_string(item, "input", &input, err)))
        return false;
    buffer full_name = {0};
    tool_append_full_name(&full_name, space, name);
    if (is_custom)
        chat_add_custom_call(chat, id, buffer_span(&full_name), input);
    else
        chat_add_call(chat, id, buffer_span(&full_name), json_field(item, "arguments"));
    buffer_free(&full_name);
    return true;
}

/* Some items have no call_id, and are matched with their output by their id. */
static span call_id_of(const json_object *item)
{
    const json_object *id = json_field(item, json_field(item, "call_id") ? "call_id" : "id");
    return id ? json_span(id) : (span){0};
}

static bool read_output(chat_request *chat, const json_object *item, error *err)
{
    chat_begin_tool_result(chat, call_id_of(item));
    if (field_has_type(item, "tool_search_output"))
        return chat_read_found_tools(chat, item, "tools", err);
    if (field_has_type(item, "apply_patch_call_output") && !json_field(item, "output"))
        return chat_read_content(chat, item, "status", err);
    return chat_read_content(chat, item, json_field(item, "result") ? "result" : "output", err);
}

/* ---- Calls of other tools, such as those that OpenAI ran earlier in the conversation ---- */

static const char *const result_keys[] = {"results", "outputs", "output", "error", "result"};

static bool is_in(const char *key, const char *const *keys, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(key, keys[i]) == 0)
            return true;
    return false;
}

/* Returns a new reference. Where no field holds the arguments, they are the fields that describe the call. */
static json_object *arguments_of(const json_object *item)
{
    static const char *const payload_keys[] = {"arguments", "action", "operation"};
    static const char *const bookkeeping[] = {"type",   "id",        "call_id",     "status",      "name",
                                              "caller", "execution", "fingerprint", "container_id"};
    for (size_t i = 0; i < COUNT_OF(payload_keys); i++) {
        json_object *payload = json_field(item, payload_keys[i]);
        if (json_object_is_type(payload, json_type_object) || (payload && i == 0))
            return json_object_get(payload);
    }
    json_object *arguments = json_object_new_object();
    json_object_object_foreach(item, key, value)
    {
        if (value && !is_in(key, bookkeeping, COUNT_OF(bookkeeping)) &&
            !is_in(key, result_keys, COUNT_OF(result_keys)))
            json_object_object_add(arguments, key, json_object_get(value));
    }
    return arguments;
}

/* The item of a hosted tool holds the result as well as the call. */
static bool read_hosted_result(chat_request *chat, const json_object *item, error *err)
{
    chat_begin_tool_result(chat, call_id_of(item));
    if (field_has_type(item, "image_generation_call")) {
        chat_add_placeholder(chat, SUBSTITUTED_IMAGE, "generated image");
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(result_keys); i++) {
        const json_object *result = json_field(item, result_keys[i]);
        if (json_object_is_type(result, json_type_string))
            return chat_read_content(chat, item, result_keys[i], err);
        if (result) {
            chat_add_readable_json(chat, result);
            return true;
        }
    }
    chat_add_placeholder(chat, SUBSTITUTED_OTHER_CONTENT, "result");
    return true;
}

static bool read_other_call(chat_request *chat, const json_object *item, error *err)
{
    span name = json_span(json_field(item, "name"));
    buffer type = {0};
    buffer_append_text(&type, type_of(item));
    if (text_ends_with(type_of(item), "_call"))
        buffer_truncate(&type, type.length - strlen("_call"));
    json_object *arguments = arguments_of(item);
    chat_add_call(chat, call_id_of(item), name.length > 0 ? name : buffer_span(&type), arguments);
    json_object_put(arguments);
    buffer_free(&type);
    bool has_output_item = json_field(item, "call_id") || builtin_tool_of_item(type_of(item));
    return has_output_item || read_hosted_result(chat, item, err);
}

/* ---- Other items ---- */

static bool read_additional_tools(chat_request *chat, const json_object *item, error *err)
{
    return chat_read_items(chat, item, "tools", chat_read_added_tool, err);
}

static bool read_configuration_update(chat_request *chat, const json_object *item, error *err)
{
    const json_object *format = json_field(json_field(item, "text"), "format");
    if (format)
        chat->updated_format = format;
    return chat_read_reasoning(chat, json_field(item, "reasoning"), err) &&
           chat_read_tool_update(chat, json_field(item, "tools"), err);
}

/* The item stands for something that another provider has stored or encrypted. */
static bool read_opaque(chat_request *chat, const json_object *item, error *err)
{
    (void)err;
    chat_begin_message(chat, "user");
    chat_add_placeholder(chat, SUBSTITUTED_OTHER_CONTENT,
                         strstr(type_of(item), "compaction") ? "summary of the earlier conversation"
                                                             : "earlier item");
    return true;
}

static bool read_compaction_trigger(chat_request *chat, const json_object *item, error *err)
{
    (void)item;
    return chat->is_in_history || chat->n_later_user_messages > 0 ||
           fail(err,
                "compaction_trigger is not supported; have the client summarise the conversation itself");
}

/* Anything else, such as a time reminder or a message from another agent, is shown in a user message. */
static bool read_notice(chat_request *chat, const json_object *item, error *err)
{
    chat_begin_message(chat, "user");
    const json_object *content = json_field(item, "content");
    if (json_object_is_type(content, json_type_string) || json_count(content) > 0)
        return chat_read_content(chat, item, "content", err);
    chat_add_readable_json(chat, item);
    return true;
}

static const struct {
    const char *type;
    item_reader *read;
} item_readers[] = {
    {"message", read_message},
    {"reasoning", read_reasoning},
    {"function_call", read_named_call},
    {"custom_tool_call", read_named_call},
    {"program", read_other_call},
    {"additional_tools", read_additional_tools},
    {"configuration_update", read_configuration_update},
    {"item_reference", read_opaque},
    {"compaction", read_opaque},
    {"compaction_summary", read_opaque},
    {"compaction_trigger", read_compaction_trigger},
};

bool responses_read_item(chat_request *chat, const json_object *item, error *err)
{
    bool is_bare_reference = json_field(item, "id") && !json_field(item, "role");
    span type = span_of(is_bare_reference ? "item_reference" : "message");
    if (!json_get_string(item, "type", &type, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(item_readers); i++)
        if (strcmp(type.data, item_readers[i].type) == 0)
            return item_readers[i].read(chat, item, err);
    if (text_ends_with(type.data, "_call"))
        return read_other_call(chat, item, err);
    return text_ends_with(type.data, "_output") ? read_output(chat, item, err) : read_notice(chat, item, err);
}
