/* Chooses which drafts each decoding sequence brings to a step: the drafter's or prompt lookup's, and how
 * many.
 *
 * A sequence leaves out the drafts that are unlikely to be accepted, judged by how its own have fared. Every
 * sequence of a step is padded to the widest, so prompt lookup widens a step only as far as that pays for the
 * batch as a whole. */
#include "engine/scheduler/scheduler_internal.h"

/* Verifying a draft costs about this share of what decoding a token does, mostly to read its experts. */
static const double MIN_CHANCE = 0.1;

typedef struct {
    int32_t count;
    double chances[MAX_DRAFTS]; /* of each draft being accepted, and so all before it */
    double n_expected;          /* their sum */
} forecast;

/* How often each draft is accepted once it is reached, for a usual sequence. The longer a match has gone on,
 * the likelier it is to continue. */
static void usual_acceptance(const scheduler *s, int32_t match_length, double *acceptance)
{
    if (match_length == 0) {
        draft_length_acceptance(&s->drafting, acceptance);
        return;
    }
    for (int32_t i = 0; i < MAX_DRAFTS; i++)
        acceptance[i] = (match_length + i) / (match_length + i + 2.0);
}

static draft_history *history_of(sequence *seq, int32_t match_length)
{
    return match_length > 0 ? &seq->drafts.lookup_history : &seq->drafts.model_history;
}

/* The drafter's first draft is always verified, so that the sequence's history stays current. */
static forecast forecast_drafts(const scheduler *s, sequence *seq, int32_t match_length, int32_t n_drafts)
{
    double usual[MAX_DRAFTS], chance = 1;
    forecast f = {0};
    usual_acceptance(s, match_length, usual);
    for (; f.count < n_drafts; f.count++) {
        chance *= draft_history_acceptance(history_of(seq, match_length), usual[f.count]);
        if (chance < MIN_CHANCE && (f.count > 0 || match_length > 0))
            break;
        f.chances[f.count] = chance;
        f.n_expected += chance;
    }
    return f;
}

/* If the sequence's latest tokens are still on the device, the match is taken to have predicted those too. */
static int32_t find_match(sequence *seq)
{
    if (!seq->drafts.lookup || seq->has_slow_masks || seq->n_computed < seq->n_reached)
        return 0;
    return prompt_lookup_find(seq->drafts.lookup, seq->tokens, seq->n_tokens,
                              seq->n_computed + 1 - seq->n_tokens, seq->drafts.found);
}

/* What the sequences would bring to a step of any width. */
typedef struct {
    int32_t n_seqs;
    int32_t n_model_drafts;         /* the most that any has from the drafter, which chose that number */
    int32_t n_offering[MAX_DRAFTS]; /* sequences that have a draft in that place */
    double n_expected[MAX_DRAFTS];  /* of those, how many should be accepted */
} step_offer;

static void choose_source(const scheduler *s, sequence *seq, step_offer *offer)
{
    int32_t match_length = find_match(seq);
    int32_t n_found = match_length > 0 ? prompt_lookup_max_drafts(seq->drafts.lookup) : 0;
    /* While drafts are pending, the host does not know where in the match the next step starts. */
    bool can_use_match = match_length > 0 && seq->n_pending_drafts == 0;
    seq->drafts.is_match_postponed = match_length > 0 && !can_use_match;
    seq->drafts.match_length = can_use_match ? match_length : 0;
    seq->drafts.n_chosen = can_use_match ? n_found : seq->n_drafts;
    draft_history_fade(&seq->drafts.model_history);
    draft_history_fade(&seq->drafts.lookup_history);
    offer->n_seqs++;
    if (s->drafting.is_fixed || seq->drafts.n_chosen == 0)
        return;

    forecast of_model = forecast_drafts(s, seq, 0, seq->n_drafts);
    forecast of_lookup = forecast_drafts(s, seq, match_length, n_found);
    bool is_match_better = of_lookup.n_expected > of_model.n_expected;
    const forecast *best = is_match_better && can_use_match ? &of_lookup : &of_model;
    seq->drafts.is_match_postponed &= is_match_better;
    seq->drafts.match_length = best == &of_lookup ? match_length : 0;
    seq->drafts.n_chosen = best->count;
    offer->n_model_drafts = MAX(offer->n_model_drafts, of_model.count);
    for (int32_t i = 0; i < best->count; i++) {
        offer->n_offering[i]++;
        offer->n_expected[i] += best->chances[i];
    }
}

/* The most drafts for one sequence that give the batch the most expected tokens a second. */
static int32_t choose_limit(const scheduler *s, const step_offer *offer)
{
    double n_tokens = offer->n_seqs, best_rate = n_tokens;
    int32_t best = 0;
    verify_size size = {.n_seqs = offer->n_seqs};
    for (int32_t i = 0; i < MAX_DRAFTS && offer->n_offering[i] > 0; i++) {
        n_tokens += offer->n_expected[i];
        size.n_drafts += offer->n_offering[i];
        size.n_padding += offer->n_seqs - offer->n_offering[i];
        double rate = n_tokens / draft_length_verify_cost(&s->drafting, size);
        if (rate > best_rate || i < offer->n_model_drafts) {
            best_rate = rate;
            best = i + 1;
        }
    }
    return best;
}

void draft_choice_run(scheduler *s)
{
    if (s->drafting.max_drafts == 0 && !s->model->has_prompt_lookup)
        return;
    step_offer offer = {0};
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        if (can_decode(seq))
            choose_source(s, seq, &offer);
    if (s->drafting.is_fixed)
        return;
    int32_t limit = choose_limit(s, &offer);
    for (sequence *seq = s->running.first; seq; seq = seq->next)
        seq->drafts.n_chosen = MIN(seq->drafts.n_chosen, limit);
}

void scheduler_record_verification(scheduler *s, const scheduled_seq *item, int32_t n_accepted)
{
    int32_t n_drafts = scheduled_drafts(item);
    double usual[MAX_DRAFTS] = {0};
    usual_acceptance(s, item->match_length, usual);
    for (int32_t i = 0; item->seq && i < MIN(n_drafts, n_accepted + 1); i++)
        draft_history_note(history_of(item->seq, item->match_length), usual[i], i < n_accepted);
    if (item->match_length == 0)
        draft_length_note_sequence(&s->drafting, n_drafts, n_accepted);
}

void draft_choice_record_time(scheduler *s, const scheduler_output *done, double seconds)
{
    verify_size size = {.n_seqs = done->n_decodes};
    for (const scheduled_seq *item = done->items; item < done->items + done->n_decodes; item++) {
        size.n_drafts += item->n_tokens - 1;
        size.n_padding += step_decode_width(done) - item->n_tokens;
    }
    draft_length_note_verify_time(&s->drafting, size, seconds);
}
