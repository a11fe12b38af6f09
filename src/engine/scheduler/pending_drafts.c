/* Planning a step while the one before it is still verifying drafts.
 *
 * The scheduler counts those pending drafts as accepted, so it reserves pages for the furthest that a
 * sequence can get. The `rewind` operation corrects the step's positions on the device, and this file
 * corrects the scheduler's once the results have come. Whatever needs the exact position (grammar masks and
 * snapshots) is done after that, while the step runs. */
#include "engine/scheduler/scheduler_internal.h"

/* Steps are counted from 1, as in latest_step. */
static scheduler_output *step_numbered(scheduler *s, uint64_t number)
{
    return &s->steps[(number - 1) % (uint64_t)s->n_kept_steps];
}

void pending_drafts_settle(scheduler *s, const scheduled_seq *done)
{
    sequence *seq = done->seq;
    scheduled_seq *latest = &step_numbered(s, seq->latest_step)->items[seq->latest_index];
    seq->n_reached = seq->n_tokens - 1;
    seq->n_pending_drafts = 0;
    if (latest != done) {
        latest->position = seq->n_reached;
        seq->n_reached = scheduled_end(latest);
        seq->n_pending_drafts = scheduled_drafts(latest);
    }
    if (seq->slot != NO_SLOT)
        seq->n_computed = seq->n_reached;
}

void scheduler_take_late_snapshots(scheduler *s)
{
    const scheduler_output *step = step_numbered(s, s->n_steps);
    for (scheduled_seq *item = step->items; item < step->items + step->n_decodes; item++) {
        if (!item->is_rewound || !item->seq)
            continue;
        kv_cache_plan_snapshots(&s->cache, item, 0);
        if (item->end_snapshot != NO_SLOT)
            prefix_cache_list_copy(&s->cache, (state_copy){.to = item->end_snapshot, .from = item->slot});
    }
}
