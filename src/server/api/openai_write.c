/* The parts of a reply that OpenAI's completions and chat completions share. */
#include "server/api/openai.h"

#include "base/common.h"
#include "base/utf8.h"
#include "base/work_monitor.h"
#include "server/api/response_writer.h"
#include "text/detokenizer.h"

#include <event2/http.h>
#include <inttypes.h>
#include <math.h>

/* JSON has no infinity. vLLM reports this log-probability for an impossible token. */
static const float lowest_logprob = -9999;

void openai_write_logprob(buffer *out, float logprob)
{
    if (isnan(logprob))
        buffer_append_text(out, "null");
    else
        buffer_printf(out, "%.8e", fmaxf(logprob, lowest_logprob));
}

void openai_name_token(buffer *name, const generation_request *gen, int32_t id)
{
    buffer_truncate(name, 0);
    if (gen->names_tokens_by_id)
        buffer_printf(name, "token_id:%d", id);
    else
        utf8_append_repaired(name, tokenizer_bytes(gen->tokenizer, id));
}

/* `rank` is 0 for a token that is not among the best. */
static void write_prompt_score(buffer *out, const generation_request *gen, int32_t id, float logprob,
                               int32_t rank)
{
    buffer_printf(out, "\"%d\":{\"logprob\":", id);
    openai_write_logprob(out, logprob);
    if (rank > 0)
        buffer_printf(out, ",\"rank\":%d", rank);
    else
        buffer_append_text(out, ",\"rank\":null");
    if (gen->tokenizer)
        response_write_text_field(out, ",\"decoded_token\":", tokenizer_bytes(gen->tokenizer, id));
    buffer_append_byte(out, '}');
}

/* The prompt's own token comes first, and then the best of the others. */
static void write_prompt_position(buffer *out, const generation_request *gen, const glim_token *token)
{
    int32_t rank = 0;
    for (int32_t i = 0; i < token->n_top; i++)
        if (token->top_ids[i] == token->id)
            rank = i + 1;
    buffer_append_text(out, ",{");
    write_prompt_score(out, gen, token->id, token->logprob, rank);
    for (int32_t i = 0; i < MIN(token->n_top, gen->prompt_logprobs); i++) {
        if (i + 1 == rank)
            continue;
        buffer_append_byte(out, ',');
        write_prompt_score(out, gen, token->top_ids[i], token->top_logprobs[i], i + 1);
    }
    buffer_append_byte(out, '}');
}

/* Writes the fields about the prompt that the request asked for. They go with a choice's first chunk. */
static void write_prompt_fields(buffer *out, const generation_request *gen, const choice *c)
{
    if (c->has_begun)
        return;
    if (gen->returns_token_ids)
        response_write_ids_field(out, ",\"prompt_token_ids\":", c->prompt);
    if (gen->returns_prompt_text) {
        buffer text = {0};
        detokenize(gen->tokenizer, c->prompt, &text);
        response_write_text_field(out, ",\"prompt_text\":", buffer_span(&text));
        buffer_free(&text);
    }
    if (gen->prompt_logprobs == GLIM_NO_LOGPROBS)
        return;
    buffer_append_text(out, ",\"prompt_logprobs\":[null");
    for (size_t i = 0; i < c->unsent.prompt_scores.count && work_may_continue(); i++)
        write_prompt_position(out, gen, &c->unsent.prompt_scores.items[i]);
    buffer_append_byte(out, ']');
}

static void write_output_ids(buffer *out, const scored_tokens *tokens)
{
    buffer_append_text(out, ",\"token_ids\":[");
    for (size_t i = 0; i < tokens->count; i++)
        buffer_printf(out, "%s%d", i ? "," : "", tokens->items[i].id);
    buffer_append_byte(out, ']');
}

static void write_usage(buffer *out, const generation_request *gen, usage used)
{
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu",
                  used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens);
    if (gen->service->options.enable_prompt_tokens_details)
        buffer_printf(out, ",\"prompt_tokens_details\":{\"cached_tokens\":%zu}", used.cached_tokens);
    if (gen->parsing.format.has_thinking)
        buffer_printf(out, ",\"completion_tokens_details\":{\"reasoning_tokens\":%zu}",
                      used.reasoning_tokens);
    buffer_append_byte(out, '}');
}

static const char *finish_reason(const choice *c)
{
    switch (c->unsent.finish) {
    case GLIM_UNFINISHED:
        return "null";
    case GLIM_FINISH_STOP:
        return reply_calls_tools(&c->parser.reply) ? "\"tool_calls\"" : "\"stop\"";
    case GLIM_FINISH_LENGTH:
        return "\"length\"";
    case GLIM_FINISH_REPETITION:
        return "\"repetition\"";
    default:
        return "\"abort\"";
    }
}

static void write_choice(buffer *out, const openai_format *format, const generation_request *gen, choice *c)
{
    buffer_printf(out, "{\"index\":%zu", c->index);
    format->write_choice(out, gen, c);
    buffer_append_text(out, ",\"finish_reason\":");
    buffer_append_text(out, finish_reason(c));
    if (!format->has_one_prompt)
        write_prompt_fields(out, gen, c);
    if (gen->returns_token_ids)
        write_output_ids(out, &c->unsent.tokens);
    buffer_append_byte(out, '}');
}

static span object_head(const openai_format *format, generation_request *gen)
{
    buffer *head = &gen->object_head;
    if (head->length == 0) {
        buffer id = {0};
        buffer_printf(&id, "%s-%s", format->id_prefix, gen->request_id);
        response_write_text_field(head, "{\"id\":", buffer_span(&id));
        buffer_free(&id);
        buffer_printf(head, ",\"object\":\"%s\",\"created\":%" PRId64 ",\"system_fingerprint\":\"%s\"",
                      gen->is_streamed ? format->chunk_object : format->reply_object, gen->created,
                      gen->service->fingerprint);
        response_write_text_field(head, ",\"model\":", service_name(gen->service));
    }
    return buffer_span(head);
}

/* Writes a reply or a chunk, up to the end of its choices. */
static void open_object(buffer *out, const openai_format *format, generation_request *gen, choice *choices,
                        size_t count)
{
    span head = object_head(format, gen);
    buffer_append(out, head.data, head.length);
    if (format->has_one_prompt && count > 0)
        write_prompt_fields(out, gen, choices);
    buffer_append_text(out, ",\"choices\":[");
    for (size_t i = 0; i < count && work_may_continue(); i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        write_choice(out, format, gen, &choices[i]);
    }
    buffer_append_byte(out, ']');
}

void openai_write_reply(buffer *out, const openai_format *format, generation_request *gen)
{
    open_object(out, format, gen, gen->choices, gen->n_choices);
    write_usage(out, gen, generation_usage(gen));
    buffer_append_byte(out, '}');
}

void openai_write_update(buffer *out, const openai_format *format, generation_request *gen, choice *c)
{
    buffer_append_text(out, "data: ");
    open_object(out, format, gen, c, 1);
    if (gen->ends_with_usage && gen->has_running_usage)
        write_usage(out, gen, choice_usage(c));
    buffer_append_text(out, "}\n\n");
}

void openai_write_stream_end(buffer *out, const openai_format *format, generation_request *gen,
                             const api_error *why)
{
    if (why) {
        buffer_append_text(out, "data: ");
        openai_write_error(out, why);
        buffer_append_text(out, "\n\n");
    } else if (gen->ends_with_usage) {
        buffer_append_text(out, "data: ");
        open_object(out, format, gen, NULL, 0);
        write_usage(out, gen, generation_usage(gen));
        buffer_append_text(out, "}\n\n");
    }
    buffer_append_text(out, "data: [DONE]\n\n");
}

static const char *error_type(int status)
{
    switch (status) {
    case STATUS_UNAUTHORIZED:
        return "AuthenticationError";
    case STATUS_FORBIDDEN:
        return "PermissionDeniedError";
    case HTTP_NOTFOUND:
        return "NotFoundError";
    case STATUS_TOO_MANY:
        return "RateLimitError";
    case HTTP_INTERNAL:
        return "InternalServerError";
    case HTTP_SERVUNAVAIL:
        return "ServiceUnavailableError";
    default:
        return "BadRequestError";
    }
}

void openai_write_error(buffer *out, const api_error *why)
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

void openai_write_keep_alive(buffer *out, generation_request *gen)
{
    (void)gen;
    buffer_append_text(out, ": keep-alive\n\n");
}

void openai_write_model(buffer *out, const service *s, span name)
{
    response_write_text_field(out, "{\"id\":", name);
    buffer_printf(out, ",\"object\":\"model\",\"created\":%" PRId64 ",\"owned_by\":\"glim\"", s->started);
    response_write_text_field(out, ",\"root\":", span_of(s->options.model_id));
    const glim_model *model = glim_describe(s->engine);
    if (model->selection_limit > 0)
        buffer_printf(out, ",\"selection_limit\":%d", model->selection_limit);
    buffer_printf(out, ",\"max_model_len\":%d}", model->max_model_len);
}

void openai_write_models(buffer *out, const service *s)
{
    buffer_append_text(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < s->options.names.count; i++) {
        if (i > 0)
            buffer_append_byte(out, ',');
        openai_write_model(out, s, span_of(s->options.names.words[i]));
    }
    buffer_append_text(out, "]}");
}
