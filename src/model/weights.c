/* Places every tensor in one allocation, has it filled, and points the model's structs into it. */
#include "model/weights.h"

#include "base/log.h"
#include "model/dummy.h"
#include "model/inventory.h"
#include "model/loading.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

enum { WEIGHT_ALIGNMENT = 256, PADDED_VALUES = 64 };

typedef struct weights_source {
    model_config config;
    checkpoint *files; /* null for dummy weights, and once loaded */
    tensor_list tensors;
    size_t frequencies_at;
    device *dev;
    uint8_t *memory; /* null until loading */
} weights_source;

/* ---- Placing ---- */

static size_t reserve(model_weights *w, size_t n_bytes)
{
    size_t at = w->device_bytes;
    w->device_bytes += ROUND_UP(n_bytes, WEIGHT_ALIGNMENT);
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

static void place_tensor(model_weights *w, model_tensor *t, dtype activations)
{
    const mla_config *mla = &w->source->config.mla;
    t->format = kept_format(t, &w->source->config, activations);
    t->n_out = (int32_t)t->shape.sizes[0];
    t->n_in = tensor_inputs(&t->shape);
    if (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) {
        t->n_out = mla->n_heads * (t->keeping == KEEP_K_UP ? mla->kv_rank : mla->v_dim);
        t->n_in = t->keeping == KEEP_K_UP ? mla->nope_dim : mla->kv_rank;
    }
    if (t->keeping == KEEP_PADDED)
        t->n_in = ROUND_UP(t->n_in, PADDED_VALUES);
    size_t n_parts = (size_t)t->n_parts;
    t->data_at = reserve(w, n_parts * tensor_part_bytes(t));
    t->scales_at = reserve(w, n_parts * tensor_part_scales(t) * sizeof(float));
    t->table_at = reserve(w, t->keeping == KEEP_EXPERTS ? n_parts * sizeof(expert_pointers) : 0);
}

static void *address(const weights_source *source, size_t at)
{
    return source->memory ? source->memory + at : NULL;
}

static matrix part_matrix(const weights_source *source, const model_tensor *t, size_t part)
{
    size_t scale_bytes = tensor_part_scales(t) * sizeof(float);
    return (matrix){t->format, t->n_out, t->n_in, address(source, t->data_at + part * tensor_part_bytes(t)),
                    scale_bytes > 0 ? address(source, t->scales_at + part * scale_bytes) : NULL};
}

static void *holder_of(model_weights *w, const model_tensor *t)
{
    if (t->layer == NO_LAYER)
        return w;
    return t->is_in_tower ? (void *)&w->tower.blocks[t->layer] : &w->layers[t->layer];
}

/* Sets every member that the forward pass reads. Before there is memory, that is formats and shapes. */
static void bind_members(model_weights *w)
{
    const weights_source *source = w->source;
    bool has_head = false;
    for (size_t i = 0; i < source->tensors.count; i++) {
        const model_tensor *t = &source->tensors.items[i];
        void *member = (char *)holder_of(w, t) + t->field;
        if (t->keeping == KEEP_FLOATS || t->keeping == KEEP_TAPS)
            *(const float **)member = address(source, t->data_at);
        else if (t->keeping == KEEP_EXPERTS)
            *(expert_matrices *)member =
                (expert_matrices){part_matrix(source, t, 0), address(source, t->table_at)};
        else
            *(matrix *)member = part_matrix(source, t, 0);
        has_head |= member == &w->head;
        w->has_tower |= t->is_in_tower;
    }
    if (!has_head)
        w->head = w->embedding;
    if (source->config.rope.width > 0)
        w->rope_frequencies = address(source, source->frequencies_at);
}

static bool list_dummy_tensors(weights_source *source, error *err)
{
    tensors_add_model(&source->tensors, &source->config, !source->config.ties_embeddings);
    if (source->config.runs_tower)
        tensors_add_tower(&source->tensors, &source->config);
    for (const model_tensor *t = source->tensors.items; t < source->tensors.items + source->tensors.count;
         t++)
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
    return source->files && (inventory_take(&source->tensors, &source->config, source->files, err) ||
                             error_prefix(err, "%s", folder));
}

model_weights *weights_describe(const model_config *config, const char *folder, dtype activations, error *err)
{
    model_weights *w = xcalloc(1, sizeof *w);
    w->layers = xcalloc((size_t)config_count_layers(config), sizeof *w->layers);
    w->tower.blocks = xcalloc((size_t)config->tower.depth + 1, sizeof *w->tower.blocks);
    weights_source *source = w->source = xcalloc(1, sizeof *source);
    source->config = *config;
    if (!list_tensors(source, folder, err)) {
        weights_free(w);
        return NULL;
    }
    for (size_t i = 0; i < source->tensors.count; i++)
        place_tensor(w, &source->tensors.items[i], activations);
    source->frequencies_at = reserve(w, (size_t)config->rope.width / 2 * sizeof(float));
    bind_members(w);
    return w;
}

/* ---- Filling ---- */

static void upload_expert_table(const weights_source *source, const model_tensor *t)
{
    size_t n_experts = (size_t)t->n_parts;
    expert_pointers *table = xcalloc(n_experts, sizeof *table);
    for (size_t i = 0; i < n_experts; i++) {
        matrix expert = part_matrix(source, t, i);
        table[i] = (expert_pointers){expert.data, expert.scales};
    }
    device_upload(source->dev, address(source, t->table_at), table, n_experts * sizeof *table);
    free(table);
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
    device_upload(source->dev, address(source, source->frequencies_at), frequencies, n_pairs * sizeof(float));
    free(frequencies);
}

static void close_checkpoint(weights_source *source)
{
    tensor_list_free(&source->tensors);
    checkpoint_close(source->files);
    source->files = NULL;
}

bool weights_load(model_weights *weights, dispatcher *ops, error *err)
{
    weights_source *source = weights->source;
    INVARIANT(!source->dev);
    double start = monotonic_seconds();
    device *dev = source->dev = dispatcher_device(ops);
    source->memory = device_alloc(dev, weights->device_bytes, err);
    if (!source->memory)
        return error_prefix(err, "weights");

    if (!source->files)
        fill_dummy_tensors(&source->tensors, ops, source->memory);
    else if (!load_tensors(&source->tensors, &source->config.mla, dev, source->memory, err))
        return false;
    for (size_t i = 0; i < source->tensors.count; i++)
        if (source->tensors.items[i].keeping == KEEP_EXPERTS)
            upload_expert_table(source, &source->tensors.items[i]);
    upload_rope_frequencies(source);
    /* Another thread may run the model. Left idle, this one's team would count against the cores, and
     * OpenMP would then put that thread's team to sleep between operations. */
    omp_pause_resource_all(omp_pause_soft);
    if (!device_wait(dev, err))
        return false;

    log_info("%s: %.2f GB in %.1f s", source->files ? "loaded the weights" : "made random dummy weights",
             (double)weights->device_bytes / 1e9, monotonic_seconds() - start);
    bind_members(weights);
    close_checkpoint(source);
    return true;
}

void weights_free(model_weights *weights)
{
    if (!weights)
        return;
    close_checkpoint(weights->source);
    if (weights->source->memory)
        device_free(weights->source->dev, weights->source->memory);
    free(weights->source);
    free(weights->layers);
    free(weights->tower.blocks);
    free(weights);
}
