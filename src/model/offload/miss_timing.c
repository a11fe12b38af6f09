#include "model/offload/miss_timing.h"

#include "model/layers/routed_experts.h"

#include <math.h>
#include <stdlib.h>

enum { N_REPEATS = 7, MAX_TIMED_EXPERTS = 4 };

/* The CPU's three requests, and the GPU's two kinds of expert. */
typedef enum {
    CPU_ONE_EXPERT,
    CPU_SEVERAL_EXPERTS,
    CPU_SEVERAL_TOKENS,
    GPU_OFFLOADED,
    GPU_RESIDENT,
    N_TIMINGS
} timing;

typedef struct {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    device *dev;
    cpu_moe_worker *worker;
    const workspace *buffers;
    device_event *events[3];
    int32_t n_offloaded, n_resident; /* the experts of each kind that are timed together */
    int32_t layer;
    double seconds[N_TIMINGS][N_REPEATS];
} timer;

/* Each run takes another layer, so that no cache holds its weights. */
static int32_t next_layer(timer *t)
{
    do
        t->layer = (t->layer + 1) % config_count_layers(t->config);
    while (t->weights->layers[t->layer].moe.offloaded_bytes == 0);
    return t->layer;
}

static void upload_first_ids(const timer *t, int32_t *to, int32_t n_experts)
{
    size_t top_k = (size_t)t->config->checkpoint.moe.top_k;
    int32_t *ids = xcalloc(top_k, sizeof *ids);
    for (int32_t i = 0; i < (int32_t)top_k; i++)
        ids[i] = i < n_experts ? i : NO_EXPERT;
    device_upload(t->dev, to, ids, top_k * sizeof *ids);
    free(ids);
}

static void prepare_one_token(const timer *t)
{
    const workspace *b = t->buffers;
    size_t token_bytes = (size_t)hidden_state_bytes(t->config, t->ops);
    upload_first_ids(t, b->router.offloaded_ids, t->n_offloaded);
    upload_first_ids(t, b->router.resident_ids, t->n_resident);
    device_set_bytes(t->dev, b->x, 0, token_bytes);
    device_set_bytes(t->dev, b->output, 0, token_bytes);
    device_set_bytes(t->dev, b->router.topk_weights, 0,
                     (size_t)t->config->checkpoint.moe.top_k * sizeof(float));
}

static void queue_experts(const timer *t, const moe_weights *moe, bool is_offloaded)
{
    const workspace *b = t->buffers;
    experts_args args = is_offloaded
                            ? routed_experts_args(t->config, &moe->offloaded, t->weights->n_offloaded, 1)
                            : routed_experts_args(t->config, &moe->resident, t->weights->n_resident, 1);
    args.x = b->x;
    args.out = b->output;
    args.ids = is_offloaded ? b->router.offloaded_ids : b->router.resident_ids;
    args.topk_weights = b->router.topk_weights;
    args.is_in_host_memory = is_offloaded;
    routed_experts_run(t->ops, t->config, args, 1);
}

/* The CPU and the GPU run at once, as they do in a step, where they compete for the host's memory bandwidth.
 * The resident experts go second, so that the GPU does not wait for their launches. */
static bool time_together(timer *t, timing request, int repeat, error *err)
{
    const moe_weights *moe = &t->weights->layers[next_layer(t)].moe;
    device_event_record(t->dev, t->events[0]);
    queue_experts(t, moe, true);
    device_event_record(t->dev, t->events[1]);
    queue_experts(t, moe, false);
    device_event_record(t->dev, t->events[2]);
    t->seconds[request][repeat] =
        cpu_moe_worker_time(t->worker, next_layer(t), request == CPU_SEVERAL_TOKENS ? MISS_TIMING_TOKENS : 1,
                            request == CPU_ONE_EXPERT ? 1 : t->n_offloaded);
    if (!device_wait(t->dev, err))
        return false;
    if (request == CPU_SEVERAL_EXPERTS) {
        t->seconds[GPU_OFFLOADED][repeat] = device_event_seconds(t->dev, t->events[0], t->events[1]);
        t->seconds[GPU_RESIDENT][repeat] = device_event_seconds(t->dev, t->events[1], t->events[2]);
    }
    return true;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static miss_times summarise(timer *t)
{
    double medians[N_TIMINGS], n_experts = t->n_offloaded;
    for (int i = 0; i < N_TIMINGS; i++) {
        qsort(t->seconds[i], N_REPEATS, sizeof(double), compare_doubles);
        medians[i] = t->seconds[i][N_REPEATS / 2];
    }
    /* The latency is where the line through two requests meets zero experts. Noise must not make it nearly
     * all of a request. */
    double one = medians[CPU_ONE_EXPERT], several = medians[CPU_SEVERAL_EXPERTS];
    double latency = n_experts > 1 ? (n_experts * one - several) / (n_experts - 1) : 0;
    latency = fmin(fmax(latency, 0), fmin(one, several) / 2);
    return (miss_times){
        .gpu_miss = fmax(medians[GPU_OFFLOADED] / n_experts, 1e-9),
        .gpu_hit = medians[GPU_RESIDENT] / MAX(t->n_resident, 1),
        .cpu_latency = latency,
        .cpu_expert = (several - latency) / n_experts,
        .cpu_token = fmax(medians[CPU_SEVERAL_TOKENS] - several, 0) / (n_experts * (MISS_TIMING_TOKENS - 1)),
    };
}

bool miss_times_measure(miss_times *times, const model_config *config, const model_weights *weights,
                        dispatcher *ops, cpu_moe_worker *worker, const workspace *buffers, error *err)
{
    int32_t top_k = config->checkpoint.moe.top_k;
    timer t = {
        .config = config,
        .weights = weights,
        .ops = ops,
        .dev = dispatcher_device(ops),
        .worker = worker,
        .buffers = buffers,
        .n_offloaded = MIN(MIN(top_k, MAX_TIMED_EXPERTS), weights->n_offloaded),
        .n_resident = MIN(top_k, weights->n_resident),
    };
    for (size_t i = 0; i < COUNT_OF(t.events); i++)
        t.events[i] = device_event_create(t.dev);
    prepare_one_token(&t);
    bool ok = true;
    for (int repeat = 0; ok && repeat < N_REPEATS; repeat++)
        for (timing request = CPU_ONE_EXPERT; ok && request <= CPU_SEVERAL_TOKENS; request++)
            ok = time_together(&t, request, repeat, err);
    for (size_t i = 0; i < COUNT_OF(t.events); i++)
        device_event_free(t.dev, t.events[i]);
    *times = summarise(&t);
    return ok;
}

miss_costs miss_times_to_costs(const miss_times *times, const moe_config *moe, int32_t n_resident,
                               int32_t n_tokens)
{
    /* While the CPU works, the GPU also runs the shared expert and the resident experts that some token
     * chose. */
    double n_hits = 1 + n_resident * (1 - pow(1 - (double)moe->top_k / moe->n_experts, n_tokens));
    double gpu_miss = times->gpu_miss;
    return (miss_costs){
        .cpu_expert = (float)(times->cpu_expert / gpu_miss),
        .cpu_token = (float)(times->cpu_token / gpu_miss),
        .cpu_head_start = (float)((n_hits * times->gpu_hit - times->cpu_latency) / gpu_miss),
    };
}
