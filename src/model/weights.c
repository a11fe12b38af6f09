/* Places every tensor in an allocation, has it filled, and points the model's structs into it. */
#include "model/weights.h"

#include "base/log.h"
#include "model/dummy.h"
#include "model/inventory.h"
#include "model/loading.h"
#include "model/sharding.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

enum { WEIGHT_ALIGNMENT = 256, PADDED_VALUES = 64 };

/* Tensors that share an allocation. */
typedef struct {
    tensor_list tensors;
    size_t n_bytes;
    uint8_t *memory; /* null until loading */
} tensor_home;

typedef struct weights_source {
    model_config config;
    dtype activations;
    checkpoint *files; /* null for dummy weights, and once loaded */
    tensor_home on_device;
    tensor_home on_host; /* the last parts of the others' experts, whose `stored` it borrows */
    size_t frequencies_at;
    device *dev;
} weights_source;

/* ---- Placing ---- */

static size_t reserve(tensor_home *home, size_t n_bytes)
{
    size_t at = home->n_bytes;
    home->n_bytes += ROUND_UP(n_bytes, WEIGHT_ALIGNMENT);
    return at;
}

static weight_format kept_format(const model_tensor *t, const model_config *config, dtype activations)
{
    weight_format of_activations = activations == DTYPE_F32 ? FORMAT_F32 : FORMAT_BF16;
    switch (t->keeping) {
    case KEEP_FLOATS:
    case KEEP_TAPS:
        return FORMAT_F32;
    case KEEP_K_UP:
    case KEEP_V_UP:
    case KEEP_PADDED:
        return of_activations;
    case KEEP_MIXING:
        return t->stored_format == FORMAT_BF16 ? FORMAT_BF16 : of_activations;
    default:
        return config->quantises_to_fp8 && t->may_become_fp8 && !format_is_quantised(t->stored_format)
                   ? FORMAT_FP8_BLOCK
                   : t->stored_format;
    }
}

static void place_tensor(const weights_source *source, tensor_home *home, model_tensor *t)
{
    const mla_config *mla = &source->config.mla;
    t->format = kept_format(t, &source->config, source->activations);
    t->n_out = (int32_t)t->shape.sizes[0];
    t->n_in = tensor_inputs(&t->shape);
    if (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) {
        t->n_out = mla->n_heads * (t->keeping == KEEP_K_UP ? mla->kv_rank : mla->v_dim);
        t->n_in = t->keeping == KEEP_K_UP ? mla->nope_dim : mla->kv_rank;
    }
    if (t->keeping == KEEP_PADDED)
        t->n_in = ROUND_UP(t->n_in, PADDED_VALUES);
    size_t n_parts = (size_t)t->n_parts;
    t->data_at = reserve(home, n_parts * tensor_part_bytes(t));
    t->scales_at = reserve(home, n_parts * tensor_part_scales(t) * sizeof(float));
    t->table_at = reserve(home, t->keeping == KEEP_EXPERTS ? n_parts * sizeof(expert_pointers) : 0);
}

static void *address(const tensor_home *home, size_t at)
{
    return home->memory ? home->memory + at : NULL;
}

static matrix part_matrix(const tensor_home *home, const model_tensor *t, size_t part)
{
    size_t scale_bytes = tensor_part_scales(t) * sizeof(float);
    return (matrix){t->format, t->n_out, t->n_in, address(home, t->data_at + part * tensor_part_bytes(t)),
                    scale_bytes > 0 ? address(home, t->scales_at + part * scale_bytes) : NULL};
}

static void *holder_of(model_weights *w, const model_tensor *t)
{
    if (t->layer == NO_LAYER)
        return w;
    return t->is_in_tower ? (void *)&w->tower.blocks[t->layer] : &w->layers[t->layer];
}

static void bind_member(model_weights *w, const tensor_home *home, const model_tensor *t)
{
    void *member = (char *)holder_of(w, t) + t->field;
    if (t->keeping == KEEP_FLOATS || t->keeping == KEEP_TAPS)
        *(const float **)member = address(home, t->data_at);
    else if (t->keeping == KEEP_EXPERTS)
        *(expert_matrices *)member = (expert_matrices){part_matrix(home, t, 0), address(home, t->table_at)};
    else
        *(matrix *)member = part_matrix(home, t, 0);
}

static void bind_absent_experts(model_weights *w, const tensor_home *home)
{
    const model_tensor *end = home->tensors.items + home->tensors.count;
    for (const model_tensor *t = home->tensors.items, *first = t; t < end; t++) {
        bind_member(w, home, t);
        first = t->layer == first->layer ? first : t;
        w->layers[t->layer].moe.absent_start = address(home, first->data_at);
        w->layers[t->layer].moe.absent_bytes = (t + 1 < end ? t[1].data_at : home->n_bytes) - first->data_at;
    }
}

/* Sets every member that the forward pass reads. Before there is memory, that is formats and shapes. */
static void bind_members(model_weights *w)
{
    const weights_source *source = w->source;
    const tensor_home *home = &source->on_device;
    bool has_head = false;
    for (const model_tensor *t = home->tensors.items; t < home->tensors.items + home->tensors.count; t++) {
        bind_member(w, home, t);
        has_head |= t->layer == NO_LAYER && t->field == offsetof(model_weights, head);
        w->has_tower |= t->is_in_tower;
    }
    if (!has_head)
        w->head = w->embedding;
    if (source->config.rope.width > 0)
        w->rope_frequencies = address(home, source->frequencies_at);
    if (w->n_absent > 0)
        bind_absent_experts(w, &source->on_host);
}

static void split_experts(model_weights *w, model_tensor *t)
{
    tensor_list *list = &w->source->on_host.tensors;
    t->n_parts = w->n_resident;
    if (w->n_absent == 0)
        return;
    list->items = xrealloc(list->items, list->count + 1, sizeof *t);
    model_tensor *absent = &list->items[list->count++];
    *absent = *t;
    absent->field += offsetof(moe_weights, absent) - offsetof(moe_weights, resident);
    absent->n_parts = w->n_absent;
    absent->stored = t->stored ? t->stored + w->n_resident : NULL;
    place_tensor(w->source, &w->source->on_host, absent);
}

void weights_leave_absent(model_weights *weights, int32_t n_absent)
{
    weights_source *source = weights->source;
    tensor_home *home = &source->on_device;
    weights->n_resident += weights->n_absent - n_absent;
    weights->n_absent = n_absent;
    INVARIANT(!source->dev && weights->n_resident >= 0);
    home->n_bytes = source->on_host.n_bytes = source->on_host.tensors.count = 0;
    for (model_tensor *t = home->tensors.items; t < home->tensors.items + home->tensors.count; t++) {
        if (t->keeping == KEEP_EXPERTS)
            split_experts(weights, t);
        place_tensor(source, home, t);
    }
    source->frequencies_at = reserve(home, (size_t)source->config.rope.width / 2 * sizeof(float));
    weights->device_bytes = home->n_bytes;
    weights->host_bytes = source->on_host.n_bytes;
    bind_members(weights);
}

size_t expert_bytes(const moe_weights *moe)
{
    const matrix all[] = {moe->resident.gate.arena, moe->resident.up.arena, moe->resident.down.arena};
    size_t n_bytes = 0;
    for (const matrix *m = all; m < all + COUNT_OF(all); m++)
        n_bytes += (size_t)(m->n_out * format_row_bytes(m->format, m->n_in)) +
                   (size_t)format_scale_count(m->format, m->n_out, m->n_in) * sizeof(float);
    return n_bytes;
}

static bool list_dummy_tensors(weights_source *source, error *err)
{
    tensors_add_model(&source->on_device.tensors, &source->config, !source->config.ties_embeddings);
    if (source->config.runs_tower)
        tensors_add_tower(&source->on_device.tensors, &source->config);
    for (const model_tensor *t = source->on_device.tensors.items;
         t < source->on_device.tensors.items + source->on_device.tensors.count; t++)
        if (tensor_inputs(&t->shape) % format_block_values(t->stored_format) != 0)
            return fail(err, "%s has rows of %d values, but %s needs a multiple of %d", t->name,
                        tensor_inputs(&t->shape), format_name(t->stored_format),
                        format_block_values(t->stored_format));
    return true;
}

static bool list_tensors(weights_source *source, const char *folder, error *err)
{
    if (!folder)
        return list_dummy_tensors(source, err);
    source->files = checkpoint_open(folder, err);
    return source->files &&
           (inventory_take(&source->on_device.tensors, &source->config, source->files, err) ||
            error_prefix(err, "%s", folder));
}

model_weights *weights_describe(const model_config *config, const char *folder, dtype activations, error *err)
{
    model_weights *w = xcalloc(1, sizeof *w);
    w->layers = xcalloc((size_t)config_count_layers(config), sizeof *w->layers);
    w->tower.blocks = xcalloc((size_t)config->tower.depth + 1, sizeof *w->tower.blocks);
    weights_source *source = w->source = xcalloc(1, sizeof *source);
    source->config = *config;
    if (!list_tensors(source, folder, err) ||
        !shard_model(&source->on_device.tensors, &source->config, err)) {
        weights_free(w);
        return NULL;
    }
    source->activations = activations;
    w->n_resident = source->config.moe.n_own;
    weights_leave_absent(w, 0);
    return w;
}

const model_config *weights_config(const model_weights *weights)
{
    return &weights->source->config;
}

/* ---- Filling ---- */

/* `dev` is the one that the memory belongs to. */
static void write_expert_tables(const tensor_home *home, device *dev)
{
    for (const model_tensor *t = home->tensors.items; t < home->tensors.items + home->tensors.count; t++) {
        size_t n_experts = t->keeping == KEEP_EXPERTS ? (size_t)t->n_parts : 0;
        expert_pointers *table = xcalloc(n_experts, sizeof *table);
        for (size_t i = 0; i < n_experts; i++) {
            matrix expert = part_matrix(home, t, i);
            table[i] = (expert_pointers){expert.data, expert.scales};
        }
        device_upload(dev, address(home, t->table_at), table, n_experts * sizeof *table);
        free(table);
    }
}

/* Each step rounds to F32 as it does in transformers: a million positions magnify the last bit. */
static float rope_frequency(const rope_config *rope, size_t pair)
{
    float frequency = 1.0F / powf(rope->theta, (float)(2 * pair) / (float)rope->width);
    float turns = (float)rope->original_positions / ((float)(2 * M_PI) / frequency);
    if (rope->factor == 0 || turns > rope->high_turns)
        return frequency;
    float kept = fmaxf((turns - rope->low_turns) / (rope->high_turns - rope->low_turns), 0);
    return (1 - kept) * frequency / rope->factor + kept * frequency;
}

static void upload_rope_frequencies(const weights_source *source)
{
    size_t n_pairs = (size_t)source->config.rope.width / 2;
    if (n_pairs == 0)
        return;
    float *frequencies = xcalloc(n_pairs, sizeof *frequencies);
    for (size_t i = 0; i < n_pairs; i++)
        frequencies[i] = rope_frequency(&source->config.rope, i);
    device_upload(source->dev, address(&source->on_device, source->frequencies_at), frequencies,
                  n_pairs * sizeof(float));
    free(frequencies);
}

static void close_checkpoint(weights_source *source)
{
    tensor_list_free(&source->on_device.tensors);
    free(source->on_host.tensors.items);
    source->on_host.tensors = (tensor_list){0};
    checkpoint_close(source->files);
    source->files = NULL;
}

static bool fill_home(const weights_source *source, const tensor_home *home, dispatcher *ops, device *owner,
                      error *err)
{
    dispatcher *gpu = device_describe(owner)->kind == DEVICE_CPU ? NULL : ops;
    if (!source->files)
        fill_dummy_tensors(&home->tensors, ops, home->memory,
                           home == &source->on_host ? source->on_device.tensors.count : 0);
    else if (!load_tensors(&home->tensors, &source->config.mla, gpu, home->memory, err))
        return false;
    write_expert_tables(home, owner);
    return true;
}

static bool load_absent_experts(weights_source *source, dispatcher *ops, error *err)
{
    tensor_home *home = &source->on_host;
    home->memory = device_alloc_host_in_bulk(source->dev, home->n_bytes, err);
    if (!home->memory)
        return error_prefix(err, "experts in host memory");
    device *cpu = device_open(DEVICE_CPU, err);
    bool ok = fill_home(source, home, ops, cpu, err);
    device_close(cpu);
    return ok;
}

bool weights_load(model_weights *weights, dispatcher *ops, error *err)
{
    weights_source *source = weights->source;
    INVARIANT(!source->dev);
    double start = monotonic_seconds();
    device *dev = source->dev = dispatcher_device(ops);
    source->on_device.memory = device_alloc(dev, weights->device_bytes, err);
    if (!source->on_device.memory)
        return error_prefix(err, "weights");
    if ((weights->n_absent > 0 && !load_absent_experts(source, ops, err)) ||
        !fill_home(source, &source->on_device, ops, dev, err))
        return false;
    upload_rope_frequencies(source);
    /* Another thread may run the model. Left idle, this one's team would count against the cores, and
     * OpenMP would then put that thread's team to sleep between operations. */
    omp_pause_resource_all(omp_pause_soft);
    if (!device_wait(dev, err))
        return false;

    log_info("%s: %.2f GB in %.1f s", source->files ? "loaded the weights" : "made random dummy weights",
             (double)(weights->device_bytes + weights->host_bytes) / 1e9, monotonic_seconds() - start);
    bind_members(weights);
    close_checkpoint(source);
    return true;
}

bool weights_sample(const model_weights *weights, buffer *sample, error *err)
{
    const weights_source *source = weights->source;
    size_t n_bytes = (size_t)source->config.hidden_size * sizeof(float);
    int32_t n_layers = source->config.n_layers;
    uint8_t *norms = xcalloc((size_t)n_layers + 1, n_bytes);
    for (int32_t i = 0; i <= n_layers; i++)
        device_download(source->dev, norms + (size_t)i * n_bytes,
                        i < n_layers ? weights->layers[i].before_feed_forward.norm : weights->final_norm,
                        n_bytes);
    bool ok = device_wait(source->dev, err);
    buffer_append(sample, norms, ((size_t)n_layers + 1) * n_bytes);
    free(norms);
    return ok;
}

void weights_free(model_weights *weights)
{
    if (!weights)
        return;
    weights_source *source = weights->source;
    close_checkpoint(source);
    if (source->dev) {
        device_free(source->dev, source->on_device.memory);
        device_free_host_in_bulk(source->dev, source->on_host.memory, source->on_host.n_bytes);
    }
    free(source);
    free(weights->layers);
    free(weights->tower.blocks);
    free(weights);
}
