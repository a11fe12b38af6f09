#include "engine/request.h"

#include "base/utf8.h"

#include <math.h>
#include <stdlib.h>

_Static_assert((int)GLIM_MAX_LOGPROBS == MAX_TOP_LOGPROBS && (int)GLIM_NO_LOGPROBS == NO_LOGPROBS,
               "counts of log-probabilities reach the kernels unchanged");

/* Stop conditions are checked for every token, on the thread that all requests share. */
enum { MAX_STOP_STRINGS = 64, MAX_STOP_BYTES = 1024, MAX_STOP_IDS = 1024 };

/* Any lower, and dividing logits by it could overflow; the choice is greedy all the same. */
static const float MIN_TEMPERATURE = 1e-5F;

static bool validate_length(const glim_request *asked, int32_t max_model_len, error *err)
{
    if (asked->n_prompt == 0)
        return fail(err, "the prompt is empty");
    if (asked->max_tokens < GLIM_REST_OF_CONTEXT)
        return fail(err, "max_tokens must be at least 0, not %d", asked->max_tokens);
    size_t n_output = asked->max_tokens == GLIM_REST_OF_CONTEXT ? 1 : (size_t)asked->max_tokens;
    if (asked->n_prompt > (size_t)max_model_len || n_output > (size_t)max_model_len - asked->n_prompt)
        return fail(err,
                    "This model's maximum context length is %d tokens. However, the request needs %zu: "
                    "%zu for the prompt and %zu for the output.",
                    max_model_len, asked->n_prompt + n_output, asked->n_prompt, n_output);
    return true;
}

static bool validate_ids(const char *what, const int32_t *ids, size_t count, int32_t vocab_size, error *err)
{
    for (size_t i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= vocab_size)
            return fail(err, "token id %d in %s is outside the vocabulary, which runs from 0 to %d", ids[i],
                        what, vocab_size - 1);
    return true;
}

static bool validate_sampling(const glim_sampling *sampling, error *err)
{
    if (!isfinite(sampling->temperature) || sampling->temperature < 0)
        return fail(err, "temperature must be a finite number of at least 0, not %g", sampling->temperature);
    if (!(sampling->top_p > 0 && sampling->top_p <= 1))
        return fail(err, "top_p must be above 0 and at most 1, not %g", sampling->top_p);
    if (sampling->top_k < -1)
        return fail(err, "top_k must be positive, or 0 or -1 for all tokens, not %d", sampling->top_k);
    return true;
}

static bool validate_logprobs(const char *what, int32_t count, error *err)
{
    if (count < GLIM_NO_LOGPROBS || count > GLIM_MAX_LOGPROBS)
        return fail(err, "%s must be from 0 to %d, not %d", what, GLIM_MAX_LOGPROBS, count);
    return true;
}

static bool validate_stops(const glim_request *asked, const glim_model *model, error *err)
{
    if (asked->n_stop > 0 && !model->tokenizer)
        return fail(err, "stop strings need a tokenizer, and none was loaded");
    if (asked->n_stop > MAX_STOP_STRINGS)
        return fail(err, "there may be %d stop strings, not %zu", MAX_STOP_STRINGS, asked->n_stop);
    for (size_t i = 0; i < asked->n_stop; i++) {
        span stop = {asked->stop[i].data, asked->stop[i].length};
        if (stop.length == 0 || stop.length > MAX_STOP_BYTES)
            return fail(err, "a stop string must have 1 to %d bytes, not %zu", MAX_STOP_BYTES, stop.length);
        if (!utf8_is_valid(stop))
            return fail(err, "a stop string is not UTF-8");
    }
    if (asked->n_stop_token_ids > MAX_STOP_IDS)
        return fail(err, "there may be %d stop_token_ids, not %zu", MAX_STOP_IDS, asked->n_stop_token_ids);
    return validate_ids("stop_token_ids", asked->stop_token_ids, asked->n_stop_token_ids, model->vocab_size,
                        err);
}

bool request_validate(const glim_request *asked, const glim_model *model, error *err)
{
    return validate_length(asked, model->max_model_len, err) &&
           validate_ids("the prompt", asked->prompt, asked->n_prompt, model->vocab_size, err) &&
           validate_sampling(&asked->sampling, err) && validate_logprobs("logprobs", asked->logprobs, err) &&
           validate_logprobs("prompt_logprobs", asked->prompt_logprobs, err) &&
           validate_stops(asked, model, err);
}

static void set_stop_ids(request *r, const glim_request *asked, const generation_config *generation)
{
    r->stop_ids = xcalloc(asked->n_stop_token_ids + MAX_EOS_IDS, sizeof *r->stop_ids);
    for (size_t i = 0; i < asked->n_stop_token_ids; i++)
        r->stop_ids[r->n_stop_ids++] = asked->stop_token_ids[i];
    for (int32_t i = 0; i < generation->n_eos_ids && !asked->ignore_eos; i++)
        r->stop_ids[r->n_stop_ids++] = generation->eos_ids[i];
}

static int32_t at_most_vocabulary(int32_t count, const glim_model *model)
{
    return MIN(count, model->vocab_size);
}

request *request_create(const glim_request *asked, const glim_model *model,
                        const generation_config *generation)
{
    int32_t n_prompt = (int32_t)asked->n_prompt;
    int32_t max_tokens =
        asked->max_tokens == GLIM_REST_OF_CONTEXT ? model->max_model_len - n_prompt : asked->max_tokens;
    const glim_sampling *sampling = &asked->sampling;

    request *r = xcalloc(1, sizeof *r);
    sequence_init(&r->seq, asked->prompt, n_prompt, max_tokens);
    r->seq.sampling = (sample_request){
        .seed = asked->seed,
        .n_top = at_most_vocabulary(asked->logprobs, model),
        .top_k = sampling->top_k > 0 && sampling->top_k < model->vocab_size ? sampling->top_k : 0,
        .top_p = sampling->top_p,
        .temperature = sampling->temperature < MIN_TEMPERATURE ? 0 : sampling->temperature,
    };
    r->seq.prompt_n_top = at_most_vocabulary(asked->prompt_logprobs, model);
    set_stop_ids(r, asked, generation);
    output_text_init(&r->text, model->tokenizer, asked);
    if (asked->prompt_logprobs != GLIM_NO_LOGPROBS && n_prompt > 1)
        r->prompt_scores = xcalloc((size_t)n_prompt - 1, sizeof *r->prompt_scores);
    if (max_tokens == 0 && !r->prompt_scores)
        request_end(r, GLIM_FINISH_LENGTH, NULL);
    return r;
}

void request_free(request *r)
{
    sequence_destroy(&r->seq);
    output_text_destroy(&r->text);
    free(r->stop_ids);
    free(r->prompt_scores);
    free(r);
}

void request_end(request *r, glim_finish finish, const char *cause)
{
    r->finish = finish;
    r->error = cause;
    output_text_end(&r->text);
}

static glim_token token_of(const sample_result *result, int32_t n_top)
{
    glim_token token = {.id = result->token};
    if (n_top == NO_LOGPROBS)
        return token;
    token.logprob = result->logprob;
    token.n_top = n_top;
    memcpy(token.top_ids, result->top_ids, (size_t)n_top * sizeof *token.top_ids);
    memcpy(token.top_logprobs, result->top_logprobs, (size_t)n_top * sizeof *token.top_logprobs);
    return token;
}

static bool is_stop_id(const request *r, int32_t id)
{
    for (size_t i = 0; i < r->n_stop_ids; i++)
        if (r->stop_ids[i] == id)
            return true;
    return false;
}

void request_accept(request *r, int32_t position, const sample_result *result)
{
    sequence *seq = &r->seq;
    if (result->is_broken) {
        request_end(r, GLIM_FINISH_ERROR, "the model's output for this request holds NaN or infinity");
        return;
    }
    if (position < seq->n_prompt) {
        INVARIANT(position == r->n_prompt_scores + 1);
        r->prompt_scores[r->n_prompt_scores++] = token_of(result, seq->prompt_n_top);
    } else {
        INVARIANT(position == seq->n_known && !r->has_token);
        seq->tokens[seq->n_known++] = result->token;
        r->token = token_of(result, seq->sampling.n_top);
        r->has_token = true;
        if (is_stop_id(r, result->token) || output_text_push(&r->text, result->token))
            request_end(r, GLIM_FINISH_STOP, NULL);
    }
    if (!r->finish && position + 1 == seq->max_length)
        request_end(r, GLIM_FINISH_LENGTH, NULL);
}

void request_send_event(request *r)
{
    if (!r->has_token && !r->finish)
        return;
    bool has_scores = r->prompt_scores && r->n_prompt_scores == r->seq.n_prompt - 1;
    glim_event event = {
        .prompt_scores = r->prompt_scores,
        .n_prompt_scores = has_scores ? (size_t)r->n_prompt_scores : 0,
        .tokens = &r->token,
        .n_tokens = r->has_token,
        .text = output_text_take(&r->text),
        .finish = r->finish,
        .error = r->error,
    };
    r->callback(r->user, &event);
    r->has_token = false;
    free(r->prompt_scores);
    r->prompt_scores = NULL;
}
