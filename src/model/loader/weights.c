/* Places every tensor in an allocation, has it filled, and points the model's structs into it. */
#include "model/weights.h"

#include "base/log.h"
#include "model/loader/checkpoint_validation.h"
#include "model/loader/draft_model.h"
#include "model/loader/dummy_weights.h"
#include "model/loader/loading.h"
#include "model/loader/sharding.h"
#include "model/loader/stages.h"

#include <math.h>
#include <omp.h>
#include <stdlib.h>

enum { WEIGHT_ALIGNMENT = 256, PADDED_VALUES = 64 };

/* Tensors that share an allocation. */
typedef struct {
    tensor_list tensors;
    size_t n_bytes;
    uint8_t *memory; /* null until loading */
} tensor_arena;

typedef struct weights_source {
    model_config config;
    dtype activations;
    checkpoint *files; /* null for dummy weights, and once loaded */
    tensor_arena on_device;
    tensor_arena on_host; /* the last parts of the others' experts, whose `stored` it borrows */
    size_t frequencies_at;
    device *dev;
} weights_source;

/* ---- Placing ---- */

static size_t reserve(tensor_arena *arena, size_t n_bytes)
{
    size_t at = arena->n_bytes;
    arena->n_bytes += ROUND_UP(n_bytes, WEIGHT_ALIGNMENT);
    return at;
}

static weight_format kept_format(const model_tensor *t, const model_config *config, dtype activations)
{
    weight_format of_activations = activations == DTYPE_F32 ? FORMAT_F32 : FORMAT_BF16;
    switch (t->keeping) {
    case KEEP_FLOATS:
    case KEEP_CONV_WEIGHT:
        return FORMAT_F32;
    case KEEP_K_UP:
    case KEEP_V_UP:
    case KEEP_PADDED:
        return of_activations;
    case KEEP_MIXING:
        return t->stored_format == FORMAT_BF16 ? FORMAT_BF16 : of_activations;
    default:
        break;
    }
    if (config->options.quantises_to_fp8 && t->may_become_fp8 && !format_is_quantised(t->stored_format))
        return FORMAT_FP8_BLOCK;
    /* Every GPU kernel would round these to BF16 for the tensor cores, and the fastest need that in memory.
     */
    bool is_wide = t->stored_format == FORMAT_F16 || t->stored_format == FORMAT_F32;
    return config->options.rounds_to_bf16 && is_wide ? FORMAT_BF16 : t->stored_format;
}

static void place_tensor(const weights_source *source, tensor_arena *arena, model_tensor *t)
{
    const mla_config *mla = &source->config.checkpoint.mla;
    t->format = kept_format(t, &source->config, source->activations);
    t->n_out = (int32_t)t->shape.sizes[0];
    t->n_in = tensor_inputs(&t->shape);
    if (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) {
        t->n_out = config_local_heads(&source->config, SPLIT_MLA).count *
                   (t->keeping == KEEP_K_UP ? mla->kv_rank : mla->v_dim);
        t->n_in = t->keeping == KEEP_K_UP ? mla->nope_dim : mla->kv_rank;
    }
    if (t->keeping == KEEP_PADDED)
        t->n_in = ROUND_UP(t->n_in, PADDED_VALUES);
    size_t n_parts = (size_t)t->n_parts;
    t->data_at = reserve(arena, n_parts * tensor_part_bytes(t));
    t->scales_at = reserve(arena, n_parts * tensor_part_scales(t) * sizeof(float));
    t->table_at = reserve(arena, t->keeping == KEEP_EXPERTS ? n_parts * sizeof(expert_pointers) : 0);
}

static void *address(const tensor_arena *arena, size_t at)
{
    return arena->memory ? arena->memory + at : NULL;
}

static matrix part_matrix(const tensor_arena *arena, const model_tensor *t, size_t part)
{
    size_t scale_bytes = tensor_part_scales(t) * sizeof(float);
    return (matrix){t->format, t->n_out, t->n_in, address(arena, t->data_at + part * tensor_part_bytes(t)),
                    scale_bytes > 0 ? address(arena, t->scales_at + part * scale_bytes) : NULL};
}

static void *holder_of(model_weights *w, const model_tensor *t)
{
    if (t->layer == NO_LAYER)
        return w;
    return t->is_vision ? (void *)&w->vision.blocks[t->layer] : &w->layers[t->layer];
}

static void bind_member(model_weights *w, const tensor_arena *arena, const model_tensor *t)
{
    void *member = (char *)holder_of(w, t) + t->field;
    if (t->keeping == KEEP_FLOATS || t->keeping == KEEP_CONV_WEIGHT)
        *(const float **)member = address(arena, t->data_at);
    else if (t->keeping == KEEP_EXPERTS)
        *(expert_matrices *)member = (expert_matrices){part_matrix(arena, t, 0), address(arena, t->table_at)};
    else
        *(matrix *)member = part_matrix(arena, t, 0);
}

static void bind_offloaded_experts(model_weights *w, const tensor_arena *arena)
{
    const model_tensor *end = arena->tensors.items + arena->tensors.count;
    for (const model_tensor *t = arena->tensors.items, *first = t; t < end; t++) {
        bind_member(w, arena, t);
        first = t->layer == first->layer ? first : t;
        w->layers[t->layer].moe.offloaded_start = address(arena, first->data_at);
        w->layers[t->layer].moe.offloaded_bytes =
            (t + 1 < end ? t[1].data_at : arena->n_bytes) - first->data_at;
    }
}

/* Sets every member that the forward pass reads. Before there is memory, that is formats and shapes. */
static void bind_members(model_weights *w)
{
    const weights_source *source = w->source;
    const tensor_arena *arena = &source->on_device;
    bool has_lm_head = false;
    for (const model_tensor *t = arena->tensors.items; t < arena->tensors.items + arena->tensors.count; t++) {
        bind_member(w, arena, t);
        has_lm_head |= t->layer == NO_LAYER && t->field == offsetof(model_weights, lm_head);
        w->has_vision |= t->is_vision;
    }
    if (!has_lm_head && config_is_last_stage(&source->config))
        w->lm_head = w->embedding;
    if (source->config.checkpoint.rope.width > 0)
        w->rope_frequencies = address(arena, source->frequencies_at);
    if (w->n_offloaded > 0)
        bind_offloaded_experts(w, &source->on_host);
}

static void split_experts(model_weights *w, model_tensor *t)
{
    tensor_list *list = &w->source->on_host.tensors;
    t->n_parts = w->n_resident;
    if (w->n_offloaded == 0)
        return;
    list->items = xrealloc(list->items, list->count + 1, sizeof *t);
    model_tensor *offloaded = &list->items[list->count++];
    *offloaded = *t;
    offloaded->field += offsetof(moe_weights, offloaded) - offsetof(moe_weights, resident);
    offloaded->dummy_seed = w->source->on_device.tensors.count + list->count - 1;
    offloaded->n_parts = w->n_offloaded;
    offloaded->stored = t->stored ? t->stored + w->n_resident : NULL;
    place_tensor(w->source, &w->source->on_host, offloaded);
}

static bool loads_draft_model(const model_weights *w)
{
    return w->draft_model && config_is_last_stage(&w->source->config);
}

void weights_offload_experts(model_weights *weights, int32_t n_offloaded)
{
    weights_source *source = weights->source;
    tensor_arena *arena = &source->on_device;
    weights->n_resident += weights->n_offloaded - n_offloaded;
    weights->n_offloaded = n_offloaded;
    INVARIANT(!source->dev && weights->n_resident >= 0);
    arena->n_bytes = source->on_host.n_bytes = source->on_host.tensors.count = 0;
    for (model_tensor *t = arena->tensors.items; t < arena->tensors.items + arena->tensors.count; t++) {
        if (t->keeping == KEEP_EXPERTS)
            split_experts(weights, t);
        place_tensor(source, arena, t);
    }
    source->frequencies_at = reserve(arena, (size_t)source->config.checkpoint.rope.width / 2 * sizeof(float));
    weights->device_bytes =
        arena->n_bytes + (loads_draft_model(weights) ? weights->draft_model->device_bytes : 0);
    weights->host_bytes = source->on_host.n_bytes;
    bind_members(weights);
}

size_t weights_expert_bytes(const moe_weights *moe)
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
    if (source->config.checkpoint.architecture->is_draft_model)
        tensors_add_draft_model(&source->on_device.tensors, &source->config, NULL);
    else
        tensors_add_model(&source->on_device.tensors, &source->config,
                          !source->config.checkpoint.ties_embeddings);
    if (config_runs_vision(&source->config))
        tensors_add_vision(&source->on_device.tensors, &source->config);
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
           (checkpoint_validate(&source->on_device.tensors, &source->config, source->files, true, err) ||
            error_prefix(err, "%s", folder));
}

/* A mismatch matters only if the encoder is loaded. When transformers saves a checkpoint that has no vision
 * encoder, it writes a default vision_config that fits no language model. */
static bool check_vision(const tensor_list *list, const checkpoint_config *c, error *err)
{
    bool is_loaded = false;
    for (size_t i = 0; i < list->count; i++)
        is_loaded |= list->items[i].is_vision;
    return !is_loaded || (c->vision.out_width == c->hidden_size && c->vision.token_id < c->vocab_size) ||
           fail(err,
                "vision_config.out_hidden_size must equal hidden_size, and image_token_id must be in the "
                "vocabulary; to serve text alone, give --language-model-only");
}

static bool describe_draft_model(model_weights *w, bool is_dummy, error *err)
{
    if (!config_has_draft_model(&w->source->config))
        return true;
    w->draft_model = draft_model_describe(&w->source->config, is_dummy, w->source->activations, err);
    return w->draft_model != NULL;
}

static bool choose_stage(const model_weights *w, error *err)
{
    weights_source *source = w->source;
    const tensor_list *list = &source->on_device.tensors;
    if (source->config.parallel.pp_size <= 1)
        return true;
    size_t *tensor_bytes = xcalloc(list->count, sizeof *tensor_bytes);
    for (size_t i = 0; i < list->count; i++) {
        model_tensor whole = list->items[i];
        tensor_arena alone = {0};
        place_tensor(source, &alone, &whole);
        tensor_bytes[i] = alone.n_bytes;
    }
    bool ok = stages_choose(&source->config, list, tensor_bytes,
                            w->draft_model ? w->draft_model->device_bytes : 0, source->activations, err);
    free(tensor_bytes);
    return ok;
}

model_weights *weights_describe(const model_config *config, const char *folder, dtype activations, error *err)
{
    model_weights *w = xcalloc(1, sizeof *w);
    w->layers = xcalloc((size_t)config_count_layers(config), sizeof *w->layers);
    w->vision.blocks = xcalloc((size_t)config->checkpoint.vision.depth + 1, sizeof *w->vision.blocks);
    weights_source *source = w->source = xcalloc(1, sizeof *source);
    source->config = *config;
    source->activations = activations;
    if (!list_tensors(source, folder, err) ||
        !check_vision(&source->on_device.tensors, &config->checkpoint, err) ||
        !describe_draft_model(w, !folder, err) || !choose_stage(w, err) ||
        !shard_model(&source->on_device.tensors, &source->config, err)) {
        weights_free(w);
        return NULL;
    }
    parallel_config *parallel = &source->config.parallel;
    if (w->draft_model && !w->draft_model->has_lm_head)
        parallel->is_draft_split[SPLIT_LM_HEAD] = parallel->is_split[SPLIT_LM_HEAD];
    w->n_resident = range_count(config_local_experts(&source->config));
    weights_offload_experts(w, 0);
    return w;
}

const model_config *weights_config(const model_weights *weights)
{
    return &weights->source->config;
}

/* ---- Filling ---- */

/* `dev` is the one that the memory belongs to. */
static void write_expert_tables(const tensor_arena *arena, device *dev)
{
    for (const model_tensor *t = arena->tensors.items; t < arena->tensors.items + arena->tensors.count; t++) {
        size_t n_experts = t->keeping == KEEP_EXPERTS ? (size_t)t->n_parts : 0;
        expert_pointers *table = xcalloc(n_experts, sizeof *table);
        for (size_t i = 0; i < n_experts; i++) {
            matrix expert = part_matrix(arena, t, i);
            table[i] = (expert_pointers){expert.data, expert.scales};
        }
        device_upload(dev, address(arena, t->table_at), table, n_experts * sizeof *table);
        free(table);
    }
}

/* Each step rounds to F32 as it does in transformers: a million positions magnify the last bit. */
static float rope_frequency(const rope_config *rope, size_t pair)
{
    float frequency = 1.0F / powf(rope->theta, (float)(2 * pair) / (float)rope->width);
    float turns = (float)rope->original_positions / ((float)(2 * M_PI) / frequency);
    if (rope->factor == 0 || turns > rope->high_freq_factor)
        return frequency;
    float kept = fmaxf((turns - rope->low_freq_factor) / (rope->high_freq_factor - rope->low_freq_factor), 0);
    return (1 - kept) * frequency / rope->factor + kept * frequency;
}

static void upload_rope_frequencies(const weights_source *source)
{
    size_t n_pairs = (size_t)source->config.checkpoint.rope.width / 2;
    if (n_pairs == 0)
        return;
    float *frequencies = xcalloc(n_pairs, sizeof *frequencies);
    for (size_t i = 0; i < n_pairs; i++)
        frequencies[i] = rope_frequency(&source->config.checkpoint.rope, i);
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

/* A GPU that shares the host's memory would hold its weights twice if the page cache kept them too. */
static const checkpoint *files_to_keep_uncached(const weights_source *source)
{
    return device_describe(source->dev)->is_integrated ? source->files : NULL;
}

static bool fill_arena(const weights_source *source, const tensor_arena *arena, dispatcher *ops,
                       device *owner, error *err)
{
    dispatcher *gpu = device_describe(owner)->kind == DEVICE_CPU ? NULL : ops;
    if (!source->files)
        fill_dummy_tensors(&arena->tensors, ops, arena->memory);
    else if (!load_tensors(&arena->tensors, &source->config.checkpoint.mla, gpu, arena->memory,
                           files_to_keep_uncached(source), err))
        return false;
    write_expert_tables(arena, owner);
    return true;
}

static bool load_offloaded_experts(weights_source *source, dispatcher *ops, error *err)
{
    tensor_arena *arena = &source->on_host;
    arena->memory = device_alloc_host_huge(source->dev, arena->n_bytes, err);
    if (!arena->memory)
        return error_prefix(err, "experts in host memory");
    device *cpu = device_open(DEVICE_CPU, err);
    bool ok = fill_arena(source, arena, ops, cpu, err);
    device_close(cpu);
    return ok;
}

/* Commands written for vLLM give the flag with FP8 checkpoints, where it only names their format. */
static void warn_of_conversion(const weights_source *source)
{
    const tensor_list *list = &source->on_device.tensors;
    bool is_quantised = false;
    size_t n_converted = 0;
    for (const model_tensor *t = list->items; t < list->items + list->count; t++) {
        bool is_narrow = format_is_quantised(t->stored_format) || t->stored_format == FORMAT_FP8_BLOCK;
        is_quantised |= is_narrow;
        n_converted += !is_narrow && t->format == FORMAT_FP8_BLOCK;
    }
    if (source->files && is_quantised && n_converted > 0)
        log_warning(
            "--quantization fp8 converts %zu matrices that this quantised checkpoint leaves in 16 bits, "
            "which vLLM does not do. Leave the flag out to keep them as they are",
            n_converted);
}

bool weights_load(model_weights *weights, dispatcher *ops, error *err)
{
    weights_source *source = weights->source;
    INVARIANT(!source->dev);
    double start = monotonic_seconds();
    device *dev = source->dev = dispatcher_device(ops);
    warn_of_conversion(source);
    if (files_to_keep_uncached(source))
        checkpoint_drop_page_cache(source->files, true);
    source->on_device.memory = device_alloc(dev, source->on_device.n_bytes, err);
    if (!source->on_device.memory)
        return error_prefix(err, "weights");
    if ((weights->n_offloaded > 0 && !load_offloaded_experts(source, ops, err)) ||
        !fill_arena(source, &source->on_device, ops, dev, err))
        return false;
    upload_rope_frequencies(source);
    /* Another thread may run the model. Left idle, this one's team would count against the cores, and
     * OpenMP would then put that thread's team to sleep between operations. */
    omp_pause_resource_all(omp_pause_soft);
    if (!device_wait(dev, err))
        return false;

    log_info("%s%s: %.2f GB in %.1f s", source->files ? "loaded the weights" : "made random dummy weights",
             source->config.checkpoint.architecture->is_draft_model ? " of the draft model" : "",
             (double)(source->on_device.n_bytes + weights->host_bytes) / 1e9, monotonic_seconds() - start);
    bind_members(weights);
    close_checkpoint(source);
    return !loads_draft_model(weights) || draft_model_load(weights->draft_model, ops, err);
}

const checkpoint *weights_checkpoint(const model_weights *weights)
{
    INVARIANT(!weights->source->dev);
    return weights->source->files;
}

void weights_free(model_weights *weights)
{
    if (!weights)
        return;
    weights_source *source = weights->source;
    close_checkpoint(source);
    if (source->dev) {
        device_free(source->dev, source->on_device.memory);
        device_free_host_huge(source->dev, source->on_host.memory, source->on_host.n_bytes);
    }
    draft_model_free(weights->draft_model);
    free(source);
    free(weights->layers);
    free(weights->vision.blocks);
    free(weights);
}
