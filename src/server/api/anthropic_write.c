/* Writes the replies of /v1/messages. Each block of the parsed reply is one content block. */
#include "server/api/anthropic.h"

#include "server/api/dialect.h"
#include "server/api/response_writer.h"

#include <event2/http.h>
#include <string.h>

/* Clients send a thinking block back only if it has a signature. The server never checks it. */
#define SIGNATURE "\"signature\":\"glim\""

/* Writes the whole block, or else its empty form that opens it in a stream. */
static void write_block(buffer *out, const generation_request *gen, size_t index, bool is_whole)
{
    const reply_block *block = &gen->choices->parser.reply.blocks[index];
    span text = is_whole ? buffer_span(&block->text) : span_of("");
    switch (block->kind) {
    case BLOCK_REASONING:
        response_write_text_field(out, "{\"type\":\"thinking\",\"thinking\":", text);
        buffer_append_text(out, is_whole ? "," SIGNATURE "}" : ",\"signature\":\"\"}");
        break;
    case BLOCK_TEXT:
        response_write_text_field(out, "{\"type\":\"text\",\"text\":", text);
        buffer_append_byte(out, '}');
        break;
    case BLOCK_CALL:
        buffer_append_text(out, "{\"type\":\"tool_use\",\"id\":");
        generation_write_block_id(out, "toolu", gen, gen->choices, index);
        response_write_text_field(out, ",\"name\":", buffer_span(&block->name));
        /* The input must be an object even if the call was truncated, so it holds only the whole arguments.
         */
        buffer_append_text(out, ",\"input\":");
        buffer_append(out, block->text.data, is_whole ? block->n_whole_bytes : 1);
        buffer_append_text(out, "}}");
        break;
    }
}

static void write_usage(buffer *out, const generation_request *gen)
{
    usage used = generation_usage(gen);
    buffer_printf(out,
                  ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,"
                  "\"cache_read_input_tokens\":%zu,\"output_tokens\":%zu}",
                  used.prompt_tokens - used.cached_tokens, used.cached_tokens, used.completion_tokens);
}

static void write_stop(buffer *out, const choice *c)
{
    const choice_output *o = &c->unsent;
    if (o->stop_string.length > 0) {
        response_write_text_field(
            out, "\"stop_reason\":\"stop_sequence\",\"stop_sequence\":", buffer_span(&o->stop_string));
        return;
    }
    /* A tool_use block has no status, so only the stop reason can say that its input is incomplete. */
    bool is_whole = o->finish == GLIM_FINISH_STOP && !reply_has_truncated_call(&c->parser.reply);
    const char *reason = reply_calls_tools(&c->parser.reply) ? "tool_use" : "end_turn";
    buffer_printf(out, "\"stop_reason\":\"%s\",\"stop_sequence\":null", is_whole ? reason : "max_tokens");
}

/* Writes a message up to its first block. */
static void open_message(buffer *out, const generation_request *gen)
{
    buffer_printf(out, "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\"", gen->id);
    response_write_text_field(out, ",\"model\":", service_name(gen->service));
    write_usage(out, gen);
    buffer_append_text(out, ",\"content\":[");
}

static void write_reply(buffer *out, generation_request *gen)
{
    open_message(out, gen);
    for (size_t i = 0; i < gen->choices->parser.reply.n_blocks; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_block(out, gen, i, true);
    }
    buffer_append_text(out, "],");
    write_stop(out, gen->choices);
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

static void write_error(buffer *out, const api_error *why)
{
    /* Anthropic's errors have no `param`, so the message must name the field. */
    error cause = why->cause;
    if (why->param && !strstr(cause.message, why->param))
        error_prefix(&cause, "%s", why->param);
    buffer_printf(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\"", error_type(why->status));
    response_write_text_field(out, ",\"message\":", span_of(cause.message));
    buffer_append_text(out, "}}");
}

/* ---- Streams ---- */

static void write_change(buffer *out, const generation_request *gen, const reply_change *change)
{
    static const char *const deltas[] = {
        [BLOCK_REASONING] = ",\"delta\":{\"type\":\"thinking_delta\",\"thinking\":",
        [BLOCK_TEXT] = ",\"delta\":{\"type\":\"text_delta\",\"text\":",
        [BLOCK_CALL] = ",\"delta\":{\"type\":\"input_json_delta\",\"partial_json\":",
    };
    if (change->begins) {
        response_open_event(out, "content_block_start", "index", change->index);
        buffer_append_text(out, ",\"content_block\":");
        write_block(out, gen, change->index, false);
        response_close_event(out);
    }
    if (change->text.length > 0) {
        response_open_event(out, "content_block_delta", "index", change->index);
        response_write_text_field(out, deltas[change->block->kind], change->text);
        buffer_append_byte(out, '}');
        response_close_event(out);
    }
    if (change->ends && change->block->kind == BLOCK_REASONING) {
        response_open_event(out, "content_block_delta", "index", change->index);
        buffer_append_text(out, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
        response_close_event(out);
    }
    if (change->ends) {
        response_open_event(out, "content_block_stop", "index", change->index);
        response_close_event(out);
    }
}

static void write_update(buffer *out, generation_request *gen, choice *c)
{
    if (!c->has_begun) {
        response_open_event(out, "message_start", NULL, 0);
        buffer_append_text(out, ",\"message\":");
        open_message(out, gen);
        buffer_append_text(out, "],\"stop_reason\":null,\"stop_sequence\":null}");
        response_close_event(out);
    }
    for (reply_change change; reply_read(&c->parser.reply, &c->sent, &change);)
        write_change(out, gen, &change);
    if (c->unsent.finish != GLIM_UNFINISHED) {
        response_open_event(out, "message_delta", NULL, 0);
        buffer_append_text(out, ",\"delta\":{");
        write_stop(out, c);
        buffer_append_byte(out, '}');
        write_usage(out, gen);
        response_close_event(out);
    }
}

static void write_stream_end(buffer *out, generation_request *gen, const api_error *why)
{
    (void)gen;
    if (why) {
        buffer_append_text(out, "event: error\ndata: ");
        write_error(out, why);
        buffer_append_text(out, "\n\n");
    } else {
        response_open_event(out, "message_stop", NULL, 0);
        response_close_event(out);
    }
}

static void write_keep_alive(buffer *out, generation_request *gen)
{
    (void)gen;
    response_open_event(out, "ping", NULL, 0);
    response_close_event(out);
}

const dialect anthropic_messages = {anthropic_read_request, write_reply,      write_error,
                                    write_update,           write_stream_end, write_keep_alive};

static void write_count(buffer *out, generation_request *gen)
{
    buffer_printf(out, "{\"input_tokens\":%zu}", gen->prompts[0].count);
}

const dialect anthropic_count_tokens = {
    .read = anthropic_read_prompt, .write_reply = write_count, .write_error = write_error};
