/* The parts of a reply that OpenAI's completions and chat completions share. Replies are written straight
 * into a buffer, since a tree for every token would cost the HTTP thread more than all else it does. */
#include "server/openai.h"

#include "base/utf8.h"

#include <event2/http.h>
#include <inttypes.h>
#include <math.h>

/* JSON has no infinity. vLLM gives impossible tokens this. */
static const float lowest_logprob = -9999;

void openai_write_logprob(buffer *out, float logprob)
{
    if (isnan(logprob))
        buffer_append_text(out, "null");
    else
        buffer_printf(out, "%.8e", fmaxf(logprob, lowest_logprob));
}

void openai_name_token(buffer *name, const job *j, int32_t id)
{
    buffer_truncate(name, 0);
    if (j->names_tokens_by_id)
        buffer_printf(name, "token_id:%d", id);
    else
        utf8_append_repaired(name, tokenizer_bytes(j->tokenizer, id));
}

static void write_prompt_ids(buffer *out, const token_list *prompt)
{
    buffer_append_text(out, ",\"prompt_token_ids\":[");
    for (size_t i = 0; i < prompt->count; i++)
        buffer_printf(out, "%s%d", i ? "," : "", prompt->ids[i]);
    buffer_append_byte(out, ']');
}

static void write_output_ids(buffer *out, const scored_tokens *tokens)
{
    buffer_append_text(out, ",\"token_ids\":[");
    for (size_t i = 0; i < tokens->count; i++)
        buffer_printf(out, "%s%d", i ? "," : "", tokens->items[i].id);
    buffer_append_byte(out, ']');
}

static void write_usage(buffer *out, usage used)
{
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu}",
                  used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens);
}

static const char *finish_reason(glim_finish finish)
{
    switch (finish) {
    case GLIM_UNFINISHED:
        return "null";
    case GLIM_FINISH_STOP:
        return "\"stop\"";
    case GLIM_FINISH_LENGTH:
        return "\"length\"";
    default:
        return "\"abort\"";
    }
}

static void write_choice(buffer *out, const openai_format *format, const job *j, choice *c)
{
    buffer_printf(out, "{\"index\":%zu", c->index);
    format->write_choice(out, j, c);
    buffer_append_text(out, ",\"finish_reason\":");
    buffer_append_text(out, finish_reason(c->unsent.finish));
    if (j->returns_token_ids && !format->has_one_prompt && !c->has_begun)
        write_prompt_ids(out, c->prompt);
    if (j->returns_token_ids)
        write_output_ids(out, &c->unsent.tokens);
    buffer_append_byte(out, '}');
}

/* Writes a reply or a chunk, up to the end of its choices. */
static void open_object(buffer *out, const openai_format *format, const job *j, choice *choices, size_t count)
{
    buffer_printf(out,
                  "{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":", format->id_prefix,
                  j->id, j->is_streamed ? format->chunk_object : format->reply_object, j->created);
    json_write_string(out, span_of(j->service->names[0]));
    if (j->returns_token_ids && format->has_one_prompt && count > 0 && !choices->has_begun)
        write_prompt_ids(out, choices->prompt);
    buffer_append_text(out, ",\"choices\":[");
    for (size_t i = 0; i < count; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_choice(out, format, j, &choices[i]);
    }
    buffer_append_byte(out, ']');
}

void openai_write_reply(buffer *out, const openai_format *format, job *j)
{
    open_object(out, format, j, j->choices, j->n_choices);
    write_usage(out, job_usage(j));
    buffer_append_byte(out, '}');
}

void openai_write_update(buffer *out, const openai_format *format, const job *j, choice *c)
{
    buffer_append_text(out, "data: ");
    open_object(out, format, j, c, 1);
    if (j->ends_with_usage && j->has_running_usage)
        write_usage(out, (usage){c->prompt->count, c->n_generated});
    buffer_append_text(out, "}\n\n");
}

void openai_write_stream_end(buffer *out, const openai_format *format, const job *j, const refusal *why)
{
    if (why) {
        buffer_append_text(out, "data: ");
        openai_write_error(out, why);
        buffer_append_text(out, "\n\n");
    } else if (j->ends_with_usage) {
        buffer_append_text(out, "data: ");
        open_object(out, format, j, NULL, 0);
        write_usage(out, job_usage(j));
        buffer_append_text(out, "}\n\n");
    }
    buffer_append_text(out, "data: [DONE]\n\n");
}

static const char *error_type(int status)
{
    switch (status) {
    case HTTP_NOTFOUND:
        return "NotFoundError";
    case HTTP_INTERNAL:
        return "InternalServerError";
    case HTTP_SERVUNAVAIL:
        return "ServiceUnavailableError";
    default:
        return "BadRequestError";
    }
}

void openai_write_error(buffer *out, const refusal *why)
{
    buffer_append_text(out, "{\"error\":{\"message\":");
    json_write_string(out, span_of(why->cause.message));
    buffer_printf(out, ",\"type\":\"%s\",\"param\":", error_type(why->status));
    if (why->param)
        json_write_string(out, span_of(why->param));
    else
        buffer_append_text(out, "null");
    buffer_printf(out, ",\"code\":%d}}", why->status);
}

void openai_write_models(buffer *out, const service *s, int64_t created)
{
    buffer_append_text(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < s->n_names; i++) {
        buffer_printf(out, "%s{\"id\":", i ? "," : "");
        json_write_string(out, span_of(s->names[i]));
        buffer_printf(
            out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"glim\",\"root\":", created);
        json_write_string(out, span_of(s->root));
        buffer_printf(out, ",\"max_model_len\":%d}", glim_describe(s->engine)->max_model_len);
    }
    buffer_append_text(out, "]}");
}
