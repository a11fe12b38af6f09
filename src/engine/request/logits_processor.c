#include "engine/request/logits_processor.h"

#include <math.h>
#include <stdlib.h>

/* The host is one token behind when a step is scheduled, and that token may turn out to have ended the
 * reasoning. So a grammar's masks start with the output, and not with the answer. */
int32_t logits_processor_masked_from(const logits_processor *s)
{
    if (s->grammar || s->allowed)
        return s->position;
    return s->is_reasoning ? (int32_t)MIN(s->forced_end_position, NEVER_MASKED) : NEVER_MASKED;
}

static uint32_t bit_of(int32_t id)
{
    return 1U << (uint32_t)id % 32;
}

void logits_processor_init(logits_processor *s, const glim_request *asked, const glim_model *model,
                           const generation_config *generation)
{
    int32_t vocab_size = model->vocab_size;
    bool has_budget = asked->thinking_token_budget != GLIM_NO_BUDGET;
    *s = (logits_processor){
        .vocab_size = vocab_size,
        .generation = generation,
        .position = (int32_t)asked->n_prompt,
        .grammar = grammar_retain(asked->grammar),
        .is_reasoning = asked->starts_in_reasoning,
        .reasoning_end_id = asked->reasoning_end_id,
        .answer_start_id = asked->answer_start_id,
        .forced_end_position =
            has_budget ? (int64_t)asked->n_prompt + asked->thinking_token_budget : INT64_MAX,
    };
    if (has_budget && s->is_reasoning && !s->grammar)
        s->calls = call_tracker_new(model->tokenizer, s->answer_start_id);
    if (asked->n_allowed_token_ids > 0)
        s->allowed = xcalloc(mask_words(vocab_size), sizeof *s->allowed);
    for (size_t i = 0; i < asked->n_allowed_token_ids; i++)
        s->allowed[asked->allowed_token_ids[i] / 32] |= bit_of(asked->allowed_token_ids[i]);
}

static void create_matcher(logits_processor *s)
{
    if (!s->grammar || s->matcher)
        return;
    s->matcher = grammar_matcher_create(s->grammar, s->vocab_size, s->generation->eos_ids,
                                        (size_t)s->generation->n_eos_ids);
    /* Unless a call is due anyway, reasoning that merely mentions the token would be forced into one. */
    s->bars_answer_start = s->answer_start_id != GLIM_NO_TOKEN && !grammar_requires_call(s->grammar);
}

size_t logits_processor_bytes(const logits_processor *s)
{
    return s->matcher ? grammar_matcher_bytes(s->matcher) : 0;
}

void logits_processor_destroy(logits_processor *s)
{
    grammar_matcher_free(s->matcher);
    grammar_release(s->grammar);
    free(s->allowed);
    free(s->stop_ids);
}

/* ---- Biases ---- */

static int compare_biases(const void *left, const void *right)
{
    const logit_bias *a = left, *b = right;
    return a->id != b->id ? a->id - b->id : (a->bias > b->bias) - (a->bias < b->bias);
}

/* Writes a list of biases sorted by id, as the sampling operation needs, and returns its length. If a token
 * is both biased and banned, the ban wins. */
static int32_t write_biases(logit_bias *run, const glim_request *asked, const int32_t *banned,
                            size_t n_banned)
{
    size_t count = 0;
    for (size_t i = 0; i < asked->n_logit_bias; i++)
        run[count++] = (logit_bias){asked->logit_bias[i].id, asked->logit_bias[i].bias};
    for (size_t i = 0; i < n_banned; i++)
        run[count++] = (logit_bias){banned[i], -INFINITY};
    qsort(run, count, sizeof *run, compare_biases);
    int32_t n_distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (n_distinct == 0 || run[i].id != run[n_distinct - 1].id)
            run[n_distinct++] = run[i];
    return n_distinct;
}

void logits_processor_set_biases(logits_processor *s, sequence *seq, const glim_request *asked,
                                 const int32_t *stop_ids, size_t n_stop_ids)
{
    _Static_assert(2 * GLIM_MAX_LOGIT_BIAS + GLIM_MAX_STOP_TOKEN_IDS + MAX_EOS_IDS + GLIM_MAX_LOGPROBS <=
                       MAX_SEQUENCE_BIASES,
                   "a slot has room for both runs");
    seq->biases =
        xcalloc(2 * asked->n_logit_bias + n_stop_ids + asked->n_logprob_token_ids, sizeof *seq->biases);
    seq->sampling.n_biases = write_biases(seq->biases, asked, NULL, 0);
    seq->min_length = seq->n_prompt + asked->min_tokens;
    if (s->grammar && asked->min_tokens > 0 && n_stop_ids > 0) {
        s->stop_ids = memcpy(xcalloc(n_stop_ids, sizeof *stop_ids), stop_ids, n_stop_ids * sizeof *stop_ids);
        s->n_stop_ids = n_stop_ids;
        s->min_length = seq->min_length;
    }
    if (asked->min_tokens > 0)
        seq->n_early_biases =
            write_biases(seq->biases + seq->sampling.n_biases, asked, stop_ids, s->grammar ? 0 : n_stop_ids);
    logit_bias *scored = seq->biases + seq->sampling.n_biases + seq->n_early_biases;
    for (size_t i = 0; i < asked->n_logprob_token_ids; i++)
        scored[seq->sampling.n_scored++].id = asked->logprob_token_ids[i];
}

/* ---- Masks ---- */

/* Removes the ids that would stop the request, unless the mask allows no others. */
static void ban_stop_ids(const logits_processor *s, uint32_t *mask)
{
    uint32_t kept[GLIM_MAX_STOP_TOKEN_IDS + MAX_EOS_IDS];
    for (size_t i = 0; i < s->n_stop_ids; i++) {
        kept[i] = mask[s->stop_ids[i] / 32] & bit_of(s->stop_ids[i]);
        mask[s->stop_ids[i] / 32] &= ~kept[i];
    }
    for (size_t i = 0; i < mask_words(s->vocab_size); i++)
        if (mask[i] != 0)
            return;
    for (size_t i = 0; i < s->n_stop_ids; i++)
        mask[s->stop_ids[i] / 32] |= kept[i];
}

static bool fill_allowed(logits_processor *s, int32_t position, uint32_t *mask, error *err)
{
    if (s->matcher && !s->is_reasoning)
        return grammar_matcher_fill_mask(s->matcher, mask, err);

    bool must_end =
        s->is_reasoning && position >= s->forced_end_position && !call_tracker_is_in_call(&s->calls);
    if (s->allowed && !must_end) {
        memcpy(mask, s->allowed, mask_words(s->vocab_size) * sizeof *mask);
        return true;
    }
    memset(mask, must_end ? 0 : 0xFF, mask_words(s->vocab_size) * sizeof *mask);
    /* An output that ended while reasoning would not match its grammar. */
    for (int32_t i = 0; s->matcher && i < s->generation->n_eos_ids; i++)
        mask[s->generation->eos_ids[i] / 32] &= ~bit_of(s->generation->eos_ids[i]);
    if (s->bars_answer_start)
        mask[s->answer_start_id / 32] &= ~bit_of(s->answer_start_id);
    if (s->is_reasoning)
        mask[s->reasoning_end_id / 32] |= bit_of(s->reasoning_end_id);
    return true;
}

static bool fill_mask(logits_processor *s, int32_t position, uint32_t *mask, error *err)
{
    bool ok = fill_allowed(s, position, mask, err);
    if (ok && position < s->min_length)
        ban_stop_ids(s, mask);
    return ok;
}

/* Notes the end of reasoning, and returns whether the token is one for the grammar. */
static bool pass_token(logits_processor *s, int32_t id)
{
    if (s->is_reasoning)
        call_tracker_advance(&s->calls, id);
    bool is_answer = !s->is_reasoning || (id == s->answer_start_id && !call_tracker_is_on(&s->calls));
    s->is_reasoning = !is_answer && id != s->reasoning_end_id;
    return is_answer && s->matcher;
}

bool logits_processor_fill_masks(logits_processor *s, const int32_t *drafts, int32_t n_drafts,
                                 uint32_t *masks, error *err)
{
    create_matcher(s);
    if (!fill_mask(s, s->position, masks, err))
        return false;
    /* A draft that its mask excludes is rejected, so the masks after it are never used. If the grammar allows
     * nothing after a draft, the empty mask makes that position's result invalid, which fails the request
     * only if the draft is accepted. */
    size_t n_words = mask_words(s->vocab_size);
    memset(masks + n_words, 0, (size_t)n_drafts * n_words * sizeof *masks);
    logits_processor ahead = *s;
    int32_t n_matched = 0;
    for (int32_t i = 0; i < n_drafts && masks[drafts[i] / 32] & bit_of(drafts[i]); i++) {
        bool is_for_grammar = pass_token(&ahead, drafts[i]);
        if (is_for_grammar && !grammar_matcher_accept(s->matcher, drafts[i]))
            break;
        n_matched += is_for_grammar;
        masks += n_words;
        error dead_end;
        if (!fill_mask(&ahead, s->position + i + 1, masks, &dead_end))
            memset(masks, 0, n_words * sizeof *masks);
    }
    if (n_matched > 0)
        grammar_matcher_roll_back(s->matcher, n_matched);
    return true;
}

bool logits_processor_accept(logits_processor *s, int32_t id, error *err)
{
    create_matcher(s);
    s->position++;
    bool is_for_grammar = pass_token(s, id);
    return !is_for_grammar || grammar_matcher_accept(s->matcher, id) ||
           fail(err, "token %d was chosen, which the grammar does not allow", id);
}
