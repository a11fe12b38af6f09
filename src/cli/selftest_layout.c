/* `glim selftest` with several ranks. It starts them as `glim serve` would, with a small random model of
 * GLM-5.3-Flash's architecture, so that start-up checks and times the links. It then compares that model's
 * log-probabilities with those of one rank. */
#include "base/log.h"
#include "cli/selftest.h"
#include "engine/engine.h"
#include "model/loader/random_checkpoint.h"
#include "ops/random.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <semaphore.h>
#include <stdlib.h>

/* The prompt takes two chunks, of which the first is large enough for the ranks to divide its tokens. */
enum { VOCAB_SIZE = 1024, N_PROMPT = 300, N_OUTPUT = 48, N_TOKENS = N_PROMPT + N_OUTPUT, CHUNK_TOKENS = 256 };

/* For the third quartile of the differences. On the CPU, BF16's rounding gives about 0.007, and one missing
 * all-reduce from 0.05 to 0.3. A mean would not do, since a near tie in the router can change one token's
 * score by more than 1. */
static const double TOLERANCE = 0.04;

/* The model grows with the layout, so that every rank has a head and an expert, and every stage a layer. */
static void describe_model(buffer *json, const cluster_options *o)
{
    int32_t tp_size = MAX(o->tp_size, 1), n_layers = MAX(2 * o->pp_size, 4);
    buffer_printf(
        json,
        "{\"architectures\": [\"Glm5NextForConditionalGeneration\"], \"vocab_size\": %d,"
        "\"hidden_size\": 256, \"max_position_embeddings\": 512, \"hc_mult\": 4, \"q_lora_rank\": 128,"
        "\"kv_lora_rank\": 512, \"qk_nope_head_dim\": 128, \"v_head_dim\": 128, \"index_n_heads\": 32,"
        "\"index_head_dim\": 128, \"index_topk\": 256, \"index_kpool\": 4, \"linear_head_dim\": 128,"
        "\"first_k_dense_replace\": 1, \"num_experts_per_tok\": 2, \"num_attention_heads\": %d,"
        "\"linear_num_heads\": %d, \"intermediate_size\": %d, \"moe_intermediate_size\": %d,"
        "\"n_routed_experts\": %d, \"num_hidden_layers\": %d, \"layer_types\": ",
        VOCAB_SIZE, tp_size, tp_size, 128 * tp_size, o->expert_parallel ? 128 : 64 * tp_size,
        MAX(o->expert_parallel ? tp_size * o->dp_size : 0, 8), n_layers);
    for (int32_t layer = 0; layer < n_layers; layer++)
        buffer_printf(json, "%s\"%s\"", layer == 0 ? "[" : ",",
                      layer % 2 ? "deepseek_sparse_attention" : "linear_attention");
    buffer_append_text(json, "]}");
}

/* ---- Running the model ---- */

/* A prompt and its output, with the log-probability of every token but the first. */
typedef struct {
    int32_t tokens[N_TOKENS];
    float logprobs[N_TOKENS];
    int32_t n_scored;
    error failure;
    sem_t has_ended;
} scored_text;

static void take_scores(scored_text *text, const glim_token *scores, size_t count)
{
    for (const glim_token *score = scores; score < scores + count; score++) {
        text->tokens[++text->n_scored] = score->id;
        text->logprobs[text->n_scored] = score->logprob;
    }
}

static void take_event(void *user, const glim_event *event)
{
    scored_text *text = user;
    if (event->n_prompt_scores > 0)
        take_scores(text, event->prompt_scores, event->n_prompt_scores);
    if (event->n_tokens > 0)
        take_scores(text, event->tokens, event->n_tokens);
    if (event->finish == GLIM_FINISH_ERROR)
        fail(&text->failure, "%s", event->error);
    if (event->finish)
        sem_post(&text->has_ended);
}

/* Scores the first n_prompt tokens, and generates the others. */
static bool run_text(glim_engine *engine, int32_t dp_rank, scored_text *text, int32_t n_prompt, error *err)
{
    glim_request request = glim_request_defaults(engine);
    request.prompt = text->tokens;
    request.n_prompt = (size_t)n_prompt;
    request.max_tokens = N_TOKENS - n_prompt;
    request.sampling.temperature = 0;
    request.ignore_eos = true;
    request.logprobs = request.prompt_logprobs = 0;
    request.replica = dp_rank + 1;
    text->n_scored = 0;
    sem_init(&text->has_ended, 0, 0);
    glim_error refusal;
    bool is_queued = glim_submit(engine, &request, take_event, text, &refusal) != 0;
    while (is_queued && sem_wait(&text->has_ended) != 0)
        ;
    sem_destroy(&text->has_ended);
    return text->n_scored == N_TOKENS - 1 ||
           fail(err, "%s", is_queued ? text->failure.message : refusal.message);
}

/* Each replica gets a text of its own. */
static bool run_on_layout(const glim_options *options, const deployment *where, scored_text *texts,
                          error *err)
{
    enum { SECONDS_FOR_A_TEXT = 300 };
    glim_engine *engine = engine_lead(options, where, err);
    if (!engine)
        return false;
    printf("%d ranks on %s\n\n%s\n", cluster_size(where->site.ranks), glim_describe(engine)->device_name,
           communicators_report(engine_worker(engine)->links));
    bool ok = true;
    for (int32_t dp_rank = 0; ok && dp_rank < where->site.place.dp_size; dp_rank++) {
        for (int32_t i = 0; i < N_PROMPT; i++)
            texts[dp_rank].tokens[i] = (int32_t)(random_bits((uint64_t)dp_rank, (uint64_t)i) % VOCAB_SIZE);
        cluster_set_deadline(where->site.ranks, SECONDS_FOR_A_TEXT, "the model hangs on this layout");
        ok = run_text(engine, dp_rank, &texts[dp_rank], N_PROMPT, err);
    }
    cluster_set_deadline(where->site.ranks, 0, NULL);
    glim_close(engine);
    return ok;
}

static int compare_floats(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static double third_quartile(const scored_text *a, const scored_text *b, int32_t first, int32_t end)
{
    float differences[N_TOKENS];
    for (int32_t i = first; i < end; i++)
        differences[i] = fminf(fabsf(a->logprobs[i] - b->logprobs[i]), INFINITY); /* which replaces NaN */
    qsort(differences + first, (size_t)(end - first), sizeof *differences, compare_floats);
    return differences[first + (end - first) * 3 / 4];
}

static bool compare_with_one_rank(const glim_options *options, const scored_text *texts, int32_t n_texts,
                                  error *err)
{
    glim_engine *engine = engine_lead(options, &(deployment){0}, err);
    bool ok = engine != NULL, is_close = true;
    for (int32_t i = 0; ok && i < n_texts; i++) {
        scored_text alone = texts[i];
        ok = run_text(engine, 0, &alone, N_TOKENS, err);
        double in_prefill = third_quartile(&texts[i], &alone, 1, N_PROMPT);
        double in_decode = third_quartile(&texts[i], &alone, N_PROMPT, N_TOKENS);
        is_close &= in_prefill <= TOLERANCE && in_decode <= TOLERANCE;
        if (ok)
            printf("replica %d against one rank: 3 in 4 log-probabilities are within %.4f in prefill and "
                   "%.4f in "
                   "decode\n",
                   i, in_prefill, in_decode);
    }
    glim_close(engine);
    return ok && (is_close ||
                  fail(err, "this layout gives wrong results: its log-probabilities may differ by %g at most",
                       TOLERANCE));
}

/* ---- The ranks ---- */

static bool lead(const glim_options *options, deployment *where, error *err)
{
    int32_t n_replicas = where->site.place.dp_size;
    scored_text *texts = xcalloc((size_t)n_replicas, sizeof *texts);
    bool ok = run_on_layout(options, where, texts, err);
    if (!ok)
        cluster_fail(where->site.ranks, err->message);
    cluster_shutdown(&where->site);
    ok = ok && compare_with_one_rank(options, texts, n_replicas, err);
    if (ok)
        puts("\nPassed");
    fflush(stdout);
    free(texts);
    return ok;
}

/* It returns only in the process that called it. */
static bool run_ranks(const settings *s, const char *folder, error *err)
{
    glim_options options = {.model = folder,
                            .device = s->engine.device,
                            .kernels = s->engine.kernels,
                            .emulate_arch = s->engine.emulate_arch,
                            .dtype = GLIM_DTYPE_BFLOAT16,
                            .skip_tokenizer = true,
                            .max_num_seqs = 1,
                            .max_num_batched_tokens = CHUNK_TOKENS,
                            .disable_prefix_caching = true};
    deployment where = {0};
    if (!cluster_launch(&s->cluster, &where.site, err))
        return false;
    where.site.times_links = true;
    int32_t rank = cluster_rank(where.site.ranks);
    if (rank == LEADER)
        return lead(&options, &where, err);
    if (!engine_follow(&options, &where, err))
        cluster_fail(where.site.ranks, err->message);
    cluster_shutdown(&where.site);
    if (rank % where.site.n_on_host != 0)
        exit(EXIT_SUCCESS);
    puts("This host has done its part. The first host prints the results.");
    return true;
}

bool selftest_layout(const settings *s, error *err)
{
    if (!cluster_check_address(&s->cluster, err))
        return false;
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/glim-selftest-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    if (!mkdtemp(folder))
        return fail(err, "cannot make the folder %s: %s", folder, strerror(errno));
    log_set_level(LOG_LEVEL_WARNING);
    buffer config = {0};
    describe_model(&config, &s->cluster);
    bool ok = random_checkpoint_write(folder, buffer_span(&config), err);
    buffer_free(&config);
    ok = ok && run_ranks(s, folder, err);
    random_checkpoint_remove(folder);
    return ok;
}
