/* Which sequences decode in a pipeline's next step. A step takes one stage's share of them, so that every
 * stage has a batch to work on, and those that have waited longest go first. */
#include "engine/scheduler/scheduler_internal.h"

static bool awaits_turn(const scheduler *s, const sequence *seq)
{
    return seq->sits_out && is_ready_to_decode(seq) && !scheduler_is_in_pipeline(s, seq);
}

/* The earliest step that was the latest for a sequence which awaits its turn, or UINT64_MAX. */
static uint64_t find_longest_wait(const scheduler *s)
{
    uint64_t earliest = UINT64_MAX;
    for (const sequence *seq = s->running.first; seq; seq = seq->next)
        if (awaits_turn(s, seq))
            earliest = MIN(earliest, seq->latest_step);
    return earliest;
}

void pipeline_choose_decodes(scheduler *s)
{
    int32_t n_decoding = 0;
    for (sequence *seq = s->running.first; seq; seq = seq->next) {
        n_decoding += sequence_is_decoding(seq);
        seq->sits_out = true;
    }
    int32_t n_places = CEIL_DIV(n_decoding, s->n_stages);
    for (uint64_t step; n_places > 0 && (step = find_longest_wait(s)) != UINT64_MAX;)
        for (sequence *seq = s->running.first; seq && n_places > 0; seq = seq->next)
            if (seq->latest_step == step && awaits_turn(s, seq)) {
                seq->sits_out = false;
                n_places--;
            }
}
