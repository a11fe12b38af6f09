#include "engine/request.h"

#include <stdlib.h>

_Static_assert((int)GLIM_MAX_LOGPROBS == MAX_TOP_LOGPROBS && (int)GLIM_NO_LOGPROBS == NO_LOGPROBS,
               "counts of log-probabilities reach the kernels unchanged");

/* Any lower, and dividing logits by it could overflow; the choice is greedy all the same. */
static const float MIN_TEMPERATURE = 1e-5F;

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

/* State that was fetched is never published, since nothing shows that it is right. */
static void plan_handover(request *r, const glim_request *asked)
{
    sequence *seq = &r->seq;
    if ((!asked->hands_over && !asked->ticket) || seq->n_prompt == 1 ||
        asked->prompt_logprobs != GLIM_NO_LOGPROBS)
        return;
    r->goods = xcalloc(1, sizeof *r->goods);
    prefix_key *digest = &r->goods->prompt;
    *digest = prefix_key_of_salt((span){asked->cache_salt.data, asked->cache_salt.length});
    *digest = prefix_key_extend(digest, seq->tokens, seq->n_prompt);
    for (int32_t i = 0; i < seq->n_pictures; i++)
        *digest =
            prefix_key_add_picture(digest, &seq->pictures[i].picture->digest, seq->pictures[i].position);
    r->hands_over = asked->hands_over;
    seq->awaits_state = !r->hands_over;
    if (seq->awaits_state)
        r->goods->ticket = *asked->ticket;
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
    sequence_set_pictures(&r->seq, asked->pictures, (int32_t)asked->n_pictures);
    r->seq.is_deterministic = model->is_deterministic;
    plan_handover(r, asked);
    if (model->has_prefix_caching && !r->seq.awaits_state)
        sequence_enable_caching(&r->seq, (span){asked->cache_salt.data, asked->cache_salt.length},
                                model->num_speculative_tokens > 0);
    r->seq.sampling = (sample_request){
        .seed = asked->seed,
        .n_top = at_most_vocabulary(asked->logprobs, model),
        .top_k = sampling->top_k > 0 && sampling->top_k < model->vocab_size ? sampling->top_k : 0,
        .top_p = sampling->top_p,
        .temperature = sampling->temperature < MIN_TEMPERATURE ? 0 : sampling->temperature,
        .min_p = asked->min_p,
        .repetition_penalty = asked->repetition_penalty,
        .frequency_penalty = asked->frequency_penalty,
        .presence_penalty = asked->presence_penalty,
    };
    r->seq.prompt_n_top = at_most_vocabulary(asked->prompt_logprobs, model);
    r->stop_token_id = GLIM_NO_TOKEN;
    r->times.queued = monotonic_seconds();
    set_stop_ids(r, asked, generation);
    steering_init(&r->steering, &r->seq, asked, model->vocab_size, generation);
    steering_set_biases(&r->seq, asked, r->stop_ids, r->n_stop_ids);
    output_text_init(&r->text, model->tokenizer, asked);
    if (asked->prompt_logprobs != GLIM_NO_LOGPROBS && n_prompt > 1)
        r->prompt_scores = xcalloc((size_t)n_prompt - 1, sizeof *r->prompt_scores);
    if (max_tokens == 0 && !r->prompt_scores && !r->hands_over)
        request_end(r, GLIM_FINISH_LENGTH, NULL);
    return r;
}

void request_free(request *r)
{
    sequence_destroy(&r->seq);
    steering_destroy(&r->steering);
    output_text_destroy(&r->text);
    free(r->stop_ids);
    free(r->goods);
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

static void accept_token(request *r, const sample_result *result)
{
    sequence *seq = &r->seq;
    if (seq->n_known == seq->n_prompt)
        r->times.first_token = monotonic_seconds();
    seq->tokens[seq->n_known++] = result->token;
    r->token = token_of(result, seq->sampling.n_top);
    r->has_token = true;

    bool may_stop = seq->n_known > seq->min_length;
    if (is_stop_id(r, result->token))
        r->stop_token_id = result->token;
    if (r->stop_token_id != GLIM_NO_TOKEN || output_text_push(&r->text, result->token, may_stop))
        request_end(r, GLIM_FINISH_STOP, NULL);
    else if (!steering_follow(&r->steering, seq, &r->failure))
        request_end(r, GLIM_FINISH_ERROR, r->failure.message);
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
        accept_token(r, result);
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
        .stop_string = r->text.stop_found,
        .stop_token_id = r->stop_token_id,
        .n_cached_tokens = r->seq.n_cached,
        .times = r->times,
        .ticket = r->hands_over && r->seq.is_parked ? &r->goods->ticket : NULL,
    };
    r->callback(r->user, &event);
    r->has_token = false;
    free(r->prompt_scores);
    r->prompt_scores = NULL;
}
