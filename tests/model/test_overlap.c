/* A prefill whose all-reduces overlap computation gives the results of one whose all-reduces do not. Each
 * rank is a thread with a fake GPU, which runs the side stream's work either as early or as late as the waits
 * allow, so that a missing wait changes the results. */
#include "base/log.h"
#include "engine/fake_gpu.h"
#include "model/model.h"
#include "ops/communicator.h"

#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

enum { MAX_TEST_RANKS = 4, MAX_TOKENS = 320, N_PAGES = MAX_TOKENS / PAGE_TOKENS, N_LAYERS = 4 };

#define NARROW                                                                                               \
    "\"num_hidden_layers\": 4, \"vocab_size\": 512, \"hidden_size\": 64, \"intermediate_size\": 64,"         \
    "\"num_attention_heads\": 4, "
#define SPARSE                                                                                               \
    NARROW                                                                                                   \
    "\"moe_intermediate_size\": 32, \"n_routed_experts\": 8, \"first_k_dense_replace\": 1,"                  \
    "\"num_experts_per_tok\": 2, \"q_lora_rank\": 32, \"kv_lora_rank\": 32, \"qk_nope_head_dim\": 16,"       \
    "\"v_head_dim\": 16, \"index_n_heads\": 2, \"index_head_dim\": 64, \"index_topk\": 64,"                  \
    "\"linear_num_heads\": 4, \"linear_head_dim\": 16"
#define FLASH "{\"model_type\": \"glm5_next\", " SPARSE "}"
#define DSA "{\"model_type\": \"glm_moe_dsa\", " SPARSE "}"
#define QWEN "{\"model_type\": \"qwen3\", " NARROW "\"num_key_value_heads\": 2, \"head_dim\": 16}"

typedef struct {
    const char *config;
    int32_t tp_size, n_tokens;
} layout;

typedef struct {
    int32_t threshold;
    fake_side_order order;
} schedule;

typedef struct {
    model_config config;
    int32_t n_tokens;
    schedule schedule;
    communicator *comm;
    buffer results; /* floats: the residual of every token, as the next stage would get it */
    int64_t n_overlapped_collectives;
} rank;

/* ---- A rank's step. These run on other threads, where cmocka's assertions cannot. ---- */

static void require(bool ok, const error *err)
{
    if (!ok)
        die("%s", err->message);
}

static void prefill(rank *r, language_model *model, dispatcher *ops, const state_layout *shapes)
{
    batch_token token_info[MAX_TOKENS];
    int32_t tokens[MAX_TOKENS], pages[N_PAGES];
    for (int32_t i = 0; i < r->n_tokens; i++) {
        token_info[i] = (batch_token){.position = i};
        tokens[i] = i * 7 % r->config.checkpoint.vocab_size;
    }
    for (int32_t i = 0; i < N_PAGES; i++)
        pages[i] = i;
    forward_input input = {
        .batch = {.n_tokens = r->n_tokens,
                  .n_seqs = 1,
                  .max_length = r->n_tokens,
                  .seqs = &(batch_seq){.n_tokens = r->n_tokens},
                  .token_info = token_info,
                  .pages = pages},
        .tokens = tokens,
        .state = {shapes, xcalloc(N_PAGES, (size_t)shapes->page_bytes),
                  xcalloc(1, (size_t)shapes->slot_bytes + 1), N_PAGES, 1},
    };
    error err;
    dispatcher_begin_planning(ops);
    model_forward(model, &input);
    require(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err) &&
                model_allocate(model, &err),
            &err);
    model_forward(model, &input);
    require(device_wait(dispatcher_device(ops), &err), &err);

    stage_activations out = model_stage_activations(model, r->n_tokens);
    for (size_t i = 0; i < COUNT_OF(out.buffers); i++)
        if (out.buffers[i].n_bytes > 0)
            buffer_append(&r->results, out.buffers[i].data, out.buffers[i].n_bytes);
    free(input.state.pages);
    free(input.state.slots);
}

static void *run_rank(void *argument)
{
    rank *r = argument;
    error err;
    device *dev = fake_gpu_open(1 << 30);
    fake_gpu_order_side_stream(dev, r->schedule.order);
    dispatcher *ops = dispatcher_create(dev, DTYPE_F32);
    model_weights *weights = weights_describe(&r->config, NULL, DTYPE_F32, &err);
    require(weights && weights_load(weights, ops, &err), &err);
    const model_config *config = weights_config(weights);
    state_layout *shapes = model_state_layout(config, DTYPE_F32);
    /* The fake GPU cannot defer the all-to-alls that NVLink would add. */
    rank_comms comms = {.tp = r->comm, .is_tp_slow = true, .overlap_threshold = r->schedule.threshold};
    language_model *model = model_create(config, weights, ops, comms, r->n_tokens, 1);
    prefill(r, model, ops, shapes);
    r->n_overlapped_collectives = fake_gpu_read_counts(dev).n_overlapped_sums;

    communicator_free(r->comm);
    model_free(model);
    free(shapes);
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
    return NULL;
}

static void end_test(void *user, const char *cause)
{
    (void)user;
    die("%s", cause);
}

static rank *run_ranks(const layout *l, schedule s)
{
    rank *ranks = xcalloc(MAX_TEST_RANKS, sizeof *ranks);
    int sockets[MAX_TEST_RANKS] = {0};
    pthread_t threads[MAX_TEST_RANKS];
    for (int32_t i = 0; i < l->tp_size; i++) {
        rank *r = &ranks[i];
        int pair[2];
        error err;
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
        require(config_parse(&r->config, span_of(l->config), &err), &err);
        r->config.parallel = (parallel_config){.tp_size = l->tp_size, .dp_size = 1, .tp_rank = i};
        r->n_tokens = l->n_tokens;
        r->schedule = s;
        r->comm = cpu_collectives_join(
            (communicator){.rank = i, .n_ranks = l->tp_size, .on_failure = end_test}, pair[0]);
        sockets[i] = pair[1];
        assert_int_equal(pthread_create(&threads[i], NULL, run_rank, r), 0);
    }
    cpu_collectives_serve(sockets, l->tp_size);
    for (int32_t i = 0; i < l->tp_size; i++) {
        pthread_join(threads[i], NULL);
        close(sockets[i]);
    }
    return ranks;
}

static void free_ranks(rank *ranks)
{
    for (int32_t i = 0; i < MAX_TEST_RANKS; i++)
        buffer_free(&ranks[i].results);
    free(ranks);
}

static void assert_same_results(const rank *expected, const rank *actual)
{
    assert_true(expected->results.length > 0);
    assert_int_equal(actual->results.length, expected->results.length);
    const float *left = (const float *)expected->results.data, *right = (const float *)actual->results.data;
    for (size_t i = 0; i < expected->results.length / sizeof(float); i++)
        if (!(fabsf(left[i] - right[i]) <= 1e-4F * (1 + fabsf(left[i]))))
            fail_msg("value %zu is %g, and not %g", i, right[i], left[i]);
}

static void overlaps_and_gives_the_same_results(void **state)
{
    const layout *l = *state;
    rank *plain = run_ranks(l, (schedule){.threshold = l->n_tokens + 1});
    assert_int_equal(plain->n_overlapped_collectives, 0);
    const fake_side_order orders[] = {SIDE_WORK_FIRST, SIDE_WORK_LAST};
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        rank *overlapped = run_ranks(l, (schedule){l->n_tokens, orders[i]});
        /* Each half has two in each layer, and only the last of the pass has nothing left to overlap. */
        assert_int_equal(overlapped->n_overlapped_collectives, 2 * (2 * N_LAYERS - 1));
        for (int32_t j = 0; j < l->tp_size; j++)
            assert_same_results(&plain[j], &overlapped[j]);
        free_ranks(overlapped);
    }
    free_ranks(plain);
}

#define LAYOUT_TEST(test_name, ...)                                                                          \
    {                                                                                                        \
        .name = (test_name), .test_func = overlaps_and_gives_the_same_results, .initial_state = &(layout)    \
        {                                                                                                    \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        LAYOUT_TEST("GLM-5.3", DSA, 2, 263),
        LAYOUT_TEST("Flash, whose ranks divide the residual", FLASH, 4, 263),
        LAYOUT_TEST("Flash, in a step too small for that", FLASH, 2, 37),
        LAYOUT_TEST("a dense model", QWEN, 2, 70),
    };
    log_set_level(LOG_LEVEL_ERROR);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
