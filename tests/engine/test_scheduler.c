/* The scheduler and its step messages, run on the toy model in place of a device. */
#include "audit.h"
#include "base/log.h"
#include "ops/random.h"
#include "toy_model.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { MAX_SEQUENCES = 24 };

typedef struct {
    sequence seq;
    int32_t tokens[TOY_PAGES * PAGE_TOKENS]; /* these outlast the sequence */
    int32_t next_position;                   /* of the next result */
    bool is_live;
} job;

typedef struct {
    glim_model info;
    scheduler scheduler;
    bool is_cached;
    job jobs[MAX_SEQUENCES];
    int32_t n_jobs, n_completed;
    const scheduler_output *in_flight;
    toy_model model;
    toy_output outputs[2];
    uint64_t luck; /* decides how long transfers take, and which of the disk's fail */
    bool holds_transfers, finishes_some_at_once;
} world;

/* The model sees only the message's bytes, as another rank would. */
static void run_step(world *w, const scheduler_output *step, toy_output *output)
{
    step_writer writer = {.max_drafts = w->scheduler.drafting.max_drafts, .pages_per_slot = TOY_PAGES};
    step_launch launch = {.n_drafts = step->n_drafts};
    if (step->n_prefill_tokens == 0)
        launch.padding.n_seqs = TOY_SLOTS - step->n_items;
    else
        launch.padding.n_tokens = (int32_t)(w->scheduler.n_steps % 4);
    buffer bytes = {0};
    step_message_write(&writer, &bytes, step, launch);
    step_message message = step_message_read(buffer_span(&bytes));
    toy_run_step(&w->model, &message, output);
    buffer_free(&bytes);
}

static void remove_job(world *w, job *j)
{
    scheduler_remove(&w->scheduler, &j->seq);
    sequence_destroy(&j->seq);
    j->is_live = false;
}

static void apply_step(world *w, const scheduler_output *done, const toy_output *output)
{
    const int32_t *results = output->tokens;
    for (const scheduled_seq *item = done->items; item < done->items + done->n_items; item++) {
        job *j = (job *)item->seq;
        int32_t n_results =
            item->kind == SEQ_VERIFY ? output->n_verified[item - done->items] : item->n_outputs;
        for (int32_t i = 0; j && i < n_results; i++) {
            int32_t position = item->position + item->n_tokens - item->n_outputs + 1 + i;
            assert_true(j->is_live);
            assert_int_equal(position, j->next_position++);
            assert_int_equal(results[i], toy_next_token(j->seq.tokens, position));
            if (position >= j->seq.n_prompt)
                j->tokens[position] = j->seq.tokens[j->seq.n_tokens++] = results[i];
        }
        results += item->kind == SEQ_PREFILL ? item->n_outputs : step_decode_width(done);
    }
    scheduler_complete(&w->scheduler, done);
    for (const scheduled_seq *item = done->items; item < done->items + done->n_items; item++) {
        job *j = (job *)item->seq;
        if (j && j->next_position == j->seq.max_length) {
            remove_job(w, j);
            w->n_completed++;
        }
    }
}

static void audit(const world *w)
{
    int32_t n_running = 0, n_waiting = 0;
    for (const job *j = w->jobs; j < w->jobs + w->n_jobs; j++) {
        if (!j->is_live)
            continue;
        bool is_waiting = j->seq.slot == NO_SLOT;

        (*(is_waiting ? &n_waiting : &n_running))++;
    }
    assert_int_equal(n_running, w->scheduler.running.length);
    assert_int_equal(n_waiting, w->scheduler.waiting.length);
    audit_scheduler(&w->scheduler, w->in_flight);
}

/* Runs the oldest transfer of some routes. A failed one moves nothing, so whoever relied on it would go
 * wrong. */
static void finish_transfer(world *w, bool of_disk)
{
    prefix_cache *cache = &w->scheduler.cache;
    const pending_transfer *p = cache->transfers;
    while (p && (p->transfer->route == HOST_TO_DISK || p->transfer->route == DISK_TO_HOST) != of_disk)
        p = p->next;
    w->luck = random_bits(w->luck, 1);
    if (!p || !p->is_started || w->holds_transfers || w->luck % 3 == 0)
        return;
    bool fails = of_disk && w->luck / 3 % 8 == 0;
    if (!fails)
        toy_run_transfer(&w->model, p->transfer);
    prefix_cache_report_transfer(cache, p->transfer->id, fails, 1);
}

static void run_copies(world *w)
{
    prefix_cache *cache = &w->scheduler.cache;
    for (int32_t i = 0; i < cache->n_copies; i++)
        toy_run_copy(&w->model, cache->copies[i]);
    cache->n_copies = 0;
}

static void run_copies_and_transfers(world *w)
{
    run_copies(w);
    while (prefix_cache_start_transfer(&w->scheduler.cache))
        continue;
    finish_transfer(w, false);
    finish_transfer(w, true);
}

/* One iteration of the engine loop. Returns the step that it scheduled. */
static const scheduler_output *run_iteration(world *w)
{
    uint64_t n_steps = w->scheduler.n_steps, n_preemptions = w->scheduler.n_preemptions;
    const scheduler_output *next = scheduler_plan(&w->scheduler);
    assert_true(next || w->in_flight || !scheduler_oldest(&w->scheduler) ||
                w->scheduler.n_preemptions > n_preemptions || w->scheduler.cache.transfers);
    run_copies_and_transfers(w);
    if (next) {
        assert_true(step_tokens(next) <= w->info.max_num_batched_tokens);
        run_step(w, next, &w->outputs[n_steps % 2]);
    }
    if (w->in_flight)
        apply_step(w, w->in_flight, &w->outputs[(n_steps + 1) % 2]);
    if (next && next->rewinds) {
        scheduler_take_late_snapshots(&w->scheduler);
        run_copies(w);
    }
    w->in_flight = next;
    if (next && w->finishes_some_at_once && random_bits(n_steps, 0) % 3 == 0) {
        apply_step(w, next, &w->outputs[n_steps % 2]);
        w->in_flight = NULL;
    }
    audit(w);
    return next;
}

/* The prompt starts with n_shared of the tokens of `earlier`. */
static job *add_sequel(world *w, const job *earlier, int32_t n_shared, int32_t n_prompt, int32_t max_tokens,
                       bool is_scored)
{
    job *j = &w->jobs[w->n_jobs++];
    for (int32_t i = 0; i < n_prompt; i++)
        j->tokens[i] = i < n_shared
                           ? earlier->tokens[i]
                           : (int32_t)(random_bits((uint64_t)w->n_jobs, (uint64_t)i) % TOY_VOCABULARY);
    sequence_init(&j->seq, j->tokens, n_prompt, max_tokens);
    if (w->is_cached)
        sequence_enable_caching(&j->seq, span_of(""), span_of(""), w->scheduler.drafting.max_drafts > 0,
                                NULL);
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

/* More samples of the latest job's prompt. */
static void add_samples(world *w, int32_t count)
{
    job *first = &w->jobs[w->n_jobs - 1];
    sequence_group *group = NULL;
    for (int32_t i = 0; i <= count; i++) {
        sequence *seq = &first->seq;
        if (i > 0)
            seq = &add_sequel(w, first, seq->n_prompt, seq->n_prompt, seq->max_length - seq->n_prompt,
                              seq->prompt_n_top != NO_LOGPROBS)
                       ->seq;
        sequence_join_group(seq, &group);
        seq->prompt_number = 1;
    }
}

/* With snapshots the model is recurrent, and cached. */
static world *world_with_drafts(int32_t max_tokens, cache_sizes sizes, int32_t n_drafts)
{
    world *w = xcalloc(1, sizeof *w);
    w->info = (glim_model){.max_num_batched_tokens = max_tokens, .max_model_drafts = n_drafts};
    glim_options options = {.fixed_draft_length = true, .scheduling_policy = GLIM_SCHEDULE_PRIORITY};
    scheduler_init(&w->scheduler, &w->info, &options, sizes);
    w->model.page_pool = &w->scheduler.cache.pages.device;
    w->is_cached = sizes.n_snapshots > 0;
    w->model.is_recurrent = true;
    return w;
}

static world *world_create(int32_t max_tokens, cache_sizes sizes)
{
    return world_with_drafts(max_tokens, sizes, 0);
}

/* Returns how many steps it took. */
static uint64_t run_all(world *w)
{
    uint64_t n_steps = w->scheduler.n_steps;
    while (scheduler_oldest(&w->scheduler) || w->in_flight || w->scheduler.cache.transfers)
        run_iteration(w);
    return w->scheduler.n_steps - n_steps;
}

static void world_finish(world *w)
{
    run_all(w);
    scheduler_destroy(&w->scheduler);
    free(w);
}

static void assert_item(const scheduler_output *s, int32_t index, const job *j, int32_t position,
                        int32_t n_tokens)
{
    assert_true(index < s->n_items);
    assert_ptr_equal(s->items[index].seq, &j->seq);
    assert_int_equal(s->items[index].position, position);
    assert_int_equal(s->items[index].n_tokens, n_tokens);
}

static void test_decodes_come_first_and_prefill_chunks_fill_the_step(void **state)
{
    (void)state;
    world *w = world_create(37, (cache_sizes){.n_slots = 4, .n_pages = 8});
    job *a = add_job(w, 10, 5, false), *b = add_job(w, 70, 5, false), *c = add_job(w, 80, 5, false);
    const scheduler_output *s = run_iteration(w);
    assert_item(s, 0, a, 0, 10);
    assert_item(s, 1, b, 0, 27);
    s = run_iteration(w);
    assert_item(s, 0, a, 10, 1);
    assert_item(s, 1, b, 27, 36);
    s = run_iteration(w);
    assert_int_equal(s->n_decodes, 1);
    assert_int_equal(batch_count(s, (batch_padding){0}, 0).n_outputs, 2);
    assert_item(s, 1, b, 63, 7);
    assert_item(s, 2, c, 0, 29);
    world_finish(w);
}

static void test_no_token_is_scheduled_past_max_tokens(void **state)
{
    (void)state;
    world *w = world_create(100, (cache_sizes){.n_slots = 1, .n_pages = 1});
    job *j = add_job(w, 63, 2, false);
    assert_item(run_iteration(w), 0, j, 0, 63);
    assert_item(run_iteration(w), 0, j, 63, 1);
    assert_null(run_iteration(w));
    assert_int_equal(w->n_completed, 1);
    world_finish(w);
}

static void test_the_newest_is_preempted_and_keeps_its_late_token(void **state)
{
    (void)state;
    world *w = world_create(200, (cache_sizes){.n_slots = 2, .n_pages = 2});
    job *older = add_job(w, 64, 2, false), *newer = add_job(w, 20, 10, false);
    run_iteration(w);
    assert_int_equal(newer->seq.n_tokens, 20);
    const scheduler_output *s = run_iteration(w);
    assert_int_equal(s->n_items, 1);
    assert_item(s, 0, older, 64, 1);
    assert_int_equal(w->scheduler.n_preemptions, 1);
    assert_int_equal(newer->seq.n_tokens, 21);

    assert_null(run_iteration(w));
    s = run_iteration(w);
    assert_item(s, 0, newer, 0, 21);
    assert_int_equal(s->items[0].n_outputs, 1);
    world_finish(w);
}

static const cache_sizes ROOMY = {.n_slots = 2, .n_pages = TOY_PAGES, .n_snapshots = TOY_SNAPSHOTS};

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

/* The fault: a verification that was planned ahead passes the page boundary, and no snapshot is taken. */
static void test_an_output_with_drafts_leaves_a_snapshot_at_its_last_page_boundary(void **state)
{
    (void)state;
    for (int32_t n_drafts = 1; n_drafts <= MAX_DRAFTS; n_drafts++) {
        world *w = world_with_drafts(200, ROOMY, n_drafts);
        const job *j = add_job(w, 60 + n_drafts, 170, false);
        run_all(w);
        assert_true(w->model.n_rewound_steps > 20);
        assert_int_equal(cached_of_sequel(w, j, 220, 230), 192);
        world_finish(w);
    }
}

static void test_pending_drafts_preempt_nobody(void **state)
{
    (void)state;
    world *w = world_with_drafts(200, (cache_sizes){.n_slots = 2, .n_pages = 2}, 3);
    job *first = add_job(w, 60, 20, false);
    add_job(w, 5, 50, false);
    run_iteration(w);
    assert_item(run_iteration(w), 0, first, 60, 4);
    assert_int_equal(run_iteration(w)->n_items, 1);
    assert_int_equal(w->scheduler.n_preemptions, 0);
    world_finish(w);
}

/* The fault: an entry is published when its step is scheduled, before the device has written it. */
static void test_nothing_is_found_before_its_step_has_finished(void **state)
{
    (void)state;
    world *w = world_create(200, ROOMY);
    job *first = add_job(w, 130, 1, false);
    run_iteration(w);
    assert_int_equal(prefix_cache_look_up(&w->scheduler.cache, first->seq.keys, 2).n_cached, 0);
    assert_int_equal(cached_of_sequel(w, first, 130, 130), 128);
    world_finish(w);
}

static void test_prompts_that_arrive_together_compute_their_common_prefix_once(void **state)
{
    (void)state;
    for (int32_t n_slots = 1; n_slots <= 4; n_slots += 3) {
        cache_sizes sizes = ROOMY;
        sizes.n_slots = n_slots;
        world *w = world_create(200, sizes);
        const job *first = add_job(w, 250, 1, false);
        for (int32_t i = 0; i < 3; i++)
            add_sequel(w, first, 140, 160, 1, false);
        run_all(w);
        assert_int_equal(w->scheduler.n_prefill_tokens, 250 + 3 * (160 - 128));
        world_finish(w);
    }
}

static void test_samples_fork_after_one_prefill_with_or_without_a_prefix_cache(void **state)
{
    (void)state;
    for (int32_t n_snapshots = 0; n_snapshots <= 4; n_snapshots += 4) {
        world *w = world_create(200, (cache_sizes){.n_slots = 8, .n_pages = 10, .n_snapshots = n_snapshots});
        add_job(w, 170, 5, false);
        add_samples(w, 7);
        assert_int_equal(run_all(w), 1 + 5);
        assert_int_equal(w->scheduler.n_prefill_tokens, 170 + 7);
        world_finish(w);
    }
}

static void test_a_system_prompt_is_reused_from_its_second_use(void **state)
{
    (void)state;
    world *w = world_create(200, ROOMY);
    job *first = add_job(w, 200, 1, false);
    first->seq.system_prompt_length = 130;
    run_all(w);
    assert_int_equal(cached_of_sequel(w, first, 131, 150), 128);
    assert_int_equal(cached_of_sequel(w, first, 200, 210), 192);
    world_finish(w);
}

static void test_a_turn_that_rewrites_a_tool_call_resumes_just_before_it(void **state)
{
    (void)state;
    world *w = world_create(200, ROOMY);
    job *first = add_job(w, 70, 200, false);
    int32_t tokens[150 + 1];
    memcpy(tokens, first->tokens, 70 * sizeof *tokens);
    for (int32_t i = 70; i <= 150; i++)
        tokens[i] = toy_next_token(tokens, i);
    first->seq.call_start_id = tokens[150];
    run_all(w);
    assert_int_equal(cached_of_sequel(w, first, 153, 280), 128);
    assert_int_equal(cached_of_sequel(w, first, 250, 280), 128);
    assert_int_equal(cached_of_sequel(w, first, 270, 280), 256);
    world_finish(w);
}

static void test_each_page_table_entry_is_uploaded_once(void **state)
{
    (void)state;
    world *w = world_create(50, ROOMY);
    add_job(w, 130, 126, false);
    run_all(w);
    assert_int_equal(w->model.n_uploaded_pages, 4);
    world_finish(w);
}

static void test_the_least_recently_used_prefix_is_evicted_from_its_end(void **state)
{
    (void)state;
    world *w = world_create(200, (cache_sizes){.n_slots = 1, .n_pages = 5});
    w->is_cached = true;
    w->model.is_recurrent = false;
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
        run_iteration(w);
    assert_int_equal(w->in_flight->items[0].position, 128);
    assert_int_equal(newer->seq.n_cached, 0);
    world_finish(w);
}

static void test_only_the_sequence_that_needs_a_copy_from_the_host_waits_for_it(void **state)
{
    (void)state;
    world *w = world_create(
        200, (cache_sizes){
                 .n_slots = 2, .n_pages = 4, .n_snapshots = 2, .n_host_pages = 16, .n_host_snapshots = 8});
    const job *evicted = add_job(w, 130, 1, false);
    run_all(w);
    add_job(w, 250, 1, false);
    run_all(w);

    w->holds_transfers = true;
    const job *returning = add_sequel(w, evicted, 130, 140, 1, false), *stream = add_job(w, 5, 30, false);
    for (int32_t i = 0; i < 30; i++)
        assert_item(run_iteration(w), 0, stream, i == 0 ? 0 : 4 + i, i == 0 ? 5 : 1);
    assert_true(returning->seq.is_loading);
    w->holds_transfers = false;
    run_all(w);
    assert_int_equal(returning->seq.n_cached, 128);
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
    int32_t n_shared = pick(key, 0, 2 * n_prompt);
    job *j = add_sequel(w, earlier, n_shared, n_prompt, length - n_prompt,
                        n_prompt == length || pick(key, 0, 3) == 0);
    j->seq.priority = pick(key, 0, 7) == 0 ? pick(key, -1, 1) : 0;
    j->seq.system_prompt_length = pick(key, 0, 3) == 0 ? pick(key, 0, n_prompt - 1) : 0;
    int32_t n_more_samples = pick(key, -6, 3);
    if (n_more_samples > 0 && w->n_jobs + n_more_samples <= MAX_SEQUENCES)
        add_samples(w, n_more_samples);
}

/* Uncached, cached with pages alone, or cached and recurrent. */
static world *random_world(uint64_t seed, uint64_t *key)
{
    cache_sizes sizes = {0};
    sizes.n_slots = pick(key, 1, TOY_SLOTS);
    sizes.n_pages = pick(key, 1, TOY_PAGES);
    sizes.n_host_pages = pick(key, 0, TOY_PAGES);
    sizes.n_snapshots = seed % 5 > 1 ? pick(key, 1, TOY_SNAPSHOTS) : 0;
    sizes.n_host_snapshots = pick(key, 0, TOY_SNAPSHOTS);
    sizes.n_disk_pages = seed % 4 < 2 ? TOY_PAGES : 0;
    sizes.n_disk_snapshots = seed % 4 < 2 ? TOY_SNAPSHOTS : 0;
    int32_t n_drafts = seed % 2 == 1 ? pick(key, 1, MAX_DRAFTS) : 0;
    world *w = world_with_drafts(pick(key, sizes.n_slots, seed % 3 ? TOY_STEP_TOKENS : 12), sizes, n_drafts);
    w->is_cached = seed % 5 > 0;
    w->finishes_some_at_once = seed % 7 < 2;
    w->model.is_recurrent = seed % 5 != 1;
    return w;
}

static uint64_t running_seed;

static void test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing(void **state)
{
    (void)state;
    int64_t n_preemptions = 0, n_inner_snapshots = 0, n_restored = 0, n_fetched_pages = 0,
            n_fetched_slots = 0;
    int64_t n_accepted = 0, n_rejected = 0, n_mixed_steps = 0, n_forks = 0, n_read_from_disk = 0;
    int64_t n_rewound_steps = 0, n_stopped = 0;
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
            run_iteration(w);
        }
        n_preemptions += (int64_t)w->scheduler.n_preemptions;
        n_inner_snapshots += w->model.n_inner_snapshots;
        n_mixed_steps += w->model.n_mixed_steps;
        n_read_from_disk += w->model.n_transferred[DISK_TO_HOST][true];
        n_forks += w->model.n_copied_pages;
        n_accepted += w->model.n_accepted;
        n_rejected += w->model.n_rejected;
        n_rewound_steps += w->model.n_rewound_steps;
        n_stopped += w->model.n_stopped;
        n_restored += w->model.is_recurrent ? (int64_t)w->scheduler.n_prefix_hits / PAGE_TOKENS : 0;
        n_fetched_pages += w->model.n_transferred[HOST_TO_DEVICE][true];
        n_fetched_slots += w->model.n_transferred[HOST_TO_DEVICE][false];
        world_finish(w);
    }
    assert_true(n_preemptions > 100 && n_inner_snapshots > 100 && n_restored > 100);
    assert_true(n_fetched_pages > 20 && n_fetched_slots > 20 && n_read_from_disk > 20);
    assert_true(n_mixed_steps > 1000 && n_forks > 100);
    assert_true(n_accepted > 1000 && n_rejected > 1000);
    assert_true(n_rewound_steps > 1000 && n_stopped > 100);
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
        cmocka_unit_test(test_decodes_come_first_and_prefill_chunks_fill_the_step),
        cmocka_unit_test(test_no_token_is_scheduled_past_max_tokens),
        cmocka_unit_test(test_the_newest_is_preempted_and_keeps_its_late_token),
        cmocka_unit_test(test_a_snapshot_costs_a_prompt_no_step),
        cmocka_unit_test(test_an_output_leaves_only_its_last_snapshot),
        cmocka_unit_test(test_an_output_with_drafts_leaves_a_snapshot_at_its_last_page_boundary),
        cmocka_unit_test(test_pending_drafts_preempt_nobody),
        cmocka_unit_test(test_nothing_is_found_before_its_step_has_finished),
        cmocka_unit_test(test_prompts_that_arrive_together_compute_their_common_prefix_once),
        cmocka_unit_test(test_samples_fork_after_one_prefill_with_or_without_a_prefix_cache),
        cmocka_unit_test(test_a_system_prompt_is_reused_from_its_second_use),
        cmocka_unit_test(test_a_turn_that_rewrites_a_tool_call_resumes_just_before_it),
        cmocka_unit_test(test_each_page_table_entry_is_uploaded_once),
        cmocka_unit_test(test_the_least_recently_used_prefix_is_evicted_from_its_end),
        cmocka_unit_test(test_a_preempted_sequence_resumes_from_the_cache),
        cmocka_unit_test(test_only_the_sequence_that_needs_a_copy_from_the_host_waits_for_it),
        cmocka_unit_test_teardown(test_any_arrivals_and_removals_give_right_tokens_and_leak_nothing,
                                  name_last_seed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
