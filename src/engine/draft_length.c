#include "engine/draft_length.h"

#include "base/error.h"

#include <stdlib.h>

/* Counts fade with each step, towards this hope. So drafting that was suspended is soon tried again, for
 * about one step in twenty if no draft is ever accepted. */
static const double FADING = 0.98, HOPED_ACCEPTANCE = 0.7;
/* A step can be held up but not hurried, so a time falls at once, and rises by this share of the gap. */
static const double RISING = 0.125;
/* Times change as contexts grow, so a neighbour of the best length is measured again this often. */
enum { PROBE_PERIOD = 32 };

void draft_length_init(draft_length *d, int32_t most, bool is_fixed, int32_t max_seqs)
{
    *d = (draft_length){most, is_fixed, .by_size = xcalloc((size_t)max_seqs, sizeof *d->by_size)};
}

void draft_length_destroy(draft_length *d)
{
    free(d->by_size);
}

static int32_t fastest_length(const draft_length *d, const step_times *times, int32_t limit)
{
    double acceptance = HOPED_ACCEPTANCE, chance = 1, n_tokens = 1, best_rate = 1 / times->seconds[0];
    int32_t best = 0;
    for (int32_t i = 0; i < limit; i++) {
        /* A draft that is seldom reached counts as likely as the one before it. */
        acceptance = (d->n_accepted[i] + acceptance) / (d->n_reached[i] + 1);
        chance *= acceptance;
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
    limit = MIN(limit, d->most);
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

void draft_length_note_step(draft_length *d, int32_t n_seqs, int32_t n_drafts, double seconds)
{
    double *known = &d->by_size[n_seqs - 1].seconds[n_drafts];
    *known = *known == 0 || seconds < *known ? seconds : *known + RISING * (seconds - *known);
    for (int32_t i = 0; i < d->most; i++) {
        d->n_reached[i] *= FADING;
        d->n_accepted[i] *= FADING;
    }
}

void draft_length_note_sequence(draft_length *d, int32_t n_drafts, int32_t n_accepted)
{
    for (int32_t i = 0; i < MIN(n_drafts, n_accepted + 1); i++) {
        d->n_reached[i]++;
        d->n_accepted[i] += i < n_accepted;
    }
}
