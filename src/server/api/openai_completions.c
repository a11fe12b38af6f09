/* The dialect of /v1/completions. */
#include "base/common.h"
#include "base/utf8.h"
#include "server/api/dialect.h"
#include "server/api/generation_fields.h"
#include "server/api/openai.h"
#include "server/api/truncation.h"
#include "text/detokenizer.h"

enum { DEFAULT_MAX_TOKENS = 16 };

static const unsupported_field unsupported[] = {{"suffix", "\"\""}, {"prompt_embeds", NULL}};

/* ---- Reading ---- */

static bool read_prompt(generation_request *gen, fields f, const json_object *prompt)
{
    error *err = set_error_param(f, "prompt");
    token_list *ids = generation_add_prompt(gen);
    if (json_object_is_type(prompt, json_type_array))
        return field_read_token_ids(f, "prompt", prompt, gen, ids) && truncate_prompt(gen, f, ids, 0);
    if (!json_object_is_type(prompt, json_type_string))
        return fail(err, "a prompt must be a string or an array of token ids, not %s", json_describe(prompt));
    if (!gen->tokenizer)
        return fail(err, "prompt must be token ids, since the server runs with --skip-tokenizer-init");
    size_t n_added = 0;
    return field_encode_prompt(gen, f, json_span(prompt), ids, &n_added) &&
           truncate_prompt(gen, f, ids, n_added);
}

static bool is_batch(const json_object *prompt)
{
    if (!json_object_is_type(prompt, json_type_array))
        return false;
    const json_object *first = json_object_array_get_idx(prompt, 0);
    return json_object_is_type(first, json_type_string) || json_object_is_type(first, json_type_array);
}

static bool read_prompts(generation_request *gen, fields f)
{
    error *err = set_error_param(f, "prompt");
    if (!json_require(f.body, "prompt", err))
        return false;
    const json_object *prompt = json_field(f.body, "prompt");
    if (!is_batch(prompt))
        return read_prompt(gen, f, prompt);
    size_t count = json_object_array_length(prompt);
    if (count > REQUEST_MAX_CHOICES)
        return fail(err, "prompt lists %zu prompts, above the limit of %d", count, REQUEST_MAX_CHOICES);
    for (size_t i = 0; i < count; i++)
        if (!read_prompt(gen, f, json_object_array_get_idx(prompt, i)))
            return error_prefix(err, "prompt[%zu]", i);
    return true;
}

static bool read_request(generation_request *gen, json_object *body, api_error *why)
{
    fields f = {body, why};
    gen->request.max_tokens = DEFAULT_MAX_TOKENS;
    if (!openai_read_common(gen, f) || !fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) ||
        !generation_read_max_tokens(gen, f, "max_tokens", 0) ||
        !field_read_bool(f, "echo", &gen->echoes_prompt) ||
        !field_read_int(f, "logprobs", 0, gen->service->options.max_logprobs, &gen->request.logprobs))
        return false;
    if (gen->echoes_prompt)
        gen->request.prompt_logprobs = MAX(gen->prompt_logprobs, gen->request.logprobs);
    else if (gen->request.max_tokens == 0)
        return fail(set_error_param(f, "max_tokens"), "max_tokens must be at least 1, unless echo is true");
    return openai_read_logprob_token_ids(gen, f) && read_prompts(gen, f);
}

/* ---- Log-probabilities ---- */

/* The API gives four parallel arrays, which are built side by side. */
typedef struct {
    buffer tokens, token_logprobs, top_logprobs, text_offset;
    buffer names[GLIM_MAX_LOGPROBS + 1]; /* of the keys in one position's map */
} logprob_columns;

static bool is_repeated(const buffer *names, int32_t last)
{
    for (int32_t i = 0; i < last; i++)
        if (span_equal(buffer_span(&names[i]), buffer_span(&names[last])))
            return true;
    return false;
}

/* Writes the map of the alternatives and the sampled token. Tokens that are parts of characters can have the
 * same text. The map keeps the first of those, which is the likeliest. */
static void write_alternatives(logprob_columns *columns, const generation_request *gen,
                               const glim_token *token)
{
    buffer *out = &columns->top_logprobs;
    int32_t n_top = MIN(token->n_top, gen->request.logprobs);
    for (int32_t i = 0; i <= n_top; i++) {
        bool is_top = i < n_top;
        openai_name_token(&columns->names[i], gen, is_top ? token->top_ids[i] : token->id);
        if (is_repeated(columns->names, i))
            continue;
        buffer_append_byte(out, i ? ',' : '{');
        json_write_string(out, buffer_span(&columns->names[i]));
        buffer_append_byte(out, ':');
        openai_write_logprob(out, is_top ? token->top_logprobs[i] : token->logprob);
    }
    buffer_append_byte(out, '}');
}

/* `score` is null for the prompt's first token, which nothing predicts. */
static void add_position(logprob_columns *columns, const generation_request *gen, choice *c, int32_t id,
                         const glim_token *score)
{
    if (columns->tokens.length > 0) {
        buffer_append_byte(&columns->tokens, ',');
        buffer_append_byte(&columns->token_logprobs, ',');
        buffer_append_byte(&columns->top_logprobs, ',');
        buffer_append_byte(&columns->text_offset, ',');
    }
    openai_name_token(&columns->names[0], gen, id);
    span name = buffer_span(&columns->names[0]);
    json_write_string(&columns->tokens, name);
    buffer_printf(&columns->text_offset, "%zu", c->text_offset);
    c->text_offset += utf8_count(name);
    if (score) {
        openai_write_logprob(&columns->token_logprobs, score->logprob);
        write_alternatives(columns, gen, score);
    } else {
        buffer_append_text(&columns->token_logprobs, "null");
        buffer_append_text(&columns->top_logprobs, "null");
    }
}

static void add_positions(logprob_columns *columns, const generation_request *gen, choice *c,
                          const scored_tokens *tokens)
{
    for (size_t i = 0; i < tokens->count; i++)
        add_position(columns, gen, c, tokens->items[i].id, &tokens->items[i]);
}

static void move_column(buffer *out, const char *opening, buffer *column)
{
    buffer_append_text(out, opening);
    buffer_append(out, column->data, column->length);
    buffer_append_byte(out, ']');
    buffer_free(column);
}

static void write_logprobs(buffer *out, const generation_request *gen, choice *c)
{
    logprob_columns columns = {0};
    if (gen->echoes_prompt && !c->has_begun)
        add_position(&columns, gen, c, c->prompt->ids[0], NULL);
    if (gen->echoes_prompt)
        add_positions(&columns, gen, c, &c->unsent.prompt_scores);
    add_positions(&columns, gen, c, &c->unsent.tokens);
    move_column(out, "{\"tokens\":[", &columns.tokens);
    move_column(out, ",\"token_logprobs\":[", &columns.token_logprobs);
    move_column(out, ",\"top_logprobs\":[", &columns.top_logprobs);
    move_column(out, ",\"text_offset\":[", &columns.text_offset);
    buffer_append_byte(out, '}');
    for (size_t i = 0; i < COUNT_OF(columns.names); i++)
        buffer_free(&columns.names[i]);
}

/* ---- Writing ---- */

static void write_text_after_prompt(buffer *out, const generation_request *gen, const choice *c)
{
    buffer text = {0};
    detokenize(gen->tokenizer, c->prompt, &text);
    buffer_append(&text, c->unsent.text.data, c->unsent.text.length);
    json_write_string(out, buffer_span(&text));
    buffer_free(&text);
}

static void write_choice(buffer *out, const generation_request *gen, choice *c)
{
    buffer_append_text(out, ",\"text\":");
    if (gen->echoes_prompt && !c->has_begun && gen->tokenizer)
        write_text_after_prompt(out, gen, c);
    else
        json_write_string(out, buffer_span(&c->unsent.text));
    buffer_append_text(out, ",\"logprobs\":");
    if (gen->request.logprobs == GLIM_NO_LOGPROBS)
        buffer_append_text(out, "null");
    else
        write_logprobs(out, gen, c);
}

static const openai_format format = {"cmpl", "text_completion", "text_completion", write_choice, false};

static void write_reply(buffer *out, generation_request *gen)
{
    openai_write_reply(out, &format, gen);
}

static void write_update(buffer *out, generation_request *gen, choice *c)
{
    openai_write_update(out, &format, gen, c);
}

static void write_stream_end(buffer *out, generation_request *gen, const api_error *why)
{
    openai_write_stream_end(out, &format, gen, why);
}

const dialect openai_completions = {read_request, write_reply,      openai_write_error,
                                    write_update, write_stream_end, openai_write_keep_alive};
