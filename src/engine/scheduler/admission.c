/* Admission: which waiting sequences get a slot and pages.
 *
 * They are considered by priority, then by how many of their group would be running before them, and then by
 * arrival. So the samples of one request cannot crowd out other requests.
 *
 * A prefix is computed once. A sequence whose prefix is being prefilled by a running one waits until that is
 * in the prefix cache. A sample of the same prompt waits until the running one has only its last token left,
 * and then forks from it. */
#include "engine/scheduler/scheduler_internal.h"

#include <stdlib.h>

enum {
    /* A sequence that waits for pages lets so many smaller ones pass, and then holds up the queue. */
    MAX_OVERTAKES = 16,
    /* Looking a prompt up takes time in proportion to its length. One plan therefore gives up on long prompts
     * after so many have had to go on waiting, and on all prompts after so many. */
    MAX_LONG_DEFERRALS = 16,
    MAX_DEFERRALS = 256,
    LONG_PROMPT_TOKENS = 1024,
    /* A fork takes one more step and a copy of the slot, which fewer tokens do not repay. */
    MIN_FORKED_TOKENS = 16,
    /* Fetches from one prefill server may hold so many slots, and never more than half of them, so that a
     * server which freezes cannot keep all other requests waiting. */
    MAX_FETCHES_PER_SOURCE = 8,
};

typedef struct {
    sequence *seq;
    int32_t share; /* the members of its group that are running, or are ahead of it */
} candidate_seq;

/* One pass over the candidates. */
typedef struct {
    scheduler *s;
    const candidate_seq *blocked; /* the first that found too few pages, or null */
    bool has_admitted;
} admission_pass;

static bool is_source_busy(const scheduler *s, uint64_t source)
{
    int32_t n_fetching = 0;
    for (const sequence *seq = s->remote_kv_wait.first; seq; seq = seq->next)
        n_fetching += seq->has_remote_prefill && seq->remote_source == source;
    return n_fetching >= MAX(MIN(s->cache.slots.size / 2, MAX_FETCHES_PER_SOURCE), 1);
}

/* ---- The order ---- */

static int compare_candidates(const void *left, const void *right)
{
    const candidate_seq *a = left, *b = right;
    if (a->seq->priority == b->seq->priority && a->share != b->share)
        return a->share < b->share ? -1 : 1;
    return is_more_senior(b->seq, a->seq) - is_more_senior(a->seq, b->seq);
}

/* Fills s->candidates, and returns their number. */
static size_t list_candidates(scheduler *s)
{
    for (sequence *seq = s->waiting.first; seq; seq = seq->next)
        if (seq->group)
            seq->group->n_candidates = 0;
    buffer_truncate(&s->candidates, 0);
    bool is_sorted = true;
    candidate_seq previous = {0};
    for (sequence *seq = s->waiting.first; seq; seq = seq->next) {
        candidate_seq next = {.seq = seq,
                              .share = group_running(seq) + (seq->group ? seq->group->n_candidates++ : 0)};
        if (next.share >= s->cache.slots.size || seq->is_waiting_for_mask)
            continue;
        is_sorted = is_sorted && (!previous.seq || compare_candidates(&previous, &next) < 0);
        buffer_append(&s->candidates, &next, sizeof next);
        previous = next;
    }
    size_t count = s->candidates.length / sizeof previous;
    if (!is_sorted)
        qsort(s->candidates.data, count, sizeof previous, compare_candidates);
    return count;
}

/* ---- Computing a prefix once ---- */

/* The waiting sequence cannot start before this prefill has come far enough, so it lends it its own rank. */
static void lend_rank(running_prefill *p, const sequence *seq, cache_match match)
{
    p->priority = MIN(p->priority, seq->priority);
    p->length = MIN(p->length, sequence_prefill_length(seq) - match.n_usable * PAGE_TOKENS);
}

static int32_t earlier_request(int32_t requested, int32_t position)
{
    return requested > 0 ? MIN(requested, position) : position;
}

/* A sample computes at least the prompt's last token itself, since that gives it its first output. */
static int32_t fork_position_of(const scheduler *s, const sequence *seq)
{
    int32_t position = sequence_prefill_length(seq) - 1;
    return s->model->is_deterministic ? position / PREFILL_CHUNK_ALIGNMENT * PREFILL_CHUNK_ALIGNMENT
                                      : position;
}

/* A running sample of the same prompt that has not passed the place of the fork, or null. A sequence that
 * wants its prompt's log-probabilities has to compute them itself. */
static running_prefill *find_parent(const scheduler *s, const sequence *seq)
{
    if (seq->prompt_number == 0 || seq->n_reached > 0 || seq->prompt_n_top != NO_LOGPROBS)
        return NULL;
    for (running_prefill *p = s->prefills; p < s->prefills + s->n_prefills; p++)
        if (p->seq->group == seq->group && p->seq->prompt_number == seq->prompt_number &&
            p->seq->n_computed <= fork_position_of(s, seq))
            return p;
    return NULL;
}

/* How many leading pages a running sequence has in common with these keys, if it has yet to publish some of
 * them. Otherwise 0. Keys are chained hashes, so once two differ, all later ones do. */
static int32_t count_coming_pages(const sequence *running, const block_hash *keys, int32_t n_keys)
{
    int32_t low = running->n_published, high = MIN(n_keys, running->n_keys);
    if (low >= high || !block_hash_equal(&running->keys[low], &keys[low]))
        return 0;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (block_hash_equal(&running->keys[middle], &keys[middle]))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The running prefill that will publish the most of a waiting sequence's pages, or null. */
static running_prefill *find_provider(const scheduler *s, sequence *seq, int32_t *n_pages)
{
    int32_t n_keys = kv_cache_reusable_pages(seq);
    const block_hash *keys = sequence_keys(seq, n_keys);
    running_prefill *best = NULL;
    *n_pages = 0;
    for (running_prefill *p = s->prefills; p < s->prefills + s->n_prefills; p++) {
        int32_t n_coming = count_coming_pages(p->seq, keys, n_keys);
        if (n_coming > *n_pages) {
            best = p;
            *n_pages = n_coming;
        }
    }
    return best;
}

/* Reads a sequence's prefix from the disk, when its turn comes. It does so once, since the read may fail, or
 * the blocks may be evicted again before it is admitted. */
static bool waits_for_disk(prefix_cache *cache, sequence *seq, cache_match match)
{
    if (seq->disk_read > 0)
        return seq->disk_read == prefix_cache_disk_read(cache);
    if (prefix_cache_disk_read(cache) > 0)
        return true;
    prefix_cache_load_from_disk(cache, seq->keys, match.n_with_disk);
    seq->disk_read = prefix_cache_disk_read(cache);
    return seq->disk_read > 0;
}

/* ---- Admitting one sequence ---- */

static bool may_overtake(const admission_pass *pass, const candidate_seq *c)
{
    const candidate_seq *blocked = pass->blocked;
    return !blocked || (blocked->seq->n_overtaken < MAX_OVERTAKES &&
                        c->seq->priority == blocked->seq->priority && c->share == blocked->share);
}

/* Preempts one running sequence, if the waiting one has a better claim than it. Once something has been
 * admitted, the step's copies may read any running sequence's state, so nothing is preempted then. */
static bool preempt_for(admission_pass *pass, const sequence *seq)
{
    scheduler *s = pass->s;
    sequence *victim = pass->has_admitted || pass->blocked ? NULL : scheduler_preemption_victim(s);
    if (victim && victim->priority > seq->priority)
        scheduler_preempt(s, victim, "a request of higher priority needs its place");
    else if (victim && victim->priority == seq->priority && group_running(seq) == 0 &&
             group_running(victim) > 1)
        scheduler_preempt(s, victim, "its other samples are running while another request has no place");
    else
        return false;
    int32_t count = 0;
    for (int32_t i = 0; i < s->n_prefills; i++)
        if (s->prefills[i].seq != victim)
            s->prefills[count++] = s->prefills[i];
    s->n_prefills = count;
    return true;
}

static void finish_admission(admission_pass *pass, sequence *seq, int32_t n_cached)
{
    scheduler *s = pass->s;
    if (seq->n_reached == 0 && seq->keys && seq->prompt_n_top == NO_LOGPROBS) {
        seq->n_cached = n_cached;
        s->n_prefix_queries += (uint64_t)seq->n_prompt;
        s->n_prefix_hits += (uint64_t)seq->n_computed;
    }
    scheduler_start_running(s, seq);
    seq->awaits_fetch = seq->has_remote_prefill;
    if (seq->has_remote_prefill)
        scheduler_wait_for_remote_kv(s, seq);
    else
        prefill_list(s, seq);
    pass->has_admitted = true;
    if (pass->blocked)
        pass->blocked->seq->n_overtaken++;
}

/* Returns false if the sequence goes on waiting. */
static bool try_fork(admission_pass *pass, sequence *seq, running_prefill *parent)
{
    scheduler *s = pass->s;
    int32_t position = fork_position_of(s, seq);
    if (parent->seq->n_computed < position) {
        parent->fork_position = earlier_request(parent->fork_position, position);
        return false;
    }
    if (parent->seq->is_loading || !kv_cache_can_fork(&s->cache, seq, parent->seq))
        return false;
    seq->slot = block_pool_take(&s->cache.slots);
    kv_cache_fork(&s->cache, seq, parent->seq);
    finish_admission(pass, seq, parent->seq->n_cached);
    return true;
}

/* Returns false if the sequence goes on waiting. */
static bool try_start(admission_pass *pass, const candidate_seq *c, cache_match match)
{
    scheduler *s = pass->s;
    sequence *seq = c->seq;
    int32_t n_uncached = sequence_prefill_length(seq) - match.n_usable * PAGE_TOKENS;
    if (!seq->has_remote_prefill && !prefill_has_room_for(s, seq, n_uncached))
        return false;
    while (s->cache.slots.n_free == 0 || !kv_cache_can_admit(&s->cache, seq, match)) {
        /* What a finishing transfer is about to free is worth waiting for. */
        bool will_have_more = prefix_cache_count_draining(&s->cache, s->cache.slots.n_free > 0) > 0;
        if (will_have_more || !preempt_for(pass, seq)) {
            s->is_short_of_memory |= !will_have_more;
            pass->blocked = pass->blocked ? pass->blocked : c;
            return false;
        }
        match = kv_cache_look_up(&s->cache, seq);
    }
    seq->slot = block_pool_take(&s->cache.slots);
    kv_cache_admit(&s->cache, seq, match);
    finish_admission(pass, seq, seq->n_computed);
    return true;
}

/* Returns false if the sequence goes on waiting. Even one that cannot start yet asks for the snapshot that it
 * will want then. */
static bool consider(admission_pass *pass, const candidate_seq *c)
{
    scheduler *s = pass->s;
    sequence *seq = c->seq;
    bool has_slot = s->cache.slots.n_free > 0;
    bool may_start = may_overtake(pass, c) && (has_slot || !pass->blocked);
    int32_t n_coming = 0;
    running_prefill *provider = seq->has_remote_prefill ? NULL : find_provider(s, seq, &n_coming);
    if (!may_start && !provider)
        return false;

    cache_match match = kv_cache_look_up(&s->cache, seq);
    running_prefill *parent = may_start && has_slot ? find_parent(s, seq) : NULL;
    if (parent && fork_position_of(s, seq) >= match.n_usable * PAGE_TOKENS + MIN_FORKED_TOKENS)
        return try_fork(pass, seq, parent);
    if (match.n_with_disk > MAX(match.n_usable, n_coming) && waits_for_disk(&s->cache, seq, match))
        return false;
    if (provider && n_coming > match.n_usable) {
        lend_rank(provider, seq, match);
        if (n_coming * PAGE_TOKENS > provider->seq->n_computed)
            provider->awaited_boundary = earlier_request(provider->awaited_boundary, n_coming * PAGE_TOKENS);
        return false;
    }
    return may_start && try_start(pass, c, match);
}

void admission_run(scheduler *s)
{
    size_t count = list_candidates(s);
    const candidate_seq *candidates = (const candidate_seq *)s->candidates.data;
    admission_pass pass = {.s = s};
    uint64_t busy_source = UINT64_MAX; /* the latest that was found busy */
    for (size_t i = 0, n_deferred = 0; i < count && n_deferred < MAX_DEFERRALS; i++) {
        const sequence *seq = candidates[i].seq;
        if (seq->has_remote_prefill &&
            (seq->remote_source == busy_source || is_source_busy(s, seq->remote_source))) {
            busy_source = seq->remote_source;
            continue;
        }
        /* Samples of one prompt all wait for the same parent, and must be there when it reaches the fork. */
        bool is_skipped =
            n_deferred >= MAX_LONG_DEFERRALS && seq->n_tokens > LONG_PROMPT_TOKENS && !find_parent(s, seq);
        if (!is_skipped && !consider(&pass, &candidates[i]))
            n_deferred++;
    }
}
