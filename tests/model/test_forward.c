/* The forward pass against transformers' outputs, and against itself however the tokens are batched. */
#include "model/tiny_fixture.h"
#include "ops/backend.h"

static const char FLASH[] = "tiny/tiny-flash", DSA[] = "tiny/tiny-dsa";
static const char *const FOLDERS[] = {FLASH, DSA};

/* ---- Against expected.json ---- */

/* Sanitizers slow the kernels five times over, and the two longest cases are most of the work. */
#ifdef __SANITIZE_ADDRESS__
enum { LONGEST_PROMPT = 500, N_TEXT_CASES = 17 };
#else
enum { LONGEST_PROMPT = INT32_MAX, N_TEXT_CASES = 19 };
#endif

typedef struct {
    double top;    /* the mean difference over the best five of each output token */
    double prompt; /* the greatest difference of a prompt token */
} logprob_errors;

static double log_total(const float *logits, int32_t count)
{
    double total = 0;
    for (int32_t i = 0; i < count; i++)
        total += exp((double)logits[i]);
    return log(total);
}

static logprob_errors compare_with_expected(const sequence *s, int32_t vocab_size)
{
    const json_object *of_prompt = json_field(s->expected, "prompt_logprobs");
    const json_object *of_outputs = json_field(s->expected, "top_logprobs");
    logprob_errors errors = {0};
    int32_t n_compared = 0;
    for (int32_t position = 0; position < s->length; position++) {
        const float *logits = s->logits + (int64_t)position * vocab_size;
        double offset = log_total(logits, vocab_size);
        int32_t next = s->tokens[position + 1];
        assert_true(isfinite(offset));
        if (position + 1 < s->n_prompt) {
            double expected = json_object_get_double(item(of_prompt, position));
            errors.prompt = fmax(errors.prompt, fabs(logits[next] - offset - expected));
            continue;
        }
        for (int32_t token = 0; token < vocab_size; token++)
            assert_true(logits[token] <= logits[next]);
        const json_object *best = item(of_outputs, position + 1 - s->n_prompt);
        for (int32_t i = 0; i < length_of(best); i++, n_compared++)
            errors.top += fabs(logits[json_object_get_int(item(item(best, i), 0))] - offset -
                               json_object_get_double(item(item(best, i), 1)));
    }
    errors.top /= n_compared;
    return errors;
}

static void expect_every_text_case(const char *folder, dtype type, logprob_errors allowed)
{
    tiny_model *m = open_tiny_model(folder, type);
    sequence seqs[N_SLOTS];
    int32_t n_seqs = 0;
    for (int32_t i = 0; i < length_of(m->cases); i++) {
        const json_object *expected = item(m->cases, i);
        bool is_text = !strstr(json_span(json_field(expected, "name")).data, "picture");
        if (is_text && length_of(json_field(expected, "prompt_ids")) <= LONGEST_PROMPT)
            seqs[n_seqs++] = start_sequence(m, expected);
    }
    assert_int_equal(n_seqs, N_TEXT_CASES);
    run_together(m, seqs, n_seqs, 150);

    logprob_errors worst = {0};
    for (int32_t i = 0; i < n_seqs; i++) {
        logprob_errors errors = compare_with_expected(&seqs[i], m->config.checkpoint.vocab_size);
        if (!(errors.top <= allowed.top && errors.prompt <= allowed.prompt))
            fail_msg("%s: error %g, and %g in the prompt",
                     json_span(json_field(seqs[i].expected, "name")).data, errors.top, errors.prompt);
        worst = (logprob_errors){fmax(worst.top, errors.top), fmax(worst.prompt, errors.prompt)};
    }
    print_message("worst error %.5f, and %.5f in a prompt\n", worst.top, worst.prompt);
    close_tiny_model(m);
}

static const logprob_errors IN_FLOAT32 = {0.001, 0.01}, IN_BF16 = {0.15, 0.6};

TEST(flash_in_float32_matches_transformers)
{
    expect_every_text_case(FLASH, DTYPE_F32, IN_FLOAT32);
}

TEST(flash_in_bf16_matches_transformers)
{
    expect_every_text_case(FLASH, DTYPE_BF16, IN_BF16);
}

TEST(dsa_in_float32_matches_transformers)
{
    expect_every_text_case(DSA, DTYPE_F32, IN_FLOAT32);
}

TEST(dsa_in_bf16_matches_transformers)
{
    expect_every_text_case(DSA, DTYPE_BF16, IN_BF16);
}

/* ---- Against itself ---- */

static void expect_same_logits(const tiny_model *m, const sequence *a, const sequence *b)
{
    assert_int_equal(a->n_done, b->n_done);
    assert_true(memcmp(a->logits, b->logits, sizeof(float) * a->n_done * m->config.checkpoint.vocab_size) ==
                0);
}

TEST(logits_do_not_depend_on_chunks_neighbours_or_threads)
{
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        tiny_model *m = open_tiny_model(FOLDERS[i], DTYPE_BF16);
        sequence alone = start_sequence(m, find_case(m, "needle-8"));
        sequence crowd[] = {start_sequence(m, find_case(m, "memory")), start_sequence(m, alone.expected)};
        run_alone(m, &alone, alone.length);
        fixture.dev->info.n_threads = 1;
        run_together(m, crowd, COUNT_OF(crowd), 9);
        fixture.dev->info.n_threads = FIXTURE_THREADS;
        expect_same_logits(m, &alone, &crowd[1]);
        close_tiny_model(m);
    }
}

/* Guards against a shortcut that misreads the FP8 cache or bypasses it, such as one for a chunk's own tokens
 * or for a context shorter than top-k. The scales within one latent differ 100-fold, and a chunk of 10 tokens
 * after 256 cached ones is batched with a decode whose context is shorter than top-k. */
TEST(every_path_reads_an_fp8_cache_alike)
{
    enum { N_CACHED = 256, N_NEW = 10, N_SHORT = 100 };
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        tiny_model *m = open_tiny_stage(FOLDERS[i], DTYPE_BF16, CACHE_FP8, ALL_LAYERS);
        for (int32_t layer = 0; layer < m->config.checkpoint.n_layers; layer++)
            for (int32_t c = 0; c < FP8_BLOCK && m->config.checkpoint.layers[layer].mixer == MIXER_MLA; c++)
                ((float *)m->weights->layers[layer].mla.kv_norm)[FP8_BLOCK + c] /= 100;
        sequence cold = start_sequence(m, find_case(m, "needle-40")),
                 cached = start_sequence(m, cold.expected), decoding = start_sequence(m, cold.expected);
        assert_true(cold.length >= N_CACHED + N_NEW && N_SHORT < m->config.checkpoint.indexer.top_k);
        run_alone(m, &cold, N_CACHED + N_NEW);
        run_alone(m, &cached, N_CACHED);
        run_alone(m, &decoding, N_SHORT);
        run_step(m, (chunk[]){{&decoding, 1}, {&cached, N_NEW}}, 2, 1);
        expect_same_logits(m, &cold, &cached);
        cold.n_done = decoding.n_done;
        expect_same_logits(m, &cold, &decoding);
        close_tiny_model(m);
    }
}

/* Guards against masking unwritten cache entries by multiplying by zero, which a NaN survives. */
TEST(nan_in_unwritten_state_never_reaches_the_logits)
{
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        tiny_model *m = open_tiny_model(FOLDERS[i], DTYPE_BF16);
        sequence runs[2];
        for (int run = 0; run < 2; run++) {
            reset_state(m, run == 0 ? 0 : POISON);
            runs[run] = start_sequence(m, find_case(m, "greeting"));
            run_alone(m, &runs[run], 6);
            while (runs[run].n_done < 12)
                run_step(m, &(chunk){&runs[run], 1}, 1, 1);
        }
        expect_same_logits(m, &runs[0], &runs[1]);
        close_tiny_model(m);
    }
}

/* Guards against a CUDA graph's padding tokens writing to slot 0 or page 0, which another request owns. A
 * batch of eight shrinks from five real tokens to none, and must change the state exactly as it does without
 * padding. */
TEST(padding_rows_change_no_state)
{
    enum { N_WAITING = 3, N_LIVE = 5, GRAPH_ROWS = 8 };
    for (size_t i = 0; i < COUNT_OF(FOLDERS); i++) {
        tiny_model *m = open_tiny_model(FOLDERS[i], DTYPE_BF16);
        sequence seqs[N_WAITING + N_LIVE], unpadded[N_LIVE], *live = seqs + N_WAITING;
        for (int32_t s = 0; s < N_WAITING + N_LIVE; s++) {
            seqs[s] = start_sequence(m, find_case(m, s % 2 ? "greeting" : "chat-sum"));
            run_alone(m, &seqs[s], 2 + s);
        }
        size_t page_bytes = N_PAGES * m->layout->page_bytes, slot_bytes = N_SLOTS * m->layout->slot_bytes;
        state_memory padded_state = m->state, plain_state = m->state;
        plain_state.pages = copy_of(m->state.pages, page_bytes);
        plain_state.slots = copy_of(m->state.slots, slot_bytes);
        for (int32_t s = 0; s < N_LIVE; s++) {
            unpadded[s] = live[s];
            unpadded[s].logits =
                copy_of(live[s].logits, sizeof(float) * live[s].length * m->config.checkpoint.vocab_size);
        }

        for (int32_t n_live = N_LIVE; n_live >= 0; n_live--) {
            chunk padded[GRAPH_ROWS], plain[GRAPH_ROWS];
            for (int32_t s = 0; s < GRAPH_ROWS; s++) {
                padded[s] = (chunk){s < n_live ? &live[s] : NULL, 1};
                plain[s] = (chunk){s < n_live ? &unpadded[s] : NULL, 1};
            }
            m->state = padded_state;
            run_step(m, padded, GRAPH_ROWS, GRAPH_ROWS);
            m->state = plain_state;
            run_step(m, plain, n_live, n_live);
        }
        assert_true(memcmp(padded_state.pages, plain_state.pages, page_bytes) == 0);
        assert_true(memcmp(padded_state.slots, plain_state.slots, slot_bytes) == 0);
        for (int32_t s = 0; s < N_LIVE; s++)
            expect_same_logits(m, &live[s], &unpadded[s]);
        close_tiny_model(m);
    }
}

/* ---- Ranges of layers ---- */

static void expect_stages_to_match_one_rank(const char *folder, const index_range *ranges, size_t n_stages)
{
    tiny_model *whole = open_tiny_model(folder, DTYPE_BF16);
    tiny_model *stages[4];
    size_t weight_bytes = 0;
    int64_t page_bytes = 0;
    int64_t slot_bytes = 0;
    for (size_t i = 0; i < n_stages; i++) {
        stages[i] = open_tiny_stage(folder, DTYPE_BF16, CACHE_AS_ACTIVATIONS, ranges[i]);
        if (i > 0)
            stages[i - 1]->next_stage = stages[i];
        weight_bytes += stages[i]->weights->device_bytes;
        page_bytes += stages[i]->layout->page_bytes;
        slot_bytes += stages[i]->layout->slot_bytes;
    }
    /* Only the small table of RoPE frequencies is on every stage. */
    assert_in_range(weight_bytes, whole->weights->device_bytes,
                    whole->weights->device_bytes + 256 * n_stages);
    assert_int_equal(page_bytes, whole->layout->page_bytes);
    assert_int_equal(slot_bytes, whole->layout->slot_bytes);

    sequence expected = start_sequence(whole, find_case(whole, "needle-8"));
    sequence staged = start_sequence(stages[0], expected.expected);
    run_alone(whole, &expected, expected.length);
    run_together(stages[0], &staged, 1, 60);
    expect_same_logits(whole, &expected, &staged);
    for (size_t i = 0; i < n_stages; i++)
        close_tiny_model(stages[i]);
    close_tiny_model(whole);
}

TEST(pipeline_stages_give_the_logits_of_one_rank)
{
    expect_stages_to_match_one_rank(FLASH, (index_range[]){{0, 1}, {1, 3}, {3, 4}}, 3);
    expect_stages_to_match_one_rank(DSA, (index_range[]){{0, 1}, {1, 3}}, 2);
}

TEST(a_stage_cannot_start_with_a_shared_indexer)
{
    model_config config;
    error err;
    succeed(config_read(&config, DSA, &err), &err);
    config.parallel.layers = (index_range){2, 3};
    assert_null(weights_describe(&config, NULL, DTYPE_BF16, &err));
    assert_non_null(strstr(err.message, "cannot start at layer 2"));
}

/* ---- Shared indexers ---- */

enum { DSA_LAYERS = 3, DSA_TOP_K = 128 };

static struct {
    int32_t n_calls;
    int32_t lists[DSA_LAYERS][DSA_TOP_K]; /* what each layer's first row attended to */
} spied;

static void spy_on_attend(const void *args, const op_context *context)
{
    const attend_args *a = args;
    int32_t *list = spied.lists[spied.n_calls++ % DSA_LAYERS];
    memset(list, 0, sizeof spied.lists[0]);
    memcpy(list, a->positions, a->counts[0] * sizeof *list);
    cpu_kernels[OP_ATTEND]->run(args, context);
}

/* Guards against a layer without an indexer making its own selection, or using an older layer's. Counting to
 * 99 takes the context past top-k, which is where the selection starts to matter. */
TEST(a_layer_without_an_indexer_reuses_the_selection_before_it)
{
    const kernel *kernels[N_OPS + 1] = {0};
    kernel spy = *cpu_kernels[OP_ATTEND];
    device_backend backend = *fixture.dev->backend;
    const device_backend *original = fixture.dev->backend;
    memcpy(kernels, cpu_kernels, N_OPS * sizeof *kernels);
    spy.run = spy_on_attend;
    kernels[OP_ATTEND] = &spy;
    backend.kernels = kernels;
    fixture.dev->backend = &backend;
    tiny_model *m = open_tiny_model(DSA, DTYPE_F32);
    fixture.dev->backend = original;

    assert_int_equal(m->layout->components[2][STATE_INDEX_KEYS].bytes, 0);
    sequence s = start_sequence(m, find_case(m, "count"));
    run_alone(m, &s, DSA_TOP_K - 8);
    int32_t n_differing = 0;
    while (s.n_done < s.length) {
        run_step(m, &(chunk){&s, 1}, 1, 1);
        assert_memory_equal(spied.lists[2], spied.lists[1], sizeof spied.lists[0]);
        n_differing += memcmp(spied.lists[1], spied.lists[0], sizeof spied.lists[0]) != 0;
    }
    assert_true(n_differing > 0);
    assert_true(compare_with_expected(&s, m->config.checkpoint.vocab_size).top <= IN_FLOAT32.top);
    close_tiny_model(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(flash_in_float32_matches_transformers),
        WITH_FIXTURE(flash_in_bf16_matches_transformers),
        WITH_FIXTURE(dsa_in_float32_matches_transformers),
        WITH_FIXTURE(dsa_in_bf16_matches_transformers),
        WITH_FIXTURE(logits_do_not_depend_on_chunks_neighbours_or_threads),
        WITH_FIXTURE(every_path_reads_an_fp8_cache_alike),
        WITH_FIXTURE(nan_in_unwritten_state_never_reaches_the_logits),
        WITH_FIXTURE(padding_rows_change_no_state),
        WITH_FIXTURE(pipeline_stages_give_the_logits_of_one_rank),
        WITH_FIXTURE(a_stage_cannot_start_with_a_shared_indexer),
        WITH_FIXTURE(a_layer_without_an_indexer_reuses_the_selection_before_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
