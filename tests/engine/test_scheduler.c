/* The scheduler and its batches, with no device. A model of a few lines stands in for one: it keeps tokens
 * in pages and a running hash in the slot, and its next token depends on all of both. */
#include "base/log.h"
#include "engine/batch.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MAX_PAGES = 16, MAX_SLOTS = 8, MAX_ROWS = 200, MAX_SEQUENCES = 24, VOCABULARY = 1000 };

typedef struct {
    sequence seq;
    int32_t next_position; /* of the next result */
    bool is_live;
} job;

typedef struct {
    scheduler scheduler;
    job jobs[MAX_SEQUENCES];
    int32_t n_jobs, n_completed;
    const step *in_flight;
    int32_t results[2][MAX_ROWS + MAX_SLOTS];

    int32_t pages[MAX_PAGES][PAGE_TOKENS];
    uint64_t slots[MAX_SLOTS];
    int32_t slot_tokens[MAX_SLOTS];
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
    assert_true(index >= b->counts.n_generating || (row.seq == index && seq.n_rows == 1));
    if (row.slot == NO_SLOT)
        return 0;

    const int32_t *pages = b->pages + row.first_page;
    int32_t token = b->tokens[index] == TOKEN_FROM_SLOT ? w->slot_tokens[row.slot] : b->tokens[index];
    w->pages[pages[row.position / PAGE_TOKENS]][row.position % PAGE_TOKENS] = token;
    w->slots[row.slot] = random_bits(row.position == 0 ? 0 : w->slots[row.slot], (uint64_t)token);
    uint64_t hash = 0;
    for (int32_t p = 0; p <= row.position; p++)
        hash = random_bits(hash, (uint64_t)w->pages[pages[p / PAGE_TOKENS]][p % PAGE_TOKENS]);
    assert_int_equal(hash, w->slots[row.slot]);
    return hash;
}

/* From a copy of the block alone, as a device or another process would. */
static void run_step(world *w, const step *planned, int32_t *results)
{
    static uint64_t written[4096];
    int32_t n_padding = planned->n_generating == planned->n_items ? MAX_SLOTS - planned->n_items : 0;
    size_t n_bytes = batch_write(written, planned, n_padding).n_bytes;
    void *block = memcpy(xmalloc(n_bytes), written, n_bytes);
    batch b = batch_at(block, *(batch_counts *)block);

    uint64_t hashes[MAX_ROWS + MAX_SLOTS];
    for (int32_t i = 0; i < b.counts.n_rows; i++)
        hashes[i] = run_row(w, &b, i);
    for (int32_t i = 0; i < b.counts.n_outputs; i++) {
        results[i] = (int32_t)(hashes[b.output_rows[i]] % VOCABULARY);
        if (b.requests[i].slot != NO_SLOT)
            w->slot_tokens[b.requests[i].slot] = results[i];
    }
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
        for (int32_t i = 0; j && i < item->n_outputs; i++) {
            int32_t position = item->position + item->n_rows - item->n_outputs + 1 + i;
            assert_true(j->is_live);
            assert_int_equal(position, j->next_position++);
            assert_int_equal(results[i], hash_tokens(j->seq.tokens, position) % VOCABULARY);
            if (position >= j->seq.n_prompt)
                j->seq.tokens[j->seq.n_known++] = results[i];
        }
        if (j && j->next_position == j->seq.max_length) {
            remove_job(w, j);
            w->n_completed++;
        }
        results += item->n_outputs;
    }
}

/* Each page and slot is free or has exactly one owner, and those that run are the oldest. */
static void audit(const world *w)
{
    const scheduler *s = &w->scheduler;
    bool has_owner[MAX_PAGES] = {0}, slot_has_owner[MAX_SLOTS] = {0};
    int32_t n_pages = 0, n_running = 0, n_waiting = 0;
    for (const job *j = w->jobs; j < w->jobs + w->n_jobs; j++) {
        if (!j->is_live)
            continue;
        if (j->seq.slot == NO_SLOT) {
            assert_int_equal(j->seq.n_pages, 0);
            n_waiting++;
            continue;
        }
        assert_int_equal(n_waiting, 0);
        assert_true(s->slots.is_taken[j->seq.slot] && !slot_has_owner[j->seq.slot]);
        slot_has_owner[j->seq.slot] = true;
        n_running++;
        for (int32_t i = 0; i < j->seq.n_pages; i++, n_pages++) {
            assert_true(s->pages.is_taken[j->seq.pages[i]] && !has_owner[j->seq.pages[i]]);
            has_owner[j->seq.pages[i]] = true;
        }
    }
    assert_int_equal(n_pages + s->pages.n_free, s->pages.size);
    assert_int_equal(n_running + s->slots.n_free, s->slots.size);
    assert_int_equal(n_running, s->running.length);
    assert_int_equal(n_waiting, s->waiting.length);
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
    w->in_flight = next;
    audit(w);
    return next;
}

static job *add_job(world *w, int32_t n_prompt, int32_t max_tokens, bool is_scored)
{
    int32_t prompt[MAX_PAGES * PAGE_TOKENS];
    for (int32_t i = 0; i < n_prompt; i++)
        prompt[i] = (int32_t)(random_bits((uint64_t)w->n_jobs, (uint64_t)i) % VOCABULARY);
    job *j = &w->jobs[w->n_jobs++];
    sequence_init(&j->seq, prompt, n_prompt, max_tokens);
    j->seq.id = (uint64_t)w->n_jobs;
    j->seq.prompt_n_top = is_scored ? 0 : NO_LOGPROBS;
    j->next_position = is_scored ? 1 : n_prompt;
    j->is_live = true;
    scheduler_add(&w->scheduler, &j->seq);
    return j;
}

static world *world_create(scheduler_limits limits)
{
    world *w = xcalloc(1, sizeof *w);
    scheduler_init(&w->scheduler, limits);
    return w;
}

/* Runs what is left to its end. */
static void world_finish(world *w)
{
    while (scheduler_oldest(&w->scheduler))
        turn(w);
    audit(w);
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
    world *w = world_create((scheduler_limits){.max_rows = 37, .n_slots = 4, .n_pages = 8});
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
    world *w = world_create((scheduler_limits){.max_rows = 100, .n_slots = 1, .n_pages = 1});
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
    world *w = world_create((scheduler_limits){.max_rows = 200, .n_slots = 2, .n_pages = 2});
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

static int32_t pick(uint64_t *key, int32_t low, int32_t high)
{
    *key = random_bits(*key, 0);
    return low + (int32_t)(*key % (uint64_t)(high - low + 1));
}

static void add_random_job(world *w, uint64_t *key)
{
    int32_t max_length = MIN(w->scheduler.pages.size, 3) * PAGE_TOKENS;
    int32_t length = pick(key, 2, max_length), n_prompt = pick(key, 1, length);
    add_job(w, n_prompt, length - n_prompt, n_prompt == length || pick(key, 0, 3) == 0);
}

static void test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing(void **state)
{
    (void)state;
    uint64_t n_preemptions = 0;
    for (uint64_t seed = 0; seed < 150; seed++) {
        uint64_t key = seed;
        scheduler_limits limits;
        limits.n_slots = pick(&key, 1, MAX_SLOTS);
        limits.n_pages = pick(&key, 1, MAX_PAGES);
        limits.max_rows = pick(&key, limits.n_slots, seed % 2 ? MAX_ROWS : 12);
        world *w = world_create(limits);
        while (w->n_jobs < MAX_SEQUENCES || scheduler_oldest(&w->scheduler)) {
            if (w->n_jobs < MAX_SEQUENCES && pick(&key, 0, 9) == 0)
                add_random_job(w, &key);
            sequence *victim = scheduler_find(&w->scheduler, (uint64_t)pick(&key, 1, 30 * MAX_SEQUENCES));
            if (victim)
                remove_job(w, (job *)victim);
            turn(w);
        }
        n_preemptions += w->scheduler.n_preemptions;
        world_finish(w);
    }
    assert_true(n_preemptions > 100);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_generating_comes_first_and_prompts_fill_the_step),
        cmocka_unit_test(test_no_row_is_planned_past_max_tokens),
        cmocka_unit_test(test_the_newest_is_preempted_and_keeps_its_late_token),
        cmocka_unit_test(test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
