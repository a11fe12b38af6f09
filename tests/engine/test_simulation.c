/* A whole engine on a fake GPU, with tiny pools and a model of a few thousand random weights. A seed
 * decides its options, and what happens before each step: arrivals, some with several samples or a priority,
 * cancellations, damage to the disk cache, and the ends of transfers, both between servers and between the
 * prefix cache's tiers. Forks, mixed steps, preemption, eviction and rejected drafts follow from those. The
 * books and the KV events are audited before every step, and each answer must be, to the bit, that of a
 * request alone on a plain engine.
 *
 * A second test divides the engine into pipeline stages, each with a fake GPU and a thread of its own. There
 * the seed also decides when a step's output arrives, and there are no transfers to other servers or to the
 * disk.
 *
 * GLIM_SIMULATIONS and GLIM_PIPELINE_SIMULATIONS are the numbers of seeds, and GLIM_FIRST_SEED the first. The
 * last that is printed has failed.
 *
 * With GLIM_SIMULATE_ON_GPU, the GPU is real, the models have real widths and every engine is deterministic.
 * Its value is `kernels`, or `default`.
 */
#include "audit.h"
#include "base/log.h"
#include "engine/request/request.h"
#include "fake_gpu.h"
#include "fake_kv_connector.h"
#include "fake_pipeline.h"
#include "ops/kernel.h"
#include "ops/random.h"
#include "ops/sampling.h"
#include "replies.h"
#include "small_configs.h"
#include "text/regex_grammar.h"

#include <fcntl.h>
#include <inttypes.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_LENGTH = 4 * PAGE_TOKENS,
    N_JOBS = 20,
    MAX_SAMPLES = 4,
    MAX_HELD_TRANSFERS = 256,
    MAX_TURNS = 100000,
    /* A grammar's masks are computed on threads, so the clock has a say in the seeds that use one. */
    FIRST_SEED_WITH_GRAMMARS = 48,
    HANG_SECONDS = 300
};

#ifdef __SANITIZE_ADDRESS__
enum { USUAL_SEEDS = 12 };
#else
enum { USUAL_SEEDS = 48 };
#endif

/* clang-format off */
static const char *const CONFIGS[] = {FLASH_CONFIG(2, FLASH_PAIR), DSA_CONFIG(2, "\"full\", \"shared\"")};
static const char *const PIPELINE_CONFIGS[] = {FLASH_CONFIG(4, FLASH_PAIR "," FLASH_PAIR),
                                               DSA_CONFIG(4, "\"full\", \"full\", \"full\", \"full\"")};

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
    bool has_ticket, was_cancelled, was_forged;
    glim_logit_bias bias;
    int32_t stop_id;
} job;

typedef struct {
    uint64_t key;
    device *gpu;
    glim_engine *engine;
    int32_t n_stages;
    fake_pipeline *pipeline; /* null with one stage */
    bool is_deterministic, has_handovers, recompute_on_failure;
    bool delays_outputs; /* or else they arrive whenever the last stage's thread sends them */
    bool has_draft_model, has_grammars;
    int32_t turns_to_an_arrival; /* on average */

    job jobs[N_JOBS];
    int32_t n_jobs, n_iterations;
    const scheduler_output *in_flight;
    sem_t has_ended;
    cache_mirror subscriber;

    /* The prefix cache's transfers that have yet to run, oldest first. */
    struct {
        tier_transfer *transfer;
        device_event *ready;
    } held[MAX_HELD_TRANSFERS];
    int32_t n_held;
    char folder[64]; /* of the disk tier, or empty */
} world;

/* What the seeds have led to, so that the test cannot pass by leading to nothing. */
static struct {
    uint64_t n_answers, n_cancelled, n_preemptions, n_cached_tokens, n_host_hits, n_disk_hits, n_damages;
    uint64_t n_accepted, n_rejected, n_fetched, n_lost, n_unclaimed, n_replayed, n_forks, n_mixed_steps,
        n_long_steps;
    uint64_t n_found_accepted, n_found_rejected, n_found_ahead, n_found_masked, n_penalised_drafts;
    uint64_t n_full_pipelines, n_late_commits, n_dropped_commits, n_chunks_behind_chunks;
    uint64_t n_forged, n_pages_not_fetched;
    uint64_t n_draft_model_accepted;
    uint64_t n_rewound, n_rewound_masked, n_rewound_penalised, n_rewound_beside_prefill, n_late_snapshots;
    uint64_t n_preempted_with_pending_drafts, n_ended_with_a_step_ahead, n_postponed_matches,
        n_rewound_grammars;
} seen;

static const char *gpu_kernels_named; /* null without a real GPU */

static bool has_offloader_threads; /* which then run the prefix cache's transfers, truly beside the steps */

static grammar *cycle; /* it allows other tokens at each of three places, and never ends */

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

/* The disk is read for a prompt that returns after others have pushed it out of both memories. */
static token_list pick_prompt_for_disk(world *w)
{
    enum { N_BETWEEN = 4 };
    const token_list *old = w->n_jobs > N_BETWEEN && one_in(w, 2)
                                ? &w->jobs[pick(w, 0, w->n_jobs - N_BETWEEN - 1)].reply.prompt
                                : NULL;
    int32_t length = old ? (int32_t)old->count : pick(w, PAGE_TOKENS + 1, 3 * PAGE_TOKENS);
    token_list ids = {0};
    for (int32_t i = 0; i < length; i++)
        token_list_append(&ids, old ? old->ids[i] : pick(w, 0, VOCABULARY - 1));
    return ids;
}

static void pick_sampling(world *w, job *j)
{
    glim_request *r = &j->reply.request;
    /* A draft shares its token's noise, so the hotter a request, the more of its drafts are accepted. */
    r->sampling = (glim_sampling){.temperature = (float)pick(w, 0, 3) * 2, .top_p = 1};
    r->has_seed = true;
    r->seed = w->key;
    r->priority = one_in(w, 4) ? pick(w, -1, 1) : 0;
    r->frequency_penalty = one_in(w, 6) ? 0.5F : 0;
    r->presence_penalty = one_in(w, 8) ? -2 : 0;
    r->repetition_penalty = one_in(w, 8) ? 1.5F : 1;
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
    r->grammar = w->has_grammars && one_in(w, 4) ? cycle : NULL;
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

/* Submits a job together with more samples of its prompt, each with its own sampling. */
static void submit_with_samples(world *w, job *first, int32_t count)
{
    glim_submission group[MAX_SAMPLES];
    for (job *j = first; j < first + count; j++) {
        if (j > first) {
            j->reply = reply_to_ids(w->engine, &first->reply.prompt, first->reply.request.max_tokens);
            j->reply.request.logprobs = 2;
            j->reply.request.cache_salt = first->reply.request.cache_salt;
            pick_sampling(w, j);
            w->n_jobs++;
        }
        j->stage = JOB_SUBMITTED;
        group[j - first] = (glim_submission){.request = j->reply.request, .user = &j->reply};
    }
    glim_error err;
    if (!glim_submit_group(w->engine, group, (size_t)count, reply_record, &err))
        die("%s", err.message);
    for (int32_t i = 0; i < count; i++)
        first[i].reply.id = group[i].id;
}

static void add_job(world *w)
{
    token_list prompt = w->folder[0] && !one_in(w, 4) ? pick_prompt_for_disk(w) : pick_prompt(w);
    job *j = &w->jobs[w->n_jobs++];
    j->reply = reply_to_ids(w->engine, &prompt, pick(w, 0, MIN(MAX_LENGTH - (int32_t)prompt.count, 90)));
    token_list_free(&prompt);
    pick_sampling(w, j);
    glim_request *r = &j->reply.request;
    r->logprobs = 2;
    r->prompt_logprobs = one_in(w, 6) ? 0 : GLIM_NO_LOGPROBS;
    r->cache_salt = (glim_text){"a", one_in(w, 6)};
    if (r->prompt_logprobs == GLIM_NO_LOGPROBS && w->has_handovers && one_in(w, 3))
        submit_prefill(w, j);
    else if (w->n_jobs + MAX_SAMPLES <= N_JOBS && one_in(w, 4))
        submit_with_samples(w, j, pick(w, 2, MAX_SAMPLES));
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
    return w->has_handovers ? fake_kv_connector_count(engine_worker(w->engine)->kv_connector) : 0;
}

static int thread_of(const tier_transfer *transfer)
{
    return transfer->route == HOST_TO_DEVICE ? DEVICE_TO_HOST : (int)transfer->route;
}

/* Runs one of the prefix cache's transfers, unless another that its thread would take first is still there.
 */
static void run_tier_transfer(world *w, int32_t index)
{
    for (int32_t i = 0; i < index; i++)
        if (thread_of(w->held[i].transfer) == thread_of(w->held[index].transfer))
            return;
    kv_offloader_run(engine_worker(w->engine)->offloader, w->held[index].transfer, w->held[index].ready);
    free(w->held[index].transfer);
    memmove(&w->held[index], &w->held[index + 1], (size_t)(--w->n_held - index) * sizeof *w->held);
}

static const char *const DISK_FILES[] = {"rank0-pages.data", "rank0-pages.index", "rank0-snapshots.data",
                                         "rank0-snapshots.index"};

static void damage_disk(world *w)
{
    char path[128];
    snprintf(path, sizeof path, "%s/glim-kv-cache/%s", w->folder, DISK_FILES[pick(w, 0, 3)]);
    int file = open(path, O_WRONLY);
    int32_t size = (int32_t)lseek(file, 0, SEEK_END);
    INVARIANT(file >= 0 && (size < 4 || pwrite(file, "harm", 4, pick(w, 0, size - 4)) == 4));
    close(file);
    seen.n_damages++;
}

/* A forgery may ruin its own request's answer, and no other. */
static void end_a_transfer(world *w)
{
    kv_connector *transfers = engine_worker(w->engine)->kv_connector;
    int32_t index = pick(w, 0, fake_kv_connector_count(transfers) - 1);
    fake_outcome outcome = one_in(w, 16)  ? FAKE_FAILURE
                           : one_in(w, 3) ? FAKE_FORGERY
                           : one_in(w, 6) ? FAKE_UNTRUSTED
                                          : FAKE_TRUSTED;
    const kv_transfer *fetch = fake_kv_connector_fetch_at(transfers, index);
    uint64_t id = fetch ? fetch->request_id : 0;
    seen.n_pages_not_fetched += fetch ? (uint64_t)fetch->n_cached_pages : 0;
    if (!fake_kv_connector_end(transfers, w->gpu, index, outcome) || id == 0 || outcome != FAKE_FORGERY)
        return;
    seen.n_forged++;
    for (job *j = w->jobs; j < w->jobs + w->n_jobs; j++)
        j->was_forged |= j->reply.id == id;
}

/* This engine is its own source, so its cache usually has the true pages, which would hide forged ones. */
static void audit_forgeries(const world *w, const scheduler *s)
{
    for (const job *j = w->jobs; j < w->jobs + w->n_jobs; j++) {
        const sequence *seq = j->was_forged ? scheduler_find(s, j->reply.id) : NULL;
        INVARIANT(!seq || seq->has_remote_prefill || (!seq->keys && seq->n_published == 0));
    }
}

static void act(world *w)
{
    for (int32_t i = 0; i < 2 && w->n_held > 0; i++)
        if (one_in(w, 2))
            run_tier_transfer(w, one_in(w, 2) ? 0 : pick(w, 0, w->n_held - 1));
    if (w->folder[0] && one_in(w, 100))
        damage_disk(w);
    if (w->n_jobs < N_JOBS && one_in(w, w->turns_to_an_arrival))
        add_job(w);
    if (w->n_jobs > 0 && one_in(w, 40))
        cancel(w, &w->jobs[pick(w, MAX(w->n_jobs - 6, 0), w->n_jobs - 1)]);
    if (count_transfers(w) > 0 && one_in(w, 6))
        end_a_transfer(w);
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
    return !s->cache.transfers && s->remote_kv_wait.length == 0 && !w->in_flight;
}

/* The CPU's results would be the same without these promises, but a GPU's would not. */
static void audit_roles(const scheduler *s, const scheduler_output *next)
{
    INVARIANT(next->n_decodes == 0 || next->n_decodes == next->n_items);
    for (const scheduled_seq *item = next->items; item < next->items + next->n_items; item++) {
        int32_t end = item->position + item->n_tokens, n_prompt = sequence_prefill_length(item->seq);
        if (next->n_decodes > 0)
            INVARIANT(item->position >= n_prompt);
        else
            INVARIANT(item->position % PREFILL_CHUNK_ALIGNMENT == 0 &&
                      (end == n_prompt || (end < n_prompt && end % PREFILL_CHUNK_ALIGNMENT == 0)));
        seen.n_replayed += item->is_replay;
    }
    for (const sequence *seq = s->running.first; seq; seq = seq->next)
        INVARIANT(seq->n_published * PAGE_TOKENS <= seq->n_prompt);
}

static void count_what_happens(const scheduler_output *step)
{
    for (const scheduled_seq *item = step->items; item < step->items + step->n_decodes; item++) {
        seen.n_found_ahead += item->match_length > 0 && item->position == item->seq->n_tokens;
        seen.n_found_masked += item->match_length > 0 && item->mask > 0;
        seen.n_penalised_drafts += item->kind == SEQ_VERIFY && has_penalties(&item->seq->sampling);
        seen.n_rewound += item->is_rewound;
        seen.n_rewound_grammars += item->is_rewound && request_of(item->seq)->grammar.job;
        seen.n_rewound_masked += item->is_rewound && item->mask > 0;
        seen.n_rewound_penalised += item->is_rewound && has_penalties(&item->seq->sampling);
        seen.n_rewound_beside_prefill += item->is_rewound && step->n_prefill_tokens > 0;
        seen.n_postponed_matches += item->seq->drafts.is_match_postponed;
    }
    for (const state_copy *copy = step->copies; copy < step->copies + step->n_copies; copy++) {

        seen.n_forks += copy->is_page && !copy->clears;
    }
    seen.n_mixed_steps += step->verify_width > 0 && step->n_prefill_tokens > 0;
    seen.n_long_steps += step->is_part_of_long_prefill;
}

static void count_what_has_happened(const scheduler_output *done)
{
    for (const scheduled_seq *item = done->items; item < done->items + done->n_decodes; item++) {
        seen.n_late_snapshots += item->is_rewound && item->end_snapshot != NO_SLOT;
        seen.n_ended_with_a_step_ahead += item->is_rewound && !item->seq;
        seen.n_preempted_with_pending_drafts +=
            item->kind == SEQ_VERIFY && item->seq && item->seq->slot == NO_SLOT;
    }
}

/* For a step that ends with later ones behind it in the pipeline. */
static void count_overlaps(const scheduler *s, const scheduler_output *done)
{
    for (const scheduled_seq *item = done->items; item < done->items + done->n_items; item++) {
        bool is_running = item->seq && item->seq->slot != NO_SLOT;
        if (item->kind == SEQ_VERIFY)
            ++*(is_running ? &seen.n_late_commits : &seen.n_dropped_commits);
        seen.n_chunks_behind_chunks += is_running && item->seq->latest_step > s->n_completed_steps + 1;
    }
}

/* The linker sends the engine's calls of the first two to the others. */
const scheduler_output *real_plan(scheduler *s) __asm__("__real_scheduler_plan");
void real_complete(scheduler *s, const scheduler_output *done) __asm__("__real_scheduler_complete");
const scheduler_output *watched_plan(scheduler *s) __asm__("__wrap_scheduler_plan");
void watched_complete(scheduler *s, const scheduler_output *done) __asm__("__wrap_scheduler_complete");

const scheduler_output *watched_plan(scheduler *s)
{
    world *w = running;
    if (!w)
        return real_plan(s);
    if (w->n_iterations == 0)
        prefix_cache_log_events(&s->cache);
    audit_scheduler(s, w->in_flight);
    audit_forgeries(w, s);
    audit_cache_events(&s->cache, &w->subscriber);
    INVARIANT(++w->n_iterations < MAX_TURNS);
    if (is_over(w, s)) {
        running = NULL;
        sem_post(&w->has_ended);
        return NULL;
    }
    act(w);
    const scheduler_output *next = real_plan(s);
    if (s->remote_kv_wait.length > 0 ||
        (s->cache.transfers &&
         !has_offloader_threads)) /* a transfer may be about to start, which act() will have to end */
        wake(w);
    if (next)
        count_what_happens(next);
    seen.n_full_pipelines +=
        next && w->n_stages > 1 && s->n_steps - s->n_completed_steps == (uint64_t)w->n_stages;
    if (next && w->is_deterministic)
        audit_roles(s, next);
    w->in_flight = next ? next : w->in_flight;
    return next;
}

void watched_complete(scheduler *s, const scheduler_output *done)
{
    if (running && running->in_flight && running->in_flight->items == done->items)
        running->in_flight = NULL;
    if (s->n_stages > 1 && s->n_steps > s->n_completed_steps + 1)
        count_overlaps(s, done);
    count_what_has_happened(done);
    real_complete(s, done);
}

bool real_has_reply(const worker *leader, int32_t dp_rank) __asm__("__real_executor_has_reply");
bool delayed_has_reply(const worker *leader, int32_t dp_rank) __asm__("__wrap_executor_has_reply");

/* If it says yes too early, the engine loop only waits for the reply. */
bool delayed_has_reply(const worker *leader, int32_t dp_rank)
{
    world *w = running;
    if (!w || !w->delays_outputs)
        return real_has_reply(leader, dp_rank);
    bool has_come = one_in(w, 3);
    if (!has_come)
        wake(w);
    return has_come;
}

void real_submit(kv_offloader *o, const tier_transfer *transfer,
                 device_event *ready) __asm__("__real_kv_offloader_submit");
void held_submit(kv_offloader *o, const tier_transfer *transfer,
                 device_event *ready) __asm__("__wrap_kv_offloader_submit");

void held_submit(kv_offloader *o, const tier_transfer *transfer, device_event *ready)
{
    if (has_offloader_threads) {
        real_submit(o, transfer, ready);
        return;
    }
    world *w = running;
    size_t n_bytes = tier_transfer_bytes(transfer->n_blocks);
    INVARIANT(w && w->n_held < MAX_HELD_TRANSFERS);
    w->held[w->n_held].transfer = memcpy(xmalloc(n_bytes), transfer, n_bytes);
    w->held[w->n_held++].ready = ready;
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
        .host_cache_bytes = -1,
        .max_model_len = MAX_LENGTH};
}

static void open_engine(world *w, glim_options options)
{
    options.max_num_seqs = pick(w, 1, 6);
    options.max_num_batched_tokens = pick(
        w, options.deterministic ? PREFILL_CHUNK_ALIGNMENT : options.max_num_seqs, one_in(w, 3) ? 24 : 300);
    options.num_pages = pick(w, 4, 9);
    options.scheduling_policy = one_in(w, 2) ? GLIM_SCHEDULE_PRIORITY : GLIM_SCHEDULE_FCFS;
    options.target_step_ms = one_in(w, 2) ? 0.05 : 0; /* the first is less than any step takes */
    options.enforce_eager = one_in(w, 4);
    options.disable_prefix_caching = one_in(w, 8);
    /* The least holds two slots, as the plan demands. */
    if (!options.disable_prefix_caching && !one_in(w, 5))
        options.host_cache_bytes = gpu_kernels_named ? pick(w, 3, 32) << 20 : pick(w, 2, 32) << 15;
    if (options.host_cache_bytes > 0 && w->n_stages == 1 && !one_in(w, 4)) {
        options.disk_cache_folder = mkdtemp(strcpy(w->folder, "/tmp/glim-simulation-XXXXXX"));
        /* The disk is read only for what the device and the host have lost. */
        options.num_pages = pick(w, 4, 6);
        options.host_cache_bytes = gpu_kernels_named ? 3 << 20 : pick(w, 2, 3) << 15;
        options.disk_cache_bytes = pick(w, 2, 32) * options.host_cache_bytes;
    }
    options.num_speculative_tokens = one_in(w, 2) ? pick(w, 1, GLIM_MAX_DRAFTS) : 0;
    if (one_in(w, 2)) {
        options.draft_method = options.num_speculative_tokens > 0 ? GLIM_DRAFT_AUTO : GLIM_DRAFT_NGRAM;
        options.prompt_lookup_tokens = pick(w, 1, GLIM_MAX_DRAFTS);
        options.prompt_lookup_min = pick(w, 1, 2);
        options.prompt_lookup_max = pick(w, 2, 5);
    }
    if (options.num_speculative_tokens > 0 && !gpu_kernels_named && one_in(w, 2))
        options.draft_model = DRAFT_CONFIGS[pick(w, 0, COUNT_OF(DRAFT_CONFIGS) - 1)];
    w->has_draft_model = options.draft_model != NULL;
    options.fixed_draft_length = true; /* or else the clock would have a say */
    w->recompute_on_failure = one_in(w, 2);
    w->turns_to_an_arrival = pick(w, w->folder[0] ? 10 : 1, 30);
    error err;
    w->is_deterministic = options.deterministic;
    setenv("GLIM_CLUSTER_KEY", one_in(w, 4) ? "" : "secret", true);
    w->has_handovers = !w->is_deterministic && w->n_stages == 1;
    deployment where = {.handovers = {.is_producer = w->has_handovers,
                                      .is_consumer = w->has_handovers,
                                      .recompute_on_failure = w->recompute_on_failure}};
    if (w->n_stages > 1) {
        options.host_cache_bytes *= options.host_cache_bytes > 0 ? 2 * w->n_stages : 1;
        w->pipeline = fake_pipeline_start(w->n_stages, &options, &where.site);
    }
    if (!(w->engine = engine_open_at(w->gpu, &options, &where, &err)))
        die("%s", err.message);
}

static void remove_disk(const world *w)
{
    char path[128];
    for (size_t i = 0; i <= COUNT_OF(DISK_FILES); i++) {
        snprintf(path, sizeof path, "%s/glim-kv-cache/%s", w->folder,
                 i < COUNT_OF(DISK_FILES) ? DISK_FILES[i] : "");
        assert_int_equal(remove(path), 0);
    }
    assert_int_equal(remove(w->folder), 0);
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
    fake_pipeline_free(w->pipeline);
    sem_destroy(&w->has_ended);
    cache_mirror_free(&w->subscriber);
    if (w->folder[0])
        remove_disk(w);
    seen.n_host_hits += stats.n_host_hits / PAGE_TOKENS;
    seen.n_disk_hits += stats.n_disk_hits / PAGE_TOKENS;

    seen.n_preemptions += stats.n_preemptions, seen.n_cached_tokens += stats.n_prefix_hits;
    seen.n_accepted += stats.n_accepted_drafts[0],
        seen.n_rejected += stats.n_rounds - stats.n_accepted_drafts[0];
    for (int32_t i = 0; w->has_draft_model && i < GLIM_MAX_DRAFTS; i++)
        seen.n_draft_model_accepted += stats.n_accepted_drafts[i];
    seen.n_draft_model_accepted -= w->has_draft_model ? stats.n_accepted_lookup_drafts : 0;
    seen.n_found_accepted += stats.n_accepted_lookup_drafts;
    seen.n_found_rejected += stats.n_lookup_drafts - stats.n_accepted_lookup_drafts;
    seen.n_fetched += stats.n_fetched_prompts, seen.n_lost += stats.n_lost_prompts;
    seen.n_unclaimed += stats.n_unclaimed_prompts;
}

static void assert_as_if_alone(const world *w, const job *j, glim_engine *plain)
{
    const reply *ours = &j->reply;
    if (j->was_forged)
        return;
    if (ours->finish == GLIM_FINISH_ERROR) {
        assert_true(j->has_ticket && !w->recompute_on_failure && ours->n_tokens == 0);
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

static void simulate(uint64_t seed, int32_t n_stages)
{
    world *w = xcalloc(1, sizeof *w);
    w->key = seed;
    glim_error err;
    w->gpu = gpu_kernels_named ? device_open(DEVICE_CUDA, &(error){0}) : fake_gpu_open((size_t)1 << 30);
    assert_non_null(w->gpu);
    glim_options options = model_options(seed);
    w->n_stages = n_stages;
    w->has_grammars = seed >= FIRST_SEED_WITH_GRAMMARS;
    has_offloader_threads = gpu_kernels_named || n_stages > 1;
    if (n_stages > 1) {
        options.config_json = PIPELINE_CONFIGS[seed % COUNT_OF(PIPELINE_CONFIGS)];
        options.deterministic = false;
        w->delays_outputs = seed % 5 != 4;
    }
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
        simulate(seed, 1);
    }
#define REPORT_ONE_IN(name, seeds_for_each)                                                                  \
    print_message("%s: %" PRIu64 "\n", #name, seen.name);                                                    \
    assert_true(n_seeds < USUAL_SEEDS || seen.name >= n_seeds / (seeds_for_each))
#define REPORT(name) REPORT_ONE_IN(name, 4)
    REPORT(n_answers);
    REPORT(n_cancelled);
    REPORT(n_preemptions);
    REPORT(n_cached_tokens);
    REPORT(n_host_hits);
    REPORT(n_disk_hits);
    REPORT(n_damages);
    REPORT(n_accepted);
    REPORT(n_rejected);
    REPORT(n_found_accepted);
    REPORT(n_found_rejected);
    REPORT(n_found_ahead);
    REPORT(n_found_masked);
    REPORT(n_penalised_drafts);
    REPORT(n_rewound);
    REPORT(n_rewound_masked);
    REPORT(n_rewound_penalised);
    REPORT(n_replayed);
    REPORT(n_forks);
    if (first + n_seeds >= 2 * (uint64_t)FIRST_SEED_WITH_GRAMMARS) {
        REPORT(n_rewound_grammars);
    }
    if (gpu_kernels_named)
        return;
    REPORT(n_draft_model_accepted);
    REPORT(n_mixed_steps);
    REPORT(n_rewound_beside_prefill);
    REPORT(n_late_snapshots);
    REPORT(n_ended_with_a_step_ahead);
    REPORT_ONE_IN(n_preempted_with_pending_drafts, 8);
    REPORT(n_postponed_matches);
    REPORT(n_long_steps);
    REPORT(n_fetched);
    REPORT(n_lost);
    REPORT(n_forged);
    REPORT(n_pages_not_fetched);
    REPORT(n_unclaimed);
}

/* Threads make these runs differ a little from one time to the next, so it asks only that each thing happens.
 */
static void test_a_pipeline_with_several_steps_in_flight_gives_the_same_answers(void **state)
{
    (void)state;
    if (getenv("GLIM_SIMULATE_ON_GPU"))
        skip();
    uint64_t first = setting("GLIM_FIRST_SEED", 0),
             n_seeds = setting("GLIM_PIPELINE_SIMULATIONS", USUAL_SEEDS / 4);
    memset(&seen, 0, sizeof seen);
    for (uint64_t seed = first; seed < first + n_seeds; seed++) {
        printf("pipeline seed %" PRIu64 "\n", seed);
        fflush(stdout);
        simulate(seed, 2 + (int32_t)(seed / 2 % 3));
    }
#define REPORT_ANY(name)                                                                                     \
    print_message("%s: %" PRIu64 "\n", #name, seen.name);                                                    \
    assert_true(n_seeds<12 || seen.name> 0)
    REPORT_ANY(n_answers);
    REPORT_ANY(n_cancelled);
    REPORT_ANY(n_preemptions);
    REPORT_ANY(n_cached_tokens);
    REPORT_ANY(n_accepted);
    REPORT_ANY(n_forks);
    REPORT_ANY(n_full_pipelines);
    REPORT_ANY(n_chunks_behind_chunks);
    REPORT_ANY(n_late_commits);
    REPORT_ANY(n_dropped_commits);
}

int main(void)
{
    log_set_level(LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_schedule_gives_the_answers_of_requests_alone_and_leaks_nothing),
        cmocka_unit_test(test_a_pipeline_with_several_steps_in_flight_gives_the_same_answers),
    };
    /* The models' tokens are this tokenizer's first, which are the characters from ! to P. */
    error err;
    tokenizer *characters = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    grammar_compiler *compiler = characters ? grammar_compiler_create(characters) : NULL;
    cycle = compiler ? grammar_of_regex(compiler, span_of("([!-H][*-P][!-P])+"), &err) : NULL;
    if (!cycle)
        die("%s", err.message);
    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    grammar_release(cycle);
    grammar_compiler_free(compiler);
    tokenizer_close(characters);
    return n_failed;
}
