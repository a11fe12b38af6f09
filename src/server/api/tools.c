#include "server/api/tools.h"

#include "base/common.h"
#include "base/work_monitor.h"

#include <string.h>

#define NAMESPACE_SEPARATOR "__"

enum {
    MAX_TOOLS = 4096,          /* agents that defer loading list several hundred */
    MAX_NAMESPACE_BYTES = 256, /* it is repeated in the name of each of its tools */
    TOOL_INFO_BYTES = 1024,    /* of its entry in tool_info */
};

/* Where a request declares a tool. */
typedef enum { TOOL_LISTED, TOOL_ADDED, TOOL_FOUND } tool_source;

typedef struct {
    tool_source source;
    bool is_anthropic;
    span space;
} tool_context;

static json_object *new_string(span text)
{
    return json_object_new_string_len(text.data, (int)text.length);
}

void tool_append_full_name(buffer *out, span space, span name)
{
    buffer_append(out, space.data, space.length);
    if (space.length > 0)
        buffer_append_text(out, NAMESPACE_SEPARATOR);
    buffer_append(out, name.data, name.length);
}

/* ---- Definitions ---- */

/* A tool as the model will see it. */
typedef struct {
    span name, description;
    json_object *parameters; /* borrowed; may be null */
    bool is_deferred, is_strict;
    const json_object *grammar; /* a custom tool's; may be null */
    const char *type;           /* "custom", a built-in tool's type, or null for a function */
} tool_definition;

static bool is_regex(const json_object *grammar_format)
{
    return json_is_text(json_field(grammar_format, "syntax"), "regex");
}

static void record_tool_info(chat_request *chat, const char *full_name, const tool_definition *tool,
                             span space)
{
    json_object *info = json_object_new_object();
    json_object_object_add(chat->generation->tool_info, full_name, info);
    json_object_object_add(info, "strict", json_object_new_boolean(tool->is_strict));
    if (space.length > 0)
        json_object_object_add(info, "namespace", new_string(space));
    span definition = json_span(json_field(tool->grammar, "definition"));
    if (definition.length > 0)
        json_object_object_add(info, is_regex(tool->grammar) ? "regex" : "lark", new_string(definition));
    if (tool->type)
        json_object_object_add(info, "type", json_object_new_string(tool->type));
}

static bool add_tool(chat_request *chat, const tool_definition *tool, const tool_context *context, error *err)
{
    conversation *c = &chat->conversation;
    if (tool->name.length == 0 || strlen(tool->name.data) != tool->name.length)
        return fail(err, "name must not be empty or hold U+0000");
    /* A function's schema is shared with the body, but the other kinds get one of their own. */
    size_t n_bytes = TOOL_INFO_BYTES + (tool->type ? json_tree_bytes(tool->parameters) : 0) +
                     (tool->grammar ? json_tree_bytes(tool->grammar) : 0);
    if (!work_reserve_memory(n_bytes, err))
        return false;
    buffer full_name = {0};
    tool_append_full_name(&full_name, context->space, tool->name);
    span name = buffer_span(&full_name);
    if (context->source == TOOL_ADDED)
        conversation_remove_tool(c, name);
    bool is_new = context->source != TOOL_FOUND || !conversation_find_tool(c->tools, name);
    bool has_room = !is_new || json_count(c->tools) < MAX_TOOLS;
    if (is_new && has_room) {
        conversation_add_tool(c, name, tool->description, tool->parameters,
                              tool->is_deferred || context->source == TOOL_FOUND);
        record_tool_info(chat, name.data, tool, context->space);
    }
    if (context->source == TOOL_FOUND)
        conversation_add_tool_reference(c, name);
    buffer_free(&full_name);
    return has_room || fail(err, "a request may have at most %d tools", MAX_TOOLS);
}

/* Reads the fields that every kind of tool may have. Those that it lacks keep their values. */
static bool read_common_fields(const json_object *json, tool_definition *tool, error *err)
{
    return json_get_string(json, "name", &tool->name, err) &&
           json_get_string(json, "description", &tool->description, err) &&
           json_get_bool(json, "defer_loading", &tool->is_deferred, err) &&
           json_get_bool(json, "strict", &tool->is_strict, err);
}

/* Chat nests a tool's fields in an object that is named after its type. The other dialects do not. */
static const json_object *fields_of(const json_object *json, const char *type)
{
    return json_field(json, type) ? json_field(json, type) : json;
}

static bool read_function(chat_request *chat, const json_object *json, const tool_context *context,
                          error *err)
{
    const json_object *function = fields_of(json, "function");
    const char *schema_key = json_field(function, "input_schema") ? "input_schema" : "parameters";
    tool_definition tool = {0};
    return json_get_bool(json, "defer_loading", &tool.is_deferred, err) &&
           read_common_fields(function, &tool, err) &&
           json_get_object(function, schema_key, &tool.parameters, err) &&
           add_tool(chat, &tool, context, err);
}

/* The schema of a custom tool. A regex becomes its pattern, and a Lark grammar part of its description. */
static json_object *new_custom_schema(const json_object *spec, error *err)
{
    static const char constant[] =
        "{\"type\": \"object\", \"properties\": {\"" CUSTOM_TOOL_ARGUMENT
        "\": {\"type\": \"string\"}}, \"required\": [\"" CUSTOM_TOOL_ARGUMENT "\"]}";
    json_object *schema = json_parse_object(span_of(constant), err);
    if (!schema) /* the request was cancelled, or has reached its memory limit */
        return NULL;
    span definition = json_span(json_field(spec, "definition"));
    buffer text = {0};
    buffer_append_text(&text, "The tool's whole input, as raw text.");
    if (definition.length > 0 && !is_regex(spec)) {
        buffer_append_text(&text, " It must match this Lark grammar:\n");
        buffer_append(&text, definition.data, definition.length);
    }
    json_object *input = json_field(json_field(schema, "properties"), CUSTOM_TOOL_ARGUMENT);
    json_object_object_add(input, "description", new_string(buffer_span(&text)));
    if (definition.length > 0 && is_regex(spec)) {
        buffer_truncate(&text, 0);
        buffer_append_text(&text, "^(?:");
        buffer_append(&text, definition.data, definition.length);
        buffer_append_text(&text, ")$");
        json_object_object_add(input, "pattern", new_string(buffer_span(&text)));
    }
    buffer_free(&text);
    return schema;
}

static bool read_custom(chat_request *chat, const json_object *json, const tool_context *context, error *err)
{
    const json_object *custom = fields_of(json, "custom");
    tool_definition tool = {.type = "custom", .grammar = fields_of(json_field(custom, "format"), "grammar")};
    tool.parameters = new_custom_schema(tool.grammar, err);
    bool ok =
        tool.parameters && read_common_fields(custom, &tool, err) && add_tool(chat, &tool, context, err);
    json_object_put(tool.parameters);
    return ok;
}

static bool read_builtin(chat_request *chat, const json_object *json, const builtin_tool *builtin,
                         const tool_context *context, error *err)
{
    json_object *schema = json_parse_object(span_of(builtin->parameters), err);
    tool_definition tool = {.name = span_of(builtin->name),
                            .description = span_of(builtin->description),
                            .parameters = schema,
                            .type = builtin->type};
    bool ok = schema && read_common_fields(json, &tool, err) &&
              json_get_object(json, "parameters", &tool.parameters, err) &&
              add_tool(chat, &tool, context, err);
    json_object_put(schema);
    return ok;
}

static bool read_tool(chat_request *chat, const json_object *json, const tool_context *context, error *err);

static bool read_tool_list(chat_request *chat, const json_object *holder, const char *key,
                           const tool_context *context, error *err)
{
    json_object *list = NULL;
    if (!json_get_array(holder, key, &list, err))
        return false;
    for (size_t i = 0; i < json_count(list); i++)
        if (!read_tool(chat, json_object_array_get_idx(list, i), context, err))
            return error_prefix(err, "%s[%zu]", key, i);
    return true;
}

static bool read_namespace(chat_request *chat, const json_object *json, const tool_context *context,
                           error *err)
{
    tool_context inner = *context;
    if (!field_require_string(json, "name", &inner.space, err) || !json_require(json, "tools", err))
        return false;
    if (inner.space.length == 0 || strlen(inner.space.data) != inner.space.length ||
        inner.space.length > MAX_NAMESPACE_BYTES)
        return fail(err, "name must have 1 to %d bytes, and no U+0000", MAX_NAMESPACE_BYTES);
    return read_tool_list(chat, json, "tools", &inner, err);
}

/* Two of the built-in tools may run on either side. */
static bool runs_on_server(const json_object *json)
{
    const json_object *environment = json_field(json, "environment");
    if (field_has_type(json, "tool_search"))
        return !json_is_text(json_field(json, "execution"), "client");
    return environment && !field_has_type(environment, "local");
}

static bool read_tool(chat_request *chat, const json_object *json, const tool_context *context, error *err)
{
    span type = span_of("function");
    if (!work_checkpoint(err) || !json_get_string(json, "type", &type, err))
        return false;
    bool is_custom = field_has_type(json, "custom");
    if (span_equal(type, span_of("function")) ||
        (is_custom && (context->is_anthropic || json_field(json, "input_schema"))))
        return read_function(chat, json, context, err);
    if (is_custom)
        return read_custom(chat, json, context, err);
    if (field_has_type(json, "namespace"))
        return read_namespace(chat, json, context, err);
    const builtin_tool *builtin = builtin_tool_of_type(type.data);
    if (builtin && !runs_on_server(json))
        return read_builtin(chat, json, builtin, context, err);
    chat->has_skipped_tools = true;
    /* Without its search tool, the model could never learn of the deferred tools. */
    chat->lists_deferred_tools |= strncmp(type.data, "tool_search", strlen("tool_search")) == 0;
    chat_count_substitution(chat, SUBSTITUTED_TOOL, type.data);
    return true;
}

bool chat_read_openai_tool(chat_request *chat, const json_object *item, error *err)
{
    return read_tool(chat, item, &(tool_context){.source = TOOL_LISTED}, err);
}

bool chat_read_anthropic_tool(chat_request *chat, const json_object *item, error *err)
{
    return read_tool(chat, item, &(tool_context){.source = TOOL_LISTED, .is_anthropic = true}, err);
}

/* ---- Tools that change during a conversation ---- */

bool chat_read_found_tools(chat_request *chat, const json_object *holder, const char *key, error *err)
{
    return read_tool_list(chat, holder, key, &(tool_context){.source = TOOL_FOUND}, err);
}

bool chat_read_added_tool(chat_request *chat, const json_object *item, error *err)
{
    return read_tool(chat, item, &(tool_context){.source = TOOL_ADDED}, err);
}

/* Appends the name by which the model knows the tool that an entry of tool_choice or of an update refers to.
 */
static void append_referenced_name(buffer *out, const json_object *reference)
{
    span type = json_span(json_field(reference, "type"));
    const json_object *named = fields_of(reference, type.data);
    const builtin_tool *builtin = builtin_tool_of_type(type.data);
    span name = json_span(json_field(named, "name"));
    tool_append_full_name(out, json_span(json_field(named, "namespace")),
                          builtin && name.length == 0 ? span_of(builtin->name) : name);
}

static void change_referenced_tool(chat_request *chat, const json_object *reference,
                                   void (*change)(conversation *, span))
{
    if (field_has_type(reference, "namespace")) {
        json_object_object_foreach(chat->generation->tool_info, full_name, info)
        {
            if (json_object_equal(json_field(info, "namespace"), json_field(reference, "name")))
                change(&chat->conversation, span_of(full_name));
        }
        return;
    }
    buffer name = {0};
    append_referenced_name(&name, reference);
    change(&chat->conversation, buffer_span(&name));
    buffer_free(&name);
}

/* A removed tool is only hidden, since a later change may bring it back by name. */
static bool remove_referenced_tool(chat_request *chat, const json_object *reference, error *err)
{
    (void)err;
    change_referenced_tool(chat, reference, conversation_defer_tool);
    return true;
}

/* Reads an entry that is either a tool's definition or a reference to a tool that was declared earlier. */
static bool add_entry(chat_request *chat, const json_object *entry, error *err)
{
    const json_object *definition = json_field(entry, "definition");
    if (definition)
        return chat_read_added_tool(chat, definition, err);
    const json_object *reference = fields_of(entry, "reference");
    change_referenced_tool(chat, reference, conversation_load_deferred_tool);
    return true;
}

bool chat_read_tool_change(chat_request *chat, const json_object *item, error *err)
{
    item_reader *read = field_has_type(item, "tool_removal") ? remove_referenced_tool : add_entry;
    return json_require(item, "tool", err) &&
           (read(chat, json_field(item, "tool"), err) || error_prefix(err, "tool"));
}

bool chat_read_tool_update(chat_request *chat, const json_object *item, error *err)
{
    if (json_field(item, "replace"))
        conversation_defer_all_tools(&chat->conversation, true);
    return chat_read_items(chat, item, "remove", remove_referenced_tool, err) &&
           chat_read_items(chat, item, "replace", add_entry, err) &&
           chat_read_items(chat, item, "add", add_entry, err);
}

/* ---- tool_choice ---- */

static bool read_allowed_tools(chat_request *chat, const json_object *asked, error *err)
{
    const json_object *allowed = fields_of(asked, "allowed_tools"), *mode = json_field(allowed, "mode");
    if (mode && !json_is_text(mode, "auto") && !json_is_text(mode, "required"))
        return fail(err, "mode must be auto or required");
    chat->mode = json_is_text(mode, "required") ? TOOLS_REQUIRED : TOOLS_AUTO;
    return json_require(allowed, "tools", err) && json_get_array(allowed, "tools", &chat->allowed_tools, err);
}

static bool read_forced_tool(chat_request *chat, const json_object *asked, error *err)
{
    span type;
    if (!field_require_string(asked, "type", &type, err))
        return false;
    chat->mode = TOOLS_REQUIRED;
    const builtin_tool *builtin = builtin_tool_of_type(type.data);
    if (builtin)
        chat->tool_name = span_of(builtin->name);
    else if (!field_has_type(asked, "function") && !field_has_type(asked, "custom"))
        return fail(err, "a tool of type '%.64s' cannot be forced, because glim does not run tools itself",
                    type.data);
    return builtin || field_require_string(fields_of(asked, type.data), "name", &chat->tool_name, err);
}

bool chat_read_openai_tool_choice(chat_request *chat, fields f)
{
    if (!field_read_bool(f, "parallel_tool_calls", &chat->is_parallel))
        return false;
    const json_object *asked = json_field(f.body, "tool_choice");
    error *err = set_error_param(f, "tool_choice");
    if (json_object_is_type(asked, json_type_object)) {
        item_reader *read = field_has_type(asked, "allowed_tools") ? read_allowed_tools : read_forced_tool;
        return read(chat, asked, err) || error_prefix(err, "tool_choice");
    }
    if (!asked || json_is_text(asked, "auto"))
        return true;
    chat->mode = json_is_text(asked, "none") ? TOOLS_NONE : TOOLS_REQUIRED;
    return chat->mode == TOOLS_NONE || json_is_text(asked, "required") ||
           fail(err, "tool_choice must be none, auto, required or an object that names a tool");
}

bool chat_read_anthropic_tool_choice(chat_request *chat, const json_object *item, error *err)
{
    bool is_single = false;
    if (!json_get_bool(item, "disable_parallel_tool_use", &is_single, err))
        return false;
    chat->is_parallel = !is_single;
    if (field_has_type(item, "auto"))
        return true;
    chat->mode = field_has_type(item, "none") ? TOOLS_NONE : TOOLS_REQUIRED;
    if (field_has_type(item, "tool"))
        return field_require_string(item, "name", &chat->tool_name, err);
    return field_has_type(item, "none") || field_has_type(item, "any") ||
           fail(err, "type must be auto, any, tool or none");
}

static void keep_only_allowed_tools(chat_request *chat)
{
    json_object *names = json_object_new_object(), *tools = chat->conversation.tools;
    buffer name = {0};
    for (size_t i = 0; i < json_count(chat->allowed_tools); i++) {
        buffer_truncate(&name, 0);
        append_referenced_name(&name, json_object_array_get_idx(chat->allowed_tools, i));
        json_object_object_add(names, buffer_span(&name).data, json_object_new_boolean(true));
    }
    for (size_t i = json_count(tools); i-- > 0;) {
        const json_object *function = json_field(json_object_array_get_idx(tools, i), "function");
        if (!json_field(names, json_span(json_field(function, "name")).data))
            json_object_array_del_idx(tools, i, 1);
    }
    buffer_free(&name);
    json_object_put(names);
}

bool chat_finish_tools(chat_request *chat, fields f)
{
    conversation *c = &chat->conversation;
    if (chat->lists_deferred_tools)
        conversation_defer_all_tools(c, false);
    if (chat->allowed_tools)
        keep_only_allowed_tools(chat);
    bool has_candidate = chat->tool_name.data ? conversation_find_tool(c->tools, chat->tool_name) != NULL
                                              : json_count(c->tools) > 0;
    return chat->mode != TOOLS_REQUIRED || has_candidate || !chat->has_skipped_tools ||
           fail(set_error_param(f, "tool_choice"), "tool_choice forces a tool that is not among those that "
                                                   "the client runs, and glim does not run tools itself");
}

/* ---- Calls in a reply ---- */

declared_tool tool_of_call(const generation_request *gen, const reply_block *call)
{
    span full_name = buffer_span(&call->name);
    const json_object *info = json_field(gen->tool_info, full_name.data), *type = json_field(info, "type");
    span space = json_span(json_field(info, "namespace"));
    size_t n_prefix = space.length > 0 ? space.length + strlen(NAMESPACE_SEPARATOR) : 0;
    return (declared_tool){
        .name = {full_name.data + n_prefix, full_name.length - n_prefix},
        .space = space,
        .is_custom = json_is_text(type, "custom"),
        .builtin = builtin_tool_of_type(json_span(type).data),
    };
}

void tool_write_custom_input(buffer *out, const reply_block *call)
{
    error ignored;
    json_object *arguments =
        call->is_truncated ? NULL : json_parse_object(buffer_span(&call->text), &ignored);
    int n_arguments = arguments ? json_object_object_length(arguments) : 0;
    /* A sole string is the input, whatever the model called it. Other arguments are passed on as their JSON,
     * so that the tool reports the mistake. */
    const json_object *sole = n_arguments == 1 ? json_object_get_object(arguments)->head->v : NULL;
    bool is_raw = n_arguments == 0 || json_object_is_type(sole, json_type_string);
    json_write_string(out, is_raw ? json_span(sole) : buffer_span(&call->text));
    json_object_put(arguments);
}
