#include "model/loader/sharding.h"

#include "base/log.h"
#include "model/loader/stages.h"

#include <stdlib.h>

/* Every GPU kernel accepts a matrix whose input width is a multiple of this. */
enum { MIN_COLUMNS = 16 };

/* ---- Checking the layout ---- */

static bool divides_heads(const checkpoint_config *c, int32_t tp_size)
{
    int32_t n_kv = c->gqa.n_kv_heads;
    return c->kda.n_heads % tp_size == 0 && c->mla.n_heads % tp_size == 0 && c->gqa.n_heads % tp_size == 0 &&
           (n_kv % tp_size == 0 || tp_size % n_kv == 0);
}

static bool check_tensor_parallelism(const model_config *config, error *err)
{
    const checkpoint_config *c = &config->checkpoint;
    if (config->parallel.expert_parallel && c->moe.n_experts == 0)
        return fail(err, "--enable-expert-parallel needs experts, and %s has none", c->architecture->name);
    if (divides_heads(c, config->parallel.tp_size))
        return true;
    buffer sizes = {0};
    for (int32_t size = 1; size <= MAX(c->mla.n_heads, c->gqa.n_heads); size++)
        if (divides_heads(c, size))
            buffer_printf(&sizes, "%s%d", size > 1 ? ", " : "", size);
    fail(err, "--tensor-parallel-size %d does not divide this model's heads; it may be %s",
         config->parallel.tp_size, sizes.data);
    buffer_free(&sizes);
    return false;
}

/* A rank holds an equal run of every page, in whole pools. With fewer selected tokens than the minimum, a
 * rank could have to rank its only key, for which `select` computes no logit. */
static bool check_context_parallelism(const model_config *config, error *err)
{
    enum { MIN_TOP_K = 2 * PAGE_TOKENS };
    const checkpoint_config *c = &config->checkpoint;
    int32_t size = config_kv_shard(config).size;
    if (size == 1)
        return true;
    if (!config_has_mixer(config, MIXER_MLA))
        return fail(err, "--decode-context-parallel-size needs latent attention, and %s has none",
                    c->architecture->name);
    if (config->parallel.tp_size % size != 0)
        return fail(err,
                    "--decode-context-parallel-size %d does not divide --tensor-parallel-size %d, whose "
                    "ranks it uses",
                    size, config->parallel.tp_size);
    if (PAGE_TOKENS / c->indexer.pool % size != 0)
        return fail(err, "--decode-context-parallel-size %d does not divide the %d index keys of a page",
                    size, PAGE_TOKENS / c->indexer.pool);
    return c->indexer.top_k >= MIN_TOP_K ||
           fail(err,
                "--decode-context-parallel-size needs an index_topk of at least %d, and this model's is %d",
                MIN_TOP_K, c->indexer.top_k);
}

static bool check_layers(const model_config *config, error *err)
{
    index_range layers = config_local_layers(config);
    INVARIANT(layers.first >= 0 && layers.first < layers.end && layers.end <= config->checkpoint.n_layers);
    return stage_can_start_at(config, layers.first) ||
           fail(err, "a pipeline stage cannot start at layer %d, which shares an earlier layer's indexer",
                layers.first);
}

/* ---- Slicing ---- */

static int32_t count_slices(const model_tensor *t, const model_config *config)
{
    int32_t tp_size = config->parallel.tp_size;
    return t->has_kv_heads ? MIN(tp_size, config->checkpoint.gqa.n_kv_heads) : tp_size;
}

static bool can_slice(const model_tensor *t, const model_config *config)
{
    int64_t unit = 1;
    /* The halves of kv_b_proj are dequantised as they load, so their FP8 blocks do not matter. */
    if (t->stored_format == FORMAT_FP8_BLOCK && t->keeping != KEEP_K_UP && t->keeping != KEEP_V_UP)
        unit = FP8_BLOCK;
    else if (t->splits_columns)
        unit = MAX(format_block_values(t->stored_format), MIN_COLUMNS);
    return t->shape.sizes[t->splits_columns] % (count_slices(t, config) * unit) == 0;
}

static void choose_splits(const tensor_list *list, model_config *config)
{
    static const char *const fallbacks[N_SPLITS] = {
        [SPLIT_KDA] = "every rank has all of linear attention",
        [SPLIT_MLA] = "every rank has all of sparse attention",
        [SPLIT_GQA] = "every rank has all of attention",
        [SPLIT_DENSE] = "every rank has all of the dense feed-forward blocks",
        [SPLIT_SHARED] = "every rank has all of the shared experts",
        [SPLIT_ROUTED] = "the routed experts are distributed whole, as with expert parallelism",
        [SPLIT_LM_HEAD] = "every rank has all of the LM head",
    };
    const model_tensor *unsliceable[N_SPLITS] = {NULL};
    for (const model_tensor *t = list->items; t < list->items + list->count; t++) {
        if (t->split == SPLIT_NONE || (t->split == SPLIT_ROUTED && config->parallel.expert_parallel))
            continue;
        if (!unsliceable[t->split] && !can_slice(t, config))
            unsliceable[t->split] = t;
        config->parallel.is_split[t->split] = !unsliceable[t->split];
    }
    for (split_set set = 0; set < N_SPLITS; set++) {
        const model_tensor *t = unsliceable[set];
        if (t)
            log_warning("%s in %s cannot be cut into %d slices of whole blocks, so %s", t->name,
                        format_name(t->stored_format), count_slices(t, config), fallbacks[set]);
    }
}

static void slice_tensor(model_tensor *t, const model_config *config)
{
    const parallel_config *parallel = &config->parallel;
    if (t->keeping == KEEP_EXPERTS) {
        index_range experts = config_local_experts(config);
        t->n_parts = range_count(experts);
        if (t->stored)
            memmove(t->stored, t->stored + experts.first, (size_t)t->n_parts * sizeof *t->stored);
    }
    if (!parallel->is_split[t->split])
        return;
    int32_t n_slices = count_slices(t, config);
    int32_t slice = parallel->tp_rank * n_slices / parallel->tp_size;
    t->shape.sizes[t->splits_columns] /= n_slices;
    for (int32_t part = 0; t->stored && part < t->n_parts; part++)
        stored_matrix_slice(&t->stored[part], t->splits_columns, slice, n_slices);
}

/* ---- Pipeline stages ---- */

bool shard_has_tensor(const model_tensor *t, const model_config *config)
{
    if (t->is_vision)
        return config_is_first_stage(config);
    if (t->layer != NO_LAYER)
        return config_has_layer(config, t->layer);
    if (t->keeping != KEEP_EMBEDDING)
        return config_is_last_stage(config);
    /* The last stage also needs the embedding as a tied LM head, or for the drafter's tokens. */
    bool is_reused = config->checkpoint.ties_embeddings || config->options.max_drafts > 0;
    return config_is_first_stage(config) || (config_is_last_stage(config) && is_reused);
}

bool shard_model(tensor_list *list, model_config *config, error *err)
{
    config->parallel.tp_size = MAX(config->parallel.tp_size, 1);
    config->parallel.pp_size = MAX(config->parallel.pp_size, 1);
    config->parallel.dp_size = MAX(config->parallel.dp_size, 1);
    if (!check_tensor_parallelism(config, err) || !check_context_parallelism(config, err) ||
        !check_layers(config, err))
        return false;
    if (config->parallel.tp_size > 1)
        choose_splits(list, config);

    size_t n_local = 0;
    for (model_tensor *t = list->items; t < list->items + list->count; t++) {
        if (shard_has_tensor(t, config)) {
            slice_tensor(t, config);
            list->items[n_local++] = *t;
        } else {
            free(t->stored);
        }
    }
    list->count = n_local;
    return true;
}
