/* The engine's thread only records tokens and their times. The calling thread builds and submits the turns,
 * as a server's threads would, so that copying long prompts does not delay the steps. */
#include "cli/bench/agents.h"

#include "base/common.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct {
    int32_t min, max;
} length_range;

/* In tokens. */
typedef struct {
    int32_t n_system;
    length_range own_prompt, output, tool_result;
} session_shape;

static const session_shape FULL_SHAPE = {12000, {2000, 100000}, {50, 600}, {30, 4000}};
/* For the toy model, and for warming up any model. */
static const session_shape TOY_SHAPE = {192, {16, 200}, {3, 16}, {2, 40}};

enum { WARM_UP_TURNS = 1 };

typedef struct agents_run agents_run;

typedef struct {
    agents_run *run;
    uint64_t key;      /* of its lengths, its input tokens and its sampling */
    agent_turn *turns; /* [AGENT_TURNS] */
    int32_t *history;
    int32_t n_history, n_started_turns;
    bool is_running;
    double last_event_at; /* when the turn was submitted, or its latest token came */
} session;

struct agents_run {
    glim_engine *engine;
    const session_shape *shape;
    int32_t n_turns;
    agents_result *result;

    /* The lock guards the fields below it, and each running session. */
    pthread_mutex_t lock;
    pthread_cond_t has_idle_session;
    session *sessions;
    double *gaps; /* between the tokens of a turn, in seconds */
    size_t n_gaps;
    bool has_failed;
    error failure;
};

static const session_shape *shape_of(const workload *w)
{
    return w->model->runs_on_cpu ? &TOY_SHAPE : &FULL_SHAPE;
}

static int32_t longest_history(const session_shape *shape)
{
    return shape->n_system + shape->own_prompt.max +
           AGENT_TURNS * (shape->output.max + shape->tool_result.max);
}

void agents_reserve(const workload *w, glim_options *options)
{
    options->max_model_len = MAX(options->max_model_len, longest_history(shape_of(w)));
    options->max_num_seqs = MAX(options->max_num_seqs, w->n_streams);
}

/* ---- The sessions' inputs ---- */

/* Each use of a session's key draws from a stream of its own. */
enum { STREAM_ADDED_LENGTHS, STREAM_OUTPUT_LENGTHS, STREAM_TOKENS, STREAM_SAMPLING };

static uint64_t session_key(uint64_t seed, int32_t index)
{
    return random_bits(seed, 1 + (uint64_t)index);
}

static uint64_t session_bits(uint64_t key, int stream, int32_t index)
{
    return random_bits(random_bits(key, (uint64_t)stream), (uint64_t)index);
}

static int32_t log_uniform(uint64_t bits, length_range range)
{
    double unit = (double)(bits >> 11) * 0x1p-53;
    return (int32_t)lround(range.min * pow((double)range.max / range.min, unit));
}

static void draw_lengths(agents_result *result, const session_shape *shape, uint64_t seed)
{
    result->n_system_tokens = shape->n_system;
    result->turns = xcalloc((size_t)result->n_sessions * AGENT_TURNS, sizeof *result->turns);
    agent_turn *turn = result->turns;
    for (int32_t i = 0; i < result->n_sessions; i++) {
        uint64_t key = session_key(seed, i);
        for (int32_t t = 0; t < AGENT_TURNS; t++, turn++) {
            turn->n_added = log_uniform(session_bits(key, STREAM_ADDED_LENGTHS, t),
                                        t == 0 ? shape->own_prompt : shape->tool_result);
            turn->n_output = log_uniform(session_bits(key, STREAM_OUTPUT_LENGTHS, t), shape->output);
        }
    }
}

agents_result agents_plan(const workload *w, uint64_t seed)
{
    agents_result plan = {.n_sessions = w->n_streams};
    draw_lengths(&plan, shape_of(w), seed);
    return plan;
}

static void append_random_tokens(session *s, uint64_t key, int32_t count)
{
    int32_t vocab_size = glim_describe(s->run->engine)->vocab_size;
    for (int32_t end = s->n_history + count; s->n_history < end; s->n_history++)
        s->history[s->n_history] = random_token(key, s->n_history, vocab_size);
}

static void create_sessions(agents_run *run, uint64_t seed)
{
    const session_shape *shape = run->shape;
    agents_result *result = run->result;
    draw_lengths(result, shape, seed);
    run->sessions = xcalloc((size_t)result->n_sessions, sizeof *run->sessions);
    size_t n_output = 0;
    for (int32_t i = 0; i < result->n_sessions; i++) {
        session *s = &run->sessions[i];
        *s = (session){
            .run = run, .key = session_key(seed, i), .turns = result->turns + (size_t)i * AGENT_TURNS};
        size_t n_tokens = (size_t)shape->n_system;
        for (const agent_turn *turn = s->turns; turn < s->turns + run->n_turns; turn++) {
            n_tokens += (size_t)(turn->n_added + turn->n_output);
            n_output += (size_t)turn->n_output;
        }
        s->history = xcalloc(n_tokens, sizeof *s->history);
        append_random_tokens(s, random_bits(seed, 0), shape->n_system);
    }
    run->gaps = xcalloc(n_output, sizeof *run->gaps);
}

/* ---- The engine's thread ---- */

static void fail_run(agents_run *run, const char *cause)
{
    if (!run->has_failed)
        fail(&run->failure, "%s", cause);
    run->has_failed = true;
}

static void on_event(void *user, const glim_event *event)
{
    double now = monotonic_seconds();
    session *s = user;
    agents_run *run = s->run;
    pthread_mutex_lock(&run->lock);
    agent_turn *turn = &s->turns[s->n_started_turns - 1];
    turn->n_cached = event->n_cached_tokens;
    for (size_t i = 0; i < event->n_tokens; i++) {
        if (s->n_history == turn->n_prompt)
            turn->first_token_seconds = now - s->last_event_at;
        else
            run->gaps[run->n_gaps++] = now - s->last_event_at;
        s->last_event_at = now;
        s->history[s->n_history++] = event->tokens[i].id;
    }
    if (event->finish != GLIM_UNFINISHED) {
        if (event->error || s->n_history != turn->n_prompt + turn->n_output)
            fail_run(run, event->error ? event->error : "a turn ended before it had generated its tokens");
        s->is_running = false;
        pthread_cond_signal(&run->has_idle_session);
    }
    pthread_mutex_unlock(&run->lock);
}

/* ---- The calling thread ---- */

/* The session is idle, and the lock is not held. */
static void submit_turn(session *s)
{
    agents_run *run = s->run;
    agent_turn *turn = &s->turns[s->n_started_turns];
    append_random_tokens(s, session_bits(s->key, STREAM_TOKENS, 0), turn->n_added);
    turn->n_prompt = s->n_history;

    glim_request request = glim_request_defaults(run->engine);
    request.prompt = s->history;
    request.n_prompt = (size_t)turn->n_prompt;
    request.max_tokens = turn->n_output;
    request.sampling = BENCH_SAMPLING;
    request.ignore_eos = true;
    request.has_seed = true;
    request.seed = session_bits(s->key, STREAM_SAMPLING, s->n_started_turns++);
    s->is_running = true;
    s->last_event_at = monotonic_seconds();
    glim_error refusal;
    if (!glim_submit(run->engine, &request, on_event, s, &refusal))
        die("the benchmark's own request was refused: %s", refusal.message);
}

/* Starts each session's next turn as soon as its last one ends. After a failure it starts no more. */
static void run_sessions(agents_run *run)
{
    pthread_mutex_lock(&run->lock);
    for (;;) {
        session *next = NULL;
        bool is_any_running = false;
        for (session *s = run->sessions; s < run->sessions + run->result->n_sessions; s++) {
            is_any_running |= s->is_running;
            if (!next && !s->is_running && s->n_started_turns < run->n_turns && !run->has_failed)
                next = s;
        }
        if (next) {
            pthread_mutex_unlock(&run->lock);
            submit_turn(next);
            pthread_mutex_lock(&run->lock);
        } else if (is_any_running) {
            pthread_cond_wait(&run->has_idle_session, &run->lock);
        } else {
            break;
        }
    }
    pthread_mutex_unlock(&run->lock);
}

/* ---- Results ---- */

static int compare_seconds(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts the samples, of which there must be at least one. */
static latency_summary summarise_latencies(double *seconds, size_t count)
{
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    return (latency_summary){.median = seconds[(count - 1) / 2], .p99 = seconds[(99 * count - 1) / 100]};
}

static void summarise_turns(agents_run *run)
{
    agents_result *result = run->result;
    size_t n_turns = 0;
    double *first_tokens = xcalloc((size_t)result->n_sessions * AGENT_TURNS, sizeof *first_tokens);
    /* A perfect cache would prefill the system prompt once, and whatever each turn adds. A turn's last output
     * token is new too, because no step has read it. */
    int64_t n_new = result->n_system_tokens;
    for (const session *s = run->sessions; s < run->sessions + result->n_sessions; s++) {
        for (const agent_turn *turn = s->turns; turn < s->turns + run->n_turns; turn++) {
            first_tokens[n_turns++] = turn->first_token_seconds;
            n_new += turn->n_added + (turn > s->turns);
            result->n_prompt_tokens += turn->n_prompt;
            result->n_cached_tokens += turn->n_cached;
            result->n_output_tokens += turn->n_output;
        }
    }
    result->n_recomputed_tokens = result->n_prefilled_tokens - n_new;
    result->first_token = summarise_latencies(first_tokens, n_turns);
    result->token_gap = summarise_latencies(run->gaps, run->n_gaps);
    free(first_tokens);
}

static void record_counters(agents_result *result, const glim_stats *before, const glim_stats *after)
{
    result->n_prefilled_tokens = (int64_t)(after->n_prefill_tokens - before->n_prefill_tokens);
    result->n_host_hits = (int64_t)(after->n_host_hits - before->n_host_hits);
    result->n_preemptions = (int64_t)(after->n_preemptions - before->n_preemptions);
    result->n_drafts = (int64_t)(after->n_drafts - before->n_drafts);
    for (int i = 0; i < GLIM_MAX_DRAFTS; i++)
        result->n_accepted_drafts += (int64_t)(after->n_accepted_drafts[i] - before->n_accepted_drafts[i]);
}

static bool run_once(agents_run run, uint64_t seed, error *err)
{
    pthread_mutex_init(&run.lock, NULL);
    pthread_cond_init(&run.has_idle_session, NULL);
    create_sessions(&run, seed);

    glim_stats before = glim_read_stats(run.engine);
    double start = monotonic_seconds();
    run_sessions(&run);
    run.result->seconds = monotonic_seconds() - start;
    glim_stats after = glim_read_stats(run.engine);
    if (run.has_failed) {
        fail(err, "%s", run.failure.message);
    } else {
        record_counters(run.result, &before, &after);
        summarise_turns(&run);
    }

    for (int32_t i = 0; i < run.result->n_sessions; i++)
        free(run.sessions[i].history);
    free(run.sessions);
    free(run.gaps);
    pthread_cond_destroy(&run.has_idle_session);
    pthread_mutex_destroy(&run.lock);
    return !run.has_failed;
}

bool agents_measure(const workload *w, glim_engine *engine, uint64_t seed, agents_result *out, error *err)
{
    agents_result warm_up = {.n_sessions = w->n_streams};
    *out = warm_up;
    bool ok =
        run_once(
            (agents_run){.engine = engine, .shape = &TOY_SHAPE, .n_turns = WARM_UP_TURNS, .result = &warm_up},
            ~seed, err) &&
        run_once((agents_run){.engine = engine, .shape = shape_of(w), .n_turns = AGENT_TURNS, .result = out},
                 seed, err);
    agents_result_free(&warm_up);
    if (!ok)
        agents_result_free(out);
    return ok;
}

void agents_result_free(agents_result *result)
{
    free(result->turns);
    result->turns = NULL;
}
