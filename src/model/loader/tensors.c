/* Builds the list of a model's tensors from the rules that each block declares. */
#include "model/loader/tensors.h"

#include "model/layers/residual.h"

#include <stdlib.h>

/* The format that the config implies. Only dummy weights keep it. */
static weight_format implied_format(const tensor_rule *rule, split_set set, const checkpoint_config *c)
{
    const declared_formats *declared = &c->formats;
    if (rule->keeping == KEEP_EXPERTS)
        return rule->slicing == BY_COLUMNS ? declared->experts_down : declared->experts;
    if (declared->matrices == FORMAT_FP8_BLOCK) {
        bool is_fp8 = rule->fp8 == FP8_ALL || (rule->fp8 == FP8_SOME && c->architecture->fp8_covers_indexer);
        return is_fp8 ? FORMAT_FP8_BLOCK : FORMAT_BF16;
    }
    bool is_large = rule->fp8 != FP8_NEVER || set == SPLIT_LM_HEAD || rule->keeping == KEEP_EMBEDDING;
    return is_large ? declared->matrices : FORMAT_BF16;
}

static tensor_shape shape_of(const tensor_rule *rule)
{
    tensor_shape shape = {0};
    for (size_t i = 0; i < COUNT_OF(rule->shape) && rule->shape[i] > 0; i++)
        shape.sizes[shape.rank++] = rule->shape[i];
    return shape;
}

static int32_t count_parts(const tensor_rule *rule, const checkpoint_config *c)
{
    if (rule->keeping == KEEP_EXPERTS)
        return c->moe.n_experts;
    return rule->keeping == KEEP_CONV_WEIGHT ? 3 : 1;
}

void tensors_add(tensor_scope scope, split_set set, const tensor_rule *rules, size_t count)
{
    tensor_list *list = scope.list;
    list->items = xrealloc(list->items, list->count + count, sizeof *list->items);
    for (const tensor_rule *rule = rules; rule < rules + count; rule++, list->count++)
        list->items[list->count] = (model_tensor){
            .name = rule->name,
            .layer = scope.layer,
            .is_vision = scope.is_vision,
            .keeping = rule->keeping,
            .field = rule->field,
            .shape = shape_of(rule),
            .n_parts = count_parts(rule, &scope.config->checkpoint),
            .may_become_fp8 = rule->fp8 != FP8_NEVER,
            .split = rule->slicing == REPLICATED ? SPLIT_NONE : set,
            .splits_columns = rule->slicing == BY_COLUMNS,
            .has_kv_heads = rule->slicing == BY_KV_HEADS,
            .stored_format = implied_format(rule, set, &scope.config->checkpoint),
            .dummy = rule->dummy,
            .dummy_seed = list->count,
        };
}

static void add_layer(tensor_list *list, const model_config *config, int32_t layer)
{
    tensor_scope scope = {.list = list, .config = config, .layer = layer};
    residual_list_tensors(scope);
    block_mixer(config, layer)->list_tensors(scope);
    block_feed_forward(config, layer)->list_tensors(scope);
}

static void add_mtp_layer(tensor_list *list, const model_config *config, int32_t layer)
{
    int64_t hidden = config->checkpoint.hidden_size;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"enorm.weight",            {hidden},             KEEP_FLOATS, IN_LAYER(mtp.token_norm),  REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"hnorm.weight",            {hidden},             KEEP_FLOATS, IN_LAYER(mtp.hidden_norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"eh_proj.weight",          {hidden, 2 * hidden}, KEEP_MATRIX, IN_LAYER(mtp.eh_proj),     REPLICATED, FP8_ASKED, DUMMY_UNIT},
        {"shared_head.norm.weight", {hidden},             KEEP_FLOATS, IN_LAYER(mtp.final_norm),  REPLICATED, FP8_NEVER, DUMMY_NORM},
    };
    /* clang-format on */
    add_layer(list, config, layer);
    tensors_add((tensor_scope){.list = list, .config = config, .layer = layer}, SPLIT_NONE, rules,
                COUNT_OF(rules));
}

void tensors_add_model(tensor_list *list, const model_config *config, bool has_lm_head)
{
    const checkpoint_config *c = &config->checkpoint;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"embed_tokens.weight", {c->vocab_size, c->hidden_size}, KEEP_EMBEDDING, IN_MODEL(embedding),  REPLICATED, FP8_NEVER, {0, 1.7F}},
        {"norm.weight",         {c->hidden_size},                KEEP_FLOATS,    IN_MODEL(final_norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
    };
    const tensor_rule lm_head =
        {LM_HEAD_TENSOR,        {c->vocab_size, c->hidden_size}, KEEP_MATRIX,    IN_MODEL(lm_head),    BY_ROWS,    FP8_NEVER, DUMMY_UNIT};
    /* clang-format on */
    tensor_scope scope = {.list = list, .config = config, .layer = NO_LAYER};
    tensors_add(scope, SPLIT_NONE, rules, COUNT_OF(rules));
    if (has_lm_head)
        tensors_add(scope, SPLIT_LM_HEAD, &lm_head, 1);
    for (int32_t layer = 0; layer < c->n_layers; layer++)
        add_layer(list, config, layer);
    if (config_count_layers(config) > c->n_layers)
        add_mtp_layer(list, config, c->n_layers);
}

void tensor_list_free(tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i].stored);
    free(list->items);
    *list = (tensor_list){0};
}
