#include "server/metrics.h"

#include "base/common.h"
#include "base/json.h"
#include "base/utf8.h"
#include "ops/ops.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

enum { MAX_BUCKETS = 24 };

/* The buckets' upper bounds, ending at a zero. Dashboards pick buckets by their bounds, so these include
 * vLLM's. */
static const double first_token_bounds[MAX_BUCKETS] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                                       0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                                       20,    40,    80,   160,  640,  2560};
static const double token_bounds[MAX_BUCKETS] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,
                                                 0.15,  0.2,    0.3,   0.4,  0.5,   0.75, 1,     2.5,
                                                 5,     7.5,    10,    20,   40,    80};
static const double request_bounds[MAX_BUCKETS] = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                                   30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
static const double length_bounds[MAX_BUCKETS] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                                  2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};
static const double sample_bounds[MAX_BUCKETS] = {1, 2, 5, 10, 20};
static const double no_bounds[MAX_BUCKETS] = {0};

typedef enum {
    FIRST_TOKEN,
    BETWEEN_TOKENS,
    END_TO_END,
    PER_OUTPUT_TOKEN,
    QUEUE_TIME,
    PREFILL_TIME,
    DECODE_TIME,
    INFERENCE_TIME,
    PROMPT_LENGTH,
    OUTPUT_LENGTH,
    LONGEST_OUTPUT,
    SAMPLES,
    STEP_TOKENS,
    N_HISTOGRAMS,
} histogram_id;

static const struct {
    const char *name, *help;
    const double *bounds;
} histograms[N_HISTOGRAMS] = {
    {"time_to_first_token_seconds", "From a request's arrival to its first token.", first_token_bounds},
    {"inter_token_latency_seconds", "Time between the tokens of consecutive steps.", token_bounds},
    {"e2e_request_latency_seconds", "From a request's arrival to its end.", request_bounds},
    {"request_time_per_output_token_seconds", "A request's mean time between tokens.", token_bounds},
    {"request_queue_time_seconds", "Time spent waiting for the first step.", request_bounds},
    {"request_prefill_time_seconds", "From the first step to the first token.", request_bounds},
    {"request_decode_time_seconds", "From the first token to the last.", request_bounds},
    {"request_inference_time_seconds", "From the first step to the last token.", request_bounds},
    {"request_prompt_tokens", "Tokens in a request's prompt.", length_bounds},
    {"request_generation_tokens", "Tokens in a request's output.", length_bounds},
    {"request_max_num_generation_tokens", "Tokens in the longest of a request's choices.", length_bounds},
    {"request_params_n", "A request's n.", sample_bounds},
    {"iteration_tokens_total", "Tokens that a step has prefilled or generated.", no_bounds},
};

static const char *const finish_reasons[] = {
    [GLIM_FINISH_STOP] = "stop",   [GLIM_FINISH_LENGTH] = "length",         [GLIM_FINISH_CANCELLED] = "abort",
    [GLIM_FINISH_ERROR] = "error", [GLIM_FINISH_REPETITION] = "repetition",
};

typedef struct {
    uint64_t counts[MAX_BUCKETS]; /* not cumulative; the bound of zero stands for infinity */
    double sum;
} histogram;

typedef struct {
    histogram histograms[N_HISTOGRAMS];
    uint64_t n_finished[COUNT_OF(finish_reasons)];
} request_stats;

struct metrics {
    buffer labels;
    pthread_mutex_t lock;
    request_stats request_stats;
    substitution_stats substitutions;
};

metrics *metrics_open(span model_name, int32_t first_replica)
{
    metrics *m = xcalloc(1, sizeof *m);
    pthread_mutex_init(&m->lock, NULL);
    buffer name = {0};
    utf8_append_repaired(&name, model_name);
    buffer_printf(&m->labels, "engine=\"%d\",model_name=\"", first_replica);
    for (size_t i = 0; i < name.length; i++) {
        char byte = name.data[i];
        if (byte == '"' || byte == '\\' || byte == '\n')
            buffer_append_byte(&m->labels, '\\');
        buffer_append_byte(&m->labels, byte == '\n' ? 'n' : byte);
    }
    buffer_append_byte(&m->labels, '"');
    buffer_free(&name);
    return m;
}

void metrics_close(metrics *m)
{
    if (!m)
        return;
    pthread_mutex_destroy(&m->lock);
    buffer_free(&m->labels);
    free(m);
}

/* ---- Observing ---- */

static void record(request_stats *t, histogram_id id, double value)
{
    const double *bounds = histograms[id].bounds;
    size_t bucket = 0;
    while (bounds[bucket] > 0 && value > bounds[bucket])
        bucket++;
    t->histograms[id].counts[bucket]++;
    t->histograms[id].sum += value;
}

static void record_end(request_stats *t, const sequence_timing *clock, const glim_event *event, double now)
{
    const glim_times *times = &event->times;
    t->n_finished[event->finish]++;
    record(t, END_TO_END, now - clock->arrived_at);
    record(t, PROMPT_LENGTH, (double)clock->n_prompt);
    record(t, OUTPUT_LENGTH, (double)clock->n_generated);
    if (times->first_scheduled > 0)
        record(t, QUEUE_TIME, times->first_scheduled - times->queued);
    if (times->first_token == 0)
        return;
    double decode_seconds = MAX(clock->last_token_at - times->first_token, 0);
    record(t, PREFILL_TIME, times->first_token - times->first_scheduled);
    record(t, DECODE_TIME, decode_seconds);
    record(t, INFERENCE_TIME, times->first_token - times->first_scheduled + decode_seconds);
    if (clock->n_generated > 1)
        record(t, PER_OUTPUT_TOKEN, decode_seconds / (double)(clock->n_generated - 1));
}

void metrics_observe(metrics *m, sequence_timing *clock, const glim_event *event)
{
    double now = monotonic_seconds();
    clock->times = event->times;
    pthread_mutex_lock(&m->lock);
    if (event->n_tokens > 0) {
        if (clock->n_generated == 0)
            record(&m->request_stats, FIRST_TOKEN, now - clock->arrived_at);
        else
            record(&m->request_stats, BETWEEN_TOKENS, now - clock->last_token_at);
        clock->n_generated += event->n_tokens;
        clock->last_token_at = now;
    }
    if (event->finish != GLIM_UNFINISHED)
        record_end(&m->request_stats, clock, event, now);
    pthread_mutex_unlock(&m->lock);
}

/* Zero stands for a time that has not come. */
static double earlier(double a, double b)
{
    return a == 0 || b == 0 ? a + b : MIN(a, b);
}

void sequence_timing_join(sequence_timing *whole, const sequence_timing *part)
{
    whole->arrived_at = earlier(whole->arrived_at, part->arrived_at);
    whole->times.queued = earlier(whole->times.queued, part->times.queued);
    whole->times.first_scheduled = earlier(whole->times.first_scheduled, part->times.first_scheduled);
    whole->times.first_token = earlier(whole->times.first_token, part->times.first_token);
    whole->last_token_at = MAX(whole->last_token_at, part->last_token_at);
    whole->n_generated = MAX(whole->n_generated, part->n_generated);
}

void metrics_observe_request(metrics *m, const sequence_timing *whole, int32_t n_samples)
{
    pthread_mutex_lock(&m->lock);
    record(&m->request_stats, LONGEST_OUTPUT, (double)whole->n_generated);
    record(&m->request_stats, SAMPLES, n_samples);
    pthread_mutex_unlock(&m->lock);
}

/* ---- Writing ---- */

static void write_heading(buffer *out, const char *name, const char *type, const char *help)
{
    buffer_printf(out, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

static void write_counter(buffer *out, const char *labels, const char *name, const char *help, uint64_t value)
{
    write_heading(out, name, "counter", help);
    buffer_printf(out, "vllm:%s{%s} %" PRIu64 "\n", name, labels, value);
}

static void write_by_source(buffer *out, const char *labels, const char *name, const char *help,
                            uint64_t total, uint64_t of_lookup)
{
    write_heading(out, name, "counter", help);
    buffer_printf(out, "vllm:%s{%s,source=\"model\"} %" PRIu64 "\n", name, labels, total - of_lookup);
    buffer_printf(out, "vllm:%s{%s,source=\"prompt_lookup\"} %" PRIu64 "\n", name, labels, of_lookup);
}

static void write_drafts(buffer *out, const char *labels, const glim_stats *now, int32_t max_drafts)
{
    static const char by_place[] = "spec_decode_num_accepted_tokens_per_pos_total";
    uint64_t n_accepted = 0;
    write_heading(out, by_place, "counter", "Accepted draft tokens, by their position in the draft.");
    for (int32_t i = 0; i < max_drafts; i++) {
        buffer_printf(out, "vllm:%s{%s,position=\"%d\"} %" PRIu64 "\n", by_place, labels, i,
                      now->n_accepted_drafts[i]);
        n_accepted += now->n_accepted_drafts[i];
    }
    write_counter(out, labels, "spec_decode_num_drafts_total", "Times that a request's drafts were verified.",
                  now->n_rounds);
    write_counter(out, labels, "spec_decode_num_draft_tokens_total", "Drafts that were verified.",
                  now->n_drafts);
    write_counter(out, labels, "spec_decode_num_accepted_tokens_total", "Drafts that were accepted.",
                  n_accepted);
    write_by_source(out, labels, "spec_decode_drafts_by_source_total",
                    "Verifications, by the source of their drafts.", now->n_rounds, now->n_lookup_rounds);
    write_by_source(out, labels, "spec_decode_draft_tokens_by_source_total",
                    "Drafts that were verified, by their source.", now->n_drafts, now->n_lookup_drafts);
    write_by_source(out, labels, "spec_decode_accepted_tokens_by_source_total",
                    "Drafts that were accepted, by their source.", n_accepted, now->n_accepted_lookup_drafts);
}

static void write_experts(buffer *out, const char *labels, const glim_stats *now)
{
    uint64_t n_hits = now->n_expert_uses - now->n_expert_misses;
    write_counter(out, labels, "expert_uses_total", "Times that a token used a routed expert.",
                  now->n_expert_uses);
    write_counter(out, labels, "expert_hits_total", "Expert uses that found the expert on the GPU.", n_hits);
    write_counter(out, labels, "expert_swaps_total", "Experts that took another's place on the GPU.",
                  now->n_expert_swaps);
    write_heading(out, "expert_hit_rate", "gauge", "Expert hits divided by uses, since start-up.");
    buffer_printf(out, "vllm:expert_hit_rate{%s} ", labels);
    json_write_double(out, (double)n_hits / (double)MAX(now->n_expert_uses, 1));
    buffer_append_byte(out, '\n');
}

static void write_handovers(buffer *out, const char *labels, const glim_stats *now)
{
    write_heading(out, "handovers_held", "gauge", "Prompts whose state waits to be fetched.");
    buffer_printf(out, "vllm:handovers_held{%s} %d\n", labels, now->n_held_prompts);
    write_counter(out, labels, "handovers_given_total", "Prompts whose state a decode server fetched.",
                  now->n_given_prompts);
    write_counter(out, labels, "handovers_unclaimed_total", "Prompts whose state no decode server fetched.",
                  now->n_unclaimed_prompts);
    write_counter(out, labels, "handovers_fetched_total", "Prompts whose state came from another server.",
                  now->n_fetched_prompts);
    write_counter(out, labels, "handovers_lost_total", "Prompts whose state could not be fetched.",
                  now->n_lost_prompts);
}

static void write_engine(buffer *out, const char *labels, glim_engine *engine, glim_stats now)
{
    double cache_usage = now.n_pages > 0 ? 1 - (double)now.n_free_pages / now.n_pages : 0;
    const struct {
        const char *name, *type, *help;
        double value;
    } rows[] = {
        {"num_requests_running", "gauge", "Requests in the batch.", now.n_running},
        {"num_requests_waiting", "gauge", "Requests in the queue.", now.n_waiting},
        {"kv_cache_usage_perc", "gauge", "The share of the KV cache that requests hold, from 0 to 1.",
         cache_usage},
        {"gpu_cache_usage_perc", "gauge", "The older name of kv_cache_usage_perc.", cache_usage},
        {"prompt_tokens_total", "counter", "Prompt tokens processed.", (double)now.n_prompt_tokens},
        {"generation_tokens_total", "counter", "Tokens generated.", (double)now.n_generated_tokens},
        {"prefix_cache_queries_total", "counter", "Tokens looked up in the prefix cache.",
         (double)now.n_prefix_queries},
        {"prefix_cache_hits_total", "counter", "Tokens found in the prefix cache.",
         (double)now.n_prefix_hits},
        {"prefix_cache_host_hits_total", "counter", "Cached tokens loaded from host memory.",
         (double)now.n_host_hits},
        {"prefix_cache_disk_hits_total", "counter", "Cached tokens loaded from disk.",
         (double)now.n_disk_hits},
        {"prefill_tokens_total", "counter", "Tokens that prefill has computed.",
         (double)now.n_prefill_tokens},
        {"num_preemptions_total", "counter", "Times that a request was preempted.",
         (double)now.n_preemptions},
        {"encoded_images_total", "counter", "Runs of the vision encoder.", (double)now.n_encoded_pictures},
    };
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        write_heading(out, rows[i].name, rows[i].type, rows[i].help);
        buffer_printf(out, "vllm:%s{%s} ", rows[i].name, labels);
        json_write_double(out, rows[i].value);
        buffer_append_byte(out, '\n');
    }
    if (glim_describe(engine)->num_speculative_tokens > 0)
        write_drafts(out, labels, &now, glim_describe(engine)->num_speculative_tokens);
    if (glim_describe(engine)->host_experts > 0)
        write_experts(out, labels, &now);
    if (glim_describe(engine)->gives_state || glim_describe(engine)->takes_state)
        write_handovers(out, labels, &now);
    write_heading(out, "cache_config_info", "gauge", "The cache's settings, as labels.");
    buffer_printf(out,
                  "vllm:cache_config_info{block_size=\"%d\",enable_prefix_caching=\"%s\",num_gpu_blocks=\"%"
                  "d\",%s} 1.0\n",
                  PAGE_TOKENS, glim_describe(engine)->has_prefix_caching ? "True" : "False", now.n_pages,
                  labels);
}

static void write_histogram(buffer *out, const char *labels, histogram_id id, const histogram *h)
{
    const char *name = histograms[id].name;
    const double *bounds = histograms[id].bounds;
    write_heading(out, name, "histogram", histograms[id].help);
    uint64_t count = 0;
    for (size_t i = 0; i == 0 || bounds[i - 1] > 0; i++) {
        count += h->counts[i];
        buffer_printf(out, "vllm:%s_bucket{%s,le=\"", name, labels);
        if (bounds[i] > 0)
            json_write_double(out, bounds[i]);
        else
            buffer_append_text(out, "+Inf");
        buffer_printf(out, "\"} %" PRIu64 "\n", count);
    }
    buffer_printf(out, "vllm:%s_count{%s} %" PRIu64 "\nvllm:%s_sum{%s} ", name, labels, count, name, labels);
    json_write_double(out, h->sum);
    buffer_append_byte(out, '\n');
}

substitution_stats *metrics_substitutions(metrics *m)
{
    return &m->substitutions;
}

void metrics_write(buffer *out, metrics *m, glim_engine *engine, const glim_stats *stats)
{
    pthread_mutex_lock(&m->lock);
    request_stats now = m->request_stats;
    pthread_mutex_unlock(&m->lock);
    const char *labels = m->labels.data;
    write_engine(out, labels, engine, *stats);
    substitution_write_metric(out, &m->substitutions, labels);
    write_heading(out, "request_success_total", "counter", "Requests that have ended.");
    for (size_t i = GLIM_FINISH_STOP; i < COUNT_OF(finish_reasons); i++)
        buffer_printf(out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n", labels,
                      finish_reasons[i], now.n_finished[i]);
    /* The engine keeps only the totals of its steps, so this histogram has one bucket. */
    now.histograms[STEP_TOKENS] = (histogram){
        .counts = {stats->n_steps}, .sum = (double)(stats->n_prefill_tokens + stats->n_generated_tokens)};
    for (int id = 0; id < N_HISTOGRAMS; id++)
        write_histogram(out, labels, (histogram_id)id, &now.histograms[id]);
}
