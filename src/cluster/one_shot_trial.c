#include "cluster/one_shot_trial.h"

#include "base/threads.h"
#include "ops/bump_allocator.h"
#include "ops/dispatch.h"
#include "ops/random.h"

#include <stdlib.h>

enum { RUNS_IN_A_TIMING = 8, N_TIMINGS = 3 };

typedef struct {
    const one_shot_setup *setup;
    dispatcher *ops;
    sum_mix_args args; /* for the largest batch, with the model's own residual */
    size_t n_bytes;    /* of the one allocation, which starts with the streams */
} trial;

static size_t row_bytes_of(const trial *t)
{
    return (size_t)t->setup->width * (size_t)dtype_bytes(t->setup->activations);
}

/* All weights are zeros. mHC's logits are then zeros too, and add the output once to every stream. */
static void lay_out(trial *t, void *block)
{
    bump_allocator memory = {.base = block};
    mix_args *mix = &t->args.mix;
    int64_t n_streams = t->setup->n_streams, width = t->setup->width, n_logits = n_streams * (2 + n_streams);
    mix->residual.streams = bump_alloc(&memory, MAX_ONE_SHOT_TOKENS * n_streams, row_bytes_of(t));
    mix->residual.mix = bump_alloc(&memory, MAX_ONE_SHOT_TOKENS * n_logits, sizeof(float));
    mix->residual.output = bump_alloc(&memory, MAX_ONE_SHOT_TOKENS, row_bytes_of(t));
    mix->x = bump_alloc(&memory, MAX_ONE_SHOT_TOKENS, row_bytes_of(t));
    mix->norm = bump_alloc(&memory, width, sizeof(float));
    mix->scale = bump_alloc(&memory, 3, sizeof(float));
    mix->base = bump_alloc(&memory, n_logits, sizeof(float));
    mix->projection = (matrix){.format = FORMAT_BF16,
                               .n_out = (int32_t)n_logits,
                               .n_in = (int32_t)(n_streams * width),
                               .data = bump_alloc(&memory, n_logits * n_streams * width, sizeof(bf16))};
    t->n_bytes = memory.n_bytes;
}

/* A model with several streams also has a plain residual, in its MTP layer. */
static sum_mix_args args_for(const trial *t, int32_t n_tokens, bool is_plain)
{
    sum_mix_args args = t->args;
    args.mix.n_tokens = n_tokens;
    if (is_plain || t->setup->n_streams == 1) {
        args.mix.residual.n_streams = 1;
        args.mix.residual.mix = NULL;
        args.mix.projection = (matrix){0};
        args.mix.scale = args.mix.base = NULL;
    }
    return args;
}

static void queue_with_nccl(const trial *t, const sum_mix_args *args)
{
    op_sum(t->ops, &(sum_args){.n_tokens = args->mix.n_tokens,
                               .width = t->setup->width,
                               .ranks = {t->setup->tp, args->ranks.rank, args->ranks.n_ranks},
                               .x = (void *)args->mix.residual.output});
    op_mix(t->ops, &args->mix);
}

static bool plan_kernels(const trial *t, error *err)
{
    dispatcher_begin_planning(t->ops);
    for (int32_t i = 0; i < 2 * N_ONE_SHOT_SIZES; i++) {
        sum_mix_args args = args_for(t, 1 << (i / 2), i % 2);
        if (dispatcher_try(t->ops, OP_SUM_MIX, &args))
            queue_with_nccl(t, &args);
    }
    return dispatcher_end_planning(t->ops, err) && dispatcher_allocate(t->ops, err);
}

/* ---- Checking ---- */

/* Small integers have exact sums in any order, even in BF16. */
static float term_of(int32_t rank, int32_t round, int64_t index)
{
    return (float)(random_bits((uint64_t)round * MAX_LAMPORT_RANKS + (uint64_t)rank, (uint64_t)index) % 31) -
           15;
}

static void store_value(void *values, int64_t index, dtype type, float value)
{
    if (type == DTYPE_F32)
        ((float *)values)[index] = value;
    else
        ((bf16 *)values)[index] = bf16_from_float(value);
}

/* Adds the ranks' outputs to a residual of zeros, and clears *is_right unless every stream has their sum. */
static bool check_sums(const trial *t, const sum_mix_args *args, int32_t round, bool *is_right, error *err)
{
    device *dev = t->setup->dev;
    const residual_view *residual = &args->mix.residual;
    size_t row_bytes = row_bytes_of(t), output_bytes = (size_t)args->mix.n_tokens * row_bytes;
    size_t n_streams = (size_t)residual->n_streams;
    uint8_t *own = xcalloc(2 + n_streams, output_bytes), *sums = own + output_bytes,
            *streams = sums + output_bytes;
    for (int64_t i = 0; i < (int64_t)args->mix.n_tokens * residual->width; i++) {
        float sum = 0;
        for (int32_t rank = 0; rank < args->ranks.n_ranks; rank++)
            sum += term_of(rank, round, i);
        store_value(own, i, t->setup->activations, term_of(args->ranks.rank, round, i));
        store_value(sums, i, t->setup->activations, sum);
    }
    device_set_bytes(dev, residual->streams, 0, n_streams * output_bytes);
    device_upload(dev, (void *)residual->output, own, output_bytes);
    op_sum_mix(t->ops, args);
    device_download(dev, streams, residual->streams, n_streams * output_bytes);
    bool ok = device_wait(dev, err);
    for (size_t row = 0; row < (size_t)args->mix.n_tokens * n_streams; row++)
        *is_right &= memcmp(streams + row * row_bytes, sums + row / n_streams * row_bytes, row_bytes) == 0;
    free(own);
    return ok;
}

/* A kernel whose peers' writes never arrive spins until it is told to give up. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_ended;
    bool is_over;
    double seconds;
    int32_t *gives_up; /* in pinned memory */
} trial_timer;

static void *run_timer(void *argument)
{
    trial_timer *timer = argument;
    pthread_mutex_lock(&timer->lock);
    while (!timer->is_over && cond_wait_seconds(&timer->has_ended, &timer->lock, timer->seconds))
        ;
    __atomic_store_n(timer->gives_up, !timer->is_over, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&timer->lock);
    return NULL;
}

/* A rank goes on after a wrong sum, since the others are waiting for its terms. */
static bool check_all_sizes(const trial *t, const int32_t *gives_up, trial_verdict *verdict, error *err)
{
    bool is_right = true, has_kernel = false;
    for (int32_t round = 0; round < 2 * N_ONE_SHOT_SIZES; round++) {
        sum_mix_args args = args_for(t, 1 << (round / 2), round % 2);
        args.ranks.is_abandoned = gives_up;
        if (!dispatcher_fits(t->ops, OP_SUM_MIX, &args))
            continue;
        has_kernel = true;
        if (!check_sums(t, &args, round, &is_right, err))
            return false;
    }
    *verdict = !has_kernel ? TRIAL_HAS_NO_KERNEL : is_right ? TRIAL_PASSED : TRIAL_GAVE_WRONG_SUMS;
    return true;
}

static bool check_in_time(const trial *t, trial_verdict *verdict, error *err)
{
    trial_timer timer = {.lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_ended = PTHREAD_COND_INITIALIZER,
                         .seconds = t->setup->timeout_seconds,
                         .gives_up = device_alloc_host(t->setup->dev, sizeof(int32_t), err)};
    if (!timer.gives_up)
        return false;
    *timer.gives_up = 0;
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_timer, &timer) != 0)
        die("cannot start a timer's thread");
    bool ok = check_all_sizes(t, timer.gives_up, verdict, err);
    pthread_mutex_lock(&timer.lock);
    timer.is_over = true;
    pthread_cond_signal(&timer.has_ended);
    pthread_mutex_unlock(&timer.lock);
    pthread_join(thread, NULL);
    if (*timer.gives_up && *verdict == TRIAL_GAVE_WRONG_SUMS)
        *verdict = TRIAL_TIMED_OUT;
    device_free_host(t->setup->dev, timer.gives_up);
    return ok;
}

/* ---- Timing ---- */

/* The fused kernels read their state while the kernel before them still runs, which in a model is never
 * another of them. Clearing the output keeps them apart here. */
static void queue_runs(const trial *t, const sum_mix_args *args, bool uses_nccl)
{
    for (int32_t i = 0; i < RUNS_IN_A_TIMING; i++) {
        device_set_bytes(t->setup->dev, (void *)args->mix.residual.output, 0,
                         (size_t)args->mix.n_tokens * row_bytes_of(t));
        if (uses_nccl)
            queue_with_nccl(t, args);
        else
            op_sum_mix(t->ops, args);
    }
}

/* A GPU replays the runs from a graph, as it does in decode, so that the host's launches do not count. */
static bool time_runs(const trial *t, const sum_mix_args *args, bool uses_nccl, double *seconds, error *err)
{
    device *dev = t->setup->dev;
    device_graph *graph = NULL;
    queue_runs(t, args, uses_nccl);
    bool ok = device_wait(dev, err);
    if (ok && device_describe(dev)->kind != DEVICE_CPU) {
        device_graph_begin(dev);
        queue_runs(t, args, uses_nccl);
        graph = device_graph_end(dev, err);
        ok = graph != NULL;
    }
    for (int32_t i = 0; ok && i < N_TIMINGS; i++) {
        double start = monotonic_seconds();
        if (graph)
            device_graph_launch(dev, graph);
        else
            queue_runs(t, args, uses_nccl);
        ok = device_wait(dev, err);
        double taken = (monotonic_seconds() - start) / RUNS_IN_A_TIMING;
        *seconds = i == 0 ? taken : MIN(*seconds, taken);
    }
    device_graph_free(dev, graph);
    return ok && cluster_max(t->setup->context->ranks, seconds, err);
}

static bool time_all_sizes(const trial *t, all_reduce_times *times, error *err)
{
    for (int32_t i = 0; i < N_ONE_SHOT_SIZES; i++) {
        sum_mix_args args = args_for(t, 1 << i, false);
        if (dispatcher_fits(t->ops, OP_SUM_MIX, &args) &&
            !(time_runs(t, &args, false, &times[i].one_shot_seconds, err) &&
              time_runs(t, &args, true, &times[i].nccl_seconds, err)))
            return false;
    }
    return true;
}

static bool check_and_time(const trial *t, trial_result *result, bool is_timed, error *err)
{
    cluster *ranks = t->setup->context->ranks;
    double worst = 0; /* the first exchange of it only starts all ranks' timers together */
    if (!plan_kernels(t, err) || !cluster_max(ranks, &worst, err) || !check_in_time(t, &result->verdict, err))
        return false;
    worst = result->verdict;
    if (!cluster_max(ranks, &worst, err))
        return false;
    result->verdict = (trial_verdict)worst;
    return result->verdict != TRIAL_PASSED || !is_timed || time_all_sizes(t, result->times, err);
}

bool one_shot_trial_run(trial_result *result, const one_shot_setup *setup, lamport_view view, bool is_timed,
                        error *err)
{
    trial t = {.setup = setup,
               .args = {.mix = {.residual = {.n_streams = setup->n_streams,
                                             .width = setup->width,
                                             .sinkhorn_iters = 20,
                                             .mix_eps = 1e-6F},
                                .norm_eps = 1},
                        .ranks = view}};
    *result = (trial_result){0};
    lay_out(&t, NULL);
    void *memory = device_alloc(setup->dev, t.n_bytes, err);
    if (!memory)
        return false;
    lay_out(&t, memory);
    device_set_bytes(setup->dev, memory, 0, t.n_bytes);
    t.ops = dispatcher_create(setup->dev, setup->activations);
    bool ok = check_and_time(&t, result, is_timed, err);
    dispatcher_free(t.ops);
    device_free(setup->dev, memory);
    return ok;
}
