/* The scheduler's policy at the sizes of a real server. No model runs: a simulated clock advances by what
 * each step would cost on a GPU, with noise, and the scheduler has to learn those costs. */
#include "audit.h"
#include "base/log.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MAX_JOBS = 600, STEP_TOKENS = 8192, LONG_PROMPT = 128 << 10 };

typedef struct {
    double fixed, per_token, per_pair, per_image_token; /* in seconds */
} device_costs;

/* An 8,192-token chunk takes 170 ms at the start of a prompt, and 430 ms at 128k. */
static const device_costs FAST = {.fixed = 8e-3, .per_token = 19e-6, .per_pair = 2.5e-10};

typedef struct {
    sequence seq;
    bool is_live;
    uint64_t arrival_step, first_token_step;
    double first_token_at, latest_token_at, worst_gap;
} job;

typedef struct {
    glim_model model;
    scheduler scheduler;
    device_costs costs;
    double now,
        decode_seconds; /* the second is what the steps would have taken without their prefill chunks */
    job jobs[MAX_JOBS];
    int32_t n_jobs;
} server;

static server *server_create(int32_t n_slots, int32_t n_pages, glim_options options)
{
    server *s = xcalloc(1, sizeof *s);
    s->model = (glim_model){.max_num_batched_tokens = STEP_TOKENS, .is_on_gpu = true};
    s->costs = FAST;
    scheduler_init(&s->scheduler, &s->model, &options, (cache_sizes){.n_slots = n_slots, .n_pages = n_pages});
    return s;
}

static void remove_job(server *s, job *j)
{
    scheduler_remove(&s->scheduler, &j->seq);
    sequence_destroy(&j->seq);
    j->is_live = false;
}

static void server_free(server *s)
{
    audit_scheduler(&s->scheduler, NULL);
    for (job *j = s->jobs; j < s->jobs + s->n_jobs; j++)
        if (j->is_live)
            remove_job(s, j);
    scheduler_destroy(&s->scheduler);
    free(s);
}

/* `group` may be null. */
static job *add_to(server *s, sequence_group **group, int32_t priority, int32_t n_prompt, int32_t max_tokens)
{
    static const int32_t prompt[LONG_PROMPT];
    assert_true(s->n_jobs < MAX_JOBS);
    job *j = &s->jobs[s->n_jobs++];
    *j = (job){.is_live = true, .arrival_step = s->scheduler.n_steps};
    sequence_init(&j->seq, prompt, n_prompt, max_tokens);
    j->seq.priority = priority;
    if (group)
        sequence_join_group(&j->seq, group);
    scheduler_add(&s->scheduler, &j->seq);
    return j;
}

static job *add(server *s, int32_t n_prompt, int32_t max_tokens)
{
    return add_to(s, NULL, 0, n_prompt, max_tokens);
}

static double seconds_of(const server *s, const scheduled_seq *items, int32_t n_items)
{
    double seconds = n_items > 0 ? s->costs.fixed : 0;
    for (const scheduled_seq *item = items; item < items + n_items; item++)
        for (int32_t i = 0; i < item->n_tokens; i++)
            seconds += s->costs.per_token + s->costs.per_pair * (item->position + i);
    return seconds;
}

static void give_token(server *s, job *j)
{
    if (j->seq.n_tokens == j->seq.n_prompt) {
        j->first_token_step = s->scheduler.n_steps;
        j->first_token_at = s->now;
    } else {
        j->worst_gap = MAX(j->worst_gap, s->now - j->latest_token_at);
    }
    j->latest_token_at = s->now;
    j->seq.tokens[j->seq.n_tokens++] = 0;
}

static const scheduler_output *run_step(server *s)
{
    const scheduler_output *step = scheduler_plan(&s->scheduler);
    assert_non_null(step);
    double noise = 0.95 + 0.1 * (double)(random_bits(1, s->scheduler.n_steps) % 1000) / 1000;
    double encoding = s->costs.per_image_token * step->work.amounts[COST_IMAGE_TOKEN];
    double seconds = noise * (seconds_of(s, step->items, step->n_items) + encoding);
    s->now += seconds;
    s->decode_seconds += seconds_of(s, step->items, step->n_decodes);
    scheduler_record_time(&s->scheduler, step, seconds, encoding > 0);
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++)
        if (item->n_outputs > 0)
            give_token(s, (job *)item->seq);
    scheduler_complete(&s->scheduler, step);
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++)
        if (item->seq->n_tokens == item->seq->max_length)
            remove_job(s, (job *)item->seq);
    return step;
}

static double seconds_to_first_token(server *s, const job *j)
{
    double start = s->now;
    while (j->first_token_step == 0)
        run_step(s);
    return s->now - start;
}

static uint64_t steps_to_first_token(server *s, const job *j)
{
    seconds_to_first_token(s, j);
    return j->first_token_step - j->arrival_step;
}

/* ---- Time ---- */

static double long_prefill_alone(device_costs costs)
{
    server *s = server_create(4, 4096, (glim_options){0});
    s->costs = costs;
    const job *j = add(s, LONG_PROMPT, 1);
    assert_int_equal(steps_to_first_token(s, j), LONG_PROMPT / STEP_TOKENS);
    double seconds = s->now;
    server_free(s);
    return seconds;
}

/* Returns the streams' worst gap between two tokens, beside a long prefill. */
static double worst_gap_beside_long_prefill(device_costs costs, int32_t n_streams, glim_options options)
{
    server *s = server_create(256, 1 << 15, options);
    s->costs = costs;
    for (int32_t i = 0; i < n_streams; i++)
        seconds_to_first_token(s, add(s, 100 + 700 * (i % 4), 8000));
    for (int32_t i = 0; i < n_streams; i++)
        s->jobs[i].worst_gap = 0;
    s->decode_seconds = 0;
    double seconds = seconds_to_first_token(s, add(s, LONG_PROMPT, 1)), alone = long_prefill_alone(costs);
    double worst_gap = s->jobs[0].worst_gap;
    print_message(
        "%d streams: worst gap %.0f ms; the prefill took %.2f s, %.2f s alone, beside %.2f s of decoding\n",
        n_streams, 1e3 * worst_gap, seconds, alone, s->decode_seconds);
    assert_true(seconds <= 1.3 * alone + s->decode_seconds);
    server_free(s);
    return worst_gap;
}

static void test_streams_keep_flowing_beside_a_long_prefill(void **state)
{
    (void)state;
    const int32_t n_streams[] = {1, 8, 128};
    for (size_t i = 0; i < COUNT_OF(n_streams); i++)
        assert_true(worst_gap_beside_long_prefill(FAST, n_streams[i], (glim_options){0}) < 0.1);
    assert_true(worst_gap_beside_long_prefill(FAST, 8, (glim_options){.target_step_ms = 40}) < 0.05);
    assert_true(worst_gap_beside_long_prefill(FAST, 8, (glim_options){.target_step_ms = -1}) > 0.4);
}

static void test_a_device_that_cannot_meet_the_target_still_prefills_efficiently(void **state)
{
    (void)state;
    device_costs slow = {.fixed = 0.15, .per_token = 2e-4, .per_pair = 1e-9};
    assert_true(worst_gap_beside_long_prefill(slow, 8, (glim_options){0}) < 6 * slow.fixed);
}

static void test_a_short_request_passes_long_prefills_in_one_short_step(void **state)
{
    (void)state;
    server *s = server_create(64, 1 << 15, (glim_options){0});
    for (int32_t i = 0; i < 40; i++)
        add(s, LONG_PROMPT, 1);
    run_step(s); /* until which no cost is known */
    for (int32_t i = 0; i < 10; i++)
        assert_true(run_step(s)->is_part_of_long_prefill);
    assert_int_equal(s->scheduler.running.length, 1);
    const job *j = add(s, 4, 1);
    assert_true(seconds_to_first_token(s, j) < 0.1);
    assert_int_equal(j->first_token_step, j->arrival_step + 1);
    server_free(s);
}

static void test_a_flood_of_short_prompts_does_not_starve_a_long_one(void **state)
{
    (void)state;
    server *s = server_create(64, 1 << 15, (glim_options){.target_step_ms = -1});
    for (int32_t i = 0; i < 16; i++)
        add(s, 1000, 1);
    const job *j = add(s, 4 * STEP_TOKENS, 1);
    while (j->first_token_step == 0) {
        while (s->scheduler.waiting.length < 16)
            add(s, 1000, 1);
        run_step(s);
    }
    assert_in_range(j->first_token_step, 10, 4 * 4 + 3);
    server_free(s);
}

static void test_steps_stay_short_for_a_while_after_the_last_stream_ends(void **state)
{
    (void)state;
    server *s = server_create(64, 1 << 15, (glim_options){0});
    const job *stream = add(s, 100, 6);
    seconds_to_first_token(s, stream);
    add(s, LONG_PROMPT, 1);
    while (stream->is_live)
        run_step(s);
    double ended_at = s->now;
    while (run_step(s)->n_prefill_tokens < STEP_TOKENS)
        continue;
    assert_in_range(1e3 * (s->now - ended_at), 2000, 2500);
    server_free(s);
}

static void test_the_vision_encoder_counts_toward_a_steps_time(void **state)
{
    (void)state;
    enum { N_IMAGES = 400, IMAGE_TOKENS = 256 };
    server *s = server_create(64, 1 << 15, (glim_options){0});
    s->costs.per_image_token = 4 * FAST.per_token;
    seconds_to_first_token(s, add(s, 100, 8000));
    vision_image image = {.n_references = 1, .grid = {IMAGE_TOKENS, 1}};
    glim_placed_picture placed[N_IMAGES / 2];
    /* Stretches of text and of images take turns, so no one rate for a token would do. */
    for (int32_t i = 0; i < N_IMAGES / 2; i++)
        placed[i] = (glim_placed_picture){&image, (i + i / 20 * 20) * IMAGE_TOKENS};
    for (int round = 0; round < 2; round++) {
        s->jobs[0].worst_gap = 0; /* The first round teaches the costs. */
        job *j = add(s, N_IMAGES * IMAGE_TOKENS, 1);
        sequence_set_images(&j->seq, placed, N_IMAGES / 2);
        seconds_to_first_token(s, j);
    }
    assert_true(s->jobs[0].worst_gap < 0.1);
    server_free(s);
}

enum { N_IMAGES = 200, IMAGE_TOKENS = 256 };

static job *add_images(server *s, vision_image *image)
{
    *image = (vision_image){.n_references = 1, .grid = {IMAGE_TOKENS, 1}};
    glim_placed_picture placed[N_IMAGES];
    for (int32_t i = 0; i < N_IMAGES; i++)
        placed[i] = (glim_placed_picture){image, i * IMAGE_TOKENS};
    job *j = add(s, N_IMAGES * IMAGE_TOKENS, 1);
    sequence_set_images(&j->seq, placed, N_IMAGES);
    return j;
}

static void test_the_first_images_are_not_taken_to_be_free(void **state)
{
    (void)state;
    server *s = server_create(64, 1 << 15, (glim_options){0});
    s->costs.per_image_token = 0.03 / IMAGE_TOKENS;
    seconds_to_first_token(s, add(s, 20000, 1));
    job *stream = add(s, 100, 8000);
    seconds_to_first_token(s, stream);
    vision_image image;
    seconds_to_first_token(s, add_images(s, &image));
    assert_true(stream->worst_gap < 0.1);
    server_free(s);
}

static void test_streams_catch_up_after_an_image_that_overruns_a_step(void **state)
{
    (void)state;
    server *s = server_create(64, 1 << 15, (glim_options){0});
    s->costs.per_image_token = 0.3 / IMAGE_TOKENS;
    seconds_to_first_token(s, add(s, 100, 8000));
    vision_image image;
    job *j = add_images(s, &image);
    double seconds = seconds_to_first_token(s, j);
    assert_true(seconds / (double)(j->first_token_step - j->arrival_step) < 0.1);
    assert_true(seconds < 1.3 * N_IMAGES * 0.3);
    server_free(s);
}

/* ---- Places ---- */

static void test_on_a_cpu_many_samples_take_turns_beside_another_request(void **state)
{
    (void)state;
    server *s = server_create(256, 1024, (glim_options){0});
    s->model.is_on_gpu = false;
    sequence_group *crowd = NULL;
    for (int32_t i = 0; i < 100; i++)
        add_to(s, &crowd, 0, 10, 500);
    run_step(s);
    assert_int_equal(run_step(s)->n_decodes, 100);
    seconds_to_first_token(s, add(s, 10, 2));
    assert_int_equal(run_step(s)->n_decodes, 8 + 1);
    assert_int_equal(run_step(s)->n_decodes, 100);
    server_free(s);
}

static void test_samples_that_fill_the_server_make_way_for_another_request(void **state)
{
    (void)state;
    server *s = server_create(8, 1024, (glim_options){0});
    sequence_group *crowd = NULL;
    for (int32_t i = 0; i < 200; i++)
        add_to(s, &crowd, 0, 10, 500);
    run_step(s);
    assert_int_equal(s->scheduler.running.length, 8);
    for (int32_t i = 0; i < 7; i++)
        assert_int_equal(steps_to_first_token(s, add(s, 10, 500)), 1);
    assert_int_equal(s->scheduler.n_preemptions, 7);
    /* Each request now has one slot, so the next has to wait. */
    assert_true(steps_to_first_token(s, add(s, 10, 500)) > 400);
    assert_int_equal(s->scheduler.n_preemptions, 7);
    server_free(s);
}

static void test_a_request_with_many_prompts_shares_prefill_with_another(void **state)
{
    (void)state;
    server *s = server_create(256, 1 << 14, (glim_options){.target_step_ms = -1});
    sequence_group *crowd = NULL;
    for (int32_t i = 0; i < 500; i++)
        add_to(s, &crowd, 0, 500, 1);
    run_step(s);
    assert_int_equal(steps_to_first_token(s, add(s, 2000, 1)), 1);
    server_free(s);
}

static void test_a_large_request_that_waits_for_pages_is_overtaken_only_so_often(void **state)
{
    (void)state;
    server *s = server_create(64, 16, (glim_options){0});
    seconds_to_first_token(s, add(s, 10, 20));
    const job *large = add(s, 16 * PAGE_TOKENS - 1, 1);
    assert_int_equal(steps_to_first_token(s, add(s, 10, 20)), 1);
    while (large->first_token_step == 0) {
        add(s, 10, 5);
        run_step(s);
    }
    assert_true(large->first_token_step < 30);
    server_free(s);
}

static uint64_t steps_for_urgent_request(glim_scheduling_policy policy)
{
    server *s = server_create(2, 64, (glim_options){.scheduling_policy = policy});
    const job *important = add_to(s, NULL, 1, 10, 100), *idle = add_to(s, NULL, 7, 10, 100);
    run_step(s);
    add_to(s, NULL, 1, 10, 100);
    uint64_t n_steps = steps_to_first_token(s, add_to(s, NULL, -3, 10, 100));
    if (policy == GLIM_SCHEDULE_PRIORITY)
        assert_true(important->seq.slot != NO_SLOT && idle->seq.slot == NO_SLOT);
    server_free(s);
    return n_steps;
}

static void test_priority_counts_only_under_its_policy(void **state)
{
    (void)state;
    assert_int_equal(steps_for_urgent_request(GLIM_SCHEDULE_PRIORITY), 1);
    assert_int_equal(steps_for_urgent_request(GLIM_SCHEDULE_FCFS), 100);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_streams_keep_flowing_beside_a_long_prefill),
        cmocka_unit_test(test_a_device_that_cannot_meet_the_target_still_prefills_efficiently),
        cmocka_unit_test(test_a_short_request_passes_long_prefills_in_one_short_step),
        cmocka_unit_test(test_a_flood_of_short_prompts_does_not_starve_a_long_one),
        cmocka_unit_test(test_steps_stay_short_for_a_while_after_the_last_stream_ends),
        cmocka_unit_test(test_the_vision_encoder_counts_toward_a_steps_time),
        cmocka_unit_test(test_the_first_images_are_not_taken_to_be_free),
        cmocka_unit_test(test_streams_catch_up_after_an_image_that_overruns_a_step),
        cmocka_unit_test(test_on_a_cpu_many_samples_take_turns_beside_another_request),
        cmocka_unit_test(test_samples_that_fill_the_server_make_way_for_another_request),
        cmocka_unit_test(test_a_request_with_many_prompts_shares_prefill_with_another),
        cmocka_unit_test(test_a_large_request_that_waits_for_pages_is_overtaken_only_so_often),
        cmocka_unit_test(test_priority_counts_only_under_its_policy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
