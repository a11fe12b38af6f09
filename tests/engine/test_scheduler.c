/* The scheduler and its batches, with no device. A model of a few lines stands in for one: it keeps tokens
 * in pages and a running hash in the slot, and its next token depends on all of both. */
#include "audit.h"
#include "base/log.h"
#include "engine/batch.h"
#include "engine/scheduler.h"
#include "ops/random.h"
#include "ops/rounds.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum {
    MAX_PAGES = 16,
    MAX_SLOTS = 8,
    MAX_SNAPSHOTS = 8,
    MAX_ROWS = 200,
    MAX_BATCH_ROWS = MAX_ROWS + MAX_SLOTS * MAX_DRAFTS,
    MAX_SEQUENCES = 24,
    VOCABULARY = 1000
};

typedef struct {
    sequence seq;
    int32_t tokens[MAX_PAGES * PAGE_TOKENS]; /* these outlast the sequence */
    int32_t next_position;                   /* of the next result */
    bool is_live;
} job;

typedef struct {
    int32_t pages[MAX_PAGES][PAGE_TOKENS];
    int32_t draft_pages[MAX_PAGES][PAGE_TOKENS]; /* each row's next token */
    uint64_t slots[MAX_SLOTS + MAX_SNAPSHOTS];
} memory;

typedef struct {
    scheduler scheduler;
    bool is_cached, is_recurrent;
    job jobs[MAX_SEQUENCES];
    int32_t n_jobs, n_completed;
    const step *in_flight;
    int32_t results[2][MAX_BATCH_ROWS], n_kept[MAX_SLOTS];

    memory device, host;
    int32_t n_copies[COPY_FROM_HOST + 1][2], n_pauses;
    int32_t slot_tokens[1 + MAX_DRAFTS][MAX_SLOTS];
    int32_t n_accepted, n_rejected;
} world;

static uint64_t hash_tokens(const int32_t *tokens, int32_t count)
{
    uint64_t hash = 0;
    for (int32_t i = 0; i < count; i++)
        hash = random_bits(hash, (uint64_t)tokens[i]);
    return hash;
}

/* Returns the hash of the row's token and all before it. */
static uint64_t run_row(world *w, const batch *b, int32_t index)
{
    batch_row row = b->rows[index];
    batch_seq seq = b->seqs[row.seq];
    assert_int_equal(row.position - seq.position, index - seq.first_row);
    assert_int_equal(row.slot, seq.slot);
    assert_true(row.position < b->counts.max_length);
    assert_true(index >= b->counts.n_generating || b->counts.n_generating > b->counts.n_seqs ||
                (row.seq == index && seq.n_rows == 1));
    if (row.slot == NO_SLOT)
        return 0;

    const int32_t *pages = b->pages + row.first_page;
    int32_t token = b->tokens[index] == TOKEN_FROM_SLOT ? w->slot_tokens[0][row.slot] : b->tokens[index];
    int32_t page = pages[row.position / PAGE_TOKENS];
    const pool_item *written = &w->scheduler.cache.pages.device.items[page];
    assert_true(written->n_holders == 1 && !written->has_key);
    w->device.pages[page][row.position % PAGE_TOKENS] = token;
    uint64_t *slot = &w->device.slots[row.slot];
    *slot = random_bits(row.position == 0 ? 0 : *slot, (uint64_t)token);
    uint64_t hash = 0;
    for (int32_t p = 0; p <= row.position; p++)
        hash = random_bits(hash, (uint64_t)w->device.pages[pages[p / PAGE_TOKENS]][p % PAGE_TOKENS]);
    assert_true(hash == *slot || !w->is_recurrent);
    return hash;
}

static void run_copy(world *w, state_copy copy)
{
    memory *to = copy.route == COPY_TO_HOST ? &w->host : &w->device;
    const memory *from = copy.route == COPY_FROM_HOST ? &w->host : &w->device;
    if (copy.is_page) {
        memcpy(to->pages[copy.to], from->pages[copy.from], sizeof to->pages[0]);
        memcpy(to->draft_pages[copy.to], from->draft_pages[copy.from], sizeof to->pages[0]);
    } else {
        to->slots[copy.to] = from->slots[copy.from];
    }
    w->n_copies[copy.route][copy.is_page]++;
}

static void run_seqs(world *w, const batch *b, const batch_seq *seqs, int32_t n_seqs, int32_t first_row,
                     uint64_t *hashes)
{
    for (const batch_seq *seq = seqs; seq < seqs + n_seqs; seq++) {
        assert_int_equal(seq->position, b->rows[first_row + seq->first_row].position);
        for (int32_t i = first_row + seq->first_row; i < first_row + seq->first_row + seq->n_rows; i++)
            hashes[i] = run_row(w, b, i);
    }
}

/* The rows have advanced the slots, which a round must not. */
static void keep_accepted(world *w, const batch *b, const int32_t *tokens, const uint64_t *earlier_slots)
{
    static sample_result results[MAX_BATCH_ROWS];
    for (int32_t i = 0; i < b->counts.n_rows; i++)
        results[i].token = tokens[i];
    accept_args accept = {b->counts.n_rows, b->counts.n_seqs, b->seqs,           b->rows,  b->tokens,
                          results,          b->next_tokens,   w->slot_tokens[0], b->drafts};
    for (int32_t i = 0; i < b->counts.n_seqs; i++) {
        int32_t n_offered = b->seqs[i].n_rows;
        accept_sequence(&accept, i);
        w->n_kept[i] = b->seqs[i].n_rows;
        w->n_accepted += w->n_kept[i] - 1;
        w->n_rejected += n_offered - w->n_kept[i];
    }
    uint64_t ignored[MAX_BATCH_ROWS];
    memcpy(w->device.slots, earlier_slots, MAX_SLOTS * sizeof *earlier_slots);
    run_seqs(w, b, b->seqs, b->counts.n_seqs, 0, ignored);
}

static int32_t *cached_at(int32_t (*pages)[PAGE_TOKENS], const batch *b, batch_row row, int32_t position)
{
    assert_in_range(row.first_page + position / PAGE_TOKENS, 0, b->counts.n_pages - 1);
    return &pages[b->pages[row.first_page + position / PAGE_TOKENS]][position % PAGE_TOKENS];
}

/* Two drafts in three are right, if the draft layer's rows are. */
static void make_drafts(world *w, const batch *b, int32_t n_drafts, const uint64_t *hashes)
{
    for (int32_t i = 0; i < b->counts.n_rows; i++) {
        batch_row row = b->rows[i];
        if (row.slot != NO_SLOT)
            *cached_at(w->device.draft_pages, b, row, row.position) =
                b->next_tokens[i] == TOKEN_FROM_SLOT ? w->slot_tokens[0][row.slot] : b->next_tokens[i];
    }
    for (int32_t i = 0; i < b->counts.n_seqs && n_drafts > 0; i++) {
        uint64_t hash = hashes[b->drafts.last_rows[i]];
        batch_row last = batch_draft_view(b, 0).rows[i];
        for (int32_t p = 0; p < last.position; p++)
            assert_int_equal(*cached_at(w->device.draft_pages, b, last, p),
                             *cached_at(w->device.pages, b, last, p + 1));
        for (int32_t j = 0; j < n_drafts && batch_draft_view(b, j).rows[i].slot != NO_SLOT; j++) {
            batch_row row = batch_draft_view(b, j).rows[i];
            assert_int_equal(row.position, b->rows[b->drafts.last_rows[i]].position + j);
            assert_int_equal(b->drafts.requests[j * b->counts.n_seqs + i].position, row.position + 2);
            *cached_at(w->device.draft_pages, b, row, row.position) = w->slot_tokens[j][row.slot];
            hash = random_bits(hash, (uint64_t)w->slot_tokens[j][row.slot]);
            w->slot_tokens[j + 1][row.slot] = (int32_t)((hash + (hash / VOCABULARY % 3 == 0)) % VOCABULARY);
        }
    }
}

/* From a copy of the block alone, as a device or another process would. */
static void run_step(world *w, const step *planned, int32_t *results)
{
    static uint64_t written[8192];
    int32_t n_padding = planned->n_generating == planned->n_items ? MAX_SLOTS - planned->n_items : 0;
    size_t n_bytes =
        batch_write(written, planned, batch_count(planned, n_padding, w->scheduler.drafting.most)).n_bytes;
    void *block = memcpy(xmalloc(n_bytes), written, n_bytes);
    batch b = batch_at(block, *(batch_counts *)block);

    for (int32_t i = 0; i < planned->n_copies; i++)
        run_copy(w, planned->copies[i]);
    for (int32_t i = 0; planned->round_rows > 0 && i < b.counts.n_seqs; i++)
        feed_sequence(&(feed_args){batch_view_of(&b), b.tokens, w->slot_tokens[1], MAX_SLOTS}, i);
    uint64_t hashes[MAX_BATCH_ROWS] = {0}, earlier_slots[MAX_SLOTS];
    memcpy(earlier_slots, w->device.slots, sizeof earlier_slots);
    recurrence_pause pause = batch_pause_of(&b);
    run_seqs(w, &b, pause.n_seqs > 0 ? pause.before : b.seqs, b.counts.n_seqs, 0, hashes);
    for (int32_t i = 0; i < pause.n_seqs; i++, w->n_pauses++)
        run_copy(w, pause.copies[i]);
    run_seqs(w, &b, pause.after, pause.n_seqs, pause.first_row, hashes);

    for (int32_t i = 0; i < b.counts.n_outputs; i++) {
        results[i] = (int32_t)(hashes[b.output_rows[i]] % VOCABULARY);
        if (b.requests[i].slot != NO_SLOT)
            w->slot_tokens[0][b.requests[i].slot] = results[i];
    }
    if (planned->round_rows > 0)
        keep_accepted(w, &b, results, earlier_slots);
    if (b.counts.max_drafts > 0)
        make_drafts(w, &b, planned->n_drafts, hashes);
    for (const step_item *item = planned->items; item < planned->items + planned->n_items; item++)
        if (item->end_snapshot != NO_SLOT)
            run_copy(w, (state_copy){.to = item->end_snapshot, .from = item->slot});
    free(block);
}

static void remove_job(world *w, job *j)
{
    scheduler_remove(&w->scheduler, &j->seq);
    sequence_destroy(&j->seq);
    j->is_live = false;
}

static void apply_step(world *w, const step *done, const int32_t *results)
{
    for (const step_item *item = done->items; item < done->items + done->n_items; item++) {
        job *j = (job *)item->seq;
        int32_t n_results = done->round_rows > 0 ? w->n_kept[item - done->items] : item->n_outputs;
        for (int32_t i = 0; j && i < n_results; i++) {
            int32_t position = item->position + item->n_rows - item->n_outputs + 1 + i;
            assert_true(j->is_live);
            assert_int_equal(position, j->next_position++);
            assert_int_equal(results[i], hash_tokens(j->seq.tokens, position) % VOCABULARY);
            if (position >= j->seq.n_prompt)
                j->tokens[position] = j->seq.tokens[j->seq.n_known++] = results[i];
        }
        results += done->round_rows > 0 ? done->round_rows : item->n_outputs;
    }
    scheduler_complete(&w->scheduler, done);
    for (const step_item *item = done->items; item < done->items + done->n_items; item++) {
        job *j = (job *)item->seq;
        if (j && j->next_position == j->seq.max_length) {
            remove_job(w, j);
            w->n_completed++;
        }
    }
}

/* The sequences that run are the oldest. */
static void audit(const world *w)
{
    int32_t n_running = 0, n_waiting = 0;
    for (const job *j = w->jobs; j < w->jobs + w->n_jobs; j++) {
        if (!j->is_live)
            continue;
        bool is_waiting = j->seq.slot == NO_SLOT;
        assert_true(is_waiting || n_waiting == 0);
        (*(is_waiting ? &n_waiting : &n_running))++;
    }
    assert_int_equal(n_running, w->scheduler.running.length);
    assert_int_equal(n_waiting, w->scheduler.waiting.length);
    audit_scheduler(&w->scheduler, w->in_flight);
}

/* One turn of the engine's loop. Returns the step that it planned. */
static const step *turn(world *w)
{
    uint64_t n_steps = w->scheduler.n_steps;
    const step *next = scheduler_plan(&w->scheduler);
    assert_true(next || w->in_flight || !scheduler_oldest(&w->scheduler));
    if (next) {
        assert_true(next->n_rows <= w->scheduler.max_rows);
        run_step(w, next, w->results[n_steps % 2]);
    }
    if (w->in_flight)
        apply_step(w, w->in_flight, w->results[(n_steps + 1) % 2]);
    if (next && w->scheduler.drafting.most > 0)
        apply_step(w, next, w->results[n_steps % 2]);
    else
        w->in_flight = next;
    audit(w);
    return next;
}

/* The prompt starts with n_shared of the tokens of `earlier`. */
static job *add_sequel(world *w, const job *earlier, int32_t n_shared, int32_t n_prompt, int32_t max_tokens,
                       bool is_scored)
{
    job *j = &w->jobs[w->n_jobs++];
    for (int32_t i = 0; i < n_prompt; i++)
        j->tokens[i] = i < n_shared ? earlier->tokens[i]
                                    : (int32_t)(random_bits((uint64_t)w->n_jobs, (uint64_t)i) % VOCABULARY);
    sequence_init(&j->seq, j->tokens, n_prompt, max_tokens);
    if (w->is_cached)
        sequence_enable_caching(&j->seq, span_of(""), w->scheduler.drafting.most > 0);
    j->seq.id = (uint64_t)w->n_jobs;
    j->seq.prompt_n_top = is_scored ? 0 : NO_LOGPROBS;
    j->next_position = is_scored ? 1 : n_prompt;
    j->is_live = true;
    scheduler_add(&w->scheduler, &j->seq);
    return j;
}

static job *add_job(world *w, int32_t n_prompt, int32_t max_tokens, bool is_scored)
{
    return add_sequel(w, NULL, 0, n_prompt, max_tokens, is_scored);
}

/* With snapshots the model is recurrent, and cached. */
static world *world_create(int32_t max_rows, cache_sizes sizes)
{
    world *w = xcalloc(1, sizeof *w);
    scheduler_init(&w->scheduler, max_rows, sizes);
    w->is_cached = sizes.n_snapshots > 0;
    w->is_recurrent = true;
    return w;
}

/* Returns how many steps it took. */
static uint64_t run_all(world *w)
{
    uint64_t n_steps = w->scheduler.n_steps;
    while (scheduler_oldest(&w->scheduler) || w->in_flight)
        turn(w);
    return w->scheduler.n_steps - n_steps;
}

static void world_finish(world *w)
{
    run_all(w);
    scheduler_destroy(&w->scheduler);
    free(w);
}

static void assert_item(const step *s, int32_t index, const job *j, int32_t position, int32_t n_rows)
{
    assert_true(index < s->n_items);
    assert_ptr_equal(s->items[index].seq, &j->seq);
    assert_int_equal(s->items[index].position, position);
    assert_int_equal(s->items[index].n_rows, n_rows);
}

static void test_generating_comes_first_and_prompts_fill_the_step(void **state)
{
    (void)state;
    world *w = world_create(37, (cache_sizes){.n_slots = 4, .n_pages = 8});
    job *a = add_job(w, 10, 5, false), *b = add_job(w, 70, 5, false), *c = add_job(w, 50, 5, false);
    const step *s = turn(w);
    assert_item(s, 0, a, 0, 10);
    assert_item(s, 1, b, 0, 27);
    s = turn(w);
    assert_item(s, 0, a, 10, 1);
    assert_item(s, 1, b, 27, 36);
    s = turn(w);
    assert_int_equal(s->n_generating, 1);
    assert_int_equal(s->n_outputs, 2);
    assert_item(s, 1, b, 63, 7);
    assert_item(s, 2, c, 0, 29);
    world_finish(w);
}

static void test_no_row_is_planned_past_max_tokens(void **state)
{
    (void)state;
    world *w = world_create(100, (cache_sizes){.n_slots = 1, .n_pages = 1});
    job *j = add_job(w, 63, 2, false);
    assert_item(turn(w), 0, j, 0, 63);
    assert_item(turn(w), 0, j, 63, 1);
    assert_null(turn(w));
    assert_int_equal(w->n_completed, 1);
    world_finish(w);
}

static void test_the_newest_is_preempted_and_keeps_its_late_token(void **state)
{
    (void)state;
    world *w = world_create(200, (cache_sizes){.n_slots = 2, .n_pages = 2});
    job *older = add_job(w, 64, 2, false), *newer = add_job(w, 20, 10, false);
    turn(w);
    assert_int_equal(newer->seq.n_known, 20);
    const step *s = turn(w);
    assert_int_equal(s->n_items, 1);
    assert_item(s, 0, older, 64, 1);
    assert_int_equal(w->scheduler.n_preemptions, 1);
    assert_int_equal(newer->seq.n_known, 21);

    assert_null(turn(w));
    s = turn(w);
    assert_item(s, 0, newer, 0, 21);
    assert_int_equal(s->n_outputs, 1);
    world_finish(w);
}

static const cache_sizes ROOMY = {.n_slots = 2, .n_pages = MAX_PAGES, .n_snapshots = MAX_SNAPSHOTS};

static int32_t cached_of_sequel(world *w, const job *earlier, int32_t n_shared, int32_t n_prompt)
{
    const job *j = add_sequel(w, earlier, n_shared, n_prompt, 1, false);
    run_all(w);
    return j->seq.n_cached;
}

static void test_a_snapshot_costs_a_prompt_no_step(void **state)
{
    (void)state;
    world *w = world_create(192, ROOMY);
    const job *j = add_job(w, 192, 1, false);
    assert_int_equal(run_all(w), 1);
    assert_int_equal(cached_of_sequel(w, j, 191, 200), 128);
    assert_int_equal(cached_of_sequel(w, j, 192, 200), 192);
    world_finish(w);
}

static void test_an_output_leaves_only_its_last_snapshot(void **state)
{
    (void)state;
    world *w = world_create(200, ROOMY);
    const job *j = add_job(w, 70, 187, false);
    run_all(w);
    assert_int_equal(cached_of_sequel(w, j, 257, 260), 256);
    assert_int_equal(cached_of_sequel(w, j, 200, 260), 64);
    assert_int_equal(cached_of_sequel(w, j, 200, 260), 192);
    world_finish(w);
}

/* The fault: an entry is published when its step is planned, before the device has written it. */
static void test_nothing_is_found_before_its_step_has_finished(void **state)
{
    (void)state;
    world *w = world_create(200, ROOMY);
    const job *first = add_job(w, 130, 1, false);
    turn(w);
    assert_int_equal(cached_of_sequel(w, first, 130, 130), 0);
    assert_int_equal(cached_of_sequel(w, first, 130, 130), 128);
    world_finish(w);
}

static void test_the_least_recently_used_prefix_is_evicted_from_its_end(void **state)
{
    (void)state;
    world *w = world_create(200, (cache_sizes){.n_slots = 1, .n_pages = 5});
    w->is_cached = true;
    w->is_recurrent = false;
    const job *reused = add_job(w, 129, 1, false), *unused = add_job(w, 129, 1, false);
    run_all(w);
    assert_int_equal(cached_of_sequel(w, reused, 129, 129), 128);
    add_job(w, 100, 1, false);
    run_all(w);
    assert_int_equal(cached_of_sequel(w, reused, 129, 129), 128);
    assert_int_equal(cached_of_sequel(w, unused, 129, 129), 64);
    world_finish(w);
}

static void test_a_preempted_sequence_resumes_from_the_cache(void **state)
{
    (void)state;
    world *w = world_create(200, (cache_sizes){.n_slots = 2, .n_pages = 4, .n_snapshots = 4});
    add_job(w, 10, 56, false);
    const job *newer = add_job(w, 120, 70, true);
    while (w->scheduler.n_preemptions == 0 || newer->seq.slot == NO_SLOT)
        turn(w);
    assert_int_equal(w->in_flight->items[0].position, 128);
    assert_int_equal(newer->seq.n_cached, 0);
    world_finish(w);
}

static int32_t pick(uint64_t *key, int32_t low, int32_t high)
{
    *key = random_bits(*key, 0);
    return low + (int32_t)(*key % (uint64_t)(high - low + 1));
}

static void add_random_job(world *w, uint64_t *key)
{
    int32_t max_length = MIN(w->scheduler.cache.pages.device.size, 4) * PAGE_TOKENS;
    int32_t length = pick(key, 2, max_length), n_prompt = pick(key, 1, length);
    if (pick(key, 0, 3) == 0)
        n_prompt = MIN(ROUND_UP(n_prompt, PAGE_TOKENS), length);
    const job *earlier = &w->jobs[pick(key, 0, w->n_jobs)];
    add_sequel(w, earlier, pick(key, 0, 2 * n_prompt), n_prompt, length - n_prompt,
               n_prompt == length || pick(key, 0, 3) == 0);
}

/* Uncached, cached with pages alone, or cached and recurrent. */
static world *random_world(uint64_t seed, uint64_t *key)
{
    cache_sizes sizes = {0};
    sizes.n_slots = pick(key, 1, MAX_SLOTS);
    sizes.n_pages = pick(key, 1, MAX_PAGES);
    sizes.n_host_pages = pick(key, 0, MAX_PAGES);
    sizes.n_snapshots = seed % 5 > 1 ? pick(key, 1, MAX_SNAPSHOTS) : 0;
    sizes.n_host_snapshots = pick(key, 0, MAX_SNAPSHOTS);
    world *w = world_create(pick(key, sizes.n_slots, seed % 3 ? MAX_ROWS : 12), sizes);
    w->is_cached = seed % 5 > 0;
    w->is_recurrent = seed % 5 != 1;
    if (seed % 2 == 1)
        draft_length_init(&w->scheduler.drafting, pick(key, 1, MAX_DRAFTS), true, sizes.n_slots);
    return w;
}

static uint64_t running_seed;

static void test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing(void **state)
{
    (void)state;
    int64_t n_preemptions = 0, n_pauses = 0, n_restored = 0, n_fetched_pages = 0, n_fetched_slots = 0;
    int64_t n_accepted = 0, n_rejected = 0;
    const char *asked = getenv("GLIM_SIMULATIONS");
    uint64_t n_seeds = MAX(asked ? strtoull(asked, NULL, 10) : 0, 400);
    for (uint64_t seed = running_seed = 0; seed < n_seeds; running_seed = ++seed) {
        uint64_t key = seed;
        world *w = random_world(seed, &key);
        while (w->n_jobs < MAX_SEQUENCES || scheduler_oldest(&w->scheduler)) {
            if (w->n_jobs < MAX_SEQUENCES && pick(&key, 0, 9) == 0)
                add_random_job(w, &key);
            sequence *victim = scheduler_find(&w->scheduler, (uint64_t)pick(&key, 1, 30 * MAX_SEQUENCES));
            if (victim)
                remove_job(w, (job *)victim);
            turn(w);
        }
        n_preemptions += (int64_t)w->scheduler.n_preemptions;
        n_pauses += w->n_pauses;
        n_accepted += w->n_accepted;
        n_rejected += w->n_rejected;
        n_restored += w->is_recurrent ? (int64_t)w->scheduler.n_prefix_hits / PAGE_TOKENS : 0;
        n_fetched_pages += w->n_copies[COPY_FROM_HOST][true];
        n_fetched_slots += w->n_copies[COPY_FROM_HOST][false];
        world_finish(w);
    }
    assert_true(n_preemptions > 100 && n_pauses > 100 && n_restored > 100);
    assert_true(n_fetched_pages > 20 && n_fetched_slots > 20);
    assert_true(n_accepted > 1000 && n_rejected > 1000);
}

static int name_last_seed(void **state)
{
    (void)state;
    print_message("the simulations ended at seed %llu\n", (unsigned long long)running_seed);
    return 0;
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_generating_comes_first_and_prompts_fill_the_step),
        cmocka_unit_test(test_no_row_is_planned_past_max_tokens),
        cmocka_unit_test(test_the_newest_is_preempted_and_keeps_its_late_token),
        cmocka_unit_test(test_a_snapshot_costs_a_prompt_no_step),
        cmocka_unit_test(test_an_output_leaves_only_its_last_snapshot),
        cmocka_unit_test(test_nothing_is_found_before_its_step_has_finished),
        cmocka_unit_test(test_the_least_recently_used_prefix_is_evicted_from_its_end),
        cmocka_unit_test(test_a_preempted_sequence_resumes_from_the_cache),
        cmocka_unit_test_teardown(test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing,
                                  name_last_seed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
