/* Piecewise graphs on the fake GPU: a step with a short prefill replays them, and gives the bits that eager
 * launches give. */
#include "fake_gpu.h"
#include "ops/random.h"
#include "replies.h"
#include "small_configs.h"

#include <stdlib.h>

enum { MAX_LENGTH = 640, LARGEST_GRAPH = 512, N_REQUESTS = 14, SYSTEM_TOKENS = 70 };

static const char FLASH[] = FLASH_CONFIG(2, FLASH_PAIR);
static const char DSA[] = DSA_CONFIG(3, "\"full\", \"shared\", \"full\"");
static const char DENSE[] =
    "{\"architectures\": [\"Qwen3ForCausalLM\"], \"vocab_size\": 48, \"hidden_size\": 16,"
    "\"intermediate_size\": 16, \"num_hidden_layers\": 2, \"num_attention_heads\": 2,"
    "\"num_key_value_heads\": 1, \"head_dim\": 8, \"max_position_embeddings\": 1024}";

/* ---- Watching piecewise steps, and planting faults in them ---- */

/* Each fault gives the operations between the pieces an argument as it was at the capture. */
typedef enum { NO_FAULT, STALE_SEQUENCE_COUNT, STALE_SNAPSHOTS } planted_fault;

static planted_fault fault;

static struct {
    bool has_size[LARGEST_GRAPH + 1];
    int32_t n_steps, n_padded, n_beside_decodes, n_beside_drafts, n_with_snapshots, n_with_several_chunks;
} seen;

void real_before_piece(language_model *model, const forward_input *input,
                       int32_t piece) __asm__("__real_model_run_before_piece");
void watched_before_piece(language_model *model, const forward_input *input,
                          int32_t piece) __asm__("__wrap_model_run_before_piece");

static void count_step(const forward_input *input)
{
    const batch_view *view = &input->batch;
    seen.has_size[view->n_tokens] = true;
    seen.n_steps++;
    seen.n_padded += input->n_padding_tokens > 0;
    seen.n_beside_decodes += view->n_decode_tokens > 0 && !is_verify_step(view);
    seen.n_beside_drafts += is_verify_step(view);
    seen.n_with_snapshots += input->snapshot.n_seqs > 0;
    seen.n_with_several_chunks += view->n_seqs - view->n_decode_tokens / MAX(view->verify_width, 1) > 1;
}

void watched_before_piece(language_model *model, const forward_input *input, int32_t piece)
{
    if (piece == 0)
        count_step(input);
    forward_input given = *input;
    if (fault == STALE_SEQUENCE_COUNT)
        given.batch.n_seqs = 1;
    if (fault == STALE_SNAPSHOTS)
        given.snapshot.n_seqs = 0;
    real_before_piece(model, &given, piece);
}

/* ---- Traffic ---- */

static glim_engine *open_small(device *gpu, const char *config, glim_options options)
{
    options.config_json = config;
    options.load_format = GLIM_LOAD_DUMMY;
    options.skip_tokenizer = true;
    options.fixed_draft_length = true;
    options.target_step_ms = -1;
    options.max_model_len = MAX_LENGTH;
    options.max_num_seqs = 3;
    return open_tiny(gpu, options);
}

static int32_t pick(uint64_t *key, int32_t low, int32_t high)
{
    *key = random_bits(*key, 0);
    return low + (int32_t)(*key % (uint64_t)(high - low + 1));
}

/* A system prompt, and then new tokens whose number is spread over every scale. */
static reply ask(glim_engine *engine, uint64_t *key)
{
    token_list prompt = {0};
    int32_t scale = 2 << pick(key, 0, 8), n_new = pick(key, scale / 2, scale);
    for (int32_t i = 0; i < SYSTEM_TOKENS + n_new; i++)
        token_list_append(&prompt, i < SYSTEM_TOKENS ? i * i % VOCABULARY : pick(key, 0, VOCABULARY - 1));
    reply r = reply_to_ids(engine, &prompt, pick(key, 1, 12));
    token_list_free(&prompt);
    r.request.sampling = (glim_sampling){.temperature = 4, .top_p = 1};
    r.request.has_seed = true;
    r.request.seed = *key;
    r.request.logprobs = 2;
    return r;
}

/* There are more requests than slots, so each is prefilled beside whatever the others are doing. */
static reply *serve_traffic(const char *config, glim_options options, uint64_t seed)
{
    device *gpu = fake_gpu_open((size_t)1 << 30);
    glim_engine *engine = open_small(gpu, config, options);
    fake_gpu_counts at_start = fake_gpu_read_counts(gpu);
    reply *replies = xcalloc(N_REQUESTS, sizeof *replies);
    for (int32_t i = 0; i < N_REQUESTS; i++)
        replies[i] = ask(engine, &seed);
    run_together(replies, N_REQUESTS);

    fake_gpu_counts at_end = fake_gpu_read_counts(gpu);
    assert_int_equal(at_end.n_allocations, at_start.n_allocations);
    /* A model without recurrent state has no slots and no verify log, and an empty allocation takes a byte.
     */
    assert_in_range(at_end.peak_bytes, 0, engine_worker(engine)->plan.total_bytes + 2);
    assert_int_equal(at_end.n_graph_launches == 0, options.enforce_eager);
    glim_close(engine);
    device_close(gpu);
    return replies;
}

static int32_t count_answers_unlike_eager(const char *config, glim_options options, uint64_t seed)
{
    reply *replayed = serve_traffic(config, options, seed);
    options.enforce_eager = true;
    reply *eager = serve_traffic(config, options, seed);
    int32_t n_unlike = 0;
    for (int32_t i = 0; i < N_REQUESTS; i++) {
        assert_int_not_equal(eager[i].finish, GLIM_FINISH_ERROR);
        n_unlike += replayed[i].n_tokens != eager[i].n_tokens ||
                    memcmp((const void *)replayed[i].tokens, (const void *)eager[i].tokens,
                           (size_t)eager[i].n_tokens * sizeof(glim_token)) != 0;
        reply_release(&replayed[i]);
        reply_release(&eager[i]);
    }
    free(replayed);
    free(eager);
    return n_unlike;
}

/* ---- Tests ---- */

static void test_any_mixture_in_piecewise_graphs_gives_the_bits_of_eager_steps(void **state)
{
    (void)state;
    const struct {
        const char *config;
        glim_options options;
    } cases[] = {
        {FLASH, {.max_num_batched_tokens = 600}},
        {FLASH, {.max_num_batched_tokens = 300, .num_speculative_tokens = 3}},
        {FLASH,
         {.max_num_batched_tokens = 100, .num_speculative_tokens = 3, .draft_model = DRAFT_CONFIGS[1]}},
        {FLASH, {.max_num_batched_tokens = 144, .num_speculative_tokens = 2, .deterministic = true}},
        {DSA, {.max_num_batched_tokens = 450, .num_speculative_tokens = 2}},
        {DENSE, {.max_num_batched_tokens = 200, .draft_method = GLIM_DRAFT_NGRAM, .prompt_lookup_min = 1}},
    };
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = 0; seed < 3 * COUNT_OF(cases); seed++) {
        size_t i = seed % COUNT_OF(cases);
        assert_int_equal(count_answers_unlike_eager(cases[i].config, cases[i].options, seed), 0);
    }

    int32_t n_sizes = 0;
    for (size_t i = 0; i < COUNT_OF(seen.has_size); i++)
        n_sizes += seen.has_size[i];
    print_message("%d piecewise steps of %d sizes\n", seen.n_steps, n_sizes);
    assert_true(n_sizes >= 17 && seen.has_size[LARGEST_GRAPH]);
    assert_in_range(seen.n_padded, 20, seen.n_steps - 1);
    assert_true(seen.n_beside_decodes >= 5 && seen.n_beside_drafts >= 5);
    assert_true(seen.n_with_snapshots >= 5 && seen.n_with_several_chunks >= 5);
}

static void test_an_argument_that_stays_as_it_was_captured_is_caught(void **state)
{
    (void)state;
    glim_options options = {.max_num_batched_tokens = 128};
    for (fault = STALE_SNAPSHOTS; fault != NO_FAULT; fault--)
        assert_true(count_answers_unlike_eager(FLASH, options, 0) > 0);
    assert_int_equal(count_answers_unlike_eager(FLASH, options, 0), 0);
}

static void count_launch(void *user, op_id op, const void *args)
{
    (void)args;
    ((int32_t *)user)[op]++;
}

/* The dispatcher sees only what is launched eagerly. */
static void test_a_short_prefill_launches_only_what_depends_on_its_sequences(void **state)
{
    (void)state;
    device *gpu = fake_gpu_open((size_t)1 << 30);
    glim_options options = {.max_num_batched_tokens = 600, .disable_prefix_caching = true};
    glim_engine *engine = open_small(gpu, FLASH, options);
    for (int32_t n_tokens = LARGEST_GRAPH; n_tokens <= LARGEST_GRAPH + 1; n_tokens++) {
        int32_t n_launches[N_OPS] = {0}, ids[MAX_LENGTH] = {0};
        dispatcher_observe(engine_worker(engine)->ops, count_launch, n_launches);
        reply r = reply_to_ids(engine, &(token_list){.ids = ids, .count = (size_t)n_tokens}, 1);
        run_together(&r, 1);
        reply_release(&r);
        dispatcher_observe(engine_worker(engine)->ops, NULL, NULL);

        assert_true(n_launches[OP_KDA] == 1 && n_launches[OP_SELECT] == 1);
        const op_id captured[] = {OP_MIX, OP_MLP, OP_ROUTE, OP_EXPERTS, OP_STORE_LATENT, OP_ATTEND};
        for (size_t i = 0; i < COUNT_OF(captured); i++)
            assert_int_equal(n_launches[captured[i]] > 0, n_tokens > LARGEST_GRAPH);
    }
    glim_close(engine);
    device_close(gpu);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_mixture_in_piecewise_graphs_gives_the_bits_of_eager_steps),
        cmocka_unit_test(test_an_argument_that_stays_as_it_was_captured_is_caught),
        cmocka_unit_test(test_a_short_prefill_launches_only_what_depends_on_its_sequences),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
