/* The replies of /v1/messages, in which each block of the parser's is one content block. */
#include "server/anthropic.h"

#include "server/dialect.h"
#include "server/wire.h"

#include <event2/http.h>
#include <string.h>

/* Clients need one to replay a thinking block, and the server checks none. */
#define SIGNATURE "\"signature\":\"glim\""

/* As it begins in a stream, or whole. */
static void write_block(buffer *out, const job *j, size_t index, bool is_whole)
{
    const reply_block *block = &j->choices->parser.reply.blocks[index];
    span text = is_whole ? buffer_span(&block->text) : span_of("");
    switch (block->kind) {
    case BLOCK_REASONING:
        write_text_field(out, "{\"type\":\"thinking\",\"thinking\":", text);
        buffer_append_text(out, is_whole ? "," SIGNATURE "}" : ",\"signature\":\"\"}");
        break;
    case BLOCK_TEXT:
        write_text_field(out, "{\"type\":\"text\",\"text\":", text);
        buffer_append_byte(out, '}');
        break;
    case BLOCK_CALL:
        buffer_append_text(out, "{\"type\":\"tool_use\",\"id\":");
        job_write_block_id(out, "toolu", j, j->choices, index);
        write_text_field(out, ",\"name\":", buffer_span(&block->name));
        /* It must be an object even if the call was cut, so only whole arguments are in it. */
        buffer_append_text(out, ",\"input\":");
        buffer_append(out, block->text.data, is_whole ? block->n_whole_bytes : 1);
        buffer_append_text(out, "}}");
        break;
    }
}

static void write_usage(buffer *out, const job *j)
{
    usage used = job_usage(j);
    buffer_printf(out,
                  ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%zu,\"output_tokens\":%zu}",
                  used.prompt_tokens - used.cached_tokens, used.cached_tokens, used.completion_tokens);
}

static void write_stop(buffer *out, const choice *c)
{
    const output *o = &c->unsent;
    if (o->stop_string.length > 0) {
        write_text_field(
            out, "\"stop_reason\":\"stop_sequence\",\"stop_sequence\":", buffer_span(&o->stop_string));
        return;
    }
    const char *reason = reply_calls_tools(&c->parser.reply) ? "tool_use" : "end_turn";
    buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":null",
                  o->finish == GLIM_FINISH_STOP ? reason : "max_tokens");
}

/* Writes a message up to its first block. */
static void open_message(buffer *out, const job *j)
{
    buffer_printf(out, "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\"", j->id);
    write_text_field(out, ",\"model\":", service_name(j->service));
    write_usage(out, j);
    buffer_append_text(out, ",\"content\":[");
}

static void write_reply(buffer *out, job *j)
{
    open_message(out, j);
    for (size_t i = 0; i < j->choices->parser.reply.n_blocks; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_block(out, j, i, true);
    }
    buffer_append_text(out, "],");
    write_stop(out, j->choices);
    buffer_append_byte(out, '}');
}

static const char *error_type(int status)
{
    switch (status) {
    case STATUS_UNAUTHORIZED:
        return "authentication_error";
    case STATUS_FORBIDDEN:
        return "permission_error";
    case STATUS_TOO_MANY:
        return "rate_limit_error";
    case HTTP_NOTFOUND:
        return "not_found_error";
    default:
        return status < HTTP_INTERNAL ? "invalid_request_error" : "api_error";
    }
}

static void write_error(buffer *out, const refusal *why)
{
    /* There is no place for the field's name but the message. */
    error cause = why->cause;
    if (why->param && !strstr(cause.message, why->param))
        error_prefix(&cause, "%s", why->param);
    buffer_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\"", error_type(why->status));
    write_text_field(out, ",\"message\":", span_of(cause.message));
    buffer_append_text(out, "}}");
}

/* ---- Streams ---- */

static void write_change(buffer *out, const job *j, const reply_change *change)
{
    static const char *const deltas[] = {
        [BLOCK_REASONING] = ",\"delta\":{\"type\":\"thinking_delta\",\"thinking\":",
        [BLOCK_TEXT] = ",\"delta\":{\"type\":\"text_delta\",\"text\":",
        [BLOCK_CALL] = ",\"delta\":{\"type\":\"input_json_delta\",\"partial_json\":",
    };
    if (change->begins) {
        open_event(out, "content_block_start", "index", change->index);
        buffer_append_text(out, ",\"content_block\":");
        write_block(out, j, change->index, false);
        close_event(out);
    }
    if (change->text.length > 0) {
        open_event(out, "content_block_delta", "index", change->index);
        write_text_field(out, deltas[change->block->kind], change->text);
        buffer_append_byte(out, '}');
        close_event(out);
    }
    if (change->ends && change->block->kind == BLOCK_REASONING) {
        open_event(out, "content_block_delta", "index", change->index);
        buffer_append_text(out, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
        close_event(out);
    }
    if (change->ends) {
        open_event(out, "content_block_stop", "index", change->index);
        close_event(out);
    }
}

static void write_update(buffer *out, job *j, choice *c)
{
    if (!c->has_begun) {
        open_event(out, "message_start", NULL, 0);
        buffer_append_text(out, ",\"message\":");
        open_message(out, j);
        buffer_append_text(out, "],\"stop_reason\":null,\"stop_sequence\":null}");
        close_event(out);
    }
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);)
        write_change(out, j, &change);
    if (c->unsent.finish != GLIM_UNFINISHED) {
        open_event(out, "message_delta", NULL, 0);
        buffer_append_text(out, ",\"delta\":{");
        write_stop(out, c);
        buffer_append_byte(out, '}');
        write_usage(out, j);
        close_event(out);
    }
}

static void write_stream_end(buffer *out, job *j, const refusal *why)
{
    (void)j;
    if (why) {
        buffer_append_text(out, "event: error\ndata: ");
        write_error(out, why);
        buffer_append_text(out, "\n\n");
    } else {
        open_event(out, "message_stop", NULL, 0);
        close_event(out);
    }
}

const dialect anthropic_messages = {anthropic_read_request, write_reply, write_error, write_update,
                                    write_stream_end};

static void write_count(buffer *out, job *j)
{
    buffer_printf(out, "{\"input_tokens\":%zu}", j->prompts[0].count);
}

const dialect anthropic_count_tokens = {
    .read = anthropic_read_prompt, .write_reply = write_count, .write_error = write_error};
