/* Speculative decoding on the tiny models: MTP's drafts are the reference's, and no draft changes what a
 * request returns. */
#include "engine/scheduler/draft_length.h"
#include "fake_gpu.h"
#include "ops/random.h"
#include "replies.h"

#include <math.h>
#include <stdlib.h>

/* Sanitizers are slow, so they get Flash alone, which has every kind of state. */
#ifdef __SANITIZE_ADDRESS__
static const char *const MODELS[] = {"tiny/tiny-flash"};
static const char *const CASES[] = {"needle-8"};
#else
static const char *const MODELS[] = {"tiny/tiny-flash", "tiny/tiny-dsa"};
static const char *const CASES[] = {"france", "greeting", "tool-parallel", "needle-8", "needle-230"};
#endif
static const char STORY[] = "[gMASK]<sop><|user|>Tell me a story.<|assistant|><think>";
static device *cpu, *gpu;

static int open_devices(void **state)
{
    (void)state;
    error err;
    cpu = device_open(DEVICE_CPU, &err);
    gpu = fake_gpu_open((size_t)8 << 30);
    return 0;
}

static int close_devices(void **state)
{
    (void)state;
    if (fake_gpu_read_counts(gpu).bytes_in_use > 0)
        return -1;
    device_close(cpu);
    device_close(gpu);
    return 0;
}

static glim_engine *open_drafting(device *dev, const char *model, int32_t n_drafts, glim_options options)
{
    options.model = model;
    options.num_speculative_tokens = n_drafts;
    options.fixed_draft_length = true;
    return open_tiny(dev, options);
}

static uint64_t count_accepted(const glim_stats *stats)
{
    uint64_t sum = 0;
    for (int32_t i = 0; i < GLIM_MAX_DRAFTS; i++)
        sum += stats->n_accepted_drafts[i];
    return sum;
}

/* ---- Against the reference ---- */

typedef struct {
    const reference *expected;
    const int32_t *chosen; /* where the model's own tokens go; drafts go elsewhere */
    double error;
    int32_t n_compared;
} draft_check;

static void compare_draft(void *user, op_id op, const void *args)
{
    draft_check *check = user;
    const sample_args *a = args;
    if (op == OP_SAMPLE && !check->chosen)
        check->chosen = a->slot_tokens;
    if (op != OP_SAMPLE || a->slot_tokens == check->chosen)
        return;
    size_t index = (size_t)a->requests[0].position - check->expected->prompt.count - 1;
    const json_object *best =
        json_object_array_get_idx(json_field(check->expected->fields, "draft_top_logprobs"), index);
    double total = 0;
    for (int32_t id = 0; id < a->vocab_size; id++)
        total += exp((double)a->logits[id]);
    for (size_t i = 0; i < json_count(best); i++, check->n_compared++) {
        const json_object *pair = json_object_array_get_idx(best, i);
        double logprob = a->logits[json_object_get_int(json_object_array_get_idx(pair, 0))] - log(total);
        check->error += fabs(logprob - json_object_get_double(json_object_array_get_idx(pair, 1)));
    }
}

static void assert_drafts_match(glim_engine *engine, const reference *expected, int32_t n_cached)
{
    draft_check check = {.expected = expected};
    reply r = reply_to_ids(engine, &expected->prompt, (int32_t)MIN(expected->output.count, 10));
    dispatcher_observe(engine_worker(engine)->ops, compare_draft, &check);
    run_together(&r, 1);
    assert_int_equal(r.n_cached, n_cached);
    for (int32_t i = 0; i < r.n_tokens; i++)
        assert_int_equal(r.tokens[i].id, expected->output.ids[i]);
    assert_true(check.n_compared >= 10);
    assert_true(check.error / check.n_compared < 1e-3);
    reply_release(&r);
}

/* The fault, in long prompts: the draft layer borrows the model's selection. */
static void test_drafts_match_the_reference_cold_and_cached(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        glim_engine *engine = open_drafting(cpu, MODELS[m], 1, (glim_options){.max_model_len = 2200});
        for (size_t c = 0; c < COUNT_OF(CASES); c++) {
            reference expected = reference_read(MODELS[m], CASES[c]);
            assert_drafts_match(engine, &expected, 0);
            assert_drafts_match(engine, &expected,
                                (int32_t)(expected.prompt.count - 1) / PAGE_TOKENS * PAGE_TOKENS);
            reference_free(&expected);
        }
        glim_close(engine);
    }
}

/* The MTP layer's entry for the last token of a page has read the next page's first token. */
static void test_a_page_is_shared_only_with_the_token_after_it(void **state)
{
    (void)state;
    reference expected = reference_read(MODELS[0], "needle-8");
    glim_engine *engine = open_drafting(cpu, MODELS[0], 1, (glim_options){0});
    reply other = reply_to_ids(engine, &expected.prompt, 1);
    other.prompt.ids[2 * PAGE_TOKENS]++;
    run_together(&other, 1);
    assert_drafts_match(engine, &expected, 0);
    reply_release(&other);
    reference_free(&expected);
    glim_close(engine);
}

static void test_counting_accepts_nine_first_drafts_in_ten(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        reference count = reference_read(MODELS[m], "count");
        glim_engine *engine = open_drafting(gpu, MODELS[m], 3, (glim_options){0});
        reply r = reply_to_ids(engine, &count.prompt, 200);
        int64_t n_idle_waits = fake_gpu_read_counts(gpu).n_idle_waits;
        run_together(&r, 1);
        assert_int_equal(fake_gpu_read_counts(gpu).n_idle_waits, n_idle_waits);
        assert_int_equal(r.n_tokens, count.output.count);
        for (int32_t i = 0; i < r.n_tokens; i++)
            assert_int_equal(r.tokens[i].id, count.output.ids[i]);

        glim_stats stats = glim_read_stats(engine);
        const uint64_t *accepted = stats.n_accepted_drafts;
        print_message("%s: of %d rounds, %d, %d and %d accepted a first, second and third draft\n", MODELS[m],
                      (int)stats.n_rounds, (int)accepted[0], (int)accepted[1], (int)accepted[2]);
        assert_true(10 * accepted[0] >= 9 * stats.n_rounds);
        assert_true(accepted[2] > 0);
        reply_release(&r);
        reference_free(&count);
        glim_close(engine);
    }
}

static void count_rewinds(void *user, op_id op, const void *args)
{
    (void)args;
    *(uint64_t *)user += op == OP_REWIND;
}

/* A step rewinds only if it was launched before the host had read the verify step before it. */
static void test_verify_steps_are_launched_before_the_previous_results_are_read(void **state)
{
    (void)state;
    reference count = reference_read(MODELS[0], "count");
    glim_options options = {.max_num_seqs = 1, .max_num_batched_tokens = 32, .disable_prefix_caching = true};
    /* Prompt lookup finds no match of this length. */
    for (; options.prompt_lookup_min <= 12; options.prompt_lookup_min += 12) {
        glim_engine *engine = open_drafting(gpu, MODELS[0], 3, options);
        uint64_t n_rewinds = 0;
        dispatcher_observe(engine_worker(engine)->ops, count_rewinds, &n_rewinds);
        reply r = reply_to_ids(engine, &count.prompt, 40);
        run_together(&r, 1);
        /* The first has no verify step before it, and the last may have to wait to see if it is needed. */
        uint64_t n_rounds = glim_read_stats(engine).n_rounds;
        assert_true(n_rounds >= 10 && n_rewinds >= n_rounds - 2);
        glim_close(engine);
        reply_release(&r);
    }
    reference_free(&count);
}

/* The model counts, alone or while another prompt of so many tokens is prefilled in chunks. */
static glim_stats count_beside(int32_t n_other_tokens)
{
    enum { N_TOKENS = 60 };
    reference count = reference_read(MODELS[0], "count"), needle = reference_read(MODELS[0], "needle-230");
    glim_engine *engine = open_drafting(gpu, MODELS[0], 3, (glim_options){.max_num_batched_tokens = 24});
    needle.prompt.count = (size_t)n_other_tokens;
    reply replies[] = {reply_to_ids(engine, &count.prompt, N_TOKENS),
                       reply_to_ids(engine, &needle.prompt, 1)};
    run_together(replies, n_other_tokens > 0 ? 2 : 1);
    for (int32_t i = 0; i < N_TOKENS; i++)
        assert_int_equal(replies[0].tokens[i].id, count.output.ids[i]);
    glim_stats stats = glim_read_stats(engine);
    glim_close(engine);
    reply_release(&replies[0]);
    reply_release(&replies[1]);
    reference_free(&count);
    reference_free(&needle);
    return stats;
}

static void test_drafts_are_accepted_beside_a_prefill_as_they_are_alone(void **state)
{
    (void)state;
    glim_stats alone = count_beside(0), beside = count_beside(480);
    print_message("%d drafts accepted alone, and %d beside a prefill\n", (int)count_accepted(&alone),
                  (int)count_accepted(&beside));
    assert_true(beside.n_steps > alone.n_steps && count_accepted(&alone) > 30);
    assert_int_equal(count_accepted(&beside), count_accepted(&alone));
}

/* ---- Against plain decoding ---- */

enum { N_STORIES = 5 };

/* Asks of an engine without drafts, and of one with. Returns the second's statistics. */
static glim_stats assert_unchanged(const char *model, int32_t n_drafts, glim_options options,
                                   reply (*ask)(glim_engine *engine, int32_t index), int32_t n_requests)
{
    reply plain[16], drafted[COUNT_OF(plain)];
    glim_engine *engine = open_drafting(cpu, model, 0, (glim_options){.cache_dtype = options.cache_dtype});
    for (int32_t i = 0; i < n_requests; i++)
        plain[i] = ask(engine, i);
    run_together(plain, (size_t)n_requests);
    glim_close(engine);

    engine = open_drafting(gpu, model, n_drafts, options);
    for (int32_t i = 0; i < n_requests; i++)
        drafted[i] = ask(engine, i);
    run_together(drafted, (size_t)n_requests);
    uint64_t n_tokens = 0;
    for (int32_t i = 0; i < n_requests; i++) {
        assert_int_not_equal(drafted[i].finish, GLIM_FINISH_ERROR);
        assert_same_tokens(&plain[i], &drafted[i]);
        n_tokens += (uint64_t)drafted[i].n_tokens;
        reply_release(&plain[i]);
        reply_release(&drafted[i]);
    }
    glim_stats stats = glim_read_stats(engine);
    assert_int_equal(stats.n_generated_tokens, n_tokens);
    assert_true(count_accepted(&stats) > 0);
    assert_nothing_is_held(engine);
    glim_close(engine);
    return stats;
}

static reply ask_for_a_story(glim_engine *engine, int32_t index)
{
    static const glim_logit_bias bias = {.id = 300, .bias = 4};
    reply r = reply_to_text(engine, STORY, 75 - 6 * index);
    r.request.sampling = (glim_sampling){.temperature = 2.5F, .top_p = 0.99F};
    r.request.has_seed = true;
    r.request.seed = (uint64_t)index;
    r.request.min_tokens = r.request.max_tokens - 9;
    r.request.logprobs = 0;
    r.request.frequency_penalty = index == 1 ? 0.5F : 0;
    r.request.logit_bias = &bias;
    r.request.n_logit_bias = index == 2;
    return r;
}

/* The faults: a graph's padding writes into live state, or preemption loses or repeats a token. */
static void test_seeded_stories_are_the_same_in_graphs_and_when_preempted(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        int64_t n_padding_rows = fake_gpu_read_counts(gpu).n_padding_rows;
        glim_stats stats =
            assert_unchanged(MODELS[m], 3, (glim_options){.num_pages = 5}, ask_for_a_story, N_STORIES);
        assert_true(stats.n_preemptions > 0);
        assert_true(stats.n_drafts > count_accepted(&stats) + 20);
        assert_true(fake_gpu_read_counts(gpu).n_padding_rows > n_padding_rows);
    }
}

static reply ask_to_stop(glim_engine *engine, int32_t index)
{
    static const glim_text stops[] = {{" 4", 2}, {"5", 1}, {"6", 1}, {" 7", 2}};
    reply r = reply_to_text(engine, "[gMASK]<sop><|user|>What is 59+63?<|assistant|><think>", 16 + index);
    if (index >= 8) {
        reply_release(&r);
        r = reply_to_text(engine, "[gMASK]<sop><|user|>Count to 99<|assistant|><think>", 30);
        r.request.stop = &stops[index - 8];
        r.request.n_stop = 1;
    }
    return r;
}

/* The fault: the length limit hides a stop among the tokens that were accepted together. */
static void test_limits_and_stops_fall_anywhere_in_a_verify_step(void **state)
{
    (void)state;
    assert_unchanged(MODELS[0], 7, (glim_options){0}, ask_to_stop, 12);
}

/* With so few tokens to choose from, each choice depends on the exact counts of those before it. */
static reply ask_with_penalties(glim_engine *engine, int32_t index)
{
    static const int32_t allowed[] = {300, 301, 302};
    reply r = reply_to_text(engine, STORY, 40);
    r.request.allowed_token_ids = allowed;
    r.request.n_allowed_token_ids = COUNT_OF(allowed);
    r.request.frequency_penalty = 2;
    r.request.presence_penalty = (float)index;
    r.request.repetition_penalty = 1 + (float)index;
    return r;
}

/* The faults: a token's penalties miss the drafts before it, or count those that were rejected. */
static void test_requests_with_penalties_get_drafts_and_the_same_tokens(void **state)
{
    (void)state;
    glim_options options = {.max_num_seqs = 2, .prompt_lookup_min = 2, .prompt_lookup_tokens = 5};
    glim_stats stats = assert_unchanged(MODELS[0], 2, options, ask_with_penalties, 2);
    assert_true(stats.n_accepted_drafts[1] > 0 && count_accepted(&stats) < stats.n_drafts);
    assert_in_range(stats.n_lookup_rounds, 1, stats.n_rounds - 1);
}

/* ---- Prompt lookup ---- */

/* Banning all but a few tokens makes the output repeat itself, though not for long. */
static reply ask_to_babble(glim_engine *engine, int32_t index)
{
    static const int32_t allowed[] = {300, 301};
    reply r = ask_for_a_story(engine, index);
    r.request.max_tokens = 40;
    r.request.min_tokens = 0;
    r.request.allowed_token_ids = allowed;
    r.request.n_allowed_token_ids = index == 0 ? 1 : COUNT_OF(allowed);
    return r;
}

static void test_prompt_lookup_changes_no_token_alone_or_beside_mtp(void **state)
{
    (void)state;
    for (int32_t n_mtp_drafts = 0; n_mtp_drafts <= 2; n_mtp_drafts += 2) {
        glim_options options = {.draft_method = n_mtp_drafts > 0 ? GLIM_DRAFT_AUTO : GLIM_DRAFT_NGRAM,
                                .prompt_lookup_min = 3,
                                .prompt_lookup_tokens = GLIM_MAX_DRAFTS,
                                .max_num_seqs = 2};
        glim_stats stats = assert_unchanged(MODELS[0], n_mtp_drafts, options, ask_to_babble, 2);
        assert_true(stats.n_accepted_drafts[GLIM_MAX_DRAFTS - 1] > 0);
        assert_true(stats.n_accepted_lookup_drafts < stats.n_lookup_drafts);
        assert_int_equal(stats.n_lookup_rounds<stats.n_rounds, n_mtp_drafts> 0);
    }
}

/* What the device is asked to do while the model counts. */
static fake_gpu_counts count_device_work(glim_options options)
{
    reference count = reference_read(MODELS[0], "count");
    options.max_num_seqs = 1;
    glim_engine *engine = open_drafting(gpu, MODELS[0], 0, options);
    reply r = reply_to_ids(engine, &count.prompt, 40);
    fake_gpu_counts before = fake_gpu_read_counts(gpu);
    run_together(&r, 1);
    fake_gpu_counts after = fake_gpu_read_counts(gpu);
    glim_close(engine);
    reply_release(&r);
    reference_free(&count);
    return (fake_gpu_counts){.n_graph_launches = after.n_graph_launches - before.n_graph_launches,
                             .n_idle_waits = after.n_idle_waits - before.n_idle_waits};
}

static void test_a_step_without_a_match_is_a_plain_step_and_is_planned_ahead(void **state)
{
    (void)state;
    fake_gpu_counts plain = count_device_work((glim_options){0});
    fake_gpu_counts looking =
        count_device_work((glim_options){.draft_method = GLIM_DRAFT_NGRAM, .prompt_lookup_min = 12});
    assert_true(plain.n_graph_launches >= 39 && plain.n_idle_waits <= 1);
    assert_int_equal(looking.n_graph_launches, plain.n_graph_launches);
    assert_int_equal(looking.n_idle_waits, plain.n_idle_waits);
}

/* ---- Forced acceptance ---- */

typedef struct {
    const reply *truth;
    int32_t n_rounds;
    bool has_met[4][4]; /* by position in a pool, and accepted drafts */
} forcing;

static void force_drafts(void *user, op_id op, const void *args)
{
    if (op != OP_FEED)
        return;
    forcing *f = user;
    const feed_args *a = args;
    batch_seq seq = a->batch.seqs[0];
    int32_t first_output = seq.position + 1 - (int32_t)f->truth->prompt.count;
    int32_t n_right = f->n_rounds++ % 4;
    for (int32_t i = 0; i < 4; i++)
        n_right = f->has_met[seq.position % 4][i] ? n_right : i;
    for (int32_t i = 0; i < seq.n_tokens - 1; i++)
        a->tokens[1 + i] = f->truth->tokens[first_output + i].id ^ (i >= n_right);
    f->has_met[seq.position % 4][n_right] |= seq.n_tokens == 4;
}

static void assert_same_first_slot(glim_engine *plain, glim_engine *drafting, int32_t n_tokens)
{
    const state_memory *a = runner_state(engine_worker(plain)->runner),
                       *b = runner_state(engine_worker(drafting)->runner);
    for (int32_t layer = 0; layer < a->layout->n_layers; layer++)
        for (int kind = STATE_KPOOL_TAIL; kind < N_STATE_KINDS; kind++) {
            const state_component *c = &a->layout->components[layer][kind];
            int64_t n_bytes =
                (int64_t)(kind == STATE_KPOOL_TAIL ? MIN(n_tokens % 4, c->n_rows) : c->n_rows) * c->row_bytes;
            const float *ours = slot_state(state_slot_view(b, layer, kind), 0);
            const float *theirs = slot_state(state_slot_view(a, layer, kind), 0);
            for (int64_t i = 0; i < n_bytes / (int64_t)sizeof(float); i++)
                assert_true(fabsf(ours[i] - theirs[i]) < 1e-3F);
        }
}

/* The fault: rejected drafts stay in the indexer's incomplete pool, or in KDA's state. */
static void test_any_acceptance_at_any_place_in_a_pool_leaves_plain_state(void **state)
{
    (void)state;
    enum { N_TOKENS = 73 };
    reference needle = reference_read(MODELS[0], CASES[COUNT_OF(CASES) - 1]);
    glim_options options = {.max_model_len = 2300, .max_num_seqs = 1};
    glim_engine *plain = open_drafting(cpu, MODELS[0], 0, options),
                *drafting = open_drafting(cpu, MODELS[0], 3, options);
    reply truth = reply_to_ids(plain, &needle.prompt, N_TOKENS),
          forced = reply_to_ids(drafting, &needle.prompt, N_TOKENS);
    truth.request.ignore_eos = forced.request.ignore_eos = true;
    truth.request.logprobs = forced.request.logprobs = 0;
    run_together(&truth, 1);
    forcing f = {.truth = &truth};
    dispatcher_observe(engine_worker(drafting)->ops, force_drafts, &f);
    run_together(&forced, 1);

    for (int32_t i = 0; i < 16; i++)
        assert_true(f.has_met[i / 4][i % 4]);
    assert_same_tokens(&truth, &forced);
    int32_t n_tokens = (int32_t)needle.prompt.count + N_TOKENS - 1;
    assert_int_not_equal(n_tokens % 4, 0);
    assert_same_first_slot(plain, drafting, n_tokens);
    reply_release(&truth);
    reply_release(&forced);
    reference_free(&needle);
    glim_close(plain);
    glim_close(drafting);
}

/* ---- The length ---- */

/* Plays steps whose drafts are each accepted with one chance, and returns the commonest length. */
static int32_t usual_length(draft_length *d, double chance, double draft_cost)
{
    int32_t n_uses[MAX_DRAFTS + 1] = {0}, usual = 0;
    for (uint64_t turn = 0; turn < 600; turn++) {
        int32_t length = draft_length_choose(d, 4, MAX_DRAFTS);
        draft_length_note_step(d, 4, length, 1 + draft_cost * length);
        for (uint64_t seq = 0; seq < 4; seq++) {
            int32_t n_accepted = 0;
            while (n_accepted < length &&
                   (double)(random_bits(4 * turn + seq, (uint64_t)n_accepted) % 1000) < 1000 * chance)
                n_accepted++;
            draft_length_note_sequence(d, length, n_accepted);
        }
        if (++n_uses[length] > n_uses[usual])
            usual = length;
    }
    return usual;
}

static void test_drafting_shortens_stops_and_resumes_as_it_pays(void **state)
{
    (void)state;
    draft_length d;
    draft_length_init(&d, 5, false, 4);
    assert_int_equal(usual_length(&d, 0.95, 0.1), 5);
    assert_int_equal(usual_length(&d, 0.4, 0.2), 1); /* 1.4 / 1.2 beats 1 and 1.56 / 1.4 */
    assert_int_equal(usual_length(&d, 0.05, 0.2), 0);
    assert_int_equal(usual_length(&d, 0.95, 0.1), 5);
    assert_int_equal(usual_length(&d, 0.95, 1.5), 0);
    d.is_fixed = true;
    assert_int_equal(usual_length(&d, 0.05, 1.5), 5);
    draft_length_destroy(&d);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_drafts_match_the_reference_cold_and_cached),
        cmocka_unit_test(test_a_page_is_shared_only_with_the_token_after_it),
        cmocka_unit_test(test_counting_accepts_nine_first_drafts_in_ten),
        cmocka_unit_test(test_verify_steps_are_launched_before_the_previous_results_are_read),
        cmocka_unit_test(test_drafts_are_accepted_beside_a_prefill_as_they_are_alone),
        cmocka_unit_test(test_seeded_stories_are_the_same_in_graphs_and_when_preempted),
        cmocka_unit_test(test_limits_and_stops_fall_anywhere_in_a_verify_step),
        cmocka_unit_test(test_requests_with_penalties_get_drafts_and_the_same_tokens),
        cmocka_unit_test(test_prompt_lookup_changes_no_token_alone_or_beside_mtp),
        cmocka_unit_test(test_a_step_without_a_match_is_a_plain_step_and_is_planned_ahead),
        cmocka_unit_test(test_any_acceptance_at_any_place_in_a_pool_leaves_plain_state),
        cmocka_unit_test(test_drafting_shortens_stops_and_resumes_as_it_pays),
    };
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
