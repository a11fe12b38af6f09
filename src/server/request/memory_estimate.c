#include "server/request/memory_estimate.h"

#include "base/common.h"
#include "engine/scheduler/prompt_lookup.h"

#include <string.h>

enum {
    /* The fixed-size structs of one sequence, in the engine and in the server, and its part of the reply. */
    SEQUENCE_BYTES = 8 << 10,
    CHOICE_JSON_BYTES = 256,
    /* The engine copies the prompt for each sequence, and adds a block hash for each page. */
    PROMPT_TOKEN_BYTES = 5,
    /* The engine copies each stop string, and builds a table for searching it. */
    BYTES_PER_STOP_BYTE = 6,
    /* A token's id as JSON, with its separator. */
    ID_JSON_BYTES = 8,
    /* One token with its log-probability, its text, and its rank or its bytes, as JSON. */
    LOGPROB_JSON_BYTES = 160,
    /* Text is kept by the engine and the output parser, and /v1/responses repeats it in several events. */
    TEXT_COPIES = 8,
    TOKEN_TEXT_BYTES = 4, /* of a typical token */
};

static size_t logprobs_json_bytes(int32_t n_alternatives)
{
    return n_alternatives == GLIM_NO_LOGPROBS ? 0 : ((size_t)n_alternatives + 1) * LOGPROB_JSON_BYTES;
}

/* The most that these tokens' texts take as JSON strings. A token may be hundreds of bytes long. */
static size_t text_json_bytes(const tokenizer *vocabulary, const token_list *tokens)
{
    size_t total = 0;
    for (size_t i = 0; vocabulary && i < tokens->count; i++) {
        span text = tokenizer_bytes(vocabulary, tokens->ids[i]);
        total += strlen("\"\",");
        for (size_t at = 0; at < text.length; at++) {
            unsigned char byte = (unsigned char)text.data[at];
            /* A control character is escaped as \u0000, and a stray byte of UTF-8 becomes U+FFFD. */
            total += byte < ' ' ? 6 : byte >= 0x80 || byte == '"' || byte == '\\' ? 3 : 1;
        }
    }
    return total;
}

/* So many bytes of prompt lookup's index, if there is one. */
static size_t lookup_bytes(const generation_request *gen, size_t n_bytes)
{
    return glim_describe(gen->service->engine)->has_prompt_lookup ? n_bytes : 0;
}

/* What each choice needs whatever its prompt is. */
static size_t sequence_bytes(const generation_request *gen)
{
    const glim_request *request = &gen->request;
    size_t total = SEQUENCE_BYTES + lookup_bytes(gen, LOOKUP_FIXED_BYTES) +
                   2 * (request->n_logit_bias + gen->stop_token_ids.count) * sizeof(glim_logit_bias) +
                   request->n_pictures * 2 * sizeof(glim_placed_picture);
    for (size_t i = 0; i < request->n_stop; i++)
        total += BYTES_PER_STOP_BYTE * request->stop[i].length;
    total += (size_t)request->repetition_detection.max_pattern_size * sizeof(int32_t);
    /* A matcher and its masks have a bit for each token of the vocabulary, at each position that is verified.
     */
    if (gen->constraint.kind != CONSTRAINT_NONE || request->n_allowed_token_ids > 0) {
        const glim_model *model = glim_describe(gen->service->engine);
        total += SEQUENCE_BYTES + (size_t)(model->num_speculative_tokens + 4) * (size_t)model->vocab_size / 8;
    }
    return total;
}

/* What each choice with this prompt needs for it. */
static size_t prompt_bytes(const generation_request *gen, const token_list *prompt)
{
    size_t per_token = PROMPT_TOKEN_BYTES + (gen->returns_token_ids ? ID_JSON_BYTES : 0);
    /* The scores are held first by the engine and then by the server, and are built up in columns. */
    if (gen->request.prompt_logprobs != GLIM_NO_LOGPROBS)
        per_token += 2 * sizeof(glim_token) + logprobs_json_bytes(gen->request.prompt_logprobs);
    return prompt->count * per_token +
           (gen->echoes_prompt || gen->returns_prompt_text ? 2 * text_json_bytes(gen->tokenizer, prompt) : 0);
}

size_t estimate_request_bytes(const generation_request *gen)
{
    /* The settings are saved, and then copied into the reply. */
    size_t total = gen->n_choices * sequence_bytes(gen) + 2 * gen->settings.length +
                   gen->n_tickets * sizeof *gen->tickets;
    for (const token_list *prompt = gen->prompts; prompt < gen->prompts + gen->n_prompts; prompt++) {
        total += prompt->count * sizeof *prompt->ids;
        /* A request without choices, such as /tokenize, replies with the prompt's ids or its text. */
        if (gen->n_choices == 0)
            total += prompt->count * ID_JSON_BYTES + 2 * text_json_bytes(gen->tokenizer, prompt);
        else
            total += (size_t)gen->n_samples * prompt_bytes(gen, prompt) +
                     prompt->count * lookup_bytes(gen, LOOKUP_PROMPT_TOKEN_BYTES);
    }
    return total;
}

output_bytes estimate_output_bytes(const generation_request *gen, const glim_event *event)
{
    size_t per_token = sizeof(glim_token) + ID_JSON_BYTES + logprobs_json_bytes(gen->request.logprobs);
    return (output_bytes){
        .until_sent = event->n_tokens * per_token,
        .until_end = event->n_tokens * (PROMPT_TOKEN_BYTES + lookup_bytes(gen, LOOKUP_OUTPUT_TOKEN_BYTES)) +
                     TEXT_COPIES * event->text.length,
    };
}

size_t estimate_unsent_json_bytes(const generation_request *gen)
{
    size_t total = 0;
    for (size_t i = 0; gen->n_choices == 0 && i < gen->n_prompts; i++)
        total += gen->prompts[i].count * ID_JSON_BYTES;
    for (const choice *c = gen->choices; c < gen->choices + gen->n_choices; c++) {
        const choice_output *unsent = &c->unsent;
        if (choice_output_is_empty(unsent))
            continue;
        total += CHOICE_JSON_BYTES + unsent->text.length +
                 unsent->tokens.count * (ID_JSON_BYTES + logprobs_json_bytes(gen->request.logprobs)) +
                 unsent->prompt_scores.count * logprobs_json_bytes(gen->request.prompt_logprobs);
        if (!c->has_begun && (gen->echoes_prompt || gen->returns_token_ids || gen->returns_prompt_text))
            total += c->prompt->count * ID_JSON_BYTES;
        /* The last events of /v1/responses repeat the request's settings and the whole output. */
        if (unsent->finish != GLIM_UNFINISHED && gen->settings.length > 0)
            total += gen->settings.length + c->n_generated * TOKEN_TEXT_BYTES * TEXT_COPIES;
    }
    return total;
}
