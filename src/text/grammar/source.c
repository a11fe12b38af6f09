#include "text/grammar/source.h"

#include "base/common.h"
#include "text/grammar/schema.h"

/* Enough for deep indentation, while a model that is at a loss cannot go on with spaces for ever. */
enum { MAX_WHITE_SPACE = 40 };

/* ---- Formats. Each is followed by a comma, which the one around it takes back. ---- */

static void open_list(buffer *out, const char *type)
{
    buffer_printf(out, "{\"type\":\"%s\",\"elements\":[", type);
}

static void close_list(buffer *out)
{
    buffer_truncate(out, out->length - 1);
    buffer_append_text(out, "]},");
}

static void open_repeat(buffer *out, const char *type)
{
    buffer_printf(out, "{\"type\":\"%s\",\"content\":", type);
}

static void close_repeat(buffer *out)
{
    buffer_truncate(out, out->length - 1);
    buffer_append_text(out, "},");
}

static void write_text(buffer *out, span text)
{
    buffer_append_text(out, "{\"type\":\"const_string\",\"value\":");
    json_write_string(out, text);
    buffer_append_text(out, "},");
}

static bool write_json(buffer *out, schema_reader *r, const json_object *schema, value_types types,
                       error *err)
{
    buffer_printf(out,
                  "{\"type\":\"json_schema\",\"max_whitespace_cnt\":%d,\"json_schema\":", MAX_WHITE_SPACE);
    bool ok = schema_write(out, r, schema, types, err);
    buffer_append_text(out, "},");
    return ok;
}

static bool write_raw_string(buffer *out, schema_reader *r, const json_object *schema, error *err)
{
    buffer_append_text(out, "{\"type\":\"json_schema\",\"style\":\"glm_xml\",\"json_schema\":");
    bool ok = schema_write_raw_strings(out, r, schema, err);
    buffer_append_text(out, "},");
    return ok;
}

static void open_source(buffer *out)
{
    buffer_append_text(out, "{\"format\":");
}

static void close_source(buffer *out)
{
    out->data[out->length - 1] = '}';
}

/* ---- Schemas, patterns and choices ---- */

bool source_of_schema(buffer *out, const json_object *schema, error *err)
{
    open_source(out);
    bool ok = write_json(out, &(schema_reader){.root = schema}, schema, ANY_TYPE, err);
    close_source(out);
    return ok;
}

/* Regex() makes an automaton, whose masks cost far less than those of the format "regex". The lookahead is
 * only a hint: without one, every token that runs past a match is tried again for each mask. */
void source_of_regex(buffer *out, span pattern)
{
    buffer rule = {0};
    buffer_append_text(&rule, "root ::= text\ntext ::= Regex(");
    json_write_string(&rule, pattern);
    buffer_append_text(&rule, ") (= \"\\u0001\")");
    open_source(out);
    buffer_append_text(out, "{\"type\":\"grammar\",\"grammar\":");
    json_write_string(out, buffer_span(&rule));
    buffer_append_text(out, "},");
    close_source(out);
    buffer_free(&rule);
}

bool source_of_choices(buffer *out, const json_object *choices, error *err)
{
    if (!json_object_is_type(choices, json_type_array) || json_object_array_length(choices) == 0)
        return fail(err, "the choices must be an array of at least one string");
    open_source(out);
    open_list(out, "or");
    for (size_t i = 0; i < json_object_array_length(choices) && out->length <= MAX_GRAMMAR_BYTES; i++) {
        const json_object *choice = json_object_array_get_idx(choices, i);
        if (!json_object_is_type(choice, json_type_string))
            return fail(err, "a choice must be a string, not %s", json_describe(choice));
        write_text(out, json_span(choice));
    }
    close_list(out);
    close_source(out);
    return true;
}

/* ---- Tool calls ---- */

/* As the one token that a parser takes for it, never as text that spells it. */
static void write_tag(buffer *out, const reply_format *format, reply_tag tag)
{
    buffer_printf(out, "{\"type\":\"token\",\"token\":%d},", format->ids[tag]);
}

static bool write_argument(buffer *out, const reply_format *format, schema_reader *r, const char *key,
                           const json_object *schema, error *err)
{
    open_list(out, "sequence");
    write_tag(out, format, TAG_KEY);
    write_text(out, span_of(key));
    write_tag(out, format, TAG_KEY_END);
    write_tag(out, format, TAG_VALUE);
    open_list(out, "or");
    value_types types = schema_types(r, schema);
    if (types & TYPE_STRING && !write_raw_string(out, r, schema, err))
        return false;
    if (types != TYPE_STRING && !write_json(out, r, schema, ANY_TYPE & ~TYPE_STRING, err))
        return false;
    close_list(out);
    write_tag(out, format, TAG_VALUE_END);
    close_list(out);
    return true;
}

/* In the schema's order. */
static bool write_arguments(buffer *out, const reply_format *format, const json_object *parameters,
                            error *err)
{
    schema_reader reader = {.root = parameters};
    const json_object *schema = schema_of_arguments(&reader, err);
    json_object *properties = json_field(schema, "properties");
    if (!properties)
        return schema != NULL;
    json_object_object_foreach(properties, key, property)
    {
        bool is_optional = !schema_requires(schema, key);
        if (is_optional)
            open_repeat(out, "optional");
        if (!write_argument(out, format, &reader, key, property, err))
            return error_prefix(err, "properties: %s", key);
        if (is_optional)
            close_repeat(out);
    }
    return true;
}

bool source_of_tool_calls(buffer *out, const reply_format *format, const grammar_tool *tools, size_t n_tools,
                          bool is_parallel, error *err)
{
    if (!format->has_calls)
        return fail(err, "this model has no tags for tool calls");
    if (n_tools == 0)
        return fail(err, "there is no tool to call");
    open_source(out);
    if (is_parallel)
        open_repeat(out, "plus");
    open_list(out, "sequence");
    write_tag(out, format, TAG_CALL);
    open_list(out, "or");
    for (const grammar_tool *tool = tools; tool < tools + n_tools && out->length <= MAX_GRAMMAR_BYTES;
         tool++) {
        open_list(out, "sequence");
        write_text(out, tool->name);
        if (tool->parameters && !write_arguments(out, format, tool->parameters, err))
            return error_prefix(err, "tool %.*s", (int)tool->name.length, tool->name.data);
        close_list(out);
    }
    close_list(out);
    write_tag(out, format, TAG_CALL_END);
    close_list(out);
    if (is_parallel)
        close_repeat(out);
    close_source(out);
    return true;
}
