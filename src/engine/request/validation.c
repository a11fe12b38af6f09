#include "engine/request/validation.h"

#include "base/error.h"
#include "base/utf8.h"
#include "model/vision/image.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

/* Stop conditions are checked for every token, on the thread that all requests share. */
enum { MAX_STOP_STRINGS = 64, MAX_STOP_BYTES = 1024 };

/* A request may have thousands of samples, and each hashes the salt. */
enum { MAX_SALT_BYTES = 1024 };

static const float MAX_PENALTY = 2, MAX_BIAS = 100;
/* Scaling a logit by more than this, or by less than its inverse, could overflow. */
static const float MAX_REPETITION_PENALTY = 1e6F;

PRINTF_LIKE(3, 4) static bool refuse(glim_error *err, const char *field, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    err->field = field;
    return false;
}

static bool validate_range(const char *field, double value, double low, double high, glim_error *err)
{
    return (value >= low && value <= high) ||
           refuse(err, field, "%s must be from %.10g to %.10g, not %g", field, low, high, value);
}

static bool validate_ids(const char *field, const int32_t *ids, size_t count, const glim_model *model,
                         glim_error *err)
{
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= model->vocab_size)
            return refuse(err, field, "token id %d in %s is outside the vocabulary, which runs from 0 to %d",
                          ids[i], field, model->vocab_size - 1);
    return true;
}

static bool validate_length(const glim_request *asked, int32_t max_model_len, glim_error *err)
{
    if (asked->n_prompt == 0)
        return refuse(err, "prompt", "the prompt is empty");
    if (asked->max_tokens < GLIM_REST_OF_CONTEXT)
        return refuse(err, "max_tokens", "max_tokens must be at least 0, not %d", asked->max_tokens);
    bool takes_rest = asked->max_tokens == GLIM_REST_OF_CONTEXT;
    size_t n_output = takes_rest ? 1 : (size_t)asked->max_tokens;
    if (asked->n_prompt > (size_t)max_model_len || n_output > (size_t)max_model_len - asked->n_prompt)
        return refuse(err, asked->n_prompt < (size_t)max_model_len ? "max_tokens" : "prompt",
                      "This model's maximum context length is %d tokens. However, the request needs %zu: "
                      "%zu for the prompt and %zu for the output.",
                      max_model_len, asked->n_prompt + n_output, asked->n_prompt, n_output);
    int32_t max_tokens = takes_rest ? max_model_len - (int32_t)asked->n_prompt : asked->max_tokens;
    return validate_range("min_tokens", asked->min_tokens, 0, max_tokens, err);
}

static bool validate_sampling(const glim_sampling *sampling, glim_error *err)
{
    if (!isfinite(sampling->temperature) || sampling->temperature < 0)
        return refuse(err, "temperature", "temperature must be a finite number of at least 0, not %g",
                      sampling->temperature);
    if (!(sampling->top_p > 0 && sampling->top_p <= 1))
        return refuse(err, "top_p", "top_p must be above 0 and at most 1, not %g", sampling->top_p);
    if (sampling->top_k < -1)
        return refuse(err, "top_k", "top_k must be positive, or 0 or -1 for all tokens, not %d",
                      sampling->top_k);
    return true;
}

static bool validate_penalties(const glim_request *asked, glim_error *err)
{
    if (!(asked->repetition_penalty > 0))
        return refuse(err, "repetition_penalty", "repetition_penalty must be above 0, not %g",
                      asked->repetition_penalty);
    return validate_range("presence_penalty", asked->presence_penalty, -MAX_PENALTY, MAX_PENALTY, err) &&
           validate_range("frequency_penalty", asked->frequency_penalty, -MAX_PENALTY, MAX_PENALTY, err) &&
           validate_range("repetition_penalty", asked->repetition_penalty, 1.0 / MAX_REPETITION_PENALTY,
                          MAX_REPETITION_PENALTY, err);
}

static bool validate_logit_bias(const glim_request *asked, const glim_model *model, glim_error *err)
{
    if (asked->n_logit_bias > GLIM_MAX_LOGIT_BIAS)
        return refuse(err, "logit_bias", "logit_bias may have %d entries, not %zu", GLIM_MAX_LOGIT_BIAS,
                      asked->n_logit_bias);
    for (size_t i = 0; i < asked->n_logit_bias; i++) {
        const glim_logit_bias *entry = &asked->logit_bias[i];
        if (!validate_ids("logit_bias", &entry->id, 1, model, err) ||
            !validate_range("logit_bias", entry->bias, -MAX_BIAS, MAX_BIAS, err))
            return false;
        for (size_t j = 0; j < i; j++)
            if (asked->logit_bias[j].id == entry->id)
                return refuse(err, "logit_bias", "token id %d is in logit_bias twice", entry->id);
    }
    return true;
}

static bool validate_reasoning(const glim_request *asked, const glim_model *model, glim_error *err)
{
    if (asked->thinking_token_budget < GLIM_NO_BUDGET)
        return refuse(err, "thinking_token_budget", "thinking_token_budget must be at least 0, not %d",
                      asked->thinking_token_budget);
    if (asked->answer_start_id != GLIM_NO_TOKEN &&
        !validate_ids("answer_start_id", &asked->answer_start_id, 1, model, err))
        return false;
    return !asked->starts_in_reasoning ||
           validate_ids("reasoning_end_id", &asked->reasoning_end_id, 1, model, err);
}

static bool validate_logprobs(const char *field, int32_t count, glim_error *err)
{
    return count == GLIM_NO_LOGPROBS || validate_range(field, count, 0, GLIM_MAX_LOGPROBS, err);
}

static bool validate_stops(const glim_request *asked, const glim_model *model, glim_error *err)
{
    if (asked->n_stop > 0 && !model->tokenizer)
        return refuse(err, "stop", "stop strings need a tokenizer, and none was loaded");
    if (asked->n_stop > MAX_STOP_STRINGS)
        return refuse(err, "stop", "there may be %d stop strings, not %zu", MAX_STOP_STRINGS, asked->n_stop);
    for (size_t i = 0; i < asked->n_stop; i++) {
        span stop = {asked->stop[i].data, asked->stop[i].length};
        if (stop.length == 0 || stop.length > MAX_STOP_BYTES)
            return refuse(err, "stop", "a stop string must have 1 to %d bytes, not %zu", MAX_STOP_BYTES,
                          stop.length);
        if (!utf8_is_valid(stop))
            return refuse(err, "stop", "a stop string is not UTF-8");
    }
    if (asked->n_stop_token_ids > GLIM_MAX_STOP_TOKEN_IDS)
        return refuse(err, "stop_token_ids", "there may be %d stop_token_ids, not %zu",
                      GLIM_MAX_STOP_TOKEN_IDS, asked->n_stop_token_ids);
    return validate_ids("stop_token_ids", asked->stop_token_ids, asked->n_stop_token_ids, model, err);
}

static bool validate_logprob_token_ids(const glim_request *asked, const glim_model *model, glim_error *err)
{
    static const char field[] = "logprob_token_ids";
    if (asked->n_logprob_token_ids > GLIM_MAX_LOGPROBS)
        return refuse(err, field, "%s may list %d tokens, not %zu", field, GLIM_MAX_LOGPROBS,
                      asked->n_logprob_token_ids);
    return validate_ids(field, asked->logprob_token_ids, asked->n_logprob_token_ids, model, err);
}

static bool is_stop_token(const glim_request *asked, int32_t id)
{
    for (size_t i = 0; i < asked->n_stop_token_ids; i++)
        if (asked->stop_token_ids[i] == id)
            return true;
    return false;
}

static bool validate_allowed_token_ids(const glim_request *asked, const glim_model *model, glim_error *err)
{
    static const char field[] = "allowed_token_ids";
    size_t count = asked->n_allowed_token_ids, n_stops = 0;
    if (count > 0 && asked->grammar)
        return refuse(err, field, "%s cannot be combined with structured output", field);
    while (asked->min_tokens > 0 && n_stops < count &&
           is_stop_token(asked, asked->allowed_token_ids[n_stops]))
        n_stops++;
    if (count > 0 && n_stops == count)
        return refuse(err, field, "%s lists only stop tokens, which min_tokens rules out", field);
    return validate_ids(field, asked->allowed_token_ids, count, model, err);
}

static bool validate_repetition_detection(glim_repetition_detection limits, glim_error *err)
{
    static const char field[] = "repetition_detection";
    if (limits.min_pattern_size < 0 || limits.min_pattern_size > limits.max_pattern_size ||
        limits.max_pattern_size > GLIM_MAX_PATTERN_SIZE)
        return refuse(err, field, "%s needs 0 <= min_pattern_size <= max_pattern_size <= %d", field,
                      GLIM_MAX_PATTERN_SIZE);
    return limits.max_pattern_size == 0 || limits.min_count >= 2 ||
           refuse(err, field, "%s needs a min_count of at least 2, not %d", field, limits.min_count);
}

static bool validate_salt(glim_text salt, glim_error *err)
{
    return salt.length <= MAX_SALT_BYTES ||
           refuse(err, "cache_salt", "cache_salt may have %d bytes, not %zu", MAX_SALT_BYTES, salt.length);
}

static bool validate_images(const glim_request *asked, const glim_model *model, glim_error *err)
{
    size_t end = 0;
    for (size_t i = 0; i < asked->n_pictures; i++) {
        glim_placed_picture placed = asked->pictures[i];
        if (!placed.picture || placed.position < 0 || (size_t)placed.position < end)
            return refuse(err, "pictures", "image %zu is null, or does not follow the one before it", i);
        end = (size_t)placed.position + (size_t)image_grid_tokens(placed.picture->grid);
        for (size_t at = (size_t)placed.position; at < end; at++)
            if (at >= asked->n_prompt || asked->prompt[at] != model->picture_token_id)
                return refuse(err, "pictures", "image %zu needs the image token at position %zu", i, at);
    }
    return true;
}

static bool validate_placing(const glim_request *asked, const glim_model *model, glim_error *err)
{
    int64_t last = (int64_t)asked->replica + MAX(asked->n_replicas, 1) - 2;
    if (asked->replica < 0 || last >= model->data_parallel_size)
        return refuse(err, NULL, "there is no data-parallel rank %lld; the last is %d", (long long)last,
                      model->data_parallel_size - 1);
    if (asked->hands_over && (!model->gives_state || asked->max_tokens != 0 || asked->ticket))
        return refuse(err, "hands_over",
                      "handing over needs a server that gives state, max_tokens 0 and no ticket");
    return !asked->ticket || model->takes_state ||
           refuse(err, "ticket", "this server takes no state from others");
}

bool request_validate(const glim_request *asked, const glim_model *model, glim_error *err)
{
    return validate_length(asked, model->max_model_len, err) &&
           validate_ids("prompt", asked->prompt, asked->n_prompt, model, err) &&
           validate_sampling(&asked->sampling, err) && validate_range("min_p", asked->min_p, 0, 1, err) &&
           validate_penalties(asked, err) && validate_logit_bias(asked, model, err) &&
           validate_reasoning(asked, model, err) && validate_logprobs("logprobs", asked->logprobs, err) &&
           validate_logprobs("prompt_logprobs", asked->prompt_logprobs, err) &&
           validate_stops(asked, model, err) && validate_salt(asked->cache_salt, err) &&
           validate_logprob_token_ids(asked, model, err) && validate_allowed_token_ids(asked, model, err) &&
           validate_repetition_detection(asked->repetition_detection, err) &&
           validate_images(asked, model, err) && validate_placing(asked, model, err);
}
