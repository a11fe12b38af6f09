/* A workload is a script that the requests' own events drive, on the engine's thread, so that it can
 * change what is observed between two exact steps. The calling thread starts it and waits. */
#include "cli/bench_measure.h"

#include "cli/bench_http.h"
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
static const float FAVOUR = 0.08F;

static bool is_favoured(int32_t expert)
{
    return expert % 25 < 9;
}

typedef struct script script;

typedef struct {
    script *script;
    glim_request_id id;
    int32_t length;
} stream;

struct script {
    const workload *workload;
    glim_engine *engine;
    const loaded_model *model;
    uint64_t seed;
    measurement *out;

    /* Held by whichever thread is running the script. */
    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    stream *streams;
    int32_t n_submitted, n_unfinished;
    int32_t n_cues; /* steps since every stream began to generate, or prompts read */
    uint64_t cued_step;
    double run_start;
    glim_stats at_first_run;
    int64_t n_routings, n_distinct_experts, n_uses, n_favoured_uses;
    bool is_profiling, is_ending, has_failed;
    error failure;
};

/* Experts in host memory need time to find their places. */
static int32_t warm_up_steps(const workload *w)
{
    return w->model->is_skewed ? ADAPTING_STEPS : WARM_UP_STEPS;
}

static int32_t context_limit(const workload *w)
{
    if (w->kind == WORKLOAD_PREFILL)
        return w->n_tokens + 1;
    int32_t n_spare = SPARE_TOKENS * (1 + w->model->n_drafts);
    return MAX(w->n_tokens + n_spare, w->kind == WORKLOAD_HTTP ? 2 * served_tokens(w) : 0);
}

void workload_reserve(const workload *w, glim_options *options)
{
    options->max_model_len = MAX(options->max_model_len, context_limit(w));
    options->max_num_seqs = MAX(options->max_num_seqs, w->n_streams);
    options->num_pages = MAX(options->num_pages, w->n_streams * pages_for(context_limit(w)));
    options->num_pages = MAX(options->num_pages, pages_for(options->max_model_len));
}

/* ---- Observing, which graphs would hide ---- */

static bool is_of_the_mtp_layer(const loaded_model *model, const route_args *route)
{
    return model->config.max_drafts > 0 &&
           route->bias == model->weights->layers[model->config.n_layers].moe.router_bias;
}

static void count_experts(void *user, op_id op, const void *args)
{
    script *s = user;
    const route_args *route = op == OP_MOE ? &((const moe_args *)args)->route : args;
    if ((op != OP_ROUTE && op != OP_MOE) || is_of_the_mtp_layer(s->model, route))
        return;
    device *dev = dispatcher_device(s->model->ops);
    size_t n_ids = (size_t)route->batch.n_rows * (size_t)route->top_k;
    int32_t *ids = xcalloc(n_ids, sizeof *ids);
    bool *is_used = xcalloc((size_t)route->n_experts, sizeof *is_used);
    error reported_by_the_engine;
    device_download(dev, ids, route->ids, n_ids * sizeof *ids);
    if (device_wait(dev, &reported_by_the_engine)) {
        for (size_t i = 0; i < n_ids; i++) {
            s->n_distinct_experts += !is_used[ids[i]];
            is_used[ids[i]] = true;
            s->n_uses++, s->n_favoured_uses += is_favoured(ids[i]);
        }
        s->n_routings++;
    }
    free(ids);
    free(is_used);
}

static void watch_routing(script *s, bool is_on)
{
    runner_pause_graphs(s->model->runner, is_on);
    dispatcher_observe(s->model->ops, is_on ? count_experts : NULL, s);
}

static void begin_profile(script *s)
{
    runner_pause_graphs(s->model->runner, true);
    dispatcher_begin_profiling(s->model->ops);
    s->is_profiling = true;
}

static void end_profile(script *s, int32_t n_repeats)
{
    op_profile profile = {0};
    if (!dispatcher_end_profiling(s->model->ops, &profile, &s->failure))
        s->has_failed = true;
    s->is_profiling = false;
    s->out->n_kernels = MIN(profile.n_times, MAX_PROFILED_KERNELS);
    for (int32_t i = 0; i < s->out->n_kernels; i++) {
        const kernel_time *time = &profile.times[i];
        s->out->kernels[i] =
            (kernel_share){time->kernel, (double)time->n_calls / n_repeats, time->seconds / n_repeats};
    }
}

/* ---- Requests ---- */

static void end_script(script *s)
{
    if (s->is_profiling)
        end_profile(s, 1);
    watch_routing(s, false);
    s->is_ending = true;
    for (int32_t i = 0; i < s->workload->n_streams; i++)
        glim_cancel(s->engine, s->streams[i].id);
}

static void on_event(void *user, const glim_event *event);

static void submit(script *s, stream *which, int32_t n_prompt, int32_t max_tokens)
{
    uint64_t key = random_bits(s->seed, (uint64_t)s->n_submitted++);
    int32_t *prompt = xcalloc((size_t)n_prompt, sizeof *prompt);
    for (int32_t i = 0; i < n_prompt; i++)
        prompt[i] = random_token(key, i, s->model->facts.vocab_size);

    glim_request request = glim_request_defaults(s->engine);
    request.prompt = prompt;
    request.n_prompt = (size_t)n_prompt;
    request.max_tokens = max_tokens;
    request.sampling = BENCH_SAMPLING;
    request.ignore_eos = true;
    glim_error refusal;
    *which = (stream){.script = s, .length = n_prompt}; /* its first event may come at once */
    which->id = glim_submit(s->engine, &request, on_event, which, &refusal);
    if (!which->id)
        die("the benchmark's own request was refused: %s", refusal.message);
    s->n_unfinished++;
    free(prompt);
}

/* Call it as each timed run begins, and after the last. */
static void note_hits(script *s, int32_t run)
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

/* A stream generates while later ones are still being read, so its prompt is shorter by that lead.
 * All then reach the workload's context in the middle of the timed steps. */
static void start_decode(script *s)
{
    const workload *w = s->workload;
    int32_t n_prompt = w->n_tokens - (ROUTING_STEPS + warm_up_steps(w) + timed_steps(w) / 2);
    for (int32_t i = 0; i < w->n_streams; i++) {
        int32_t lead = (int32_t)((int64_t)(w->n_streams - 1 - i) * n_prompt / w->model->step_tokens);
        submit(s, &s->streams[i], n_prompt - lead, context_limit(w) - (n_prompt - lead));
    }
}

static int32_t mean_context(const script *s)
{
    double sum = 0;
    for (int32_t i = 0; i < s->workload->n_streams; i++)
        sum += s->streams[i].length;
    return (int32_t)lround(sum / s->workload->n_streams);
}

/* At the end of each step in which all streams get a token. The next step is already queued, so whatever
 * is changed here first affects the one after it. */
static void cue_decode(script *s, int32_t cue)
{
    const workload *w = s->workload;
    int32_t first_timed = ROUTING_STEPS + warm_up_steps(w), last_timed = first_timed + timed_steps(w);
    if (cue >= first_timed && cue <= last_timed && (cue - first_timed) % w->steps_per_run == 0) {
        double now = monotonic_seconds();
        if (cue > first_timed)
            s->out->seconds[(cue - first_timed) / w->steps_per_run - 1] =
                (now - s->run_start) / w->steps_per_run;
        s->run_start = now;
        note_hits(s, (cue - first_timed) / w->steps_per_run);
    }

    if (cue == 0) {
        watch_routing(s, true);
    } else if (cue == ROUTING_STEPS) {
        watch_routing(s, false);
    } else if (cue == first_timed + timed_steps(w) / 2) {
        s->out->n_tokens = mean_context(s);
    } else if (cue == last_timed) {
        begin_profile(s);
    } else if (cue == last_timed + PROFILED_STEPS) {
        end_profile(s, PROFILED_STEPS);
        watch_routing(s, true);
    } else if (cue == last_timed + PROFILED_STEPS + ROUTING_STEPS) {
        end_script(s);
    }
}

/* ---- Prefill ---- */

static void start_prompt(script *s)
{
    s->run_start = monotonic_seconds();
    submit(s, &s->streams[0], s->workload->n_tokens, 1);
}

/* At each prompt's first token. One prompt warms up, the next ones are timed, and the last is observed. */
static void cue_prefill(script *s, int32_t cue)
{
    if (cue > N_TIMED_RUNS) {
        end_script(s);
        return;
    }
    if (cue > 0)
        s->out->seconds[cue - 1] = monotonic_seconds() - s->run_start;
    note_hits(s, cue);
    if (cue == N_TIMED_RUNS) {
        watch_routing(s, true);
        begin_profile(s);
    }
    start_prompt(s);
}

/* ---- The script ---- */

static void follow_event(script *s, stream *which, const glim_event *event)
{
    const workload *w = s->workload;
    which->length += (int32_t)event->n_tokens;
    if (event->error || (event->finish && w->kind != WORKLOAD_PREFILL)) {
        s->has_failed = true;
        fail(&s->failure, "%s", event->error ? event->error : "a stream ended before the timed steps did");
        end_script(s);
    } else if (event->n_cached_tokens > 0) {
        s->has_failed = true;
        fail(&s->failure, "a prompt was found in the prefix cache, so its time would mean nothing");
        end_script(s);
    } else if (w->kind == WORKLOAD_PREFILL) {
        cue_prefill(s, s->n_cues++);
    } else if (which == &s->streams[w->n_streams - 1]) { /* the last to start, and the last in each step */
        /* A round has an event for each token that it accepts. */
        uint64_t this_step = glim_read_stats(s->engine).n_steps;
        if (this_step != s->cued_step)
            cue_decode(s, s->n_cues++);
        s->cued_step = this_step;
    }
}

static void on_event(void *user, const glim_event *event)
{
    stream *which = user;
    script *s = which->script;
    pthread_mutex_lock(&s->lock);
    if (!s->is_ending)
        follow_event(s, which, event);
    if (event->finish && --s->n_unfinished == 0)
        pthread_cond_signal(&s->has_ended);
    pthread_mutex_unlock(&s->lock);
}

static void run_script(script *s)
{
    s->streams = xcalloc((size_t)s->workload->n_streams, sizeof *s->streams);
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->has_ended, NULL);
    pthread_mutex_lock(&s->lock);
    if (s->workload->kind == WORKLOAD_PREFILL)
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
static floor_work floor_of_wave(const loaded_model *model, const workload *w, double n_distinct_experts)
{
    int32_t n_prompt = served_tokens(w);
    floor_work work = floor_of_prefill(&model->config, model->weights, n_prompt);
    work.bf16_flops *= w->n_streams;
    work.fp8_flops *= w->n_streams;
    for (int32_t length = n_prompt + 1; length < 2 * n_prompt; length++)
        work.bytes += floor_of_decode(&model->config, model->weights, dispatcher_activations(model->ops),
                                      w->n_streams, length, n_distinct_experts)
                          .bytes;
    return work;
}

/* As if routing were uniform, and experts filled all of the device that the rest leaves. */
static void move_misses(floor_work *work, const loaded_model *model, double n_distinct_experts)
{
    const memory_needs *needs = &model->needs;
    double others = (double)(needs->weight_bytes + needs->working_bytes + needs->slot_bytes +
                             model->plan.n_pages * needs->page_bytes -
                             (needs->n_experts - needs->n_absent) * needs->expert_bytes -
                             needs->n_absent * needs->staged_bytes);
    double held = ((double)model->supply.device.total_bytes - others) /
                  (double)(needs->n_experts * needs->expert_bytes);
    work->missed_bytes =
        fmax(1 - held, 0) * floor_of_routed(&model->config, model->weights, n_distinct_experts);
    work->bytes -= work->missed_bytes;
}

/* The engine is idle. */
static void skew_routing(const loaded_model *model)
{
    int32_t n_experts = model->config.moe.n_experts;
    float *biases = xcalloc((size_t)n_experts, sizeof *biases);
    for (int32_t i = 0; i < n_experts; i++)
        biases[i] = is_favoured(i) ? FAVOUR : 0;
    for (int32_t layer = 0; layer < model->config.n_layers; layer++)
        if (model->config.layers[layer].feed_forward == FEED_FORWARD_EXPERTS)
            device_upload(dispatcher_device(model->ops),
                          (void *)model->weights->layers[layer].moe.router_bias, biases,
                          (size_t)n_experts * sizeof *biases);
    free(biases);
}

bool workload_measure(const workload *w, glim_engine *engine, uint64_t seed, measurement *out, error *err)
{
    const loaded_model *model = engine_model(engine);
    if (model->facts.max_num_seqs < w->n_streams)
        return fail(err, "the device has room for %d of its %d streams", model->facts.max_num_seqs,
                    w->n_streams);
    *out = (measurement){
        .workload = w,
        .n_tokens = w->n_tokens,
        .n_experts = model->config.moe.n_experts,
        .n_absent = model->weights->n_absent,
        .max_model_len = model->facts.max_model_len,
    };
    if (w->model->is_skewed)
        skew_routing(model);
    script s = {.workload = w, .engine = engine, .model = model, .seed = seed, .out = out};
    run_script(&s);
    if (s.has_failed)
        return fail(err, "%s", s.failure.message);

    out->n_distinct_experts = (double)s.n_distinct_experts / (double)s.n_routings;
    out->favoured_share = (double)s.n_favoured_uses / (double)s.n_uses;
    /* Decoding at the mean context has given the routing and the breakdown, which a wave would hide. */
    if (w->kind == WORKLOAD_HTTP) {
        out->n_tokens = served_tokens(w);
        out->work = floor_of_wave(model, w, out->n_distinct_experts);
        return time_http_waves(w, engine, ~seed, out->seconds, N_TIMED_RUNS, err);
    }
    out->work = w->kind == WORKLOAD_PREFILL
                    ? floor_of_prefill(&model->config, model->weights, w->n_tokens)
                    : floor_of_decode(&model->config, model->weights, dispatcher_activations(model->ops),
                                      w->n_streams, out->n_tokens, out->n_distinct_experts);
    if (w->kind == WORKLOAD_DECODE && out->n_absent > 0)
        move_misses(&out->work, model, out->n_distinct_experts);
    return true;
}
