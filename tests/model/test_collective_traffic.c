/* Counts the bytes that ranks send each other in one step, against the least that their layout needs. Each
 * rank is a thread that runs a narrow model with dummy weights and GLM-5.3's routing, on the CPU's
 * collectives. */
#include "base/log.h"
#include "model/model.h"
#include "ops/backend.h"
#include "ops/communicator.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

enum { MAX_TEST_RANKS = 8, CHUNK = 262, N_DECODES = 32, SHORT_PAGES = 5, LONG_PAGES = 100 };
enum { N_LAYERS = 4, VOCAB = 8192, HIDDEN = 256, N_EXPERTS = 256, N_HEADS = 4, KV_RANK = 32, TOP_K = 128 };
static const double ALLOWED_RATIO = 1.5;

#define NARROW                                                                                               \
    "\"num_hidden_layers\": 4, \"vocab_size\": 8192, \"hidden_size\": 256, \"intermediate_size\": 64,"       \
    "\"moe_intermediate_size\": 1, \"n_shared_experts\": 64, \"n_routed_experts\": 256,"                     \
    "\"num_experts_per_tok\": 8, \"num_attention_heads\": 4, \"q_lora_rank\": 32, \"kv_lora_rank\": 32,"     \
    "\"qk_nope_head_dim\": 16, \"v_head_dim\": 16, \"index_n_heads\": 2, \"index_head_dim\": 64,"            \
    "\"index_topk\": 128, \"linear_num_heads\": 4, \"linear_head_dim\": 16"
#define FLASH "{\"model_type\": \"glm5_next\", " NARROW "}"
#define DSA "{\"model_type\": \"glm_moe_dsa\", " NARROW "}"

typedef struct {
    const char *config;
    int32_t tp_size, dp_size, dcp_size;
    bool prefills; /* the first replica does, while any others decode */
    bool is_tp_slow;
    bool is_long; /* the context has LONG_PAGES, and not SHORT_PAGES */
} layout;

typedef struct {
    model_config config;
    bool is_dp_prefill, is_tp_slow;
    int32_t n_pages;
    communicator *comm;
    void (*run)(communicator *c, const collective *calls, int32_t n_calls, void *stream);
    int64_t sent_bytes;
    int64_t n_remote_routes; /* pairs of a token and another rank that holds one of its experts */
} rank;

static int32_t count_pages(const layout *l)
{
    return l->is_long ? LONG_PAGES : SHORT_PAGES;
}

/* ---- Counting ---- */

/* What a rank sends under the best algorithm, such as a ring. */
static int64_t bytes_sent_in(const communicator *c, const collective *call)
{
    int64_t n_bytes = (int64_t)call->n_bytes;
    int64_t n_rows = 0;
    if (call->kind == COLLECTIVE_ALL_REDUCE)
        return 2 * n_bytes * (c->n_ranks - 1) / c->n_ranks;
    if (call->kind != COLLECTIVE_ALL_TO_ALL)
        return n_bytes * (c->n_ranks - 1);
    for (int32_t peer = 0; peer < c->n_ranks; peer++)
        n_rows += peer == c->rank ? 0 : call->sent[peer].count;
    return n_bytes * n_rows;
}

static void count_and_run(communicator *c, const collective *calls, int32_t n_calls, void *stream)
{
    rank *r = c->user;
    for (int32_t i = 0; i < n_calls; i++)
        r->sent_bytes += bytes_sent_in(c, &calls[i]);
    r->run(c, calls, n_calls, stream);
}

static void count_routes(void *user, op_id op, const void *args)
{
    rank *r = user;
    const route_args *route = args;
    const parallel_config *parallel = &r->config.parallel;
    for (int32_t token = 0; op == OP_ROUTE && token < route->batch.n_tokens; token++) {
        unsigned owners = 0;
        for (int32_t i = 0; i < route->top_k; i++)
            owners |= 1U << route->ids[token * route->top_k + i] / (N_EXPERTS / parallel->dp_size);
        r->n_remote_routes += __builtin_popcount(owners & ~(1U << parallel->dp_rank));
    }
}

/* ---- A rank's step. These run on other threads, where cmocka's assertions cannot. ---- */

typedef struct {
    batch_seq seqs[N_DECODES];
    batch_token token_info[CHUNK];
    int32_t tokens[CHUNK], pages[LONG_PAGES], rows[N_DECODES];
    sample_request requests[N_DECODES];
    sample_result results[N_DECODES];
} step;

/* Only sizes matter here, so all sequences share their pages. Each ends with the last page. */
static batch_view write_batch(step *s, const rank *r)
{
    bool prefills = r->is_dp_prefill && r->config.parallel.dp_rank == 0;
    int32_t n_seqs = prefills ? 1 : N_DECODES;
    int32_t length = prefills ? CHUNK : 1;
    int32_t end = r->n_pages * PAGE_TOKENS;
    for (int32_t i = 0; i < n_seqs; i++) {
        s->seqs[i] = (batch_seq){.first_row = i, .n_tokens = length, .position = end - length, .slot = i};
        s->requests[i] =
            (sample_request){.slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};
        s->rows[i] = i;
    }
    for (int32_t i = 0; i < n_seqs * length; i++) {
        s->token_info[i] =
            (batch_token){.seq = i / length, .position = end - length + i % length, .slot = i / length};
        s->tokens[i] = r->config.parallel.dp_rank * CHUNK + i;
    }
    for (int32_t i = 0; i < (int32_t)COUNT_OF(s->pages); i++)
        s->pages[i] = i;
    return (batch_view){.n_tokens = n_seqs * length,
                        .n_seqs = n_seqs,
                        .n_decode_tokens = prefills ? 0 : n_seqs,
                        .max_length = end,
                        .seqs = s->seqs,
                        .token_info = s->token_info,
                        .pages = s->pages};
}

static void run_step(language_model *model, const forward_input *input, step *s)
{
    model_forward(model, input);
    model_sample(model, &(sample_args){.n_tokens = input->batch.n_seqs,
                                       .vocab_size = VOCAB,
                                       .logits = model_logits(model, s->rows, input->batch.n_seqs),
                                       .requests = s->requests,
                                       .results = s->results});
}

static void require(bool ok, const error *err)
{
    if (!ok)
        die("%s", err->message);
}

static void *run_rank(void *argument)
{
    rank *r = argument;
    error err;
    device *dev = cpu_device_open();
    dev->info.n_threads = 1;
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    model_weights *weights = weights_describe(&r->config, NULL, DTYPE_BF16, &err);
    require(weights && weights_load(weights, ops, &err), &err);
    const model_config *config = weights_config(weights);
    state_layout *shapes = model_state_layout(config, DTYPE_BF16);
    step s;
    forward_input input = {
        .batch = write_batch(&s, r),
        .tokens = s.tokens,
        .contexts = {.n_pages = r->is_dp_prefill ? r->n_pages : 0,
                     .pages = s.pages,
                     .token_info = s.token_info,
                     .page_tables = s.pages},
        .state = {shapes, xcalloc(COUNT_OF(s.pages), (size_t)shapes->page_bytes),
                  xcalloc(N_DECODES, (size_t)shapes->slot_bytes + 1), COUNT_OF(s.pages), N_DECODES},
        .n_dp_tokens = r->is_dp_prefill ? CHUNK : N_DECODES,
        .is_dp_prefill = r->is_dp_prefill,
    };
    language_model *model = model_create(
        config, weights, ops, (rank_comms){.tp = r->comm, .dp = r->comm, .is_tp_slow = r->is_tp_slow}, CHUNK,
        N_DECODES);
    dispatcher_begin_planning(ops);
    run_step(model, &input, &s);
    require(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err) &&
                model_allocate(model, &err),
            &err);
    dispatcher_observe(ops, count_routes, r);
    run_step(model, &input, &s);

    communicator_free(r->comm);
    model_free(model);
    free(input.state.pages);
    free(input.state.slots);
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

/* One of tp_size and dp_size is 1, so one communicator serves. */
static void run_ranks(rank *ranks, const layout *l)
{
    int32_t n_ranks = l->tp_size * l->dp_size;
    int sockets[MAX_TEST_RANKS] = {0};
    pthread_t threads[MAX_TEST_RANKS];
    for (int32_t i = 0; i < n_ranks; i++) {
        rank *r = &ranks[i];
        int pair[2];
        error err;
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
        assert_true(config_parse(&r->config, span_of(l->config), &err));
        r->config.parallel = (parallel_config){.tp_size = l->tp_size,
                                               .dp_size = l->dp_size,
                                               .tp_rank = i % l->tp_size,
                                               .dp_rank = i / l->tp_size,
                                               .dcp_size = l->dcp_size,
                                               .expert_parallel = true};
        r->is_dp_prefill = l->prefills;
        r->is_tp_slow = l->is_tp_slow;
        r->n_pages = count_pages(l);
        r->comm = cpu_collectives_join(
            (communicator){.rank = i, .n_ranks = n_ranks, .on_failure = end_test, .user = r}, pair[0]);
        r->run = r->comm->run;
        r->comm->run = count_and_run;
        sockets[i] = pair[1];
        assert_int_equal(pthread_create(&threads[i], NULL, run_rank, r), 0);
    }
    cpu_collectives_serve(sockets, n_ranks);
    for (int32_t i = 0; i < n_ranks; i++) {
        pthread_join(threads[i], NULL);
        close(sockets[i]);
    }
}

/* ---- The least that all ranks together must send ---- */

/* Attention needs each head's query where its token or its shard is, and the result back. Under context
 * parallelism, either each rank also learns the logits of the others' best keys, or a prefill brings the
 * whole context to every rank. */
static int64_t least_for_attention(const layout *l, const model_config *config, int32_t layer,
                                   int64_t n_tokens)
{
    const checkpoint_config *c = &config->checkpoint;
    int64_t head_bytes = n_tokens * N_HEADS * (2 * KV_RANK + c->mla.rope_dim) * (int64_t)sizeof(bf16);
    int64_t by_token = head_bytes * (l->tp_size - 1) / l->tp_size;
    if (l->dcp_size == 1)
        return l->prefills && !l->is_tp_slow ? by_token : 0;

    bool has_indexer = config_layer(config, layer).has_indexer;
    int64_t shard_tokens = count_pages(l) * PAGE_TOKENS / l->dcp_size;
    int64_t n_candidates = has_indexer ? MIN(TOP_K, shard_tokens) / c->indexer.pool : 0;
    int64_t by_shard =
        (l->dcp_size - 1) * (head_bytes + l->tp_size * n_tokens * n_candidates * (int64_t)sizeof(float));
    int64_t cached_values =
        KV_RANK + c->mla.rope_dim + (has_indexer ? c->indexer.head_dim / c->indexer.pool : 0);
    int64_t gathered = (l->dcp_size - 1) * shard_tokens * l->tp_size * cached_values * (int64_t)sizeof(bf16);
    return l->prefills ? MIN(by_shard, gathered + by_token) : by_shard;
}

/* Each layer has two all-reduces, and each sampled token's logits must reach one rank. */
static int64_t least_for_tensor_parallelism(const layout *l, const model_config *config)
{
    int64_t n_tokens = l->prefills ? CHUNK : N_DECODES;
    int64_t n_sampled = l->prefills ? 1 : N_DECODES;
    int64_t n_bytes = n_sampled * VOCAB * (int64_t)sizeof(float) * (l->tp_size - 1) / l->tp_size;
    for (int32_t layer = 0; layer < N_LAYERS; layer++) {
        n_bytes += 2 * (2 * n_tokens * HIDDEN * (int64_t)sizeof(bf16) * (l->tp_size - 1));
        if (config_layer(config, layer).mixer == MIXER_MLA)
            n_bytes += least_for_attention(l, config, layer, n_tokens);
    }
    return n_bytes;
}

/* A token must go to each other rank that holds one of its experts, and a result must come back. A step whose
 * sizes are fixed before it is routed must allow for every token going to every rank. */
static int64_t least_for_expert_parallelism(const layout *l, const rank *ranks)
{
    int64_t n_rows = 0;
    for (int32_t i = 0; l->prefills && i < l->dp_size; i++)
        n_rows += ranks[i].n_remote_routes;
    for (int32_t layer = 0; !l->prefills && layer < N_LAYERS; layer++)
        if (config_layer(&ranks->config, layer).feed_forward == FEED_FORWARD_EXPERTS)
            n_rows += (int64_t)l->dp_size * N_DECODES * (l->dp_size - 1);
    return 2 * n_rows * HIDDEN * (int64_t)sizeof(bf16);
}

static void moves_little_more_than_it_must(void **state)
{
    const layout *l = *state;
    rank *ranks = xcalloc(MAX_TEST_RANKS, sizeof *ranks);
    run_ranks(ranks, l);
    int64_t sent = 0;
    for (int32_t i = 0; i < MAX_TEST_RANKS; i++)
        sent += ranks[i].sent_bytes;
    int64_t least = l->dp_size > 1 ? least_for_expert_parallelism(l, ranks)
                                   : least_for_tensor_parallelism(l, &ranks->config);
    free(ranks);
    double ratio = (double)sent / (double)least;
    print_message("%lld bytes, which is %.2f times the least\n", (long long)sent, ratio);
    assert_true(ratio >= 1 && ratio <= ALLOWED_RATIO);
}

#define LAYOUT_TEST(test_name, ...)                                                                          \
    {                                                                                                        \
        .name = (test_name), .test_func = moves_little_more_than_it_must, .initial_state = &(layout)         \
        {                                                                                                    \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        LAYOUT_TEST("dp8-ep, with one replica prefilling", DSA, .tp_size = 1, .dp_size = 8, .dcp_size = 1,
                    .prefills = true),
        LAYOUT_TEST("dp8-ep, decoding", DSA, .tp_size = 1, .dp_size = 8, .dcp_size = 1),
        LAYOUT_TEST("tp4, prefilling", DSA, .tp_size = 4, .dp_size = 1, .dcp_size = 1, .prefills = true),
        LAYOUT_TEST("tp4, prefilling Flash", FLASH, .tp_size = 4, .dp_size = 1, .dcp_size = 1,
                    .prefills = true),
        LAYOUT_TEST("tp4, prefilling without NVLink", DSA, .tp_size = 4, .dp_size = 1, .dcp_size = 1,
                    .prefills = true, .is_tp_slow = true),
        LAYOUT_TEST("tp4, decoding", DSA, .tp_size = 4, .dp_size = 1, .dcp_size = 1),
        LAYOUT_TEST("tp4-dcp4, prefilling", DSA, .tp_size = 4, .dp_size = 1, .dcp_size = 4, .prefills = true),
        LAYOUT_TEST("tp4-dcp4, prefilling after a long context", DSA, .tp_size = 4, .dp_size = 1,
                    .dcp_size = 4, .prefills = true, .is_long = true),
        LAYOUT_TEST("tp4-dcp4, decoding", DSA, .tp_size = 4, .dp_size = 1, .dcp_size = 4),
        LAYOUT_TEST("tp4-dcp2, decoding Flash", FLASH, .tp_size = 4, .dp_size = 1, .dcp_size = 2),
    };
    log_set_level(LOG_LEVEL_ERROR);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
