/* What a request's mask, biases, penalties and min_p do to a logit, the same to the bit on every back end.
 * The contract is sample_args' in ops.h. */
#pragma once

#include "ops/ops.h"

#include <math.h>

#define DROPPED_LOGIT (-INFINITY)
/* Adjusted logits stay within this, so that the difference of two is finite. */
#define LARGEST_LOGIT 0x1p126F

HOST_DEVICE void count_token(token_count *counts, int32_t id)
{
    counts[id] += (counts[id] & MAX_TOKEN_COUNT) < MAX_TOKEN_COUNT;
}

/* Writes the counts of a sequence, whose first n_prompt tokens are its prompt, to host memory. */
static inline void count_tokens(token_count *counts, int32_t vocab_size, const int32_t *tokens,
                                int32_t n_prompt, int32_t n_tokens)
{
    memset(counts, 0, (size_t)vocab_size * sizeof *counts);
    for (int32_t i = n_prompt; i < n_tokens; i++)
        count_token(counts, tokens[i]);
    for (int32_t i = 0; i < n_prompt; i++)
        counts[tokens[i]] |= IN_PROMPT;
}

HOST_DEVICE bool has_penalties(const sample_request *r)
{
    return (r->repetition_penalty != 0 && r->repetition_penalty != 1) || r->frequency_penalty != 0 ||
           r->presence_penalty != 0;
}

/* Whether the token is sampled from anything other than the raw logits. */
HOST_DEVICE bool is_adjusted(const sample_request *r)
{
    return r->token == SAMPLE_TOKEN && (r->min_p > 0 || r->mask > 0 || r->n_biases > 0 || has_penalties(r));
}

/* The logits processors of one row. Those that it does not use are null. */
typedef struct {
    const uint32_t *mask;
    const logit_bias *biases;
    const token_count *counts;
    const int32_t *drafts;
    int32_t n_biases, n_drafts, draft_stride;
    float repetition, frequency, presence;
} adjustments;

HOST_DEVICE adjustments adjustments_of(const sample_args *a, const sample_request *r)
{
    int64_t mask_words = CEIL_DIV(a->vocab_size, 32);
    adjustments row = {
        .mask = r->mask > 0 ? a->masks + (r->mask - 1) * mask_words : NULL,
        .biases = r->n_biases > 0 ? a->biases + r->first_bias : NULL,
        .counts = has_penalties(r) ? a->token_counts + (int64_t)r->slot * a->vocab_size : NULL,
        .drafts = r->n_drafts > 0 ? a->drafts + r->first_draft : NULL,
        .n_biases = r->n_biases,
        .n_drafts = r->n_drafts,
        .draft_stride = a->draft_stride,
        .repetition = r->repetition_penalty != 0 ? r->repetition_penalty : 1,
        .frequency = r->frequency_penalty,
        .presence = r->presence_penalty,
    };
    return row;
}

HOST_DEVICE float bias_of(const adjustments *row, int32_t id)
{
    const logit_bias *first = row->biases;
    for (int32_t n_left = row->n_biases; n_left > 1; n_left -= n_left / 2)
        first += first[n_left / 2].id <= id ? n_left / 2 : 0;
    return first->id == id ? first->bias : 0;
}

HOST_DEVICE int32_t draft_of(const adjustments *row, int32_t index)
{
    return row->drafts[(int64_t)index * row->draft_stride];
}

/* For a token that is n_drafted of the row's drafts. */
HOST_DEVICE float adjusted_logit_given(const adjustments *row, int32_t id, float logit, int32_t n_drafted)
{
    if (row->biases)
        logit += bias_of(row, id);
    token_count count = row->counts ? row->counts[id] : 0;
    for (int32_t i = 0; i < n_drafted; i++)
        count_token(&count, 0);
    if (count != 0)
        logit = logit > 0 ? logit / row->repetition : logit * row->repetition;
    if (count & MAX_TOKEN_COUNT)
        logit = fmaf(-row->frequency, (float)(count & MAX_TOKEN_COUNT), logit) - row->presence;
    bool is_allowed = !row->mask || (row->mask[id / 32] >> id % 32 & 1);
    return is_allowed ? fminf(fmaxf(logit, -LARGEST_LOGIT), LARGEST_LOGIT) : DROPPED_LOGIT;
}

HOST_DEVICE float adjusted_logit(const adjustments *row, int32_t id, float logit)
{
    int32_t n_drafted = 0;
    for (int32_t i = 0; i < row->n_drafts; i++)
        n_drafted += draft_of(row, i) == id;
    return adjusted_logit_given(row, id, logit, n_drafted);
}

/* min_p drops the adjusted logits below this, which is finite. */
HOST_DEVICE float least_kept_logit(const sample_request *r, float greatest)
{
    return r->min_p > 0 ? fmaxf(fmaf(r->temperature, logf(r->min_p), greatest), -LARGEST_LOGIT)
                        : -LARGEST_LOGIT;
}

/* Stores the sampled token in the sequence's slot, where its next step reads it, and counts it for the
 * penalties. */
HOST_DEVICE void record_token(const sample_args *a, const sample_request *r, int32_t token)
{
    if (r->slot == NO_SLOT || r->record == RECORD_NOTHING)
        return;
    a->slot_tokens[r->slot] = token;
    if (has_penalties(r) && r->record == RECORD_AND_COUNT)
        count_token(a->token_counts + (int64_t)r->slot * a->vocab_size, token);
}

HOST_DEVICE void record_row(const record_args *a, int32_t row)
{
    if (row < a->first_own || row >= a->first_own + a->n_own)
        record_token(&a->all, &a->all.requests[row], a->all.results[row].token);
}
