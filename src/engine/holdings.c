#include "engine/holdings.h"

/* A sequence must compute its last known row, and any row whose score is still wanted. */
static int32_t most_reusable_pages(const sequence *seq)
{
    bool wants_scores = seq->prompt_n_top != NO_LOGPROBS && seq->n_reached < seq->n_prompt;
    int32_t n_rows = sequence_piece_rows(seq) - 1;
    return (wants_scores ? MIN(n_rows, seq->n_reached) : n_rows) / PAGE_TOKENS;
}

bool holdings_can_begin(const prefix_cache *c, sequence *seq, cache_match *match)
{
    int32_t n_keys = most_reusable_pages(seq);
    *match = seq->keys ? cache_look_up(c, sequence_keys(seq, n_keys), n_keys) : (cache_match){0};
    return pages_for(sequence_known_rows(seq)) - match->n_held <= c->pages.device.n_free;
}

void holdings_begin(prefix_cache *c, sequence *seq, cache_match match)
{
    cache_resume(c, seq->keys, match.n_usable, seq->pages, seq->slot);
    seq->n_pages = seq->n_published = match.n_usable;
    seq->n_computed = match.n_usable * PAGE_TOKENS;
    seq->fork_boundary = match.n_known * PAGE_TOKENS;
    seq->prompt_boundary = (sequence_piece_rows(seq) - 1) / PAGE_TOKENS * PAGE_TOKENS;
    bool has_pages = holdings_grow(c, seq, sequence_known_rows(seq));
    INVARIANT(has_pages);
}

bool holdings_grow(prefix_cache *c, sequence *seq, int32_t n_rows)
{
    int32_t n_pages = pages_for(n_rows);
    if (n_pages - seq->n_pages > c->pages.device.n_free)
        return false;
    while (seq->n_pages < n_pages)
        seq->pages[seq->n_pages++] = cache_take_page(c);
    return true;
}

static void release_turn_snapshot(prefix_cache *c, sequence *seq, bool wants_it_kept)
{
    if (seq->turn_snapshot != NO_SLOT)
        cache_release_snapshot(c, seq->turn_snapshot, wants_it_kept);
    seq->turn_snapshot = NO_SLOT;
}

void holdings_end(prefix_cache *c, sequence *seq)
{
    /* From the last, so that a prefix is evicted from its end. */
    while (seq->n_pages > 0)
        cache_release_page(c, seq->pages[--seq->n_pages]);
    release_turn_snapshot(c, seq, true);
}

static int32_t most_shared_rows(const sequence *seq)
{
    return seq->is_deterministic ? seq->n_prompt : INT32_MAX;
}

/* ---- Snapshots ---- */

/* The old one is given up only if it must be: the output may yet turn out to have ended before the new. */
static int32_t take_turn_snapshot(prefix_cache *c, sequence *seq)
{
    int32_t snapshot = cache_take_snapshot(c, true);
    if (snapshot != NO_SLOT)
        return snapshot;
    release_turn_snapshot(c, seq, false);
    return cache_take_snapshot(c, true);
}

static int32_t end_of(const step_item *item)
{
    return item->position + item->n_rows;
}

static void plan_snapshot_at(prefix_cache *c, step_item *item, int32_t boundary)
{
    if (boundary <= item->position || boundary > end_of(item))
        return;
    int32_t snapshot = cache_take_snapshot(c, false);
    if (snapshot == NO_SLOT)
        return;
    if (boundary < end_of(item) && item->inner_snapshot == NO_SLOT) {
        item->inner_snapshot = snapshot;
        item->inner_position = boundary;
    } else {
        item->n_rows = boundary - item->position;
        item->end_snapshot = snapshot;
    }
}

void holdings_plan_snapshots(prefix_cache *c, step_item *item)
{
    sequence *seq = item->seq;
    item->inner_snapshot = item->end_snapshot = NO_SLOT;
    if (!seq->keys || item->position >= most_shared_rows(seq))
        return;
    if (seq->fork_boundary < seq->prompt_boundary)
        plan_snapshot_at(c, item, seq->fork_boundary);
    plan_snapshot_at(c, item, seq->prompt_boundary);
    if (end_of(item) > seq->prompt_boundary && end_of(item) % PAGE_TOKENS == 0)
        item->end_snapshot = take_turn_snapshot(c, seq);
}

int32_t holdings_round_limit(const prefix_cache *c, const sequence *seq, int32_t position)
{
    bool takes_snapshots = seq->keys && c->snapshots.device.size > 0 && !seq->is_deterministic;
    return takes_snapshots ? PAGE_TOKENS - position % PAGE_TOKENS : INT32_MAX;
}

/* `seq` is null if it has stopped running, and so publishes nothing. Nor is there a key for a position that a
 * round fell short of. */
static void publish_snapshot(prefix_cache *c, sequence *seq, int32_t snapshot, int32_t position)
{
    if (snapshot == NO_SLOT)
        return;
    if (seq && position > seq->n_published * PAGE_TOKENS)
        seq = NULL;
    if (seq)
        snapshot = cache_publish_snapshot(c, snapshot, &seq->keys[position / PAGE_TOKENS - 1]);
    if (seq && position > seq->prompt_boundary) {
        release_turn_snapshot(c, seq, false);
        seq->turn_snapshot = snapshot;
    } else {
        cache_release_snapshot(c, snapshot, seq != NULL);
    }
}

void holdings_publish(prefix_cache *c, const step_item *item)
{
    sequence *seq = item->seq && item->seq->keys && item->seq->slot != NO_SLOT ? item->seq : NULL;
    if (seq) {
        int32_t n_rows = MIN(MIN(end_of(item), seq->n_computed), most_shared_rows(seq));
        int32_t n_full = MIN(n_rows / PAGE_TOKENS, sequence_known_pages(seq));
        const prefix_key *keys = sequence_keys(seq, n_full);
        for (int32_t i = seq->n_published; i < n_full; i++)
            seq->pages[i] = cache_publish_page(c, seq->pages[i], &keys[i]);
        seq->n_published = n_full;
    }
    publish_snapshot(c, seq, item->inner_snapshot, item->inner_position);
    publish_snapshot(c, seq, item->end_snapshot, end_of(item));
}
