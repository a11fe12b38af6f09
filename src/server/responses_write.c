/* The replies of /v1/responses, in which each block of the parser's is one output item. */
#include "server/responses.h"

#include "server/dialect.h"
#include "server/openai.h"
#include "server/wire.h"

#include <inttypes.h>
#include <string.h>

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

static const reply *reply_of(const job *j)
{
    return &j->choices->parser.reply;
}

static bool was_cut(const job *j)
{
    return j->choices->unsent.finish > GLIM_FINISH_STOP;
}

static void write_part(buffer *out, block_kind kind, span text)
{
    write_text_field(out, kinds[kind].part_opening, text);
    buffer_append_byte(out, '}');
}

static void write_name(buffer *out, const job *j, const reply_block *call)
{
    span name = buffer_span(&call->name), space = json_span(json_field(j->namespaces, name.data));
    size_t n_skipped = space.length > 0 ? space.length + strlen(NAMESPACE_SEPARATOR) : 0;
    if (space.length > 0)
        write_text_field(out, ",\"namespace\":", space);
    write_text_field(out, ",\"name\":", (span){name.data + n_skipped, name.length - n_skipped});
}

/* As it begins in a stream, or whole. */
static void write_item(buffer *out, const job *j, size_t index, bool is_whole)
{
    const reply_block *block = &reply_of(j)->blocks[index];
    const char *status = block->is_cut ? "incomplete" : "completed";
    buffer_printf(out, "{\"type\":\"%s\",\"status\":\"%s\",\"id\":", kinds[block->kind].item_type,
                  is_whole ? status : "in_progress");
    job_write_block_id(out, kinds[block->kind].id_prefix, j, j->choices, index);
    if (block->kind == BLOCK_CALL) {
        buffer_append_text(out, ",\"call_id\":");
        job_write_block_id(out, "call", j, j->choices, index);
        write_name(out, j, block);
        write_text_field(out, ",\"arguments\":", is_whole ? buffer_span(&block->text) : span_of(""));
    } else {
        buffer_append_text(out, block->kind == BLOCK_TEXT ? ",\"role\":\"assistant\"" : ",\"summary\":[]");
        buffer_append_text(out, ",\"content\":[");
        if (is_whole)
            write_part(out, block->kind, buffer_span(&block->text));
        buffer_append_byte(out, ']');
    }
    buffer_append_byte(out, '}');
}

/* Writes a response up to its first item. */
static void open_response(buffer *out, const job *j, const char *status)
{
    buffer_printf(out,
                  "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%" PRId64
                  ",\"status\":\"%s\",\"store\":false",
                  j->id, j->created, status);
    write_text_field(out, ",\"model\":", service_name(j->service));
    buffer_append(out, j->settings.data, j->settings.length);
    buffer_append_text(out, ",\"output\":[");
}

static void write_reply(buffer *out, job *j)
{
    open_response(out, j, was_cut(j) ? "incomplete" : "completed");
    for (size_t i = 0; i < reply_of(j)->n_blocks; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_item(out, j, i, true);
    }
    usage used = job_usage(j);
    buffer_printf(
        out,
        "],\"error\":null,\"incomplete_details\":%s,\"usage\":{\"input_tokens\":%zu,"
        "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},\"output_tokens\":%zu,"
        "\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}}",
        was_cut(j) ? "{\"reason\":\"max_output_tokens\"}" : "null", used.prompt_tokens, used.cached_tokens,
        used.completion_tokens, used.reasoning_tokens, used.prompt_tokens + used.completion_tokens);
}

/* ---- Streams ---- */

static void open_numbered_event(buffer *out, job *j, const char *type)
{
    open_event(out, type, "sequence_number", j->n_events++);
}

static void write_item_event(buffer *out, job *j, const reply_change *change, bool is_done)
{
    open_numbered_event(out, j, is_done ? "response.output_item.done" : "response.output_item.added");
    buffer_printf(out, ",\"output_index\":%zu,\"item\":", change->index);
    write_item(out, j, change->index, is_done);
    close_event(out);
}

/* An event about the inside of an item. */
static void open_inner_event(buffer *out, job *j, const reply_change *change, const char *type)
{
    block_kind kind = change->block->kind;
    open_numbered_event(out, j, type);
    buffer_printf(out, ",\"output_index\":%zu,%s\"item_id\":", change->index,
                  kind == BLOCK_CALL ? "" : "\"content_index\":0,");
    job_write_block_id(out, kinds[kind].id_prefix, j, j->choices, change->index);
}

static void write_part_event(buffer *out, job *j, const reply_change *change, bool is_done)
{
    const reply_block *block = change->block;
    if (block->kind == BLOCK_CALL)
        return;
    open_inner_event(out, j, change, is_done ? "response.content_part.done" : "response.content_part.added");
    buffer_append_text(out, ",\"part\":");
    write_part(out, block->kind, is_done ? buffer_span(&block->text) : span_of(""));
    close_event(out);
}

static void write_text_event(buffer *out, job *j, const reply_change *change, bool is_done)
{
    const reply_block *block = change->block;
    open_inner_event(out, j, change,
                     is_done ? kinds[block->kind].done_event : kinds[block->kind].delta_event);
    if (is_done)
        write_text_field(out, kinds[block->kind].done_opening, buffer_span(&block->text));
    else
        write_text_field(out, ",\"delta\":", change->text);
    if (block->kind == BLOCK_TEXT)
        buffer_append_text(out, ",\"logprobs\":[]");
    if (block->kind == BLOCK_CALL && is_done)
        write_name(out, j, block);
    close_event(out);
}

static void write_change(buffer *out, job *j, const reply_change *change)
{
    if (change->begins) {
        write_item_event(out, j, change, false);
        write_part_event(out, j, change, false);
    }
    if (change->text.length > 0)
        write_text_event(out, j, change, false);
    if (change->ends) {
        write_text_event(out, j, change, true);
        write_part_event(out, j, change, true);
        write_item_event(out, j, change, true);
    }
}

/* Leaves the response open, after an empty output. */
static void open_status_event(buffer *out, job *j, const char *type, const char *status)
{
    open_numbered_event(out, j, type);
    buffer_append_text(out, ",\"response\":");
    open_response(out, j, status);
    buffer_append_byte(out, ']');
}

static void begin_stream(buffer *out, job *j)
{
    static const char *const types[] = {"response.created", "response.in_progress"};
    while (j->n_events < 2) {
        open_status_event(out, j, types[j->n_events], "in_progress");
        buffer_append_byte(out, '}');
        close_event(out);
    }
}

static void write_update(buffer *out, job *j, choice *c)
{
    begin_stream(out, j);
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);)
        write_change(out, j, &change);
    if (c->unsent.finish != GLIM_UNFINISHED) {
        open_numbered_event(out, j, was_cut(j) ? "response.incomplete" : "response.completed");
        buffer_append_text(out, ",\"response\":");
        write_reply(out, j);
        close_event(out);
    }
}

static void write_stream_end(buffer *out, job *j, const refusal *why)
{
    if (!why)
        return;
    begin_stream(out, j);
    open_status_event(out, j, "response.failed", "failed");
    write_text_field(out, ",\"error\":{\"code\":\"server_error\",\"message\":", span_of(why->cause.message));
    buffer_append_text(out, "}}");
    close_event(out);
}

const dialect openai_responses = {responses_read_request, write_reply, openai_write_error, write_update,
                                  write_stream_end};
