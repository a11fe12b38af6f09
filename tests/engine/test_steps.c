/* The step loop on the tiny models and a fake GPU: what must not change however steps are made up. */
#include "fake_gpu.h"
#include "replies.h"

static const char *const MODELS[] = {"tiny/tiny-flash", "tiny/tiny-dsa"};
static const char STORY[] = "[gMASK]<sop><|user|>Tell me a story.<|assistant|><think>";
static const size_t GPU_BYTES = (size_t)8 << 30;

static int open_gpu(void **state)
{
    *state = fake_gpu_open(GPU_BYTES);
    return 0;
}

static int close_gpu(void **state)
{
    if (fake_gpu_read_counts(*state).bytes_in_use > 0)
        return -1; /* a leak, or the engine of a failed test, which may still be using the device */
    device_close(*state);
    return 0;
}

static void free_replies(reply *replies, size_t count)
{
    for (size_t i = 0; i < count; i++)
        reply_release(&replies[i]);
}

static void assert_follows(const reply *r, const reference *expected)
{
    const json_object *best = json_field(expected->fields, "top_logprobs");
    for (int32_t i = 0; i < r->n_tokens; i++) {
        const json_object *pair = json_object_array_get_idx(json_object_array_get_idx(best, (size_t)i), 0);
        assert_int_equal(r->tokens[i].id, expected->output.ids[i]);
        assert_float_equal(r->tokens[i].logprob, json_object_get_double(json_object_array_get_idx(pair, 1)),
                           1e-3);
    }
}

static void assert_scores_prompt(const reply *r, const reference *expected)
{
    const json_object *scores = json_field(expected->fields, "prompt_logprobs");
    assert_int_equal(r->n_prompt_scores, expected->prompt.count - 1);
    for (size_t i = 0; i < r->n_prompt_scores; i++) {
        assert_int_equal(r->prompt_scores[i].id, expected->prompt.ids[i + 1]);
        assert_float_equal(r->prompt_scores[i].logprob,
                           json_object_get_double(json_object_array_get_idx(scores, i)), 5e-3);
    }
}

/* The fault: a step returns after its request was preempted, and its token is lost or applied twice. */
static void test_preempted_requests_lose_and_repeat_no_token(void **state)
{
    enum { N_REQUESTS = 3, N_TOKENS = 70 };
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        reference count = reference_read(MODELS[m], "count");
        glim_engine *engine = open_tiny(
            *state, (glim_options){.model = MODELS[m], .num_pages = 4, .max_num_batched_tokens = 37});
        reply replies[N_REQUESTS];
        for (reply *r = replies; r < replies + N_REQUESTS; r++) {
            *r = reply_to_ids(engine, &count.prompt, N_TOKENS);
            r->request.logprobs = r->request.prompt_logprobs = 0;
        }
        run_together(replies, N_REQUESTS);

        glim_stats stats = glim_read_stats(engine);
        assert_true(stats.n_preemptions > 0);
        assert_int_equal(stats.n_generated_tokens, N_REQUESTS * N_TOKENS);
        assert_int_equal(stats.n_prompt_tokens, N_REQUESTS * count.prompt.count);
        for (reply *r = replies; r < replies + N_REQUESTS; r++) {
            assert_int_equal(r->n_tokens, N_TOKENS);
            assert_follows(r, &count);
            assert_scores_prompt(r, &count);
        }
        assert_nothing_is_held(engine);
        glim_close(engine);
        free_replies(replies, N_REQUESTS);
        reference_free(&count);
    }
}

enum { N_STORIES = 5 };

/* Sampled, from different seeds, and ending one after another. */
static void ask_for_stories(glim_engine *engine, reply *replies)
{
    for (int32_t i = 0; i < N_STORIES; i++) {
        replies[i] = reply_to_text(engine, STORY, 30 - 4 * i);
        replies[i].request.sampling = (glim_sampling){.temperature = 1.5F, .top_p = 0.99F};
        replies[i].request.has_seed = true;
        replies[i].request.seed = (uint64_t)i;
        replies[i].request.ignore_eos = true;
        replies[i].request.logprobs = 0;
    }
}

/* The fault: a graph's padding rows write into a live slot or page. Eager steps of one have none. */
static void test_seeded_requests_in_padded_graphs_match_eager_runs_alone(void **state)
{
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        reply alone[N_STORIES], together[N_STORIES];
        int64_t n_launches = fake_gpu_read_counts(*state).n_graph_launches;
        glim_engine *engine = open_tiny(*state, (glim_options){.model = MODELS[m], .enforce_eager = true});
        ask_for_stories(engine, alone);
        for (int32_t i = N_STORIES - 1; i >= 0; i--)
            run_together(&alone[i], 1);
        glim_close(engine);
        assert_int_equal(fake_gpu_read_counts(*state).n_graph_launches, n_launches);

        engine = open_tiny(*state, (glim_options){.model = MODELS[m], .max_num_batched_tokens = 16});
        int64_t n_padding_rows = fake_gpu_read_counts(*state).n_padding_rows;
        ask_for_stories(engine, together);
        run_together(together, N_STORIES);
        glim_close(engine);
        assert_true(fake_gpu_read_counts(*state).n_graph_launches > n_launches);
        assert_true(fake_gpu_read_counts(*state).n_padding_rows > n_padding_rows);

        for (int32_t i = 0; i < N_STORIES; i++)
            assert_same_tokens(&alone[i], &together[i]);
        assert_true(strncmp(alone[0].text.data, alone[1].text.data, alone[1].text.length) != 0);
        free_replies(alone, N_STORIES);
        free_replies(together, N_STORIES);
    }
}

static void test_the_device_has_work_queued_until_the_last_step(void **state)
{
    glim_engine *engine = open_tiny(*state, (glim_options){.model = MODELS[0]});
    int64_t n_idle_waits = fake_gpu_read_counts(*state).n_idle_waits;
    reply r = reply_to_text(engine, STORY, 10);
    run_together(&r, 1);
    assert_int_equal(glim_read_stats(engine).n_steps, 10);
    glim_close(engine);
    assert_int_equal(fake_gpu_read_counts(*state).n_idle_waits, n_idle_waits + 1);
    reply_release(&r);
}

/* The fault: a step takes memory that start-up did not plan, such as scratch for chunk x context scores. */
static void test_the_largest_chunk_at_the_longest_context_stays_within_the_plan(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        device *gpu = fake_gpu_open(GPU_BYTES);
        reference needle = reference_read(MODELS[m], "needle-40");
        glim_engine *engine =
            open_tiny(gpu, (glim_options){.model = MODELS[m], .num_pages = 7, .max_num_batched_tokens = 214});
        fake_gpu_counts at_start = fake_gpu_read_counts(gpu);
        reply r = reply_to_ids(engine, &needle.prompt, GLIM_REST_OF_CONTEXT);
        r.request.ignore_eos = true;
        r.request.prompt_logprobs = GLIM_MAX_LOGPROBS;
        run_together(&r, 1);

        assert_int_equal(needle.prompt.count + (size_t)r.n_tokens, 7 * PAGE_TOKENS);
        assert_scores_prompt(&r, &needle);
        assert_int_equal(fake_gpu_read_counts(gpu).n_allocations, at_start.n_allocations);
        assert_true(at_start.peak_bytes <= engine_worker(engine)->plan.total_bytes);
        glim_close(engine);
        device_close(gpu);
        reply_release(&r);
        reference_free(&needle);
    }
}

typedef struct {
    reply *prefilling, *queued;
    glim_stats when_cancelled;
} cancellations;

static void cancel_at_third_token(reply *r)
{
    cancellations *c = r->user;
    if (r->n_tokens != 3 || r->finish)
        return;
    c->when_cancelled = glim_read_stats(r->engine);
    glim_cancel(r->engine, c->queued->id);
    glim_cancel(r->engine, c->prefilling->id);
    glim_cancel(r->engine, r->id);
    glim_cancel(r->engine, r->id);
}

/* The fault: an abandoned request keeps running, or keeps its pages or its slot. */
static void test_cancelling_frees_everything_whether_queued_prefilling_or_decoding(void **state)
{
    reference needle = reference_read(MODELS[0], "needle-40"),
              france = reference_read(MODELS[0], "chat-france");
    glim_engine *engine = open_tiny(
        *state, (glim_options){.model = MODELS[0], .max_num_seqs = 3, .max_num_batched_tokens = 32});
    reply replies[] = {
        reply_to_text(engine, STORY, 100),         reply_to_ids(engine, &france.prompt, 100),
        reply_to_ids(engine, &needle.prompt, 10),  reply_to_text(engine, STORY, 100),
        reply_to_ids(engine, &france.prompt, 100),
    };
    cancellations c = {.prefilling = &replies[2], .queued = &replies[3]};
    replies[0].after_event = cancel_at_third_token;
    replies[0].user = &c;
    replies[1].request.logprobs = replies[4].request.logprobs = 0;
    run_together(replies, COUNT_OF(replies));

    assert_int_equal(c.when_cancelled.n_running, 3);
    assert_int_equal(c.when_cancelled.n_waiting, 2);
    const int32_t n_tokens[] = {3, (int32_t)france.output.count, 0, 0, (int32_t)france.output.count};
    for (size_t i = 0; i < COUNT_OF(replies); i++) {
        bool is_bystander = i == 1 || i == 4;
        assert_int_equal(replies[i].finish, is_bystander ? GLIM_FINISH_STOP : GLIM_FINISH_CANCELLED);
        assert_int_equal(replies[i].n_tokens, n_tokens[i]);
        if (is_bystander)
            assert_follows(&replies[i], &france);
    }
    assert_nothing_is_held(engine);
    glim_cancel(engine, replies[0].id);
    glim_close(engine);
    free_replies(replies, COUNT_OF(replies));
    reference_free(&needle);
    reference_free(&france);
}

static void test_a_row_of_nan_fails_only_its_own_request(void **state)
{
    enum { POISONED_TOKEN = 959 };
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        reference france = reference_read(MODELS[m], "chat-france");
        glim_engine *engine = open_tiny(*state, (glim_options){.model = MODELS[m], .max_num_seqs = 2});
        matrix table = engine_worker(engine)->weights->embedding;
        size_t row_bytes = (size_t)table.n_in * (size_t)format_value_bytes(table.format);
        device_set_bytes(*state, (uint8_t *)table.data + POISONED_TOKEN * row_bytes, 0xFF, row_bytes);

        /* The third inherits the first one's page and slot. */
        reply replies[3];
        for (reply *r = replies; r < replies + 3; r++) {
            *r = reply_to_ids(engine, &france.prompt, 100);
            r->request.logprobs = 0;
        }
        replies[0].prompt.ids[4] = POISONED_TOKEN;
        run_together(replies, 3);

        assert_int_equal(replies[0].finish, GLIM_FINISH_ERROR);
        assert_int_equal(replies[0].n_tokens, 0);
        assert_non_null(strstr(replies[0].error.data, "NaN"));
        for (reply *r = replies + 1; r < replies + 3; r++) {
            assert_int_equal(r->finish, GLIM_FINISH_STOP);
            assert_follows(r, &france);
        }
        glim_error err;
        assert_true(glim_healthy(engine, &err));
        glim_close(engine);
        free_replies(replies, 3);
        reference_free(&france);
    }
}

static void break_device(reply *r)
{
    fake_gpu_break(r->user);
}

static void test_a_device_error_fails_every_request_and_the_health_check(void **state)
{
    glim_engine *engine = open_tiny(*state, (glim_options){.model = MODELS[1], .max_num_seqs = 2});
    reply replies[4];
    for (reply *r = replies; r < replies + 4; r++)
        *r = reply_to_text(engine, STORY, 20);
    replies[0].after_event = break_device;
    replies[0].user = *state;
    run_together(replies, 3);
    run_together(&replies[3], 1);

    for (reply *r = replies; r < replies + 4; r++) {
        assert_int_equal(r->finish, GLIM_FINISH_ERROR);
        assert_non_null(strstr(r->error.data, "fell off the bus"));
    }
    glim_error err;
    assert_false(glim_healthy(engine, &err));
    assert_non_null(strstr(err.message, "fell off the bus"));
    assert_nothing_is_held(engine);
    glim_close(engine);
    free_replies(replies, 4);
}

static void test_a_model_too_large_is_refused_before_any_allocation(void **state)
{
    (void)state;
    device *gpu = fake_gpu_open((size_t)80e9);
    glim_options options = {
        .config_json = "{\"architectures\": [\"GlmMoeDsaForCausalLM\"],"
                       " \"quantization_config\": {\"quant_method\": \"fp8\"}}",
        .load_format = GLIM_LOAD_DUMMY,
        .skip_tokenizer = true,
        .max_num_seqs = 1,
        .max_num_batched_tokens = 16,
        .offload_bytes = (int64_t)100e9,
    };
    error err;
    assert_null(engine_open_at(gpu, &options, &(deployment){0}, &err));
    assert_non_null(strstr(err.message, "the model needs 74"));
    assert_non_null(strstr(err.message, "Fake GPU has 80.0 GB"));
    assert_int_equal(fake_gpu_read_counts(gpu).n_allocations, 0);
    device_close(gpu);
}

static void test_experts_that_do_not_fit_stay_on_the_host_within_the_plan(void **state)
{
    reference count = reference_read(MODELS[0], "count");
    glim_options options = {.model = MODELS[0],
                            .max_num_seqs = 2,
                            .num_pages = 8,
                            .disable_prefix_caching = true,
                            .gpu_memory_utilization = 1};
    glim_engine *engine = open_tiny(*state, options);
    const worker *whole = engine_worker(engine);
    int64_t shortfall = 3 * (whole->needs.expert_bytes - whole->needs.staged_bytes);
    device *small = fake_gpu_open(
        (size_t)((int64_t)GPU_BYTES - whole->plan.usable_bytes + whole->plan.total_bytes - shortfall));
    glim_close(engine);

    engine = open_tiny(small, options);
    assert_in_range(glim_describe(engine)->host_experts, 3, 4);
    reply counting = reply_to_ids(engine, &count.prompt, 70);
    counting.request.logprobs = 0;
    run_together(&counting, 1);
    assert_int_equal(counting.n_tokens, 70);
    assert_follows(&counting, &count);
    assert_true(glim_read_stats(engine).n_expert_misses > 0 &&
                fake_gpu_read_counts(small).n_graph_launches > 0);
    assert_true(fake_gpu_read_counts(small).peak_bytes <= engine_worker(engine)->plan.total_bytes);
    glim_close(engine);
    assert_int_equal(fake_gpu_read_counts(small).bytes_in_use, 0);
    device_close(small);
    reply_release(&counting);
    reference_free(&count);
}

#define ON_GPU(test) cmocka_unit_test_setup_teardown(test, open_gpu, close_gpu)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_GPU(test_preempted_requests_lose_and_repeat_no_token),
        ON_GPU(test_seeded_requests_in_padded_graphs_match_eager_runs_alone),
        ON_GPU(test_the_device_has_work_queued_until_the_last_step),
        cmocka_unit_test(test_the_largest_chunk_at_the_longest_context_stays_within_the_plan),
        ON_GPU(test_cancelling_frees_everything_whether_queued_prefilling_or_decoding),
        ON_GPU(test_a_row_of_nan_fails_only_its_own_request),
        ON_GPU(test_a_device_error_fails_every_request_and_the_health_check),
        ON_GPU(test_experts_that_do_not_fit_stay_on_the_host_within_the_plan),
        cmocka_unit_test(test_a_model_too_large_is_refused_before_any_allocation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
