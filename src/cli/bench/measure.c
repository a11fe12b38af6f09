/* A workload is a script that the requests' own events drive, on the engine's thread, so that it can
 * change what is observed between two exact steps. The calling thread starts it and waits. */
#include "cli/bench/measure.h"

#include "cli/bench/http_load.h"
#include "engine/engine.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

enum {
    WARM_UP_STEPS = 8,
    ADAPTING_STEPS = 320,
    ROUTING_STEPS = 3, /* before the timed steps, and as many after */
    PROFILED_STEPS = 3,
    SPARE_TOKENS = 256, /* of context, so that no stream ends before the script does */
};

/* Skewed routing adds this to the router's bias of 36% of the experts, which then take about 75% of the uses.
 */
static const float HOT_EXPERT_BIAS = 0.08F;

static bool is_hot_expert(int32_t expert)
{
    return expert % 25 < 9;
}

typedef struct bench_run bench_run;

typedef struct {
    bench_run *bench_run;
    glim_request_id id;
    int32_t length;
} stream;

struct bench_run {
    const workload *workload;
    glim_engine *engine;
    const worker *model;
    uint64_t seed;
    measurement *out;

    /* Held by whichever thread is running the script. */
    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    stream *streams;
    int32_t n_submitted, n_unfinished;
    int32_t n_ticks; /* steps since every stream began to generate, or prompts prefilled */
    uint64_t last_ticked_step;
    double run_start, submitted_at;
    glim_stats at_first_run;
    int64_t n_routings, n_distinct_experts, n_uses, n_hot_uses;
    bool is_filling_cache, is_profiling, is_ending, has_failed;
    error failure;
};

/* With offloaded experts, it takes some steps until the most used ones are on the GPU. */
static int32_t warm_up_steps(const workload *w)
{
    return w->model->is_skewed ? ADAPTING_STEPS : WARM_UP_STEPS;
}

static int32_t context_limit(const workload *w)
{
    if (w->kind == WORKLOAD_PREFILL)
        return w->n_cached_tokens + w->n_tokens + 1;
    int32_t n_spare = SPARE_TOKENS * (1 + w->n_drafts);
    return MAX(w->n_tokens + n_spare, w->kind == WORKLOAD_HTTP ? 2 * served_tokens(w) : 0);
}

void workload_reserve(const workload *w, glim_options *options)
{
    if (w->kind == WORKLOAD_AGENTS) {
        agents_reserve(w, options);
        return;
    }
    if (options->host_cache_bytes == 0)
        options->host_cache_bytes = -1; /* the GPU holds every prefix that is sent twice */
    options->target_step_ms = -1;       /* start_decode() counts on prefill filling every step */
    options->max_model_len = MAX(options->max_model_len, context_limit(w));
    options->max_num_seqs = MAX(options->max_num_seqs, w->n_streams);
    options->num_pages = MAX(options->num_pages, w->n_streams * pages_for(context_limit(w)));
    /* A chunk's prompt is submitted before the last one's pages are released. */
    int32_t n_spare = w->n_cached_tokens > 0 ? w->n_tokens + 1 : 0;
    options->num_pages = MAX(options->num_pages, pages_for(options->max_model_len) + pages_for(n_spare));
}

/* ---- Observing, which graphs would hide ---- */

static bool is_of_the_mtp_layer(const worker *model, const route_args *route)
{
    return config_has_mtp(&model->config) &&
           route->bias == model->weights->layers[model->config.checkpoint.n_layers].moe.router_bias;
}

static void count_experts(void *user, op_id op, const void *args)
{
    bench_run *s = user;
    const route_args *route = op == OP_MOE ? &((const moe_args *)args)->route : args;
    if ((op != OP_ROUTE && op != OP_MOE) || is_of_the_mtp_layer(s->model, route))
        return;
    device *dev = dispatcher_device(s->model->ops);
    size_t n_ids = (size_t)route->batch.n_tokens * (size_t)route->top_k;
    int32_t *ids = xcalloc(n_ids, sizeof *ids);
    bool *is_used = xcalloc((size_t)route->n_experts, sizeof *is_used);
    error reported_by_the_engine;
    device_download(dev, ids, route->ids, n_ids * sizeof *ids);
    if (device_wait(dev, &reported_by_the_engine)) {
        for (size_t i = 0; i < n_ids; i++) {
            s->n_distinct_experts += !is_used[ids[i]];
            is_used[ids[i]] = true;
            s->n_uses++, s->n_hot_uses += is_hot_expert(ids[i]);
        }
        s->n_routings++;
    }
    free(ids);
    free(is_used);
}

static void watch_routing(bench_run *s, bool is_on)
{
    runner_pause_graphs(s->model->runner, is_on);
    dispatcher_observe(s->model->ops, is_on ? count_experts : NULL, s);
}

static void begin_profile(bench_run *s)
{
    runner_pause_graphs(s->model->runner, true);
    dispatcher_begin_profiling(s->model->ops);
    s->is_profiling = true;
}

static void end_profile(bench_run *s, int32_t n_repeats)
{
    op_profile profile = {0};
    if (!dispatcher_end_profiling(s->model->ops, &profile, &s->failure))
        s->has_failed = true;
    s->is_profiling = false;
    s->out->n_kernels = MIN(profile.n_times, MAX_PROFILED_KERNELS);
    for (int32_t i = 0; i < s->out->n_kernels; i++) {
        const kernel_time *time = &profile.times[i];
        s->out->kernels[i] =
            (kernel_cost){time->kernel, (double)time->n_calls / n_repeats, time->seconds / n_repeats};
    }
}

/* ---- Requests ---- */

static void end_run(bench_run *s)
{
    if (s->is_profiling)
        end_profile(s, 1);
    watch_routing(s, false);
    s->is_ending = true;
    for (int32_t i = 0; i < s->workload->n_streams; i++)
        glim_cancel(s->engine, s->streams[i].id);
}

static void on_event(void *user, const glim_event *event);

static void submit(bench_run *s, stream *which, int32_t n_prompt, int32_t max_tokens)
{
    /* The cached context is the start of the first prompt. */
    uint64_t first_key = random_bits(s->seed, 0);
    uint64_t key = random_bits(s->seed, (uint64_t)s->n_submitted++);
    int32_t *prompt = xcalloc((size_t)n_prompt, sizeof *prompt);
    for (int32_t i = 0; i < n_prompt; i++)
        prompt[i] = random_token(i < s->workload->n_cached_tokens ? first_key : key, i,
                                 s->model->model_info.vocab_size);

    glim_request request = glim_request_defaults(s->engine);
    request.prompt = prompt;
    request.n_prompt = (size_t)n_prompt;
    request.max_tokens = max_tokens;
    request.sampling = BENCH_SAMPLING;
    request.ignore_eos = true;
    glim_error refusal;
    *which = (stream){.bench_run = s, .length = n_prompt}; /* its first event may come at once */
    s->submitted_at = monotonic_seconds();
    which->id = glim_submit(s->engine, &request, on_event, which, &refusal);
    if (!which->id)
        die("the benchmark's own request was refused: %s", refusal.message);
    s->n_unfinished++;
    free(prompt);
}

/* Call it as each timed run begins, and after the last. */
static void record_expert_hit_rate(bench_run *s, int32_t run)
{
    glim_stats now = glim_read_stats(s->engine);
    s->at_first_run = run == 0 ? now : s->at_first_run;
    s->out->hit_rate = 1 - (double)(now.n_expert_misses - s->at_first_run.n_expert_misses) /
                               (double)MAX(now.n_expert_uses - s->at_first_run.n_expert_uses, 1);
}

/* ---- Decode ---- */

static int32_t timed_steps(const workload *w)
{
    return N_TIMED_RUNS * w->steps_per_run;
}

/* A stream decodes while later ones are still in prefill, so its prompt is shorter by that many tokens. All
 * then reach the workload's context in the middle of the timed steps. */
static void start_decode(bench_run *s)
{
    const workload *w = s->workload;
    int32_t n_prompt = w->n_tokens - (ROUTING_STEPS + warm_up_steps(w) + timed_steps(w) / 2);
    for (int32_t i = 0; i < w->n_streams; i++) {
        int32_t lead = (int32_t)((int64_t)(w->n_streams - 1 - i) * n_prompt / w->model->step_tokens);
        submit(s, &s->streams[i], n_prompt - lead, context_limit(w) - (n_prompt - lead));
    }
}

static int32_t mean_context(const bench_run *s)
{
    double sum = 0;
    for (int32_t i = 0; i < s->workload->n_streams; i++)
        sum += s->streams[i].length;
    return (int32_t)lround(sum / s->workload->n_streams);
}

/* At the end of each step in which all streams get a token. The next step is already queued, so whatever
 * is changed here first affects the one after it. */
static void on_decode_step(bench_run *s, int32_t tick)
{
    const workload *w = s->workload;
    int32_t first_timed = ROUTING_STEPS + warm_up_steps(w), last_timed = first_timed + timed_steps(w);
    if (tick >= first_timed && tick <= last_timed && (tick - first_timed) % w->steps_per_run == 0) {
        double now = monotonic_seconds();
        if (tick > first_timed)
            s->out->seconds[(tick - first_timed) / w->steps_per_run - 1] =
                (now - s->run_start) / w->steps_per_run;
        s->run_start = now;
        record_expert_hit_rate(s, (tick - first_timed) / w->steps_per_run);
    }

    if (tick == 0) {
        watch_routing(s, true);
    } else if (tick == ROUTING_STEPS) {
        watch_routing(s, false);
    } else if (tick == first_timed + timed_steps(w) / 2) {
        s->out->n_tokens = mean_context(s);
    } else if (tick == last_timed) {
        begin_profile(s);
    } else if (tick == last_timed + PROFILED_STEPS) {
        end_profile(s, PROFILED_STEPS);
        watch_routing(s, true);
    } else if (tick == last_timed + PROFILED_STEPS + ROUTING_STEPS) {
        end_run(s);
    }
}

/* ---- Prefill ---- */

static void start_prompt(bench_run *s)
{
    submit(s, &s->streams[0], s->workload->n_cached_tokens + s->workload->n_tokens, 1);
}

/* Flash resumes only from a snapshot, and one is taken at the last page boundary before a prompt's last
 * token. */
static void fill_prefix_cache(bench_run *s)
{
    s->is_filling_cache = true;
    submit(s, &s->streams[0], s->workload->n_cached_tokens + 1, 1);
}

/* At each prompt's first token. One prompt warms up, the next ones are timed, and the last is observed. */
static void on_prefill_done(bench_run *s, int32_t tick)
{
    if (tick > N_TIMED_RUNS) {
        end_run(s);
        return;
    }
    if (tick > 0)
        s->out->seconds[tick - 1] = monotonic_seconds() - s->submitted_at;
    record_expert_hit_rate(s, tick);
    if (tick == N_TIMED_RUNS) {
        watch_routing(s, true);
        begin_profile(s);
    }
    start_prompt(s);
}

/* ---- The script ---- */

static void handle_event(bench_run *s, stream *which, const glim_event *event)
{
    const workload *w = s->workload;
    which->length += (int32_t)event->n_tokens;
    if (event->error || (event->finish && w->kind != WORKLOAD_PREFILL)) {
        s->has_failed = true;
        fail(&s->failure, "%s", event->error ? event->error : "a stream ended before the timed steps did");
        end_run(s);
    } else if (s->is_filling_cache) {
        s->is_filling_cache = false;
        start_prompt(s);
    } else if ((int64_t)event->n_cached_tokens != w->n_cached_tokens) {
        s->has_failed = true;
        fail(&s->failure,
             "the prefix cache had %d tokens of a prompt instead of %d, so its time would mean nothing",
             (int32_t)event->n_cached_tokens, w->n_cached_tokens);
        end_run(s);
    } else if (w->kind == WORKLOAD_PREFILL) {
        on_prefill_done(s, s->n_ticks++);
    } else if (which == &s->streams[w->n_streams - 1]) { /* the last to start, and the last in each step */
        /* A verify step has an event for each token that it accepts. */
        uint64_t this_step = glim_read_stats(s->engine).n_steps;
        if (this_step != s->last_ticked_step)
            on_decode_step(s, s->n_ticks++);
        s->last_ticked_step = this_step;
    }
}

static void on_event(void *user, const glim_event *event)
{
    stream *which = user;
    bench_run *s = which->bench_run;
    pthread_mutex_lock(&s->lock);
    if (!s->is_ending)
        handle_event(s, which, event);
    if (event->finish && --s->n_unfinished == 0)
        pthread_cond_signal(&s->has_ended);
    pthread_mutex_unlock(&s->lock);
}

static void run_requests(bench_run *s)
{
    s->streams = xcalloc((size_t)s->workload->n_streams, sizeof *s->streams);
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->has_ended, NULL);
    pthread_mutex_lock(&s->lock);
    if (s->workload->n_cached_tokens > 0)
        fill_prefix_cache(s);
    else if (s->workload->kind == WORKLOAD_PREFILL)
        start_prompt(s);
    else
        start_decode(s);
    while (s->n_unfinished > 0)
        pthread_cond_wait(&s->has_ended, &s->lock);
    pthread_mutex_unlock(&s->lock);
    pthread_cond_destroy(&s->has_ended);
    pthread_mutex_destroy(&s->lock);
    free(s->streams);
}

/* Every prompt, and then the steps of all streams together. A prompt yields its answer's first token. */
static floor_work floor_of_wave(const worker *model, const workload *w, double n_distinct_experts)
{
    int32_t n_prompt = served_tokens(w);
    floor_work work = floor_of_chunk(&model->config, model->weights, 0, n_prompt);
    work.bf16_flops *= w->n_streams;
    work.fp8_flops *= w->n_streams;
    for (int32_t length = n_prompt + 1; length < 2 * n_prompt; length++)
        work.bytes += floor_of_decode(&model->config, model->weights, dispatcher_activations(model->ops),
                                      w->n_streams, length, n_distinct_experts)
                          .bytes;
    return work;
}

/* As if routing were uniform, and experts filled all of the device that the rest leaves. */
static void move_misses(floor_work *work, const worker *model, double n_distinct_experts)
{
    const memory_needs *needs = &model->needs;
    double others = (double)(needs->weight_bytes + needs->working_bytes + needs->slot_bytes +
                             model->plan.n_pages * needs->page_bytes -
                             (needs->n_experts - needs->n_offloaded) * needs->expert_bytes -
                             needs->n_offloaded * needs->staged_bytes);
    double held = ((double)model->supply.device.total_bytes - others) /
                  (double)(needs->n_experts * needs->expert_bytes);
    work->missed_bytes =
        fmax(1 - held, 0) * floor_of_routed(&model->config, model->weights, n_distinct_experts);
    work->bytes -= work->missed_bytes;
}

/* The engine is idle. */
static void skew_routing(const worker *model)
{
    int32_t n_experts = model->config.checkpoint.moe.n_experts;
    float *biases = xcalloc((size_t)n_experts, sizeof *biases);
    for (int32_t i = 0; i < n_experts; i++)
        biases[i] = is_hot_expert(i) ? HOT_EXPERT_BIAS : 0;
    for (int32_t layer = 0; layer < model->config.checkpoint.n_layers; layer++)
        if (model->config.checkpoint.layers[layer].feed_forward == FEED_FORWARD_EXPERTS)
            device_upload(dispatcher_device(model->ops),
                          (void *)model->weights->layers[layer].moe.router_bias, biases,
                          (size_t)n_experts * sizeof *biases);
    free(biases);
}

/* One size of a sweep counts both its bytes and its arithmetic. */
static floor_work floor_of_sweep(const worker *model, const workload *w, int32_t n_tokens,
                                 double n_distinct_experts)
{
    bool is_prefill = w->kind == WORKLOAD_PREFILL;
    floor_work work = floor_of_chunk(&model->config, model->weights, 0, is_prefill ? n_tokens : 1);
    work.bf16_flops *= w->n_streams * (1 + w->n_drafts);
    work.fp8_flops *= w->n_streams * (1 + w->n_drafts);
    work.bytes = floor_of_decode(&model->config, model->weights, dispatcher_activations(model->ops),
                                 is_prefill ? 0 : w->n_streams, n_tokens, n_distinct_experts)
                     .bytes;
    return work;
}

bool workload_measure(const workload *w, glim_engine *engine, uint64_t seed, measurement *out, error *err)
{
    const worker *model = engine_worker(engine);
    if (model->model_info.max_num_seqs < w->n_streams)
        return fail(err, "the device has room for %d of its %d streams", model->model_info.max_num_seqs,
                    w->n_streams);
    *out = (measurement){
        .workload = w,
        .architecture = model->config.checkpoint.architecture->name,
        .n_layers = model->config.checkpoint.n_layers,
        .n_tokens = w->n_tokens,
        .n_experts = model->config.checkpoint.moe.n_experts,
        .n_offloaded = model->weights->n_offloaded,
        .max_model_len = model->model_info.max_model_len,
    };
    if (w->kind == WORKLOAD_AGENTS)
        return agents_measure(w, engine, seed, &out->agents, err);
    if (w->model->is_skewed)
        skew_routing(model);
    bench_run s = {.workload = w, .engine = engine, .model = model, .seed = seed, .out = out};
    run_requests(&s);
    if (s.has_failed)
        return fail(err, "%s", s.failure.message);

    out->n_distinct_experts = (double)s.n_distinct_experts / (double)s.n_routings;
    out->hot_expert_fraction = (double)s.n_hot_uses / (double)s.n_uses;
    /* The routing and the kernels' times come from decoding at the mean context, since they cannot be
     * observed over HTTP. */
    if (w->kind == WORKLOAD_HTTP) {
        out->n_tokens = served_tokens(w);
        out->work = floor_of_wave(model, w, out->n_distinct_experts);
        return bench_time_http_waves(w, engine, ~seed, out->seconds, N_TIMED_RUNS, err);
    }
    out->work = w->kind == WORKLOAD_PREFILL
                    ? floor_of_chunk(&model->config, model->weights, w->n_cached_tokens, w->n_tokens)
                    : floor_of_decode(&model->config, model->weights, dispatcher_activations(model->ops),
                                      w->n_streams, out->n_tokens, out->n_distinct_experts);
    if (w->is_swept)
        out->work = floor_of_sweep(model, w, out->n_tokens, out->n_distinct_experts);
    if ((w->kind == WORKLOAD_DECODE || w->is_swept) && out->n_offloaded > 0)
        move_misses(&out->work, model, out->n_distinct_experts);
    return true;
}
