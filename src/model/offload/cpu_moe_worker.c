#include "model/offload/cpu_moe_worker.h"

#include "base/backoff.h"
#include "base/log.h"
#include "model/layers/routed_experts.h"
#include "ops/bump_allocator.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct cpu_moe_worker {
    const model_config *config;
    const model_weights *weights;
    device *gpu, *cpu;
    dispatcher *ops;      /* of the CPU */
    cpu_moe_view request; /* one allocation, which starts with the mailbox */
    pthread_t thread;
    bool has_thread;
    atomic_bool is_stopping;
};

static size_t token_bytes(const cpu_moe_worker *w)
{
    return (size_t)hidden_state_bytes(w->config, w->ops);
}

static experts_args requested_experts(const cpu_moe_worker *w, int32_t layer, int32_t n_tokens)
{
    experts_args args = routed_experts_args(w->config, &w->weights->layers[layer].moe.offloaded,
                                            w->weights->n_offloaded, n_tokens);
    args.x = w->request.x;
    args.out = w->request.out;
    args.ids = w->request.ids;
    args.topk_weights = w->request.topk_weights;
    args.is_in_host_memory = true;
    return args;
}

static bool is_requested(const cpu_moe_worker *w)
{
    return __atomic_load_n(&w->request.mailbox->state, __ATOMIC_ACQUIRE) == CPU_MOE_REQUESTED;
}

/* Waking the compute threads would take a good part of a request's time, so for a while they all poll. */
static void wait_for_request(cpu_moe_worker *w)
{
    double start = monotonic_seconds();
#pragma omp parallel num_threads(device_describe(w->cpu)->n_threads)
    while (!is_requested(w) && monotonic_seconds() - start < BACKOFF_SPIN_SECONDS)
        backoff_pause(0);
    while (!is_requested(w) && !w->is_stopping)
        backoff_pause(monotonic_seconds() - start);
}

static void clear_output(const cpu_moe_worker *w, int32_t n_tokens)
{
    const int32_t MIN_SHARED_TOKENS = 16;
#pragma omp parallel for num_threads(device_describe(w->cpu)->n_threads) if (n_tokens >= MIN_SHARED_TOKENS)
    for (int32_t i = 0; i < n_tokens; i++)
        memset((uint8_t *)w->request.out + (size_t)i * token_bytes(w), 0, token_bytes(w));
}

static void *serve_requests(void *worker)
{
    cpu_moe_worker *w = worker;
    cpu_moe_mailbox *mailbox = w->request.mailbox;
    for (wait_for_request(w); !w->is_stopping; wait_for_request(w)) {
        experts_args args = requested_experts(w, mailbox->layer, mailbox->n_tokens);
        clear_output(w, args.n_tokens);
        op_experts(w->ops, &args);
        __atomic_store_n(&mailbox->state, CPU_MOE_DONE, __ATOMIC_RELEASE);
    }
    return NULL;
}

static size_t lay_out_request(cpu_moe_worker *w, void *base, int64_t n_tokens)
{
    int64_t n_pairs = n_tokens * w->config->checkpoint.moe.top_k;
    bump_allocator memory = {.base = base};
    w->request.mailbox = bump_alloc(&memory, 1, sizeof *w->request.mailbox);
    w->request.ids = bump_alloc(&memory, n_pairs, sizeof *w->request.ids);
    w->request.topk_weights = bump_alloc(&memory, n_pairs, sizeof *w->request.topk_weights);
    w->request.x = bump_alloc(&memory, n_tokens, token_bytes(w));
    w->request.out = bump_alloc(&memory, n_tokens, token_bytes(w));
    w->request.width = w->config->checkpoint.hidden_size;
    return memory.n_bytes;
}

static bool plan_kernels(cpu_moe_worker *w, int32_t max_tokens, error *err)
{
    dispatcher_begin_planning(w->ops);
    for (int32_t layer = 0; layer < config_count_layers(w->config); layer++) {
        experts_args args = requested_experts(w, layer, max_tokens);
        if (w->weights->layers[layer].moe.offloaded_bytes > 0)
            op_experts(w->ops, &args);
    }
    if (!dispatcher_end_planning(w->ops, err))
        return false;
    int32_t n_candidates = 0;
    const kernel_candidate *fastest = dispatcher_candidates(w->ops, OP_EXPERTS, &n_candidates);
    log_info("offloaded experts can run on %d threads of the %s", device_describe(w->cpu)->n_threads,
             device_describe(w->cpu)->name);
    if (fastest->rejection_reason)
        log_info("the CPU runs offloaded experts with its slower reference kernel, and not with %s: %s",
                 fastest->kernel->name, fastest->rejection_reason);
    return dispatcher_allocate(w->ops, err);
}

static bool start(cpu_moe_worker *w, int32_t max_tokens, error *err)
{
    size_t n_bytes = lay_out_request(w, NULL, max_tokens);
    void *memory = device_alloc_host(w->gpu, n_bytes, err);
    if (!memory)
        return false;
    lay_out_request(w, memset(memory, 0, n_bytes), max_tokens);
    if (!plan_kernels(w, max_tokens, err))
        return false;
    int code = pthread_create(&w->thread, NULL, serve_requests, w);
    w->has_thread = code == 0;
    return w->has_thread || fail(err, "cannot start the thread for offloaded experts: %s", strerror(code));
}

cpu_moe_worker *cpu_moe_worker_start(const model_config *config, const model_weights *weights,
                                     dispatcher *ops, int32_t max_tokens, error *err)
{
    cpu_moe_worker *w = xmalloc(sizeof *w);
    *w = (cpu_moe_worker){
        .config = config, .weights = weights, .gpu = dispatcher_device(ops), .cpu = device_open_spare_cpu()};
    w->ops = dispatcher_create(w->cpu, dispatcher_activations(ops));
    if (start(w, max_tokens, err))
        return w;
    cpu_moe_worker_stop(w);
    return NULL;
}

void cpu_moe_worker_stop(cpu_moe_worker *worker)
{
    if (!worker)
        return;
    worker->is_stopping = true;
    if (worker->has_thread)
        pthread_join(worker->thread, NULL);
    device_free_host(worker->gpu, worker->request.mailbox);
    dispatcher_free(worker->ops);
    device_close(worker->cpu);
    free(worker);
}

cpu_moe_view cpu_moe_worker_view(const cpu_moe_worker *worker)
{
    return worker->request;
}

double cpu_moe_worker_time(cpu_moe_worker *worker, int32_t layer, int32_t n_tokens, int32_t n_experts)
{
    int32_t top_k = worker->config->checkpoint.moe.top_k;
    for (int32_t i = 0; i < n_tokens * top_k; i++)
        worker->request.ids[i] = i % top_k < n_experts ? i % top_k : NO_EXPERT;
    cpu_moe_mailbox *mailbox = worker->request.mailbox;
    mailbox->layer = layer;
    mailbox->n_tokens = n_tokens;
    double start_time = monotonic_seconds();
    __atomic_store_n(&mailbox->state, CPU_MOE_REQUESTED, __ATOMIC_RELEASE);
    while (is_requested(worker))
        backoff_pause(monotonic_seconds() - start_time);
    return monotonic_seconds() - start_time;
}
