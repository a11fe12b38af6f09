#include "model/errands.h"

#include "base/patience.h"
#include "model/expert_rows.h"
#include "ops/carver.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct errand_runner {
    const model_config *config;
    const model_weights *weights;
    device *asker, *cpu;
    dispatcher *ops;
    errand_view errand; /* one allocation, which starts with the note */
    pthread_t thread;
    bool has_thread;
    atomic_bool is_stopping;
};

static size_t row_bytes(const errand_runner *r)
{
    return (size_t)hidden_row_bytes(r->config, r->ops);
}

static void run_experts(const errand_runner *r, int32_t layer, int32_t n_rows)
{
    experts_args args =
        experts_of(r->config, &r->weights->layers[layer].moe.absent, r->weights->n_absent, n_rows);
    args.x = r->errand.x, args.out = r->errand.out, args.ids = r->errand.ids, args.shares = r->errand.shares;
    op_experts(r->ops, &args);
}

static bool is_asked(const errand_runner *r)
{
    return __atomic_load_n(&r->errand.note->state, __ATOMIC_ACQUIRE) == ERRAND_ASKED;
}

/* Waking the other threads would take a good part of an errand, so for a while they watch too. */
static void await_errand(errand_runner *r)
{
    double start = monotonic_seconds();
#pragma omp parallel num_threads(device_describe(r->cpu)->n_cores)
    while (!is_asked(r) && monotonic_seconds() - start < EAGER_SECONDS)
        pause_after(0);
    while (!is_asked(r) && !r->is_stopping)
        pause_after(monotonic_seconds() - start);
}

static void *serve_errands(void *runner)
{
    errand_runner *r = runner;
    errand_note *note = r->errand.note;
    for (await_errand(r); !r->is_stopping; await_errand(r)) {
        memset(r->errand.out, 0, (size_t)note->n_rows * row_bytes(r));
        run_experts(r, note->layer, note->n_rows);
        __atomic_store_n(&note->state, ERRAND_DONE, __ATOMIC_RELEASE);
    }
    return NULL;
}

static size_t lay_out(errand_runner *r, void *memory, int64_t n_rows)
{
    carver room = {memory, 0};
    r->errand.note = carve(&room, 1, sizeof *r->errand.note);
    r->errand.ids = carve(&room, n_rows * r->config->moe.top_k, sizeof *r->errand.ids);
    r->errand.shares = carve(&room, n_rows * r->config->moe.top_k, sizeof *r->errand.shares);
    r->errand.x = carve(&room, n_rows, row_bytes(r));
    r->errand.out = carve(&room, n_rows, row_bytes(r));
    r->errand.width = r->config->hidden_size;
    return room.n_bytes;
}

static bool prepare(errand_runner *r, int32_t max_rows, error *err)
{
    size_t n_bytes = lay_out(r, NULL, max_rows);
    void *memory = device_alloc_host(r->asker, n_bytes, err);
    if (!memory)
        return false;
    lay_out(r, memset(memory, 0, n_bytes), max_rows);
    dispatcher_begin_planning(r->ops);
    for (int32_t layer = 0; layer < config_count_layers(r->config); layer++)
        if (r->weights->layers[layer].moe.absent_bytes > 0)
            run_experts(r, layer, max_rows);
    if (!dispatcher_end_planning(r->ops, err) || !dispatcher_allocate(r->ops, err))
        return false;
    int code = pthread_create(&r->thread, NULL, serve_errands, r);
    r->has_thread = code == 0;
    return r->has_thread || fail(err, "cannot start the thread for experts: %s", strerror(code));
}

errand_runner *errands_start(const model_config *config, const model_weights *weights, dispatcher *ops,
                             int32_t max_rows, error *err)
{
    errand_runner *r = xmalloc(sizeof *r);
    *r = (errand_runner){config, weights, dispatcher_device(ops), .cpu = device_open_spare_cpu()};
    r->ops = dispatcher_create(r->cpu, dispatcher_activations(ops));
    if (prepare(r, max_rows, err))
        return r;
    errands_stop(r);
    return NULL;
}

void errands_stop(errand_runner *runner)
{
    if (!runner)
        return;
    runner->is_stopping = true;
    if (runner->has_thread)
        pthread_join(runner->thread, NULL);
    device_free_host(runner->asker, runner->errand.note);
    dispatcher_free(runner->ops);
    device_close(runner->cpu);
    free(runner);
}

errand_view errands_view(const errand_runner *runner)
{
    return runner->errand;
}

double errands_time(errand_runner *runner, int32_t layer, int32_t n_rows, int32_t n_experts)
{
    int32_t top_k = runner->config->moe.top_k;
    for (int32_t i = 0; i < n_rows * top_k; i++)
        runner->errand.ids[i] = i % top_k < n_experts ? i % top_k : NO_EXPERT;
    errand_note *note = runner->errand.note;
    note->layer = layer, note->n_rows = n_rows;
    double start = monotonic_seconds();
    __atomic_store_n(&note->state, ERRAND_ASKED, __ATOMIC_RELEASE);
    while (is_asked(runner))
        pause_after(monotonic_seconds() - start);
    return monotonic_seconds() - start;
}
