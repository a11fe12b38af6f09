#include "model/host_experts.h"

#include "base/log.h"
#include "model/errands.h"
#include "model/expert_rows.h"
#include "ops/carver.h"

#include <math.h>
#include <stdlib.h>

enum {
    STAGING_ROWS_AN_EXPERT = 3, /* on average, at which a batch uses 95% of them */
    NOT_STAGED = -1,
    N_TIMINGS = 12,
    N_MATRICES = 3,
};

struct host_experts {
    const model_config *config;
    const model_weights *weights;
    dispatcher *ops;
    device *dev;
    int32_t max_rows;

    uint8_t *stage;          /* the start of the allocation */
    expert_pointers *tables; /* [layer, N_MATRICES, n_absent], into the stage */
    int32_t staged_layer;    /* whose copy is under way */

    residency *residency;
    errand_runner *errands; /* null if the CPU takes no part */
    float cpu_cost, row_cost;
};

static const moe_weights *moe_of(const host_experts *h, int32_t layer)
{
    return &h->weights->layers[layer].moe;
}

int32_t host_experts_staging_rows(const model_config *config)
{
    return CEIL_DIV(STAGING_ROWS_AN_EXPERT * config->moe.n_experts, config->moe.top_k);
}

/* ---- The stage ---- */

static size_t lay_out(host_experts *h, void *memory)
{
    int32_t n_layers = config_count_layers(h->config);
    size_t widest = 0;
    for (int32_t layer = 0; layer < n_layers; layer++)
        widest = MAX(widest, moe_of(h, layer)->absent_bytes);
    carver room = {memory, 0};
    h->stage = carve(&room, 1, widest);
    h->tables = carve(&room, (int64_t)n_layers * N_MATRICES * h->weights->n_absent, sizeof *h->tables);
    return room.n_bytes;
}

static const void *on_stage(const host_experts *h, int32_t layer, const void *absent)
{
    return absent ? h->stage + ((const uint8_t *)absent - moe_of(h, layer)->absent_start) : NULL;
}

static expert_set staged_experts(const host_experts *h, int32_t layer)
{
    expert_set set = moe_of(h, layer)->absent;
    expert_matrices *all[N_MATRICES] = {&set.gate, &set.up, &set.down};
    for (int64_t i = 0; h->stage && i < N_MATRICES; i++) {
        all[i]->arena.data = on_stage(h, layer, all[i]->arena.data);
        all[i]->arena.scales = on_stage(h, layer, all[i]->arena.scales);
        all[i]->table = h->tables + ((int64_t)layer * N_MATRICES + i) * h->weights->n_absent;
    }
    return set;
}

static void upload_tables(const host_experts *h, int32_t layer)
{
    const expert_set *absent = &moe_of(h, layer)->absent;
    const expert_pointers *originals[N_MATRICES] = {absent->gate.table, absent->up.table, absent->down.table};
    size_t n_absent = (size_t)h->weights->n_absent, count = N_MATRICES * n_absent;
    expert_pointers *tables = xcalloc(count, sizeof *tables);
    for (size_t i = 0; i < count; i++) {
        expert_pointers expert = originals[i / n_absent][i % n_absent];
        tables[i] = (expert_pointers){on_stage(h, layer, expert.data), on_stage(h, layer, expert.scales)};
    }
    device_upload(h->dev, h->tables + (size_t)layer * count, tables, count * sizeof *tables);
    free(tables);
}

static void begin_staging(host_experts *h, int32_t layer)
{
    device_upload_aside(h->dev, h->stage, moe_of(h, layer)->absent_start, moe_of(h, layer)->absent_bytes);
    h->staged_layer = layer;
}

/* ---- A layer ---- */

static experts_args with_experts(experts_args rows, const expert_set *set, int32_t n_experts,
                                 const int32_t *ids)
{
    rows.gate = set->gate, rows.up = set->up, rows.down = set->down;
    rows.n_experts = n_experts, rows.ids = ids;
    return rows;
}

static void run_in_place(const host_experts *h, int32_t layer, experts_args rows, const int32_t *ids)
{
    rows = with_experts(rows, &moe_of(h, layer)->absent, h->weights->n_absent, ids);
    rows.is_in_host_memory = true;
    queue_experts(h->ops, h->config, rows, h->max_rows);
}

/* While planning there is no stage. No copy outlasts its forward pass. */
static void run_staged(host_experts *h, int32_t layer, experts_args rows, const int32_t *ids)
{
    if (h->stage && h->staged_layer != layer)
        begin_staging(h, layer);
    if (h->stage)
        device_join(h->dev);
    expert_set staged = staged_experts(h, layer);
    rows = with_experts(rows, &staged, h->weights->n_absent, ids);
    queue_experts(h->ops, h->config, rows, h->max_rows);
    h->staged_layer = NOT_STAGED;
    for (int32_t next = layer + 1; h->stage && next < h->config->n_layers && h->staged_layer == NOT_STAGED;
         next++)
        if (moe_of(h, next)->absent_bytes > 0)
            begin_staging(h, next);
}

static errand_view errand_for(const host_experts *h, int32_t n_rows)
{
    bool is_possible = h->errands && n_rows < host_experts_staging_rows(h->config);
    return is_possible ? errands_view(h->errands) : (errand_view){.width = h->config->hidden_size};
}

void host_experts_place(const host_experts *h, int32_t layer, const experts_args *routed,
                        const router_buffers *b)
{
    place_args placing = {
        .n_rows = routed->n_rows,
        .top_k = routed->top_k,
        .ids = routed->ids,
        .shares = routed->shares,
        .resident_ids = b->resident_ids,
        .absent_ids = b->absent_ids,
        .first_expert = h->config->moe.first_own,
        .n_resident = h->weights->n_resident,
        .n_absent = h->weights->n_absent,
        .errand = errand_for(h, routed->n_rows),
        .x = routed->x,
        .layer = layer,
        .cpu_cost = h->cpu_cost,
        .row_cost = h->row_cost,
    };
    if (h->residency)
        residency_point(h->residency, &placing);
    op_place(h->ops, &placing);
}

void host_experts_run(host_experts *h, int32_t layer, const experts_args *routed, const router_buffers *b)
{
    bool is_staged = routed->n_rows >= host_experts_staging_rows(h->config);
    if (is_staged)
        run_staged(h, layer, *routed, b->absent_ids);
    else
        run_in_place(h, layer, *routed, b->absent_ids);
    experts_args resident =
        with_experts(*routed, &moe_of(h, layer)->resident, h->weights->n_resident, b->resident_ids);
    queue_experts(h->ops, h->config, resident, h->max_rows);
    errand_view errand = errand_for(h, routed->n_rows);
    if (errand.note || (!h->stage && !is_staged)) /* planning allows for one */
        op_collect(h->ops, &(collect_args){routed->n_rows, errand, routed->out});
}

/* ---- Who runs a miss ---- */

static bool time_device(const host_experts *h, int32_t layer, const workspace *w, double *seconds, error *err)
{
    device_event *start = device_event_create(h->dev), *end = device_event_create(h->dev);
    experts_args rows = experts_of(h->config, &moe_of(h, layer)->absent, 0, 1);
    rows.x = w->x, rows.out = w->output, rows.shares = w->router.shares;
    device_event_record(h->dev, start);
    run_in_place(h, layer, rows, w->router.absent_ids);
    device_event_record(h->dev, end);
    bool ok = device_wait(h->dev, err);
    *seconds = ok ? fmin(*seconds, device_event_seconds(h->dev, start, end)) : 0;
    device_event_free(h->dev, start);
    device_event_free(h->dev, end);
    return ok;
}

/* The best of several times, in different layers so that no cache has the weights. */
static bool time_misses(host_experts *h, const workspace *w, error *err)
{
    int32_t top_k = h->config->moe.top_k, *ids = xcalloc((size_t)top_k, sizeof *ids);
    for (int32_t i = 1; i < top_k; i++)
        ids[i] = NO_EXPERT;
    device_upload(h->dev, w->router.absent_ids, ids, (size_t)top_k * sizeof *ids);
    free(ids);
    size_t row_bytes = (size_t)hidden_row_bytes(h->config, h->ops);
    device_set_bytes(h->dev, w->x, 0, row_bytes);
    device_set_bytes(h->dev, w->output, 0, row_bytes);
    device_set_bytes(h->dev, w->router.shares, 0, (size_t)top_k * sizeof *w->router.shares);

    double on_device = INFINITY, on_cpu[2] = {INFINITY, INFINITY};
    for (int32_t i = 0, layer = 0; i < N_TIMINGS; i++) {
        do
            layer = (layer + 1) % config_count_layers(h->config);
        while (moe_of(h, layer)->absent_bytes == 0);
        on_cpu[i % 2] = fmin(on_cpu[i % 2], errands_time(h->errands, layer, 1 + i % 2, 1));
        if (!time_device(h, layer, w, &on_device, err))
            return false;
    }
    h->cpu_cost = (float)(on_cpu[0] / on_device);
    h->row_cost = (float)(fmax(on_cpu[1] - on_cpu[0], 0) / on_device);
    bool is_of_use = h->cpu_cost < (float)top_k;
    log_info("a missed expert takes %.0f us on the device and %.0f us on the CPU, so %s", 1e6 * on_device,
             1e6 * on_cpu[0], is_of_use ? "they share the misses" : "the CPU takes none");
    if (!is_of_use)
        errands_stop(h->errands), h->errands = NULL;
    return true;
}

/* ---- Starting and ending ---- */

host_experts *host_experts_create(const model_config *config, const model_weights *weights, dispatcher *ops,
                                  int32_t max_rows)
{
    if (weights->n_absent == 0)
        return NULL;
    host_experts *h = xmalloc(sizeof *h);
    *h = (host_experts){config, weights, ops, dispatcher_device(ops), max_rows, .staged_layer = NOT_STAGED};
    return h;
}

size_t host_experts_device_bytes(const host_experts *h)
{
    host_experts measured = *h;
    return lay_out(&measured, NULL) + residency_device_bytes(h->config, h->weights);
}

bool host_experts_start(host_experts *h, const workspace *buffers, error *err)
{
    lay_out(h, device_alloc(h->dev, lay_out(h, NULL), err));
    h->residency = h->stage ? residency_create(h->config, h->weights, h->dev, h->stage, err) : NULL;
    if (!h->residency)
        return error_prefix(err, "the stage for experts in host memory");
    for (int32_t layer = 0; layer < config_count_layers(h->config); layer++)
        if (moe_of(h, layer)->absent_bytes > 0)
            upload_tables(h, layer);
    if (h->config->misses == MISSES_ON_DEVICE)
        return true;
    h->errands = errands_start(h->config, h->weights, h->ops, host_experts_staging_rows(h->config), err);
    return h->errands && (h->config->misses == MISSES_ON_CPU || time_misses(h, buffers, err));
}

void host_experts_free(host_experts *h)
{
    if (!h)
        return;
    errands_stop(h->errands);
    residency_free(h->residency);
    device_free(h->dev, h->stage);
    free(h);
}

residency *host_experts_residency(const host_experts *h)
{
    return h->residency;
}
