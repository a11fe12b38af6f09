#include "engine/loop/engine_loop.h"

#include "base/log.h"

#include <stdlib.h>

/* One step of each of the loop's replicas. A replica with nothing to do has an empty one. */
typedef struct {
    scheduler_output *of_replica;
    bool is_scheduled, has_masks, rewinds;
} loop_step;

/* ---- Input from other threads ---- */

static bool has_input(const engine_loop *loop)
{
    for (const replica *rep = loop->replicas; rep < loop->replicas + loop->n_replicas; rep++)
        if (!pending_input_is_empty(&rep->queue.pending))
            return true;
    return false;
}

static bool is_healthy(const engine_loop *loop, error *cause)
{
    if (cluster_is_healthy(loop->replicas->worker->site.ranks, cause))
        return true;
    if (!atomic_exchange(&loop->sync->has_logged_failure, true))
        log_error("%s", cause->message);
    return false;
}

/* A closing engine lets the prefix cache's transfers finish, so that the disk gets what was computed last. */
static bool may_stop(const engine_loop *loop)
{
    error cause;
    for (const replica *rep = loop->replicas; rep < loop->replicas + loop->n_replicas; rep++)
        if (rep->scheduler.cache.transfers)
            return !cluster_is_healthy(rep->worker->site.ranks, &cause);
    return true;
}

/* An idle loop sleeps here until there is input. Returns false once the engine has closed. */
static bool read_input(engine_loop *loop, bool is_idle)
{
    engine_sync *sync = loop->sync;
    bool is_done = is_idle && loop->n_in_pipeline == 0 && may_stop(loop);
    /* To the watchdog, a loop that waits for its pipeline is awake, and only a finished step is progress. */
    uint64_t tick = loop->n_in_pipeline == 0;
    pthread_mutex_lock(&sync->lock);
    loop->n_iterations += tick;
    while (is_idle && !has_input(loop) && !(sync->is_closing && is_done))
        pthread_cond_wait(&sync->has_input, &sync->lock);
    loop->n_iterations += tick;
    bool is_closing = sync->is_closing, goes_on = !is_closing || !is_done || has_input(loop);
    pthread_mutex_unlock(&sync->lock);

    for (replica *rep = loop->replicas; rep < loop->replicas + loop->n_replicas; rep++) {
        pthread_mutex_lock(&sync->lock);
        pending_input input = rep->queue.pending;
        rep->queue.pending = (pending_input){0};
        pthread_mutex_unlock(&sync->lock);
        replica_read_input(rep, &input);
        error cause;
        if (!is_healthy(loop, &cause))
            replica_end_all(rep, GLIM_FINISH_ERROR, cause.message);
        if (is_closing)
            replica_end_all(rep, GLIM_FINISH_CANCELLED, NULL);
    }
    /* The callback of a final event may have submitted another request, which needs a final event too. */
    pthread_mutex_lock(&sync->lock);
    goes_on |= has_input(loop);
    pthread_mutex_unlock(&sync->lock);
    return goes_on;
}

/* ---- Steps ---- */

/* Returns false if scheduling again would be of no use until a step finishes or input comes. */
static bool schedule_step(engine_loop *loop, loop_step *next)
{
    bool has_preempted = false;
    *next = (loop_step){.of_replica = next->of_replica};
    for (int32_t i = 0; i < loop->n_replicas; i++) {
        replica *rep = &loop->replicas[i];
        uint64_t n_preemptions = rep->scheduler.n_preemptions;
        const scheduler_output *step = replica_schedule(rep);
        next->of_replica[i] = step ? *step : (scheduler_output){0};
        next->is_scheduled |= step != NULL;
        next->has_masks |= step && step->n_masks > 0;
        next->rewinds |= step && step->rewinds;
        has_preempted |= rep->scheduler.n_preemptions > n_preemptions;
    }
    return next->is_scheduled || has_preempted;
}

/* Replicas that exchange tokens must all replay graphs of one size, or all run eagerly. `collects` asks for
 * the output of the oldest unfinished step in the same broadcast. */
static void launch_step(engine_loop *loop, loop_step *next, bool collects)
{
    step_launch launch = {.waits_for_masks = next->has_masks, .n_dp_tokens = 1, .n_dp_seqs = 1};
    int32_t verify_width = 0;
    bool has_prefill = false;
    for (const scheduler_output *step = next->of_replica; step < next->of_replica + loop->n_replicas;
         step++) {
        has_prefill |= step->n_prefill_tokens > 0;
        verify_width = MAX(verify_width, step->verify_width);
        launch.n_drafts = MAX(launch.n_drafts, step->n_drafts);
        launch.n_dp_tokens = MAX(launch.n_dp_tokens, step_tokens(step));
        launch.n_dp_seqs = MAX(launch.n_dp_seqs, step->n_items);
    }
    const runner *leader = loop->replicas->worker->runner;
    int32_t n_graph_seqs = has_prefill ? 0 : runner_graph_size(leader, launch.n_dp_seqs, verify_width);
    int32_t n_graph_tokens = has_prefill ? runner_piecewise_size(leader, launch.n_dp_tokens) : 0;
    launch.graphs = n_graph_seqs > 0 ? FULL_GRAPHS : n_graph_tokens > 0 ? PIECEWISE_GRAPHS : NO_GRAPHS;
    launch.is_dp_prefill = has_prefill;
    for (int32_t i = loop->n_replicas - 1; i >= 0; i--) {
        scheduler_output *step = &next->of_replica[i];
        launch.padding = (batch_padding){.n_seqs = step->n_items == 0};
        if (launch.graphs == FULL_GRAPHS) {
            launch.padding.n_seqs = n_graph_seqs - step->n_items;
            step->verify_width = verify_width;
        } else if (launch.graphs == PIECEWISE_GRAPHS) {
            launch.padding.n_tokens = n_graph_tokens - step_tokens(step);
        }
        replica_launch_step(&loop->replicas[i], step, launch, collects);
    }
}

static void launch_sampling(engine_loop *loop, const loop_step *next, bool collects)
{
    for (int32_t i = loop->n_replicas - 1; i >= 0; i--)
        replica_launch_sampling(&loop->replicas[i], &next->of_replica[i], collects);
}

static void finish_step(engine_loop *loop, loop_step *done)
{
    for (int32_t i = 0; done->is_scheduled && i < loop->n_replicas; i++)
        replica_finish_step(&loop->replicas[i], &done->of_replica[i]);
    done->is_scheduled = false;
}

/* ---- Without pipeline stages ---- */

/* Whether a step is finished before the next one is scheduled. A CPU has run the step by the time it is
 * launched, so waiting would only delay its tokens. */
static bool finishes_at_once(const engine_loop *loop, const loop_step *step)
{
    bool at_once = !loop->replicas->worker->model_info.is_on_gpu;
    for (int32_t i = 0; i < loop->n_replicas; i++)
        at_once |= step->of_replica[i].is_part_of_long_prefill || step->of_replica[i].has_lookup_match;
    return at_once;
}

static void take_late_snapshots(engine_loop *loop, const loop_step *next)
{
    for (int32_t i = loop->n_replicas - 1; i >= 0; i--)
        if (next->of_replica[i].rewinds)
            replica_take_late_snapshots(&loop->replicas[i]);
}

/* The next step is usually queued before the current one's tokens are read, so the device never waits for the
 * host. The price is one wasted step for a request that stops before max_tokens. Grammar masks depend on the
 * current step's tokens, so they are computed while the next forward pass runs, and only sampling waits. */
static void run_overlapped(engine_loop *loop)
{
    scheduler_output *steps = xcalloc(2 * (size_t)loop->n_replicas, sizeof *steps);
    loop_step next = {.of_replica = steps}, in_flight = {.of_replica = steps + loop->n_replicas};
    for (bool is_idle = true; read_input(loop, is_idle);) {
        is_idle = !schedule_step(loop, &next) && !in_flight.is_scheduled;
        bool at_once = finishes_at_once(loop, &next);
        if (next.is_scheduled)
            launch_step(loop, &next, in_flight.is_scheduled || (at_once && !next.has_masks));
        finish_step(loop, &in_flight);
        if (next.has_masks)
            launch_sampling(loop, &next, at_once && !next.rewinds);
        take_late_snapshots(loop, &next);
        if (at_once)
            finish_step(loop, &next);
        loop_step finished = in_flight;
        in_flight = next;
        next = finished;
    }
    free(steps);
}

/* ---- With pipeline stages ---- */

static bool has_oldest_step_ended(const engine_loop *loop)
{
    for (const replica *rep = loop->replicas; rep < loop->replicas + loop->n_replicas; rep++)
        if (!executor_has_reply(rep->worker, rep->dp_rank))
            return false;
    return true;
}

/* No sequence samples in two steps that are in flight, so a step's masks never wait for another step. */
static void launch_into_pipeline(engine_loop *loop, loop_step *next)
{
    for (int32_t i = 0; i < loop->n_replicas; i++)
        next->of_replica[i].launched_at = monotonic_seconds();
    launch_step(loop, next, !next->has_masks);
    if (next->has_masks)
        launch_sampling(loop, next, true);
    loop->n_in_pipeline++;
}

/* Keeps up to one step in flight for each stage. The loop never blocks on the last stage, but is woken by its
 * reply, so a new request can enter the first stage while earlier steps are still on their way. */
static void run_pipeline(engine_loop *loop, int32_t n_stages)
{
    scheduler_output *steps = xcalloc((size_t)n_stages * (size_t)loop->n_replicas, sizeof *steps);
    loop_step *ring = xcalloc((size_t)n_stages, sizeof *ring);
    for (int32_t i = 0; i < n_stages; i++)
        ring[i].of_replica = steps + (ptrdiff_t)i * loop->n_replicas;
    int32_t oldest = 0;
    for (bool is_idle = true; read_input(loop, is_idle);) {
        is_idle = true;
        for (; loop->n_in_pipeline > 0 && has_oldest_step_ended(loop); oldest = (oldest + 1) % n_stages) {
            finish_step(loop, &ring[oldest]);
            loop->n_in_pipeline--;
            loop->n_iterations += 2;
            is_idle = false;
        }
        loop_step *next = &ring[(oldest + loop->n_in_pipeline) % n_stages];
        if (loop->n_in_pipeline == n_stages || !schedule_step(loop, next))
            continue;
        is_idle = false;
        if (next->is_scheduled)
            launch_into_pipeline(loop, next);
    }
    free(ring);
    free(steps);
}

void *engine_loop_run(void *argument)
{
    engine_loop *loop = argument;
    loop->n_iterations++;
    if (replica_is_pipelined(loop->replicas))
        run_pipeline(loop, loop->replicas->worker->config.parallel.pp_size);
    else
        run_overlapped(loop);
    return NULL;
}
