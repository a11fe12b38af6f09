#include "engine/request/request.h"

#include "base/reclaimer.h"
#include "engine/engine.h"

#include <stdlib.h>

_Static_assert((int)GLIM_MAX_LOGPROBS == MAX_TOP_LOGPROBS && (int)GLIM_NO_LOGPROBS == NO_LOGPROBS,
               "counts of log-probabilities reach the kernels unchanged");

/* Dividing logits by a lower temperature could overflow, and sampling is greedy there anyway. */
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

static span span_of_text(glim_text text)
{
    return (span){text.data, text.length};
}

static void plan_handover(request *r, const glim_request *asked)
{
    sequence *seq = &r->seq;
    if ((!asked->hands_over && !asked->ticket) || seq->n_prompt == 1 ||
        asked->prompt_logprobs != GLIM_NO_LOGPROBS)
        return;
    r->transfer = xcalloc(1, sizeof *r->transfer);
    block_hash *digest = &r->transfer->prompt;
    *digest = block_hash_of_salt(span_of_text(asked->cache_salt));
    *digest = block_hash_add_tenant(digest, span_of_text(asked->cache_tenant));
    *digest = block_hash_extend(digest, seq->tokens, seq->n_prompt);
    for (int32_t i = 0; i < seq->n_images; i++)
        *digest = block_hash_add_image(digest, &seq->images[i].picture->digest, seq->images[i].position);
    r->hands_over = asked->hands_over;
    seq->has_remote_prefill = !r->hands_over;
    if (!seq->has_remote_prefill)
        return;
    r->transfer->ticket = *asked->ticket;
    const socket_address *source = &asked->ticket->sources[0];
    block_hash host = block_hash_of_salt(span_of(source->host));
    memcpy(&seq->remote_source, host.bytes, sizeof seq->remote_source);
    seq->remote_source += (uint64_t)source->port;
}

/* Many conversations share everything before their first user message. */
static int32_t system_prompt_length(const sequence *seq, int32_t user_token_id)
{
    for (int32_t i = 0; user_token_id != GLIM_NO_TOKEN && i < seq->n_prompt; i++)
        if (seq->tokens[i] == user_token_id)
            return i;
    return 0;
}

request *request_create(const glim_request *asked, const request_context *context, const request *same_prompt)
{
    const glim_model *model = context->model;
    const generation_config *generation = context->generation;
    int32_t n_prompt = (int32_t)asked->n_prompt;
    int32_t max_tokens =
        asked->max_tokens == GLIM_REST_OF_CONTEXT ? model->max_model_len - n_prompt : asked->max_tokens;
    if (generation->max_new_tokens > 0)
        max_tokens = MIN(max_tokens, generation->max_new_tokens);
    const glim_sampling *sampling = &asked->sampling;

    request *r = xcalloc(1, sizeof *r);
    sequence_init(&r->seq, asked->prompt, n_prompt, max_tokens);
    sequence_set_images(&r->seq, asked->pictures, (int32_t)asked->n_pictures);

    plan_handover(r, asked);
    /* Any request's snapshots may later be restored into a slot that is handed over. */
    r->seq.needs_clean_state = model->gives_state;
    /* A ticket comes from the client, so only a key can show that a fetched KV cache is fit to be shared. */
    if (model->has_prefix_caching && (!r->seq.has_remote_prefill || context->has_cluster_key))
        sequence_enable_caching(&r->seq, span_of_text(asked->cache_salt), span_of_text(asked->cache_tenant),
                                context->lookahead, same_prompt ? &same_prompt->seq : NULL);
    /* The first token comes from the prefill, and the last is never an input. */
    if (context->lookup.max_drafts > 0 && max_tokens > 2)
        r->seq.drafts.lookup = prompt_lookup_create(context->lookup, asked->prompt, n_prompt,
                                                    same_prompt ? same_prompt->seq.drafts.lookup : NULL);
    r->seq.system_prompt_length = system_prompt_length(&r->seq, context->user_token_id);
    r->seq.call_start_id = asked->answer_start_id;
    r->seq.priority = asked->priority;
    r->seq.sampling = (sample_request){
        .seed = asked->seed,
        .n_top = asked->n_logprob_token_ids > 0 ? 0 : at_most_vocabulary(asked->logprobs, model),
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
    logits_processor_init(&r->processor, asked, model, generation);
    r->seq.masked_from = logits_processor_masked_from(&r->processor);
    logits_processor_set_biases(&r->processor, &r->seq, asked, r->stop_ids, r->n_stop_ids);
    if (asked->grammar) {
        r->grammar.job = mask_job_create(&r->processor);
        r->processor = (logits_processor){0};
    }
    repetition_detector_init(&r->repetition, asked->repetition_detection);
    output_text_init(&r->text, model->tokenizer, asked);
    if (asked->prompt_logprobs != GLIM_NO_LOGPROBS && n_prompt > 1)
        r->prompt_scores = xcalloc((size_t)n_prompt - 1, sizeof *r->prompt_scores);
    if (max_tokens == 0 && !r->prompt_scores && !r->hands_over)
        request_end(r, GLIM_FINISH_LENGTH, NULL);
    return r;
}

static void destroy(void *object)
{
    request *r = object;
    sequence_destroy(&r->seq);
    logits_processor_destroy(&r->processor);
    repetition_detector_destroy(&r->repetition);
    output_text_destroy(&r->text);
    free(r->stop_ids);
    free(r->transfer);
    free_large(r->prompt_scores);
    free(r);
}

void request_free(request *r)
{
    sequence_leave_group(&r->seq);
    if (r->grammar.is_awaited)
        LIST_REMOVE(r, grammar.link);
    mask_job_release(r->grammar.job);
    reclaimer_post(destroy, r);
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
    if (seq->n_tokens == seq->n_prompt)
        r->times.first_token = monotonic_seconds();
    seq->tokens[seq->n_tokens++] = result->token;
    r->token = token_of(result, seq->sampling.n_top + seq->sampling.n_scored);
    r->has_token = true;

    bool may_stop = seq->n_tokens > seq->min_length;
    if (is_stop_id(r, result->token))
        r->stop_token_id = result->token;
    else
        r->token.text_length = output_text_push(&r->text, result->token, may_stop);
    if (r->stop_token_id != GLIM_NO_TOKEN || r->text.has_ended)
        request_end(r, GLIM_FINISH_STOP, NULL);
    /* A grammar's job takes the new tokens when it computes the next mask. */
    if (r->finish || r->grammar.job)
        return;
    if (!logits_processor_accept(&r->processor, result->token, &r->failure))
        request_end(r, GLIM_FINISH_ERROR, r->failure.message);
    seq->masked_from = logits_processor_masked_from(&r->processor);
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
        INVARIANT(position == seq->n_tokens && !r->has_token);
        accept_token(r, result);
    }
    if (!r->finish && position + 1 == seq->max_length)
        request_end(r, GLIM_FINISH_LENGTH, NULL);
    if (!r->finish && position >= seq->n_prompt &&
        repetition_detector_update(&r->repetition, seq->tokens + seq->n_prompt,
                                   seq->n_tokens - seq->n_prompt) &&
        seq->n_tokens >= seq->min_length)
        request_end(r, GLIM_FINISH_REPETITION, NULL);
}

void request_send_event(request *r)
{
    if (!r->has_token && !r->finish)
        return;
    bool has_scores = r->prompt_scores && r->n_prompt_scores == r->seq.n_prompt - 1;
    r->event = (glim_event){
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
        .n_grammar_bytes = r->grammar.n_bytes,
        .ticket = r->hands_over && r->seq.is_waiting_for_remote_kv ? &r->transfer->ticket : NULL,
    };
    r->callback(r->user, &r->event);
    r->has_token = false;
    if (r->prompt_scores)
        reclaimer_post(free_large, r->prompt_scores);
    r->prompt_scores = NULL;
}

glim_token *engine_take_prompt_scores(const glim_event *event)
{
    request *r = (request *)((const char *)event - offsetof(request, event));
    glim_token *scores = r->prompt_scores;
    r->prompt_scores = NULL;
    return scores;
}
