#include "model/offload/host_experts.h"

#include "base/log.h"
#include "model/layers/routed_experts.h"
#include "model/offload/miss_timing.h"
#include "ops/bump_allocator.h"

#include <stdlib.h>

enum {
    /* With this many tokens for the average expert, nearly every expert is used and the CPU can take only
     * about a sixth of them. Copying ahead, beside the GPU's other work, then gains more. */
    STAGING_TOKENS_PER_EXPERT = 24,
    NOT_STAGED = -1,
    N_MATRICES = 3,
};

typedef enum { READ_IN_PLACE, FETCH_MISSES, STAGE_WHOLE_LAYER } miss_path;

struct host_experts {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    device *dev;
    int32_t max_tokens;

    /* The staging buffer has room for one layer's offloaded experts, laid out as in host memory. It is the
     * start of the allocation, and null while planning. */
    uint8_t *staging;
    expert_pointers *tables; /* [layer, N_MATRICES, n_offloaded], into the staging buffer */
    int32_t staged_layer;    /* the layer whose copy is under way */

    expert_cache *cache;
    cpu_moe_worker *cpu_worker; /* null if the CPU takes no part */
    miss_times times;           /* zeros unless the misses are shared */
};

static const moe_weights *moe_of(const host_experts *h, int32_t layer)
{
    return &h->weights->layers[layer].moe;
}

int32_t host_experts_staging_tokens(const model_config *config)
{
    return CEIL_DIV(STAGING_TOKENS_PER_EXPERT * config->checkpoint.moe.n_experts,
                    config->checkpoint.moe.top_k);
}

static miss_path path_for(const host_experts *h, int32_t n_tokens)
{
    if (n_tokens == 1)
        return READ_IN_PLACE;
    return n_tokens < host_experts_staging_tokens(h->config) ? FETCH_MISSES : STAGE_WHOLE_LAYER;
}

/* ---- The staging buffer ---- */

static size_t lay_out(host_experts *h, void *base)
{
    int32_t n_layers = config_count_layers(h->config);
    size_t largest = 0;
    for (int32_t layer = 0; layer < n_layers; layer++)
        largest = MAX(largest, moe_of(h, layer)->offloaded_bytes);
    bump_allocator memory = {.base = base};
    h->staging = bump_alloc(&memory, 1, largest);
    h->tables =
        bump_alloc(&memory, (int64_t)n_layers * N_MATRICES * h->weights->n_offloaded, sizeof *h->tables);
    return memory.n_bytes;
}

/* Translates an address in host memory, or null, to the staging buffer. */
static void *staged_address(const host_experts *h, int32_t layer, const void *offloaded)
{
    return h->staging && offloaded
               ? h->staging + ((const uint8_t *)offloaded - moe_of(h, layer)->offloaded_start)
               : NULL;
}

static expert_set staged_experts(const host_experts *h, int32_t layer)
{
    expert_set set = moe_of(h, layer)->offloaded;
    expert_matrices *all[N_MATRICES] = {&set.gate, &set.up, &set.down};
    for (int64_t i = 0; h->staging && i < N_MATRICES; i++) {
        all[i]->arena.data = staged_address(h, layer, all[i]->arena.data);
        all[i]->arena.scales = staged_address(h, layer, all[i]->arena.scales);
        all[i]->table = h->tables + ((int64_t)layer * N_MATRICES + i) * h->weights->n_offloaded;
    }
    return set;
}

static void upload_tables(const host_experts *h, int32_t layer)
{
    const expert_set *offloaded = &moe_of(h, layer)->offloaded;
    const expert_pointers *originals[N_MATRICES] = {offloaded->gate.table, offloaded->up.table,
                                                    offloaded->down.table};
    size_t n_offloaded = (size_t)h->weights->n_offloaded, count = N_MATRICES * n_offloaded;
    expert_pointers *tables = xcalloc(count, sizeof *tables);
    for (size_t i = 0; i < count; i++) {
        expert_pointers expert = originals[i / n_offloaded][i % n_offloaded];
        tables[i].data = staged_address(h, layer, expert.data);
        tables[i].scales = staged_address(h, layer, expert.scales);
    }
    device_upload(h->dev, h->tables + (size_t)layer * count, tables, count * sizeof *tables);
    free(tables);
}

static void add_array(fetch_args *fetch, const host_experts *h, int32_t layer, const void *from,
                      int64_t expert_bytes)
{
    if (expert_bytes == 0)
        return;
    int32_t i = fetch->n_arrays++;
    fetch->arrays[i].from = from;
    fetch->arrays[i].to = staged_address(h, layer, from);
    fetch->arrays[i].expert_bytes = expert_bytes;
}

static void fetch_misses(const host_experts *h, int32_t layer, const place_args *placed)
{
    const expert_set *set = &moe_of(h, layer)->offloaded;
    const matrix arenas[N_MATRICES] = {set->gate.arena, set->up.arena, set->down.arena};
    fetch_args fetch = {.n_tokens = placed->n_tokens,
                        .top_k = placed->top_k,
                        .n_experts = placed->n_offloaded,
                        .ids = placed->offloaded_ids};
    for (const matrix *m = arenas; m < arenas + N_MATRICES; m++) {
        add_array(&fetch, h, layer, m->data, m->n_out * format_row_bytes(m->format, m->n_in));
        add_array(&fetch, h, layer, m->scales,
                  format_scale_count(m->format, m->n_out, m->n_in) * (int64_t)sizeof(float));
    }
    op_fetch(h->ops, &fetch);
}

static void begin_staging(host_experts *h, int32_t layer)
{
    device_upload_on_side_stream(h->dev, h->staging, moe_of(h, layer)->offloaded_start,
                                 moe_of(h, layer)->offloaded_bytes);
    h->staged_layer = layer;
}

static void await_staging(host_experts *h, int32_t layer)
{
    if (h->staged_layer != layer)
        begin_staging(h, layer);
    device_join_side_stream(h->dev);
    h->staged_layer = NOT_STAGED;
}

/* No copy outlasts its forward pass, so the MTP layer is not copied ahead. */
static void begin_staging_next(host_experts *h, int32_t layer)
{
    for (int32_t next = layer + 1; next < h->config->checkpoint.n_layers; next++) {
        if (moe_of(h, next)->offloaded_bytes > 0) {
            begin_staging(h, next);
            return;
        }
    }
}

/* ---- A layer ---- */

static cpu_moe_view cpu_request_for(const host_experts *h, int32_t n_tokens)
{
    if (h->cpu_worker && path_for(h, n_tokens) != STAGE_WHOLE_LAYER)
        return cpu_moe_worker_view(h->cpu_worker);
    return (cpu_moe_view){.width = h->config->checkpoint.hidden_size};
}

void host_experts_place(const host_experts *h, int32_t layer, const experts_args *routed,
                        const router_buffers *b)
{
    place_args placing = {
        .n_tokens = routed->n_tokens,
        .top_k = routed->top_k,
        .ids = routed->ids,
        .topk_weights = routed->topk_weights,
        .resident_ids = b->resident_ids,
        .offloaded_ids = b->offloaded_ids,
        .first_expert = config_local_experts(h->config).first,
        .n_resident = h->weights->n_resident,
        .n_offloaded = h->weights->n_offloaded,
        .cpu_moe = cpu_request_for(h, routed->n_tokens),
        .x = routed->x,
        .layer = layer,
    };
    if (h->times.gpu_miss > 0)
        placing.costs =
            miss_times_to_costs(&h->times, &h->config->checkpoint.moe, placing.n_resident, placing.n_tokens);
    if (h->cache)
        expert_cache_bind(h->cache, &placing);
    op_place(h->ops, &placing);
    /* The shared expert comes between this and the copies' use, as fetch_args demands. */
    if (path_for(h, routed->n_tokens) == FETCH_MISSES)
        fetch_misses(h, layer, &placing);
}

static void run_experts(const host_experts *h, experts_args args, expert_set set, int32_t n_experts,
                        const int32_t *ids)
{
    args.gate = set.gate;
    args.up = set.up;
    args.down = set.down;
    args.n_experts = n_experts;
    args.ids = ids;
    routed_experts_run(h->ops, h->config, args, h->max_tokens);
}

void host_experts_run(host_experts *h, int32_t layer, const experts_args *routed, const router_buffers *b)
{
    miss_path path = path_for(h, routed->n_tokens);
    bool is_planning = !h->staging, is_copied_ahead = path == STAGE_WHOLE_LAYER && !is_planning;
    experts_args missed = *routed;
    missed.is_in_host_memory = path == READ_IN_PLACE;
    if (is_copied_ahead)
        await_staging(h, layer);
    run_experts(h, missed, path == READ_IN_PLACE ? moe_of(h, layer)->offloaded : staged_experts(h, layer),
                h->weights->n_offloaded, b->offloaded_ids);
    if (is_copied_ahead)
        begin_staging_next(h, layer);
    run_experts(h, *routed, moe_of(h, layer)->resident, h->weights->n_resident, b->resident_ids);

    /* The CPU worker does not exist yet while planning, which must allow for it. */
    cpu_moe_view request = cpu_request_for(h, routed->n_tokens);
    if (request.mailbox || (is_planning && path != STAGE_WHOLE_LAYER))
        op_collect(h->ops,
                   &(collect_args){.n_tokens = routed->n_tokens, .cpu_moe = request, .out = routed->out});
}

/* ---- Starting and ending ---- */

host_experts *host_experts_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                                  int32_t max_tokens)
{
    if (weights->n_offloaded == 0)
        return NULL;
    host_experts *h = xmalloc(sizeof *h);
    *h = (host_experts){.config = config,
                        .weights = weights,
                        .ops = ops,
                        .dev = dispatcher_device(ops),
                        .max_tokens = max_tokens,
                        .staged_layer = NOT_STAGED};
    return h;
}

size_t host_experts_device_bytes(const host_experts *h)
{
    host_experts measured = *h;
    return lay_out(&measured, NULL) + expert_cache_device_bytes(h->config, h->weights);
}

static bool measure_misses(host_experts *h, const workspace *buffers, error *err)
{
    if (!miss_times_measure(&h->times, h->config, h->weights, h->ops, h->cpu_worker, buffers, err))
        return false;
    /* A CPU that is slower than this would seldom get an expert, and its threads would poll for nothing. */
    bool is_useful = h->times.cpu_expert < h->config->checkpoint.moe.top_k * h->times.gpu_miss;
    log_info("a missed expert takes %.0f us on the GPU, and %.0f us on the CPU (plus %.0f us a request, and "
             "%.0f us a further token), so %s",
             1e6 * h->times.gpu_miss, 1e6 * h->times.cpu_expert, 1e6 * h->times.cpu_latency,
             1e6 * h->times.cpu_token, is_useful ? "they share the misses" : "the CPU takes none");
    if (!is_useful) {
        cpu_moe_worker_stop(h->cpu_worker);
        h->cpu_worker = NULL;
    }
    return true;
}

bool host_experts_start(host_experts *h, const workspace *buffers, error *err)
{
    lay_out(h, device_alloc(h->dev, lay_out(h, NULL), err));
    h->cache = h->staging ? expert_cache_create(h->config, h->weights, h->dev, h->staging, err) : NULL;
    if (!h->cache)
        return error_prefix(err, "the staging buffer for offloaded experts");
    for (int32_t layer = 0; layer < config_count_layers(h->config); layer++)
        if (moe_of(h, layer)->offloaded_bytes > 0)
            upload_tables(h, layer);
    if (h->config->options.misses == MISSES_ON_DEVICE)
        return true;
    _Static_assert((int)MISS_TIMING_TOKENS <= STAGING_TOKENS_PER_EXPERT,
                   "the worker has room for the timed requests");
    h->cpu_worker =
        cpu_moe_worker_start(h->config, h->weights, h->ops, host_experts_staging_tokens(h->config), err);
    return h->cpu_worker && (h->config->options.misses == MISSES_ON_CPU || measure_misses(h, buffers, err));
}

void host_experts_free(host_experts *h)
{
    if (!h)
        return;
    cpu_moe_worker_stop(h->cpu_worker);
    expert_cache_free(h->cache);
    device_free(h->dev, h->staging);
    free(h);
}

expert_cache *host_experts_cache(const host_experts *h)
{
    return h->cache;
}
