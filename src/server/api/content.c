#include "server/api/content.h"

#include "base/common.h"
#include "base/text_encoding.h"
#include "base/utf8.h"
#include "base/work_monitor.h"
#include "chat/argument_repair.h"
#include "server/api/tools.h"

#include <event2/http.h>
#include <string.h>

static bool starts_with(span text, const char *prefix)
{
    return strncmp(text.data, prefix, strlen(prefix)) == 0;
}

/* ---- Messages ---- */

void chat_begin_message(chat_request *chat, const char *role)
{
    chat->role = role;
    conversation_begin(&chat->conversation, role);
}

void chat_begin_tool_result(chat_request *chat, span call_id)
{
    chat->role = "tool";
    conversation_begin_tool_result(&chat->conversation, call_id);
}

/* The conversation, ending with a message in the current role. Anthropic puts tool results inside a message,
 * but each is a message of its own here, so the outer one has to begin again after it. */
static conversation *current_message(chat_request *chat)
{
    if (!conversation_ends_with(&chat->conversation, chat->role))
        conversation_begin(&chat->conversation, chat->role);
    return &chat->conversation;
}

void chat_continue_assistant(chat_request *chat)
{
    chat->role = "assistant";
    current_message(chat);
}

static bool has_role(const chat_request *chat, const char *role)
{
    return strcmp(chat->role, role) == 0;
}

static void add_text(chat_request *chat, span text)
{
    conversation_add_text_part(current_message(chat), text);
}

/* Adds the buffer's text, and frees it. */
static void add_and_free(chat_request *chat, buffer *text)
{
    add_text(chat, buffer_span(text));
    buffer_free(text);
}

/* ---- Substitutes ---- */

static void add_placeholder(chat_request *chat, substitution_kind kind, const char *what, const char *cause)
{
    buffer text = {0}, valid = {0};
    buffer_printf(&text, "<reminder>This %.80s was left out, because you cannot read it.</reminder>", what);
    utf8_append_repaired(&valid, buffer_span(&text)); /* the limit may have split a character */
    buffer_free(&text);
    add_and_free(chat, &valid);
    chat_count_substitution(chat, kind, cause);
}

void chat_add_placeholder(chat_request *chat, substitution_kind kind, const char *what)
{
    add_placeholder(chat, kind, what, what);
}

static bool is_unreadable_field(const json_object *object, const char *key)
{
    span text = json_span(json_field(object, key));
    return starts_with(span_of(key), "encrypted_") || strcmp(key, "cache_control") == 0 ||
           strcmp(key, "blob") == 0 ||
           (strcmp(key, "data") == 0 &&
            (field_has_type(object, "base64") || json_field(object, "mimeType"))) ||
           (starts_with(text, "data:") && strstr(text.data, ";base64,"));
}

static json_object *readable_copy(const json_object *value)
{
    if (json_object_is_type(value, json_type_array)) {
        json_object *array = json_object_new_array();
        for (size_t i = 0; i < json_count(value); i++)
            json_object_array_add(array, readable_copy(json_object_array_get_idx(value, i)));
        return array;
    }
    if (!json_object_is_type(value, json_type_object))
        return json_object_get((json_object *)value);
    json_object *object = json_object_new_object();
    json_object_object_foreach(value, key, field)
    {
        if (field && !is_unreadable_field(value, key))
            json_object_object_add(object, key, readable_copy(field));
    }
    return object;
}

void chat_add_readable_json(chat_request *chat, const json_object *value)
{
    error recorded_by_monitor;
    if (!work_reserve_memory(json_tree_bytes(value), &recorded_by_monitor))
        return;
    json_object *readable = readable_copy(value);
    buffer text = {0};
    json_write(&text, readable, &(json_style){.item_separator = ", ", .key_separator = ": "});
    json_object_put(readable);
    add_and_free(chat, &text);
}

static bool read_structured(chat_request *chat, const json_object *part, error *err)
{
    (void)err;
    chat_add_readable_json(chat, part);
    return true;
}

/* ---- Text and reasoning ---- */

static bool read_text(chat_request *chat, const json_object *part, error *err)
{
    const char *key = field_has_type(part, "refusal") ? "refusal" : "text";
    span text;
    if (!json_field(part, key) && json_object_object_get_ex(part, key, NULL)) /* vLLM skips a null text */
        return true;
    if (!field_require_string(part, key, &text, err))
        return false;
    /* Claude Code's attribution line differs in every request, and would defeat the prefix cache. */
    if (has_role(chat, "system") && starts_with(text, "x-anthropic-billing-header")) {
        size_t n_skipped = MIN(strcspn(text.data, "\n") + 1, text.length);
        if (n_skipped == text.length)
            return true;
        text = (span){text.data + n_skipped, text.length - n_skipped};
    }
    add_text(chat, text);
    return true;
}

static bool read_reasoning(chat_request *chat, const json_object *part, error *err)
{
    const char *key = json_field(part, "text")        ? "text"
                      : json_field(part, "reasoning") ? "reasoning"
                                                      : "thinking";
    const json_object *content = json_field(part, key);
    span text;
    if (json_object_is_type(content, json_type_array)) /* Mistral nests text parts here */
        return chat_read_items(chat, part, key, read_reasoning, err);
    if (!field_require_string(part, key, &text, err))
        return false;
    if (has_role(chat, "assistant"))
        conversation_add_reasoning(current_message(chat), text);
    else
        add_text(chat, text);
    return true;
}

static bool skip_encrypted_reasoning(chat_request *chat, const json_object *part, error *err)
{
    (void)err;
    chat_count_substitution(chat, SUBSTITUTED_REASONING, json_span(json_field(part, "type")).data);
    return true;
}

/* Anthropic's summary of earlier messages, which takes their place. */
static bool read_compaction(chat_request *chat, const json_object *part, error *err)
{
    if (json_span(json_field(part, "content")).length > 0)
        add_text(chat, json_span(json_field(part, "content")));
    return chat_read_items(chat, part, "tool_changes", chat_read_tool_change, err);
}

/* ---- Images and files ---- */

static bool read_image(chat_request *chat, const json_object *part, error *err)
{
    const service *s = chat->generation->service;
    if (glim_describe(s->engine)->picture_token_id == GLIM_NO_TOKEN) {
        static const char cause[] = "this model takes no images";
        if (chat_template_explains_images(s->template)) {
            conversation_add_unseen_image(current_message(chat));
            chat_count_substitution(chat, SUBSTITUTED_IMAGE, cause);
        } else {
            add_placeholder(chat, SUBSTITUTED_IMAGE, "image", cause);
        }
        return true;
    }
    if (json_field(part, "file_id") || json_field(json_field(part, "source"), "file_id")) {
        add_placeholder(chat, SUBSTITUTED_IMAGE, "image", "it is a file stored by another provider");
        return true;
    }
    if (image_list_read_part(&chat->images, s, part, err)) {
        conversation_add_image(current_message(chat), chat->generation->id);
        return true;
    }
    /* A user who has just sent a bad image is told so. One from a tool or from an earlier turn will be sent
     * again with every request, whatever the user does. */
    bool is_from_user = !chat->is_in_history && !has_role(chat, "tool");
    if (is_from_user || chat->why->status != HTTP_BADREQUEST)
        return false;
    add_placeholder(chat, SUBSTITUTED_IMAGE, "image", "it cannot be fetched or decoded");
    return true;
}

/* Opens an element, as in <document title="Notes">, with those of the part's fields that describe it. */
static void open_element(chat_request *chat, const char *name, const json_object *part)
{
    static const char *const attributes[] = {"title", "filename", "source", "context"};
    buffer text = {0};
    buffer_printf(&text, "<%s", name);
    for (size_t i = 0; i < COUNT_OF(attributes); i++) {
        span value = json_span(json_field(part, attributes[i]));
        if (value.length > 0) {
            buffer_printf(&text, " %s=", attributes[i]);
            json_write_string(&text, value);
        }
    }
    /* The parts of a tool's result are joined by newlines anyway. */
    buffer_append_text(&text, has_role(chat, "tool") ? ">" : ">\n");
    add_and_free(chat, &text);
}

static void close_element(chat_request *chat, const char *name)
{
    buffer text = {0};
    buffer_printf(&text, has_role(chat, "tool") ? "</%s>" : "\n</%s>\n", name);
    add_and_free(chat, &text);
}

/* Adds a file's content if it is text, and otherwise a placeholder. `data` is base64 or a data URL. It is
 * empty for a file that the request only refers to. */
static void add_file_content(chat_request *chat, span data)
{
    const char *comma = starts_with(data, "data:") ? memchr(data.data, ',', data.length) : NULL;
    if (comma)
        data = (span){comma + 1, data.length - (size_t)(comma + 1 - data.data)};
    bool is_pdf = starts_with(data, "JVBERi"); /* "%PDF" */
    buffer bytes = {0};
    if (!is_pdf && data.length > 0 && base64_decode(data, &bytes) && utf8_is_valid(buffer_span(&bytes)) &&
        !memchr(bytes.data, 0, bytes.length))
        add_text(chat, span_without_byte_order_mark(buffer_span(&bytes)));
    else
        chat_add_placeholder(chat, SUBSTITUTED_DOCUMENT, is_pdf ? "PDF file" : "file");
    buffer_free(&bytes);
}

/* Anthropic's document block. */
static bool read_document(chat_request *chat, const json_object *part, error *err)
{
    const json_object *source = json_field(part, "source");
    if (!json_require(part, "source", err))
        return false;
    open_element(chat, "document", part);
    if (field_has_type(source, "text"))
        add_text(chat, json_span(json_field(source, "data")));
    else if (!field_has_type(source, "content"))
        add_file_content(chat, json_span(json_field(source, "data")));
    else if (!chat_read_content(chat, source, "content", err))
        return error_prefix(err, "source");
    close_element(chat, "document");
    return true;
}

/* OpenAI's file part, whose fields are nested in chat and flat in Responses. */
static bool read_file(chat_request *chat, const json_object *part, error *err)
{
    const json_object *file = json_field(part, "file") ? json_field(part, "file") : part;
    json_object *data = json_field(file, "file_data");
    if (starts_with(json_span(data), "data:image/")) {
        json_object *image = json_object_new_object();
        json_object_object_add(image, "image_url", json_object_get(data));
        bool ok = read_image(chat, image, err);
        json_object_put(image);
        return ok;
    }
    open_element(chat, "document", file);
    add_file_content(chat, json_span(data));
    close_element(chat, "document");
    return true;
}

static bool read_search_result(chat_request *chat, const json_object *part, error *err)
{
    open_element(chat, "search_result", part);
    if (!chat_read_content(chat, part, "content", err))
        return false;
    close_element(chat, "search_result");
    return true;
}

/* ---- Tool calls and their results ---- */

void chat_add_call(chat_request *chat, span id, span name, json_object *arguments)
{
    bool is_repaired;
    chat_continue_assistant(chat);
    json_object *object = arguments_as_object(arguments, &is_repaired);
    /* The parser reports only large trees, and a history may have any number of small ones. */
    error recorded_by_monitor;
    work_reserve_memory(json_tree_bytes(object), &recorded_by_monitor);
    conversation_add_call(&chat->conversation, id, name, object);
    if (is_repaired)
        chat_count_substitution(chat, SUBSTITUTED_ARGUMENTS, "in an earlier turn");
}

void chat_add_custom_call(chat_request *chat, span id, span name, span input)
{
    json_object *arguments = json_object_new_object();
    json_object_object_add(arguments, CUSTOM_TOOL_ARGUMENT,
                           json_object_new_string_len(input.data, (int)input.length));
    chat_add_call(chat, id, name, arguments);
    json_object_put(arguments);
}

static bool read_tool_use(chat_request *chat, const json_object *part, error *err)
{
    span id, name;
    if (!has_role(chat, "assistant"))
        return read_structured(chat, part, err);
    if (!field_require_string(part, "id", &id, err) || !field_require_string(part, "name", &name, err))
        return false;
    chat_add_call(chat, id, name, json_field(part, "input"));
    return true;
}

/* The result of a client's tool, which is in a user message, or of one that Anthropic ran, which is in an
 * assistant message. */
static bool read_tool_result(chat_request *chat, const json_object *part, error *err)
{
    span call_id;
    const char *outer_role = chat->role;
    if (!field_require_string(part, "tool_use_id", &call_id, err))
        return false;
    if (conversation_ends_with(&chat->conversation, "user") &&
        conversation_last_message_is_empty(&chat->conversation))
        conversation_remove_last_message(&chat->conversation);
    chat_begin_tool_result(chat, call_id);
    bool ok = chat_read_content(chat, part, "content", err);
    chat->role = outer_role;
    return ok;
}

static bool read_tool_reference(chat_request *chat, const json_object *part, error *err)
{
    span name;
    if (!field_require_string(part, json_field(part, "name") ? "name" : "tool_name", &name, err))
        return false;
    conversation_add_tool_reference(current_message(chat), name);
    return true;
}

static bool read_tool_search_result(chat_request *chat, const json_object *part, error *err)
{
    return chat_read_content(chat, part, "tool_references", err);
}

static bool read_fetched_page(chat_request *chat, const json_object *part, error *err)
{
    return chat_read_content(chat, part, "content", err);
}

/* ---- Choosing a part's reader ---- */

static const struct {
    const char *type;
    item_reader *read; /* null for a part that means nothing to the model */
} part_readers[] = {
    {"text", read_text},
    {"input_text", read_text},
    {"output_text", read_text},
    {"refusal", read_text},
    {"advisor_result", read_text},
    {"thinking", read_reasoning},
    {"reasoning", read_reasoning},
    {"reasoning_text", read_reasoning},
    {"summary_text", read_reasoning},
    {"redacted_thinking", skip_encrypted_reasoning},
    {"compaction", read_compaction},
    {"image", read_image},
    {"image_url", read_image},
    {"input_image", read_image},
    {"computer_screenshot", read_image},
    {"document", read_document},
    {"file", read_file},
    {"input_file", read_file},
    {"search_result", read_search_result},
    {"web_fetch_result", read_fetched_page},
    {"tool_reference", read_tool_reference},
    {"tool_search_tool_search_result", read_tool_search_result},
    {"tool_addition", chat_read_tool_change},
    {"tool_removal", chat_read_tool_change},
    {"browser_state", read_structured},
    {"mcp_tool_listing", NULL},
    {"fallback", NULL},
};

/* vLLM lets a part leave out its type if the name of its field tells it. Empty if there is none. */
static const char *type_of_part(const json_object *part)
{
    static const char *const telling_fields[] = {"text",        "image_url", "audio_url",
                                                 "input_audio", "video_url", "image_embeds"};
    for (size_t i = 0; !json_field(part, "type") && i < COUNT_OF(telling_fields); i++)
        if (json_field(part, telling_fields[i]))
            return telling_fields[i];
    return json_span(json_field(part, "type")).data;
}

static bool read_part(chat_request *chat, const json_object *part, error *err)
{
    if (!work_checkpoint(err))
        return false;
    const char *type = type_of_part(part);
    for (size_t i = 0; i < COUNT_OF(part_readers); i++)
        if (strcmp(type, part_readers[i].type) == 0)
            return !part_readers[i].read || part_readers[i].read(chat, part, err);
    /* Anthropic names the blocks of each tool that it runs after that tool, as in web_search_tool_result. */
    if (text_ends_with(type, "tool_use"))
        return read_tool_use(chat, part, err);
    if (text_ends_with(type, "tool_result") && !has_role(chat, "tool"))
        return read_tool_result(chat, part, err);
    if (strstr(type, "audio"))
        chat_add_placeholder(chat, SUBSTITUTED_AUDIO, "audio");
    else if (strstr(type, "video"))
        chat_add_placeholder(chat, SUBSTITUTED_VIDEO, "video");
    else if (text_ends_with(type, "_result") || text_ends_with(type, "_error") || has_role(chat, "tool"))
        chat_add_readable_json(chat, part);
    else if (*type)
        chat_add_placeholder(chat, SUBSTITUTED_OTHER_CONTENT, type);
    else
        return fail(err, "a part must have a type, which is a string");
    return true;
}

/* Whether a tool's result is a JSON value that the client did not serialise, and not text or content parts.
 */
static bool is_structured_result(const json_object *content)
{
    if (json_object_is_type(content, json_type_object))
        return !json_field(content, "type");
    return content && !json_object_is_type(content, json_type_string) &&
           !json_object_is_type(content, json_type_array);
}

bool chat_read_content(chat_request *chat, const json_object *holder, const char *key, error *err)
{
    const json_object *content = json_field(holder, key);
    if (has_role(chat, "tool") && is_structured_result(content)) {
        chat_add_readable_json(chat, content);
        return true;
    }
    switch (json_object_get_type(content)) {
    case json_type_null:
        return true;
    case json_type_string:
        if (conversation_last_message_is_empty(current_message(chat)))
            conversation_set_text(&chat->conversation, json_span(content));
        else
            add_text(chat, json_span(content));
        return true;
    case json_type_object:
        return read_part(chat, content, err) || error_prefix(err, "%s", key);
    case json_type_array:
        break;
    default:
        return fail(err, "%s must be a string or an array, not %s", key, json_describe(content));
    }
    for (size_t i = 0; i < json_count(content); i++) {
        const json_object *part = json_object_array_get_idx(content, i);
        if (!work_checkpoint(err))
            return false;
        if (json_object_is_type(part, json_type_string))
            add_text(chat, json_span(part));
        else if (!json_object_is_type(part, json_type_object))
            return fail(err, "%s[%zu] must be an object or a string, not %s", key, i, json_describe(part));
        else if (!read_part(chat, part, err))
            return error_prefix(err, "%s[%zu]", key, i);
    }
    return true;
}
