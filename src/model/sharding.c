#include "model/sharding.h"

#include "base/log.h"

/* What every GPU kernel takes as a matrix's input width. */
enum { LEAST_COLUMNS = 16 };

static bool heads_allow(const model_config *c, int32_t size)
{
    int32_t n_kv = c->gqa.n_kv_heads;
    return c->kda.n_heads % size == 0 && c->mla.n_heads % size == 0 && c->gqa.n_heads % size == 0 &&
           (n_kv % size == 0 || size % n_kv == 0);
}

static bool check_layout(const model_config *c, error *err)
{
    if (c->rank.spreads_experts && c->moe.n_experts == 0)
        return fail(err, "--enable-expert-parallel needs experts, and %s has none",
                    architecture_name(c->architecture));
    if (heads_allow(c, c->rank.group_size))
        return true;
    buffer sizes = {0};
    for (int32_t size = 1; size <= MAX(c->mla.n_heads, c->gqa.n_heads); size++)
        if (heads_allow(c, size))
            buffer_printf(&sizes, "%s%d", size > 1 ? ", " : "", size);
    fail(err, "--tensor-parallel-size %d does not divide this model's heads; it may be %s",
         c->rank.group_size, sizes.data);
    buffer_free(&sizes);
    return false;
}

static int32_t count_slices(const model_tensor *t, const model_config *c)
{
    return t->has_kv_heads ? MIN(c->rank.group_size, c->gqa.n_kv_heads) : c->rank.group_size;
}

static bool can_slice(const model_tensor *t, const model_config *c)
{
    int64_t size = t->shape.sizes[t->splits_columns], unit = 1;
    /* Halves of kv_b_proj are widened as they load. */
    if (t->stored_format == FORMAT_FP8_BLOCK && t->keeping != KEEP_K_UP && t->keeping != KEEP_V_UP)
        unit = FP8_BLOCK;
    else if (t->splits_columns)
        unit = MAX(format_block_values(t->stored_format), LEAST_COLUMNS);
    return size % (count_slices(t, c) * unit) == 0;
}

static void choose_splits(const tensor_list *list, model_config *c)
{
    static const char *const names[N_SPLITS] = {[SPLIT_KDA] = "linear attention",
                                                [SPLIT_MLA] = "sparse attention",
                                                [SPLIT_GQA] = "attention",
                                                [SPLIT_DENSE] = "the dense feed-forward blocks",
                                                [SPLIT_SHARED] = "the shared experts",
                                                [SPLIT_HEAD] = "the head"};
    const model_tensor *obstacles[N_SPLITS] = {NULL};
    for (const model_tensor *t = list->items; t < list->items + list->count; t++) {
        if (t->split == SPLIT_NONE || (t->split == SPLIT_ROUTED && c->rank.spreads_experts))
            continue;
        if (!obstacles[t->split] && !can_slice(t, c))
            obstacles[t->split] = t;
        c->is_split[t->split] = !obstacles[t->split];
    }
    for (split_set set = 0; set < N_SPLITS; set++)
        if (obstacles[set])
            log_warning("%s in %s cannot be cut into %d slices of whole blocks, so %s%s",
                        obstacles[set]->name, format_name(obstacles[set]->stored_format),
                        count_slices(obstacles[set], c),
                        names[set] ? "every rank has all of " : "the routed experts are dealt out whole",
                        names[set] ? names[set] : "");
}

static void deal_experts(model_config *c)
{
    const rank_place *r = &c->rank;
    int32_t n_groups = r->spreads_experts ? r->n_groups : 1;
    int32_t n_holders = c->is_split[SPLIT_ROUTED] ? 1 : n_groups * r->group_size;
    int32_t holder = (r->group * r->group_size + r->index) % n_holders;
    c->moe.first_own = c->moe.n_experts * holder / n_holders;
    c->moe.n_own = c->moe.n_experts * (holder + 1) / n_holders - c->moe.first_own;
}

static void narrow_tensor(model_tensor *t, const model_config *c)
{
    if (t->keeping == KEEP_EXPERTS) {
        t->n_parts = c->moe.n_own;
        if (t->stored)
            memmove(t->stored, t->stored + c->moe.first_own, (size_t)t->n_parts * sizeof *t->stored);
    }
    if (!c->is_split[t->split])
        return;
    int32_t n_slices = count_slices(t, c);
    t->shape.sizes[t->splits_columns] /= n_slices;
    for (int32_t part = 0; t->stored && part < t->n_parts; part++)
        stored_matrix_slice(&t->stored[part], t->splits_columns,
                            c->rank.index * n_slices / c->rank.group_size, n_slices);
}

static void narrow_config(model_config *c)
{
    int32_t *const sizes[N_SPLITS] = {[SPLIT_KDA] = &c->kda.n_heads,         [SPLIT_MLA] = &c->mla.n_heads,
                                      [SPLIT_GQA] = &c->gqa.n_heads,         [SPLIT_DENSE] = &c->dense_width,
                                      [SPLIT_SHARED] = &c->moe.shared_width, [SPLIT_ROUTED] = &c->moe.width};
    for (split_set set = 0; set < N_SPLITS; set++)
        if (c->is_split[set] && sizes[set])
            *sizes[set] /= c->rank.group_size;
    c->n_whole_kv_heads = c->gqa.n_kv_heads;
    if (c->is_split[SPLIT_GQA]) {
        c->first_kv_head = c->gqa.n_kv_heads * c->rank.index / c->rank.group_size;
        c->gqa.n_kv_heads = MAX(c->gqa.n_kv_heads / c->rank.group_size, 1);
    }
}

bool shard_model(tensor_list *list, model_config *config, error *err)
{
    config->rank.group_size = MAX(config->rank.group_size, 1);
    config->rank.n_groups = MAX(config->rank.n_groups, 1);
    if (!check_layout(config, err))
        return false;
    if (config->rank.group_size > 1)
        choose_splits(list, config);
    deal_experts(config);
    for (model_tensor *t = list->items; t < list->items + list->count; t++)
        narrow_tensor(t, config);
    narrow_config(config);
    return true;
}
