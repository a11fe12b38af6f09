/* The prefix cache on the tiny models and a fake GPU: whatever is reused, replies match cold runs. */
#include "fake_gpu.h"
#include "ops/random.h"
#include "replies.h"

#include <stdlib.h>

enum { N_OUTPUT = 4, N_ORDINARY_TOKENS = 900 };

/* Sanitizers are slow, so they get Flash alone, which has every kind of state. */
#ifdef __SANITIZE_ADDRESS__
enum { IS_SANITIZED = true };
static const char *const MODELS[] = {"tiny/tiny-flash"};
#else
enum { IS_SANITIZED = false };
static const char *const MODELS[] = {"tiny/tiny-flash", "tiny/tiny-dsa"};
#endif
static device *gpu;

static int open_gpu(void **state)
{
    (void)state;
    gpu = fake_gpu_open((size_t)8 << 30);
    return 0;
}

static int close_gpu(void **state)
{
    (void)state;
    if (fake_gpu_read_counts(gpu).bytes_in_use > 0)
        return -1;
    device_close(gpu);
    return 0;
}

/* The prompt is a function of its topic, up to `fork`, and from there on of its length too. */
static reply reply_on(glim_engine *engine, uint64_t topic, int32_t fork, int32_t n_prompt)
{
    token_list ids = {0};
    for (int32_t i = 0; i < n_prompt; i++) {
        uint64_t key = i < fork ? topic : random_bits(topic, (uint64_t)n_prompt);
        token_list_append(&ids, (int32_t)(random_bits(key, (uint64_t)i) % N_ORDINARY_TOKENS));
    }
    reply r = reply_to_ids(engine, &ids, N_OUTPUT);
    r.request.logprobs = 0;
    r.request.ignore_eos = true;
    token_list_free(&ids);
    return r;
}

/* Returns how many of its tokens were cached. */
static int32_t ask(glim_engine *engine, uint64_t topic, int32_t n_prompt)
{
    reply r = reply_on(engine, topic, n_prompt, n_prompt);
    r.request.max_tokens = 1;
    run_together(&r, 1);
    assert_int_equal(r.finish, GLIM_FINISH_LENGTH);
    reply_release(&r);
    return r.n_cached;
}

/* Frees the reply. */
static void assert_matches_cold(reply *r, glim_engine *uncached)
{
    reply cold = reply_to_ids(uncached, &r->prompt, N_OUTPUT);
    cold.request = r->request;
    run_together(&cold, 1);
    assert_int_equal(cold.n_cached, 0);
    assert_int_equal(cold.finish, GLIM_FINISH_LENGTH);
    assert_same_tokens(r, &cold);
    reply_release(&cold);
    reply_release(r);
}

static void assert_reuses(glim_engine *engine, glim_engine *uncached, int32_t fork, int32_t n_prompt,
                          int32_t n_cached)
{
    reply r = reply_on(engine, 0, fork, n_prompt);
    run_together(&r, 1);
    assert_int_equal(r.n_cached, n_cached);
    assert_matches_cold(&r, uncached);
}

/* An engine to compare with, on a device of its own. */
static glim_engine *open_uncached(const char *model)
{
    glim_error err;
    glim_engine *engine = glim_open(&(glim_options){.model = model,
                                                    .device = GLIM_DEVICE_CPU,
                                                    .dtype = GLIM_DTYPE_FLOAT32,
                                                    .max_model_len = 512,
                                                    .disable_prefix_caching = true},
                                    &err);
    assert_non_null(engine);
    return engine;
}

/* The engine must be idle. */
static buffer read_first_pages(glim_engine *engine, int32_t n_pages)
{
    const state_memory *memory = runner_state(engine_worker(engine)->runner);
    buffer bytes = {0};
    for (int32_t layer = 0; layer < memory->layout->n_layers; layer++)
        for (int kind = 0; kind < N_STATE_KINDS; kind++)
            if (memory->layout->components[layer][kind].is_paged) {
                paged_view view = state_paged_view(memory, layer, kind);
                buffer_append(&bytes, view.base, (size_t)(n_pages * view.page_bytes));
            }
    return bytes;
}

/* The fault: a wrong stride, or a sequence that resumes, writes into a published page. */
static void test_published_pages_never_change(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        glim_engine *engine = open_tiny(gpu, (glim_options){.model = MODELS[m]});
        glim_engine *uncached = open_uncached(MODELS[m]);
        ask(engine, 0, 150);
        buffer before = read_first_pages(engine, 2);

        static reply others[200];
        for (int32_t i = 0; i < (int32_t)COUNT_OF(others); i++) {
            others[i] = i % 10 == 0 ? reply_on(engine, 0, 128, 129 + i / 10) : reply_on(engine, i, 0, 3);
            others[i].request.max_tokens = 2;
        }
        run_together(others, COUNT_OF(others));
        for (size_t i = 0; i < COUNT_OF(others); i++) {
            assert_int_equal(others[i].n_cached, i % 10 == 0 ? 128 : 0);
            reply_release(&others[i]);
        }
        assert_reuses(engine, uncached, 150, 150, 128);
        buffer after = read_first_pages(engine, 2);
        assert_memory_equal(before.data, after.data, before.length);

        glim_stats stats = glim_read_stats(engine);
        assert_int_equal(stats.n_prefix_queries, stats.n_prompt_tokens);
        assert_int_equal(stats.n_prefix_hits, 21 * 128);
        assert_nothing_is_held(engine);
        buffer_free(&before);
        buffer_free(&after);
        glim_close(uncached);
        glim_close(engine);
    }
}

/* The fault: a snapshot is filed under a page boundary, but taken where a prefill chunk ended. */
static void test_snapshots_cover_their_own_tokens_however_prompts_are_cut(void **state)
{
    (void)state;
    static const int32_t step_tokens[] = {37, 64, 150, 400};
    glim_engine *uncached = open_uncached(MODELS[0]);
    for (size_t i = 0; i < COUNT_OF(step_tokens); i++) {
        glim_engine *engine =
            open_tiny(gpu, (glim_options){.model = MODELS[0], .max_num_batched_tokens = step_tokens[i]});
        reply rivals[] = {reply_on(engine, 1, 0, 5), reply_on(engine, 2, 0, 66),
                          reply_on(engine, 0, 200, 200)};
        run_together(rivals, COUNT_OF(rivals));
        for (size_t j = 0; j < COUNT_OF(rivals); j++)
            assert_matches_cold(&rivals[j], uncached);
        assert_reuses(engine, uncached, 199, 210, 192);
        assert_reuses(engine, uncached, 70, 140, 0);
        assert_reuses(engine, uncached, 70, 80, 64);
        glim_close(engine);
    }
    glim_close(uncached);
}

typedef struct {
    const reply *victim;
    int32_t after_tokens;
} cancellation;

static void cancel_in_time(reply *clock)
{
    const cancellation *c = clock->user;
    if (clock->n_tokens == c->after_tokens)
        glim_cancel(clock->engine, c->victim->id);
}

/* The fault: a cancelled prompt leaves entries behind that the device never wrote. */
static void test_a_retry_matches_whichever_step_was_cancelled(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++) {
        glim_engine *engine = open_tiny(
            gpu, (glim_options){.model = MODELS[m], .max_num_seqs = 2, .max_num_batched_tokens = 50});
        glim_engine *uncached = open_uncached(MODELS[m]);
        int32_t n_cached = 0;
        for (int32_t n_steps = 1; n_steps <= 4; n_steps++) {
            /* A token of the first marks each step, and the third takes the slot that the second frees. */
            reply replies[] = {reply_on(engine, 0, 0, 1), reply_on(engine, n_steps, 140, 140),
                               reply_on(engine, n_steps, 140, 140)};
            replies[0].request.max_tokens = 12;
            replies[0].after_event = cancel_in_time;
            replies[0].user = &(cancellation){&replies[1], n_steps};
            run_together(replies, COUNT_OF(replies));
            assert_int_equal(replies[1].finish, GLIM_FINISH_CANCELLED);
            n_cached += replies[2].n_cached;
            assert_matches_cold(&replies[2], uncached);
            reply_release(&replies[0]);
            reply_release(&replies[1]);
        }
        assert_true(n_cached >= 2 * 128);
        assert_nothing_is_held(engine);
        glim_close(uncached);
        glim_close(engine);
    }
}

static void poison_device_state(glim_engine *engine)
{
    const state_memory *memory = runner_state(engine_worker(engine)->runner);
    device_set_bytes(gpu, memory->pages, 0xFF, (size_t)(memory->n_pages * memory->layout->page_bytes));
    device_set_bytes(gpu, memory->slots, 0xFF, (size_t)(memory->n_slots * memory->layout->slot_bytes));
}

static void find_logits(void *user, op_id op, const void *args)
{
    if (op == OP_SAMPLE)
        *(const float **)user = ((const sample_args *)args)->logits;
}

static const float *logits_on_device;

/* The logits that an idle engine sampled from last. Where the model drafts, they are a draft's. */
static buffer read_last_logits(glim_engine *engine)
{
    buffer bytes = {0};
    error err;
    assert_true(device_wait(gpu, &err));
    buffer_append(&bytes, logits_on_device, (size_t)glim_describe(engine)->vocab_size * sizeof(float));
    return bytes;
}

/* Asks for a prompt, pushes all of it off the device, and asks again. */
static void assert_restores_exactly(const char *model, glim_cache_dtype cache_dtype, int32_t n_prompt,
                                    int32_t n_drafts)
{
    int32_t n_pages = pages_for(n_prompt);
    glim_engine *engine = open_tiny(gpu, (glim_options){.model = model,
                                                        .cache_dtype = cache_dtype,
                                                        .num_pages = n_pages,
                                                        .max_num_seqs = 1,
                                                        .host_cache_bytes = 100 << 20,
                                                        .num_speculative_tokens = n_drafts,
                                                        .fixed_draft_length = true});
    dispatcher_observe(engine_worker(engine)->ops, find_logits, &logits_on_device);
    ask(engine, 0, n_prompt);
    reply from_device = reply_on(engine, 0, n_prompt, n_prompt);
    reply from_host = reply_on(engine, 0, n_prompt, n_prompt);
    run_together(&from_device, 1);
    buffer last_logits = read_last_logits(engine);
    ask(engine, 1, n_pages * PAGE_TOKENS - 1);
    for (int32_t i = 0; i < engine_worker(engine)->plan.n_snapshots; i++)
        ask(engine, 2 + (uint64_t)i, PAGE_TOKENS + 1);
    poison_device_state(engine);
    run_together(&from_host, 1);

    assert_int_equal(from_device.n_cached, (n_pages - 1) * PAGE_TOKENS);
    assert_int_equal(from_host.n_cached, (n_pages - 1) * PAGE_TOKENS);
    assert_int_equal(from_host.n_tokens, N_OUTPUT);
    assert_memory_equal(from_host.tokens, from_device.tokens, sizeof from_host.tokens);
    buffer restored_logits = read_last_logits(engine);
    assert_memory_equal(restored_logits.data, last_logits.data, last_logits.length);
    buffer_free(&last_logits);
    buffer_free(&restored_logits);
    reply_release(&from_device);
    reply_release(&from_host);
    glim_close(engine);
}

/* The faults: a restore omits one kind of state, or a kernel reads a layer whose copy is still to come.
 * The fake GPU delays every copy for as long as it may. */
static void test_a_prefix_comes_back_from_the_host_bit_for_bit(void **state)
{
    (void)state;
    for (size_t m = 0; m < COUNT_OF(MODELS); m++)
        assert_restores_exactly(MODELS[m], GLIM_CACHE_AUTO, 200, 2);
    for (size_t m = 0; m < COUNT_OF(MODELS) && !IS_SANITIZED; m++)
        assert_restores_exactly(MODELS[m], GLIM_CACHE_FP8, m == 0 ? 5000 : 200, (int32_t)m);
}

static void test_salts_and_prompt_scores_keep_a_request_from_the_cache(void **state)
{
    (void)state;
    static const glim_text salts[] = {{"a", 1}, {"a\0", 2}, {"", 0}};
    glim_engine *engine = open_tiny(gpu, (glim_options){.model = MODELS[0]});
    for (size_t i = 0; i < 3 * COUNT_OF(salts); i++) {
        size_t round = i / COUNT_OF(salts);
        reply r = reply_on(engine, 0, 70, 70);
        r.request.cache_salt = salts[i % COUNT_OF(salts)];
        r.request.prompt_logprobs = round == 2 ? 0 : GLIM_NO_LOGPROBS;
        run_together(&r, 1);
        assert_int_equal(r.n_cached, round == 1 ? 64 : 0);
        assert_int_equal(r.n_prompt_scores, round == 2 ? 69 : 0);
        reply_release(&r);
    }
    glim_close(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_published_pages_never_change),
        cmocka_unit_test(test_snapshots_cover_their_own_tokens_however_prompts_are_cut),
        cmocka_unit_test(test_a_retry_matches_whichever_step_was_cancelled),
        cmocka_unit_test(test_a_prefix_comes_back_from_the_host_bit_for_bit),
        cmocka_unit_test(test_salts_and_prompt_scores_keep_a_request_from_the_cache),
    };
    return cmocka_run_group_tests(tests, open_gpu, close_gpu);
}
