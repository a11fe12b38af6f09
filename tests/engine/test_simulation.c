/* A whole engine on a pretend GPU, with tiny pools and a model of a few thousand random weights. A seed
 * decides its options, and what happens before each step: arrivals, cancellations, and transfers that end
 * well or badly. Preemption, eviction and rejected drafts follow from those. The books are audited before
 * every step, and each answer must be, to the bit, that of a request alone on a plain engine.
 *
 * GLIM_SIMULATIONS is the number of seeds, and GLIM_FIRST_SEED the first. The last that is printed has
 * failed.
 *
 * With GLIM_SIMULATE_ON_GPU, the GPU is real, the models have real widths and every engine is deterministic.
 * Its value is `kernels`, or `default`.
 */
#include "audit.h"
#include "base/log.h"
#include "ops/kernel.h"
#include "ops/random.h"
#include "pretend_courier.h"
#include "pretend_gpu.h"
#include "replies.h"

#include <inttypes.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { VOCABULARY = 48, MAX_LENGTH = 4 * PAGE_TOKENS, N_JOBS = 20, MAX_TURNS = 100000, HANG_SECONDS = 600 };

#ifdef __SANITIZE_ADDRESS__
enum { USUAL_SEEDS = 12 };
#else
enum { USUAL_SEEDS = 48 };
#endif

/* clang-format off */
#define SHARED_FIELDS \
    "\"vocab_size\": 48, \"hidden_size\": 16, \"intermediate_size\": 16, \"moe_intermediate_size\": 8," \
    "\"n_routed_experts\": 3, \"num_experts_per_tok\": 2, \"num_attention_heads\": 1, \"q_lora_rank\": 16," \
    "\"kv_lora_rank\": 16, \"qk_nope_head_dim\": 16, \"v_head_dim\": 16, \"index_n_heads\": 4," \
    "\"index_head_dim\": 16, \"index_topk\": 16, \"num_hidden_layers\": 2, \"first_k_dense_replace\": 1," \
    "\"num_nextn_predict_layers\": 1, \"max_position_embeddings\": 256"

static const char *const CONFIGS[] = {
    "{\"architectures\": [\"Glm5NextForConditionalGeneration\"], \"hc_mult\": 2, \"hc_sinkhorn_iters\": 2,"
    "\"index_kpool\": 4, \"linear_num_heads\": 1, \"linear_head_dim\": 16,"
    "\"layer_types\": [\"linear_attention\", \"deepseek_sparse_attention\"]," SHARED_FIELDS "}",
    "{\"architectures\": [\"GlmMoeDsaForCausalLM\"], \"qk_rope_head_dim\": 8,"
    "\"indexer_types\": [\"full\", \"shared\"]," SHARED_FIELDS "}",
};

#define WIDE_FIELDS \
    "\"vocab_size\": 48, \"intermediate_size\": 2048, \"moe_intermediate_size\": 512, \"n_routed_experts\": 8," \
    "\"num_experts_per_tok\": 3, \"num_attention_heads\": 64, \"kv_lora_rank\": 512, \"index_n_heads\": 32," \
    "\"index_head_dim\": 128, \"index_topk\": 144, \"num_hidden_layers\": 2, \"first_k_dense_replace\": 1," \
    "\"num_nextn_predict_layers\": 1, \"max_position_embeddings\": 256," \
    "\"quantization_config\": {\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]}"

static const char *const WIDE_CONFIGS[] = {
    "{\"architectures\": [\"Glm5NextForConditionalGeneration\"], \"hidden_size\": 4096, \"hc_mult\": 4,"
    "\"index_kpool\": 4, \"linear_num_heads\": 16, \"linear_head_dim\": 128,"
    "\"layer_types\": [\"linear_attention\", \"deepseek_sparse_attention\"]," WIDE_FIELDS "}",
    "{\"architectures\": [\"GlmMoeDsaForCausalLM\"], \"hidden_size\": 6144, \"qk_rope_head_dim\": 64,"
    "\"indexer_types\": [\"full\", \"shared\"]," WIDE_FIELDS "}",
};
/* clang-format on */

typedef enum { JOB_PREFILLING, JOB_DUE, JOB_SUBMITTED } job_stage;

typedef struct {
    reply reply;
    job_stage stage;
    glim_request_id prefill_id;
    handover_ticket ticket;
    bool has_ticket, was_cancelled;
    glim_logit_bias bias;
    int32_t stop_id;
} job;

typedef struct {
    uint64_t key;
    device *gpu;
    glim_engine *engine;
    bool is_deterministic, recomputes;
    int32_t turns_to_an_arrival; /* on average */

    job jobs[N_JOBS];
    int32_t n_jobs, n_turns;
    const step *in_flight;
    sem_t has_ended;
} world;

/* What the seeds have led to, so that the test cannot pass by leading to nothing. */
static struct {
    uint64_t n_answers, n_cancelled, n_preemptions, n_cached_tokens, n_copies_from_host;
    uint64_t n_accepted, n_rejected, n_fetched, n_lost, n_unclaimed, n_replayed;
} seen;

static const char *gpu_kernels_named; /* null without a real GPU */

static world *running; /* null while an engine answers alone */

static int32_t pick(world *w, int32_t low, int32_t high)
{
    w->key = random_bits(w->key, 0);
    return low + (int32_t)(w->key % (uint64_t)(high - low + 1));
}

static bool one_in(world *w, int32_t count)
{
    return pick(w, 1, count) == 1;
}

/* ---- Requests ---- */

/* Most start as a long earlier one did, and may go on with its output. Many end near the end of a page. */
static token_list pick_prompt(world *w)
{
    const reply *earlier = &w->jobs[pick(w, 0, w->n_jobs)].reply;
    const reply *other = &w->jobs[pick(w, 0, w->n_jobs)].reply;
    earlier = other->prompt.count > earlier->prompt.count ? other : earlier;
    int32_t length = pick(w, 1, one_in(w, 3) ? PAGE_TOKENS : MAX_LENGTH - 1);
    if (one_in(w, 3))
        length = pick(w, 1, 3) * PAGE_TOKENS + pick(w, -2, 2);
    int32_t n_shared = one_in(w, 4) ? 0 : pick(w, 0, 4 * length), n_earlier = (int32_t)earlier->prompt.count;
    token_list ids = {0};
    for (int32_t i = 0; i < length; i++)
        token_list_append(&ids, i >= MIN(n_shared, n_earlier + earlier->n_tokens) ? pick(w, 0, VOCABULARY - 1)
                                : i < n_earlier                                   ? earlier->prompt.ids[i]
                                                : earlier->tokens[i - n_earlier].id);
    return ids;
}

static void pick_steering(world *w, job *j)
{
    glim_request *r = &j->reply.request;
    /* A draft shares its token's noise, so the hotter a request, the more of its drafts are accepted. */
    r->sampling = (glim_sampling){.temperature = (float)pick(w, 0, 3) * 2, .top_p = 1};
    r->has_seed = true;
    r->seed = w->key;
    r->frequency_penalty = one_in(w, 8) ? 0.5F : 0;
    j->bias = (glim_logit_bias){pick(w, 0, VOCABULARY - 1), 2};
    r->logit_bias = &j->bias, r->n_logit_bias = one_in(w, 6);
    j->stop_id = pick(w, 0, VOCABULARY - 1);
    r->stop_token_ids = &j->stop_id, r->n_stop_token_ids = one_in(w, 3);
    r->min_tokens = pick(w, 0, r->max_tokens / 2);
    if (one_in(w, 5)) {
        r->starts_in_reasoning = true;
        r->reasoning_end_id = (j->stop_id + 1) % VOCABULARY;
        r->thinking_token_budget = pick(w, 0, 20);
    }
}

static void submit(world *w, job *j)
{
    glim_error err;
    glim_request asked = j->reply.request;
    asked.ticket = j->has_ticket ? &j->ticket : NULL;
    j->stage = JOB_SUBMITTED;
    if (!(j->reply.id = glim_submit(w->engine, &asked, reply_record, &j->reply, &err)))
        die("%s", err.message);
}

static void take_ticket(void *user, const glim_event *event)
{
    job *j = user;
    INVARIANT(j->stage == JOB_PREFILLING && event->finish && event->finish != GLIM_FINISH_ERROR);
    j->stage = JOB_DUE;
    j->has_ticket = event->ticket != NULL;
    if (event->ticket)
        j->ticket = *event->ticket;
}

static void submit_prefill(world *w, job *j)
{
    glim_error err;
    glim_request asked = j->reply.request;
    asked.hands_over = true;
    asked.max_tokens = asked.min_tokens = 0;
    if (!(j->prefill_id = glim_submit(w->engine, &asked, take_ticket, j, &err)))
        die("%s", err.message);
}

static void add_job(world *w)
{
    token_list prompt = pick_prompt(w);
    job *j = &w->jobs[w->n_jobs++];
    j->reply = reply_to_ids(w->engine, &prompt, pick(w, 0, MIN(MAX_LENGTH - (int32_t)prompt.count, 90)));
    token_list_free(&prompt);
    pick_steering(w, j);
    glim_request *r = &j->reply.request;
    r->logprobs = 2;
    r->prompt_logprobs = one_in(w, 6) ? 0 : GLIM_NO_LOGPROBS;
    r->cache_salt = (glim_text){"a", one_in(w, 6)};
    if (r->prompt_logprobs == GLIM_NO_LOGPROBS && !w->is_deterministic && one_in(w, 3))
        submit_prefill(w, j);
    else
        submit(w, j);
}

static void cancel(world *w, job *j)
{
    j->was_cancelled |= j->stage == JOB_SUBMITTED;
    if (j->stage != JOB_DUE)
        glim_cancel(w->engine, j->stage == JOB_SUBMITTED ? j->reply.id : j->prefill_id);
}

/* ---- Between steps, on the engine's thread ---- */

static void wake(world *w)
{
    glim_cancel(w->engine, UINT64_MAX);
}

static int32_t count_transfers(const world *w)
{
    return w->is_deterministic ? 0 : pretend_courier_count(engine_model(w->engine)->courier);
}

static void act(world *w)
{
    courier *transfers = engine_model(w->engine)->courier;
    if (w->n_jobs < N_JOBS && one_in(w, w->turns_to_an_arrival))
        add_job(w);
    if (w->n_jobs > 0 && one_in(w, 40))
        cancel(w, &w->jobs[pick(w, MAX(w->n_jobs - 6, 0), w->n_jobs - 1)]);
    if (count_transfers(w) > 0 && one_in(w, 6)) {
        int32_t index = pick(w, 0, pretend_courier_count(transfers) - 1);
        pretend_courier_end(transfers, w->gpu, index, one_in(w, 16));
    }
    /* Only what is still to come from outside wakes it, so an engine that falls asleep at work hangs. */
    bool has_more = w->n_jobs < N_JOBS || count_transfers(w) > 0;
    for (job *j = w->jobs; j < w->jobs + w->n_jobs; j++) {
        if (j->stage == JOB_DUE && one_in(w, 3))
            submit(w, j);
        has_more |= j->stage == JOB_DUE;
    }
    if (has_more)
        wake(w);
}

static bool is_over(const world *w, const scheduler *s)
{
    for (const job *j = w->jobs; j < w->jobs + N_JOBS; j++)
        if (!j->reply.finish)
            return false;
    return s->parked.length == 0 && !w->in_flight;
}

/* The CPU's results would be the same without these promises, but a GPU's would not. */
static void audit_roles(const scheduler *s, const step *next)
{
    INVARIANT(next->n_generating == 0 || next->n_generating == next->n_items);
    for (const step_item *item = next->items; item < next->items + next->n_items; item++) {
        int32_t end = item->position + item->n_rows, n_prompt = sequence_piece_rows(item->seq);
        if (next->n_generating > 0)
            INVARIANT(item->position >= n_prompt);
        else
            INVARIANT(item->position % PIECE_ALIGNMENT == 0 &&
                      (end == n_prompt || (end < n_prompt && end % PIECE_ALIGNMENT == 0)));
        seen.n_replayed += item->is_replay;
    }
    for (const sequence *seq = s->running.first; seq; seq = seq->next)
        INVARIANT(seq->n_published * PAGE_TOKENS <= seq->n_prompt);
}

/* The linker sends the engine's calls of the first two to the others. */
const step *real_plan(scheduler *s) __asm__("__real_scheduler_plan");
void real_complete(scheduler *s, const step *done) __asm__("__real_scheduler_complete");
const step *watched_plan(scheduler *s) __asm__("__wrap_scheduler_plan");
void watched_complete(scheduler *s, const step *done) __asm__("__wrap_scheduler_complete");

const step *watched_plan(scheduler *s)
{
    world *w = running;
    if (!w)
        return real_plan(s);
    audit_scheduler(s, w->in_flight);
    INVARIANT(++w->n_turns < MAX_TURNS);
    if (is_over(w, s)) {
        running = NULL;
        sem_post(&w->has_ended);
        return NULL;
    }
    act(w);
    const step *next = real_plan(s);
    for (int32_t i = 0; next && i < next->n_copies; i++)
        seen.n_copies_from_host += next->copies[i].route == COPY_FROM_HOST;
    if (next && w->is_deterministic)
        audit_roles(s, next);
    w->in_flight = next ? next : w->in_flight;
    return next;
}

void watched_complete(scheduler *s, const step *done)
{
    if (running && running->in_flight && running->in_flight->items == done->items)
        running->in_flight = NULL;
    real_complete(s, done);
}

/* ---- One seed ---- */

static glim_options model_options(uint64_t seed)
{
    bool is_rounded = seed / COUNT_OF(CONFIGS) % 3 == 2;
    bool is_on_gpu = gpu_kernels_named != NULL;
    return (glim_options){
        .config_json = (is_on_gpu ? WIDE_CONFIGS : CONFIGS)[seed % COUNT_OF(CONFIGS)],
        .device = is_on_gpu ? GLIM_DEVICE_CUDA : GLIM_DEVICE_CPU,
        .kernels = is_on_gpu && strcmp(gpu_kernels_named, "default") != 0 ? gpu_kernels_named : NULL,
        .deterministic = is_on_gpu || seed / COUNT_OF(CONFIGS) % 4 == 3,
        .load_format = GLIM_LOAD_DUMMY,
        .skip_tokenizer = true,
        .dtype = is_rounded || is_on_gpu ? GLIM_DTYPE_BFLOAT16 : GLIM_DTYPE_FLOAT32,
        .cache_dtype = is_rounded ? GLIM_CACHE_FP8 : GLIM_CACHE_AUTO,
        .max_model_len = MAX_LENGTH};
}

static void open_engine(world *w, glim_options options)
{
    options.max_num_seqs = pick(w, 1, 6);
    options.max_num_batched_tokens =
        pick(w, options.deterministic ? PIECE_ALIGNMENT : options.max_num_seqs, one_in(w, 3) ? 24 : 300);
    options.num_pages = pick(w, 4, 9);
    options.enforce_eager = one_in(w, 4);
    options.disable_prefix_caching = one_in(w, 8);
    /* The least holds two slots, as the plan demands. */
    if (!options.disable_prefix_caching && !one_in(w, 5))
        options.host_cache_bytes = gpu_kernels_named ? pick(w, 3, 32) << 20 : pick(w, 2, 32) << 15;
    options.num_speculative_tokens = one_in(w, 2) ? pick(w, 1, GLIM_MAX_DRAFTS) : 0;
    options.fixed_draft_length = true; /* or else the clock would have a say */
    w->recomputes = one_in(w, 2);
    w->turns_to_an_arrival = pick(w, 1, 30);
    error err;
    w->is_deterministic = options.deterministic;
    deployment where = {.handovers = {.gives = !w->is_deterministic,
                                      .takes = !w->is_deterministic,
                                      .recomputes = w->recomputes}};
    if (!(w->engine = engine_open_at(w->gpu, &options, &where, &err)))
        die("%s", err.message);
}

static void run_schedule(world *w)
{
    sem_init(&w->has_ended, 0, 0);
    running = w;
    wake(w);
    if (sem_timedwait(&w->has_ended, &(struct timespec){.tv_sec = time(NULL) + HANG_SECONDS}) != 0)
        die("the engine hangs");
    assert_nothing_is_held(w->engine);
    glim_stats stats = glim_read_stats(w->engine);
    assert_int_equal(stats.n_held_prompts, 0);
    glim_close(w->engine);
    sem_destroy(&w->has_ended);

    seen.n_preemptions += stats.n_preemptions, seen.n_cached_tokens += stats.n_prefix_hits;
    seen.n_accepted += stats.n_accepted_drafts[0],
        seen.n_rejected += stats.n_rounds - stats.n_accepted_drafts[0];
    seen.n_fetched += stats.n_fetched_prompts, seen.n_lost += stats.n_lost_prompts;
    seen.n_unclaimed += stats.n_unclaimed_prompts;
}

static void assert_as_if_alone(const world *w, const job *j, glim_engine *plain)
{
    const reply *ours = &j->reply;
    if (ours->finish == GLIM_FINISH_ERROR) {
        assert_true(j->has_ticket && !w->recomputes && ours->n_tokens == 0);
        assert_non_null(strstr(ours->error.data, "it was lost"));
        return;
    }
    reply alone = reply_to_ids(plain, &ours->prompt, 0);
    alone.request = ours->request;
    run_together(&alone, 1);
    if (ours->finish == GLIM_FINISH_CANCELLED) {
        assert_true(j->was_cancelled && ours->n_tokens <= alone.n_tokens);
        seen.n_cancelled++;
    } else {
        assert_int_equal(ours->finish, alone.finish);
        assert_int_equal(ours->n_tokens, alone.n_tokens);
        assert_int_equal(ours->n_prompt_scores, alone.n_prompt_scores);
        seen.n_answers++;
    }
    assert_memory_equal(ours->tokens, alone.tokens, (size_t)ours->n_tokens * sizeof(glim_token));
    assert_memory_equal(ours->prompt_scores, alone.prompt_scores, ours->n_prompt_scores * sizeof(glim_token));
    reply_release(&alone);
}

static void simulate(uint64_t seed)
{
    world *w = xcalloc(1, sizeof *w);
    w->key = seed;
    glim_error err;
    w->gpu = gpu_kernels_named ? device_open(DEVICE_CUDA, &(error){0}) : pretend_gpu_open((size_t)1 << 30);
    assert_non_null(w->gpu);
    glim_options options = model_options(seed);
    open_engine(w, options);
    run_schedule(w);
    device_close(w->gpu);

    options.disable_prefix_caching = true;
    options.max_num_seqs = 1, options.max_num_batched_tokens = MAX_LENGTH, options.num_pages = 4;
    glim_engine *plain = glim_open(&options, &err);
    assert_non_null(plain);
    for (job *j = w->jobs; j < w->jobs + N_JOBS; j++) {
        assert_as_if_alone(w, j, plain);
        reply_release(&j->reply);
    }
    glim_close(plain);
    free(w);
}

static uint64_t setting(const char *name, uint64_t fallback)
{
    return getenv(name) ? strtoull(getenv(name), NULL, 10) : fallback;
}

static void test_any_schedule_gives_the_answers_of_requests_alone_and_leaks_nothing(void **state)
{
    (void)state;
    uint64_t first = setting("GLIM_FIRST_SEED", 0), n_seeds = setting("GLIM_SIMULATIONS", USUAL_SEEDS);
    gpu_kernels_named = getenv("GLIM_SIMULATE_ON_GPU");
    for (uint64_t seed = first; seed < first + n_seeds; seed++) {
        printf("seed %" PRIu64 "\n", seed);
        fflush(stdout);
        simulate(seed);
    }
#define REPORT(name)                                                                                         \
    print_message("%s: %" PRIu64 "\n", #name, seen.name);                                                    \
    assert_true(n_seeds < USUAL_SEEDS || seen.name >= n_seeds / 4)
    REPORT(n_answers);
    REPORT(n_cancelled);
    REPORT(n_preemptions);
    REPORT(n_cached_tokens);
    REPORT(n_copies_from_host);
    REPORT(n_accepted);
    REPORT(n_rejected);
    REPORT(n_replayed);
    if (gpu_kernels_named)
        return;
    REPORT(n_fetched);
    REPORT(n_lost);
    REPORT(n_unclaimed);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_schedule_gives_the_answers_of_requests_alone_and_leaks_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
