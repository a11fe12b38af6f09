/* Writes the replies of /v1/responses. Each block of the parsed reply is one output item. */
#include "server/api/responses.h"

#include "server/api/dialect.h"
#include "server/api/openai.h"
#include "server/api/response_writer.h"
#include "server/api/tools.h"

#include <inttypes.h>

static const struct {
    const char *item_type, *id_prefix;
    const char *delta_event, *done_event, *done_opening;
    const char *part_opening; /* null for an item without parts */
} kinds[] = {
    [BLOCK_REASONING] = {"reasoning", "rs", "response.reasoning_text.delta", "response.reasoning_text.done",
                         ",\"text\":", "{\"type\":\"reasoning_text\",\"text\":"},
    [BLOCK_TEXT] = {"message", "msg", "response.output_text.delta", "response.output_text.done",
                    ",\"text\":", "{\"type\":\"output_text\",\"annotations\":[],\"text\":"},
    [BLOCK_CALL] = {"function_call", "fc", "response.function_call_arguments.delta",
                    "response.function_call_arguments.done", ",\"arguments\":", NULL},
};

static const reply *reply_of(const generation_request *gen)
{
    return &gen->choices->parser.reply;
}

static bool was_truncated(const generation_request *gen)
{
    return gen->choices->unsent.finish > GLIM_FINISH_STOP;
}

static void write_part(buffer *out, block_kind kind, span text)
{
    response_write_text_field(out, kinds[kind].part_opening, text);
    buffer_append_byte(out, '}');
}

static void write_name(buffer *out, const declared_tool *tool)
{
    if (tool->space.length > 0)
        response_write_text_field(out, ",\"namespace\":", tool->space);
    response_write_text_field(out, ",\"name\":", tool->name);
}

/* Whether the block is the call of a custom or a built-in tool. Its item is not streamed in parts. */
static bool is_written_at_end(const generation_request *gen, const reply_block *block)
{
    if (block->kind != BLOCK_CALL)
        return false;
    declared_tool tool = tool_of_call(gen, block);
    return tool.is_custom || (tool.builtin && tool.builtin->item_type);
}

static void write_builtin_payload(buffer *out, const builtin_tool *tool, const reply_block *call)
{
    error ignored;
    json_object *payload = json_parse_object(span_of(tool->payload_defaults), &ignored);
    json_object *arguments = json_parse_object(buffer_span(&call->text), &ignored);
    for (struct lh_entry *field = payload && arguments ? json_object_get_object(arguments)->head : NULL;
         field; field = field->next)
        json_object_object_add(payload, field->k, json_object_get(lh_entry_v(field)));
    buffer_printf(out, ",\"type\":\"%s\"%s,\"%s\":", tool->item_type, tool->item_fields, tool->payload_key);
    json_write(out, payload, NULL);
    json_object_put(arguments);
    json_object_put(payload);
}

/* A truncated call of a built-in tool is written as a function call. Its own item type could hold only the
 * whole arguments, and the client would run those. */
static void write_call_fields(buffer *out, const generation_request *gen, size_t index, bool is_whole)
{
    const reply_block *call = &reply_of(gen)->blocks[index];
    declared_tool tool = tool_of_call(gen, call);
    buffer_append_text(out, ",\"call_id\":");
    generation_write_block_id(out, "call", gen, gen->choices, index);
    if (tool.builtin && tool.builtin->item_type && !call->is_truncated) {
        write_builtin_payload(out, tool.builtin, call);
        return;
    }
    write_name(out, &tool);
    buffer_append_text(out, tool.is_custom ? ",\"type\":\"custom_tool_call\",\"input\":"
                                           : ",\"type\":\"function_call\",\"arguments\":");
    if (is_whole && tool.is_custom)
        tool_write_custom_input(out, call);
    else
        json_write_string(out, is_whole ? buffer_span(&call->text) : span_of(""));
}

/* Writes the whole item, or else its empty form that opens it in a stream. */
static void write_item(buffer *out, const generation_request *gen, size_t index, bool is_whole)
{
    const reply_block *block = &reply_of(gen)->blocks[index];
    const char *status = block->is_truncated ? "incomplete" : "completed";
    buffer_printf(out, "{\"status\":\"%s\",\"id\":", is_whole ? status : "in_progress");
    generation_write_block_id(out, kinds[block->kind].id_prefix, gen, gen->choices, index);
    if (block->kind == BLOCK_CALL) {
        write_call_fields(out, gen, index, is_whole);
    } else {
        buffer_printf(out, ",\"type\":\"%s\"", kinds[block->kind].item_type);
        buffer_append_text(out, block->kind == BLOCK_TEXT ? ",\"role\":\"assistant\"" : ",\"summary\":[]");
        buffer_append_text(out, ",\"content\":[");
        if (is_whole)
            write_part(out, block->kind, buffer_span(&block->text));
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, '}');
}

/* Writes a response up to its first item. */
static void open_response(buffer *out, const generation_request *gen, const char *status, bool has_settings)
{
    buffer_printf(out,
                  "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%" PRId64
                  ",\"status\":\"%s\",\"store\":false",
                  gen->id, gen->created, status);
    response_write_text_field(out, ",\"model\":", service_name(gen->service));
    if (has_settings)
        buffer_append(out, gen->settings.data, gen->settings.length);
    buffer_append_text(out, ",\"output\":[");
}

static void write_reply(buffer *out, generation_request *gen)
{
    open_response(out, gen, was_truncated(gen) ? "incomplete" : "completed", true);
    for (size_t i = 0; i < reply_of(gen)->n_blocks; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_item(out, gen, i, true);
    }
    usage used = generation_usage(gen);
    buffer_printf(
        out,
        "],\"error\":null,\"incomplete_details\":%s,\"usage\":{\"input_tokens\":%zu,"
        "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},\"output_tokens\":%zu,"
        "\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}}",
        was_truncated(gen) ? "{\"reason\":\"max_output_tokens\"}" : "null", used.prompt_tokens,
        used.cached_tokens, used.completion_tokens, used.reasoning_tokens,
        used.prompt_tokens + used.completion_tokens);
}

/* ---- Streams ---- */

/* The HTTP thread writes keep-alives and failures itself, so larger settings go only into the whole response.
 */
enum { MAX_REPEATED_SETTINGS_BYTES = 256 << 10 };

static void open_numbered_event(buffer *out, generation_request *gen, const char *type)
{
    response_open_event(out, type, "sequence_number", gen->n_events++);
}

static void write_item_event(buffer *out, generation_request *gen, const reply_change *change, bool is_done)
{
    open_numbered_event(out, gen, is_done ? "response.output_item.done" : "response.output_item.added");
    buffer_printf(out, ",\"output_index\":%zu,\"item\":", change->index);
    write_item(out, gen, change->index, is_done);
    response_close_event(out);
}

/* Opens an event about the content of an item. */
static void open_inner_event(buffer *out, generation_request *gen, const reply_change *change,
                             const char *type)
{
    block_kind kind = change->block->kind;
    open_numbered_event(out, gen, type);
    buffer_printf(out, ",\"output_index\":%zu,%s\"item_id\":", change->index,
                  kind == BLOCK_CALL ? "" : "\"content_index\":0,");
    generation_write_block_id(out, kinds[kind].id_prefix, gen, gen->choices, change->index);
}

static void write_part_event(buffer *out, generation_request *gen, const reply_change *change, bool is_done)
{
    const reply_block *block = change->block;
    if (block->kind == BLOCK_CALL)
        return;
    open_inner_event(out, gen, change,
                     is_done ? "response.content_part.done" : "response.content_part.added");
    buffer_append_text(out, ",\"part\":");
    write_part(out, block->kind, is_done ? buffer_span(&block->text) : span_of(""));
    response_close_event(out);
}

static void write_text_event(buffer *out, generation_request *gen, const reply_change *change, bool is_done)
{
    const reply_block *block = change->block;
    open_inner_event(out, gen, change,
                     is_done ? kinds[block->kind].done_event : kinds[block->kind].delta_event);
    if (is_done)
        response_write_text_field(out, kinds[block->kind].done_opening, buffer_span(&block->text));
    else
        response_write_text_field(out, ",\"delta\":", change->text);
    if (block->kind == BLOCK_TEXT)
        buffer_append_text(out, ",\"logprobs\":[]");
    if (block->kind == BLOCK_CALL && is_done) {
        declared_tool tool = tool_of_call(gen, block);
        write_name(out, &tool);
    }
    response_close_event(out);
}

static void write_custom_input_event(buffer *out, generation_request *gen, const reply_change *change,
                                     bool is_done)
{
    open_inner_event(out, gen, change,
                     is_done ? "response.custom_tool_call_input.done"
                             : "response.custom_tool_call_input.delta");
    buffer_append_text(out, is_done ? ",\"input\":" : ",\"delta\":");
    tool_write_custom_input(out, change->block);
    response_close_event(out);
}

static void write_ended_call(buffer *out, generation_request *gen, const reply_change *change)
{
    write_item_event(out, gen, change, false);
    if (tool_of_call(gen, change->block).is_custom) {
        write_custom_input_event(out, gen, change, false);
        write_custom_input_event(out, gen, change, true);
    }
    write_item_event(out, gen, change, true);
}

static void write_change(buffer *out, generation_request *gen, const reply_change *change)
{
    if (is_written_at_end(gen, change->block)) {
        if (change->ends)
            write_ended_call(out, gen, change);
        return;
    }
    if (change->begins) {
        write_item_event(out, gen, change, false);
        write_part_event(out, gen, change, false);
    }
    if (change->text.length > 0)
        write_text_event(out, gen, change, false);
    if (change->ends) {
        write_text_event(out, gen, change, true);
        write_part_event(out, gen, change, true);
        write_item_event(out, gen, change, true);
    }
}

/* Writes an event whose response has no output, and leaves that response open for more fields. */
static void open_status_event(buffer *out, generation_request *gen, const char *type, const char *status)
{
    open_numbered_event(out, gen, type);
    buffer_append_text(out, ",\"response\":");
    open_response(out, gen, status, gen->settings.length <= MAX_REPEATED_SETTINGS_BYTES);
    buffer_append_byte(out, ']');
}

static void write_in_progress(buffer *out, generation_request *gen, const char *type)
{
    open_status_event(out, gen, type, "in_progress");
    buffer_append_byte(out, '}');
    response_close_event(out);
}

static void begin_stream(buffer *out, generation_request *gen)
{
    if (gen->n_events > 0)
        return;
    write_in_progress(out, gen, "response.created");
    write_in_progress(out, gen, "response.in_progress");
}

/* Codex's idle timeout counts only events, so a comment would not do during a queue wait or a prefill. Once
 * there is output, though, an event whose response has none would be untrue. */
static void write_keep_alive(buffer *out, generation_request *gen)
{
    if (gen->choices->has_begun)
        openai_write_keep_alive(out, gen);
    else if (gen->n_events == 0)
        begin_stream(out, gen);
    else
        write_in_progress(out, gen, "response.in_progress");
}

static void write_update(buffer *out, generation_request *gen, choice *c)
{
    begin_stream(out, gen);
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);)
        write_change(out, gen, &change);
    if (c->unsent.finish != GLIM_UNFINISHED) {
        open_numbered_event(out, gen, was_truncated(gen) ? "response.incomplete" : "response.completed");
        buffer_append_text(out, ",\"response\":");
        write_reply(out, gen);
        response_close_event(out);
    }
}

static void write_stream_end(buffer *out, generation_request *gen, const api_error *why)
{
    if (!why)
        return;
    begin_stream(out, gen);
    open_status_event(out, gen, "response.failed", "failed");
    response_write_text_field(
        out, ",\"error\":{\"code\":\"server_error\",\"message\":", span_of(why->cause.message));
    buffer_append_text(out, "}}");
    response_close_event(out);
}

const dialect openai_responses = {responses_read_request, write_reply,      openai_write_error,
                                  write_update,           write_stream_end, write_keep_alive};
