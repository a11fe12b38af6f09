#include "engine/scheduler/draft_length.h"

#include "base/error.h"

#include <stdlib.h>

/* Acceptance counts decay each step towards this prior, so drafting that was suspended is soon tried again.
 * If no draft is ever accepted, that happens in about one step in twenty. */
static const double DECAY = 0.98, PRIOR_ACCEPTANCE = 0.7;
/* Noise only ever makes a step slower. So an estimate drops to a faster measurement at once, but rises by
 * only this share of the difference. */
static const double RISING = 0.125;
/* Times change as contexts grow, so a neighbour of the best length is measured again this often. */
enum { PROBE_PERIOD = 32 };
/* A draft's share of a step's time until it has been measured. Padding reads no experts and no KV cache, so
 * it counts as part of a draft. Verifying at all adds the commit, and keeps the host from planning ahead. */
static const double PRIOR_DRAFT_SHARE = 0.15, PADDING_WEIGHT = 0.25, VERIFY_SHARE = 0.05;
/* A sequence's history follows about its last twenty drafts. Without new ones it fades slowly, so drafts that
 * always fail are tried in about one step in twenty. */
static const double HISTORY_DRAFT_DECAY = 0.95, HISTORY_STEP_DECAY = 0.995;

void draft_length_init(draft_length *d, int32_t max_drafts, bool is_fixed, int32_t max_seqs)
{
    *d = (draft_length){max_drafts, is_fixed, .by_size = xcalloc((size_t)max_seqs, sizeof *d->by_size)};
    for (int32_t i = 0; i < max_seqs; i++)
        d->by_size[i].draft_share = PRIOR_DRAFT_SHARE;
}

void draft_length_destroy(draft_length *d)
{
    free(d->by_size);
}

/* A draft that is seldom reached is assumed to be accepted as often as the one before it. */
void draft_length_acceptance(const draft_length *d, double *acceptance)
{
    for (int32_t i = 0; i < MAX_DRAFTS; i++)
        acceptance[i] =
            (d->n_accepted[i] + (i > 0 ? acceptance[i - 1] : PRIOR_ACCEPTANCE)) / (d->n_reached[i] + 1);
}

static int32_t fastest_length(const draft_length *d, const step_times *times, int32_t limit)
{
    double acceptance[MAX_DRAFTS], chance = 1, n_tokens = 1, best_rate = 1 / times->seconds[0];
    int32_t best = 0;
    draft_length_acceptance(d, acceptance);
    for (int32_t i = 0; i < limit; i++) {
        chance *= acceptance[i];
        n_tokens += chance;
        if (n_tokens / times->seconds[i + 1] > best_rate) {
            best_rate = n_tokens / times->seconds[i + 1];
            best = i + 1;
        }
    }
    return best;
}

int32_t draft_length_choose(draft_length *d, int32_t n_seqs, int32_t limit)
{
    limit = MIN(limit, d->max_drafts);
    if (d->is_fixed || limit == 0)
        return limit;
    step_times *times = &d->by_size[n_seqs - 1];
    for (int32_t length = limit; length >= 0; length--)
        if (times->seconds[length] == 0)
            return length;
    int32_t best = fastest_length(d, times, limit);
    if (++times->n_choices % PROBE_PERIOD != 0)
        return best;
    return times->n_choices / PROBE_PERIOD % 2 ? MAX(best - 1, 0) : MIN(best + 1, limit);
}

static void update_time(double *known, double seconds)
{
    *known = *known == 0 || seconds < *known ? seconds : *known + RISING * (seconds - *known);
}

void draft_length_note_step(draft_length *d, int32_t n_seqs, int32_t n_drafts, double seconds)
{
    update_time(&d->by_size[n_seqs - 1].seconds[n_drafts], seconds);
    for (int32_t i = 0; i < d->max_drafts; i++) {
        d->n_reached[i] *= DECAY;
        d->n_accepted[i] *= DECAY;
    }
}

void draft_length_note_sequence(draft_length *d, int32_t n_drafts, int32_t n_accepted)
{
    for (int32_t i = 0; i < MIN(n_drafts, n_accepted + 1); i++) {
        d->n_reached[i]++;
        d->n_accepted[i] += i < n_accepted;
    }
}

/* ---- The cost of verifying ---- */

static double drafts_per_sequence(verify_size size)
{
    return (size.n_drafts + PADDING_WEIGHT * size.n_padding) / size.n_seqs;
}

double draft_length_verify_cost(const draft_length *d, verify_size size)
{
    return 1 + VERIFY_SHARE + d->by_size[size.n_seqs - 1].draft_share * drafts_per_sequence(size);
}

void draft_length_note_verify_time(draft_length *d, verify_size size, double seconds)
{
    step_times *times = &d->by_size[size.n_seqs - 1];
    if (drafts_per_sequence(size) == 0) {
        update_time(&times->plain_seconds, seconds);
        /* A share so high that nothing is verified any more could not be corrected by a measurement. */
        if (times->draft_share > PRIOR_DRAFT_SHARE)
            times->draft_share = PRIOR_DRAFT_SHARE + DECAY * (times->draft_share - PRIOR_DRAFT_SHARE);
    } else if (times->plain_seconds > 0) {
        double share = MAX(seconds / times->plain_seconds - 1, 0) / drafts_per_sequence(size);
        /* A draft costs no more than a step of its own, so anything above that is noise. */
        times->draft_share += RISING * (MIN(share, 1) - times->draft_share);
    }
}

/* ---- One sequence's drafts ---- */

double draft_history_acceptance(const draft_history *h, double usual)
{
    return MAX(1 - (1 - usual) * (h->n_rejected + 1) / (h->n_usually_rejected + 1), 0);
}

static void scale_history(draft_history *h, double factor)
{
    h->n_rejected *= factor;
    h->n_usually_rejected *= factor;
}

void draft_history_note(draft_history *h, double usual, bool is_accepted)
{
    scale_history(h, HISTORY_DRAFT_DECAY);
    h->n_rejected += !is_accepted;
    h->n_usually_rejected += 1 - usual;
}

void draft_history_fade(draft_history *h)
{
    scale_history(h, HISTORY_STEP_DECAY);
}
