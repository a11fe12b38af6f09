#include "engine/steering.h"

#include <math.h>
#include <stdlib.h>

/* The host is a token behind when a step is planned, so a grammar's masks start with the output: any token
 * may turn out to have ended the reasoning. */
static void settle_masks(const steering *s, sequence *seq)
{
    if (s->matcher)
        seq->masked_from = seq->n_prompt;
    else
        seq->masked_from =
            s->is_reasoning ? (int32_t)MIN(s->forced_end_position, NEVER_MASKED) : NEVER_MASKED;
}

static bool may_start_with(grammar_matcher *matcher, int32_t id)
{
    bool is_allowed = grammar_matcher_accept(matcher, id);
    if (is_allowed)
        grammar_matcher_roll_back(matcher, 1);
    return is_allowed;
}

void steering_init(steering *s, sequence *seq, const glim_request *asked, int32_t vocab_size,
                   const generation_config *generation)
{
    bool has_budget = asked->thinking_token_budget != GLIM_NO_BUDGET;
    *s = (steering){
        .vocab_size = vocab_size,
        .generation = generation,
        .is_reasoning = asked->starts_in_reasoning,
        .reasoning_end_id = asked->reasoning_end_id,
        .answer_start_id = asked->answer_start_id,
        .forced_end_position = has_budget ? (int64_t)seq->n_prompt + asked->thinking_token_budget : INT64_MAX,
    };
    if (asked->grammar)
        s->matcher = grammar_matcher_create(asked->grammar, vocab_size, generation->eos_ids,
                                            (size_t)generation->n_eos_ids);
    s->bars_answer_start =
        s->matcher && s->answer_start_id != GLIM_NO_TOKEN && !may_start_with(s->matcher, s->answer_start_id);
    settle_masks(s, seq);
}

void steering_destroy(steering *s)
{
    grammar_matcher_free(s->matcher);
}

/* ---- Biases ---- */

static int compare_biases(const void *left, const void *right)
{
    const logit_bias *a = left, *b = right;
    return a->id != b->id ? a->id - b->id : (a->bias > b->bias) - (a->bias < b->bias);
}

/* Writes a run as the sampling operation wants it, and returns its length. A ban beats a bias. */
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

void steering_set_biases(sequence *seq, const glim_request *asked, const int32_t *stop_ids, size_t n_stop_ids)
{
    _Static_assert(2 * GLIM_MAX_LOGIT_BIAS + GLIM_MAX_STOP_TOKEN_IDS + MAX_EOS_IDS <= MAX_SEQUENCE_BIASES,
                   "a slot has room for both runs");
    seq->biases = xcalloc(2 * asked->n_logit_bias + n_stop_ids, sizeof *seq->biases);
    seq->sampling.n_biases = write_biases(seq->biases, asked, NULL, 0);
    seq->min_length = seq->n_prompt + asked->min_tokens;
    if (asked->min_tokens > 0)
        seq->n_early_biases = write_biases(seq->biases + seq->sampling.n_biases, asked, stop_ids, n_stop_ids);
}

/* ---- Masks ---- */

static uint32_t bit_of(int32_t id)
{
    return 1U << (uint32_t)id % 32;
}

static bool fill_mask(steering *s, int32_t position, uint32_t *mask, error *err)
{
    if (s->matcher && !s->is_reasoning)
        return grammar_matcher_fill_mask(s->matcher, mask, err);

    bool must_end = s->is_reasoning && position >= s->forced_end_position;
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

/* Notes the end of reasoning, and returns whether the token is one for the grammar. */
static bool pass_token(steering *s, int32_t id)
{
    bool is_answer = !s->is_reasoning || id == s->answer_start_id;
    s->is_reasoning = !is_answer && id != s->reasoning_end_id;
    return is_answer && s->matcher;
}

bool steering_fill_masks(steering *s, const sequence *seq, const int32_t *drafts, int32_t n_drafts,
                         uint32_t *masks, error *err)
{
    if (!fill_mask(s, seq->n_known, masks, err))
        return false;
    /* A draft that its mask bars is rejected, so no later row counts. If the grammar leaves nothing after a
     * draft, an empty mask breaks that row's result, and fails the request if it gets so far. */
    size_t n_words = mask_words(s->vocab_size);
    memset(masks + n_words, 0, (size_t)n_drafts * n_words * sizeof *masks);
    steering ahead = *s;
    int32_t n_matched = 0;
    for (int32_t i = 0; i < n_drafts && masks[drafts[i] / 32] & bit_of(drafts[i]); i++) {
        bool is_for_grammar = pass_token(&ahead, drafts[i]);
        if (is_for_grammar && !grammar_matcher_accept(s->matcher, drafts[i]))
            break;
        n_matched += is_for_grammar;
        masks += n_words;
        error dead_end;
        if (!fill_mask(&ahead, seq->n_known + i + 1, masks, &dead_end))
            memset(masks, 0, n_words * sizeof *masks);
    }
    if (n_matched > 0)
        grammar_matcher_roll_back(s->matcher, n_matched);
    return true;
}

bool steering_follow(steering *s, sequence *seq, error *err)
{
    int32_t id = seq->tokens[seq->n_known - 1];
    bool is_for_grammar = pass_token(s, id);
    settle_masks(s, seq);
    return !is_for_grammar || grammar_matcher_accept(s->matcher, id) ||
           fail(err, "token %d was chosen, which the grammar does not allow", id);
}
