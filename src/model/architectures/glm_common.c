#include "model/architectures/glm_common.h"

#include <float.h>
#include <string.h>

/* ---- Sizes ---- */

void glm_set_defaults(checkpoint_config *c)
{
    c->vocab_size = 154880;
    c->dense_width = 12288;
    c->norm_eps = 1e-5F;
    c->mla = (mla_config){.n_heads = 64, .kv_rank = 512, .v_dim = 256};
    c->indexer =
        (indexer_config){.n_heads = 32, .head_dim = 128, .top_k = 2048, .pool = 1, .norm_eps = 1e-6F};
    c->moe = (moe_config){.top_k = 8, .width = 2048, .normalise = true, .scale = 2.5F};
}

static bool read_attention(checkpoint_config *c, const json_object *text, error *err)
{
    if (config_is_null(text, "q_lora_rank"))
        return fail(err, "q_lora_rank is null, but the indexer reads the query's latent");
    return config_get_size(text, "num_attention_heads", MAX_HEADS, &c->mla.n_heads, err) &&
           config_get_size(text, "q_lora_rank", MAX_WIDTH, &c->mla.q_rank, err) &&
           config_get_size(text, "kv_lora_rank", MAX_HEAD_DIM, &c->mla.kv_rank, err) &&
           config_get_size(text, "qk_nope_head_dim", MAX_HEAD_DIM, &c->mla.nope_dim, err) &&
           config_get_size(text, "v_head_dim", MAX_HEAD_DIM, &c->mla.v_dim, err) &&
           config_get_size(text, "index_n_heads", MAX_HEADS, &c->indexer.n_heads, err) &&
           config_get_size(text, "index_head_dim", MAX_HEAD_DIM, &c->indexer.head_dim, err) &&
           config_get_size(text, "index_topk", MAX_WIDTH, &c->indexer.top_k, err) &&
           config_get_flag(text, "index_share_for_mtp_iteration", &c->indexer.drafts_share_selection, err);
}

static bool read_moe(moe_config *moe, const json_object *text, error *err)
{
    int32_t n_shared = 1;
    if (!config_get_size(text, "n_routed_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !config_get_size(text, "num_local_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !config_get_size(text, "num_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !config_get_size(text, "num_experts_per_tok", MAX_EXPERTS, &moe->top_k, err) ||
        !config_get_size(text, "moe_intermediate_size", MAX_WIDTH, &moe->width, err) ||
        !config_get_size(text, "n_shared_experts", MAX_SMALL, &n_shared, err) ||
        !config_get_flag(text, "norm_topk_prob", &moe->normalise, err) ||
        !config_get_float(text, "routed_scaling_factor", 0, FLT_MAX, &moe->scale, err))
        return false;
    moe->shared_width = n_shared * moe->width;
    if (moe->top_k > moe->n_experts)
        return fail(err, "num_experts_per_tok is %d, but there are %d experts", moe->top_k, moe->n_experts);
    return config_expect(text, "n_group", "1", err) && config_expect(text, "topk_group", "1", err) &&
           config_expect(text, "scoring_func", "\"sigmoid\"", err) &&
           config_expect(text, "topk_method", "\"noaux_tc\"", err);
}

bool glm_read_sizes(checkpoint_config *c, const json_object *text, error *err)
{
    return config_read_decoder(c, text, err) && read_attention(c, text, err) && read_moe(&c->moe, text, err);
}

/* ---- Layers ---- */

/* The names that a per-layer list may hold. The first means true, and all the others mean false. Sparse
 * attention is "indexed_attention" since transformers 5.18, and had the last two names before. */
static const char *const IS_KDA[] = {"linear_attention", "indexed_attention", "deepseek_sparse_attention",
                                     "full_attention", NULL};
static const char *const IS_DENSE[] = {"dense", "sparse", NULL};
static const char *const HAS_INDEXER[] = {"full", "shared", NULL};

/* Sets out[layer] from the list under `key`, if there is one. Extra entries are ignored, so that lowering
 * num_hidden_layers is enough to shorten a model. */
static bool read_layer_list(const json_object *text, const char *key, const char *const *names,
                            int32_t n_layers, bool *out, error *err)
{
    json_object *list = NULL;
    if (!json_get_array(text, key, &list, err))
        return false;
    if (list && json_object_array_length(list) < (size_t)n_layers)
        return fail(err, "%s has %zu entries for %d layers", key, json_object_array_length(list), n_layers);
    for (int32_t i = 0; list && i < n_layers; i++) {
        const json_object *entry = json_object_array_get_idx(list, (size_t)i);
        const char *const *name = names;
        while (*name && !json_is_text(entry, *name))
            name++;
        if (!*name)
            return fail(err, "%s[%d] is \"%.200s\", but must be \"%s\" or \"%s\"", key, i,
                        json_span(entry).data, names[0], names[1]);
        out[i] = name == names;
    }
    return true;
}

/* As in transformers, indexer_types overrides index_topk_pattern, which overrides index_topk_freq. */
static bool read_indexer_schedule(const json_object *text, int32_t n_layers, bool *has_indexer, error *err)
{
    if (json_field(text, "indexer_types"))
        return read_layer_list(text, "indexer_types", HAS_INDEXER, n_layers, has_indexer, err);

    const json_object *pattern = json_field(text, "index_topk_pattern");
    if (json_object_is_type(pattern, json_type_string)) {
        const char *letters = json_span(pattern).data;
        if (strspn(letters, "FS") < (size_t)n_layers)
            return fail(err, "index_topk_pattern must have an F or an S for each of %d layers", n_layers);
        for (int32_t i = 0; i < n_layers; i++)
            has_indexer[i] = letters[i] == 'F';
        return true;
    }

    int32_t frequency = 1;
    int32_t offset = 2;
    if (!json_get_int32(text, "index_topk_freq", 0, INT32_MAX, &frequency, err) ||
        !json_get_int32(text, "index_skip_topk_offset", 0, INT32_MAX, &offset, err))
        return false;
    for (int32_t i = 0; i < n_layers; i++)
        has_indexer[i] = MAX(i - offset + 1, 0) % MAX(frequency, 1) == 0;
    return read_layer_list(text, "index_topk_pattern", HAS_INDEXER, n_layers, has_indexer, err);
}

bool glm_read_layers(checkpoint_config *c, const json_object *text, int32_t mla_interval, error *err)
{
    bool is_kda[MAX_LAYERS] = {0};
    bool is_dense[MAX_LAYERS] = {0};
    bool has_indexer[MAX_LAYERS] = {0};
    int32_t n_dense = 3;
    if (!json_get_int32(text, "first_k_dense_replace", 0, INT32_MAX, &n_dense, err))
        return false;
    for (int32_t i = 0; i < c->n_layers; i++) {
        is_kda[i] = (i + 1) % mla_interval != 0;
        is_dense[i] = i < n_dense;
    }
    if (!read_layer_list(text, "layer_types", IS_KDA, c->n_layers, is_kda, err) ||
        !read_layer_list(text, "mlp_layer_types", IS_DENSE, c->n_layers, is_dense, err) ||
        !read_indexer_schedule(text, c->n_layers, has_indexer, err))
        return false;

    for (int32_t i = 0; i < c->n_layers; i++) {
        if (is_kda[i] && c->kda.n_heads == 0)
            return fail(err, "layer_types[%d] is linear attention, which %s lacks", i, c->architecture->name);
        if (!is_kda[i] && !has_indexer[i] && (i == 0 || is_kda[i - 1]))
            return fail(err, "indexer_types[%d] is shared, but no sparse attention comes just before it", i);
        c->layers[i] = (layer_config){
            .mixer = is_kda[i] ? MIXER_KDA : MIXER_MLA,
            .feed_forward = is_dense[i] ? FEED_FORWARD_DENSE : FEED_FORWARD_EXPERTS,
            .has_indexer = !is_kda[i] && has_indexer[i],
        };
    }
    return true;
}

/* ---- GGUF ---- */

enum { GATING_UNSET = 0, GATING_SIGMOID = 2 };

static const gguf_key gguf_keys[] = {
    {"vocab_size", "vocab_size", KEY_REQUIRED},
    {"context_length", "max_position_embeddings", KEY_REQUIRED},
    {"embedding_length", "hidden_size", KEY_REQUIRED},
    {"feed_forward_length", "intermediate_size", KEY_REQUIRED},
    {"leading_dense_block_count", "first_k_dense_replace", KEY_OPTIONAL},
    {"nextn_predict_layers", "num_nextn_predict_layers", KEY_OPTIONAL},
    {"rope.dimension_count", "qk_rope_head_dim", KEY_OPTIONAL},
    {"attention.head_count", "num_attention_heads", KEY_REQUIRED},
    {"attention.q_lora_rank", "q_lora_rank", KEY_REQUIRED},
    {"attention.kv_lora_rank", "kv_lora_rank", KEY_REQUIRED},
    {"attention.value_length_mla", "v_head_dim", KEY_REQUIRED},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", KEY_REQUIRED},
    {"attention.indexer.head_count", "index_n_heads", KEY_REQUIRED},
    {"attention.indexer.key_length", "index_head_dim", KEY_REQUIRED},
    {"attention.indexer.top_k", "index_topk", KEY_REQUIRED},
    {"expert_count", "n_routed_experts", KEY_REQUIRED},
    {"expert_used_count", "num_experts_per_tok", KEY_REQUIRED},
    {"expert_shared_count", "n_shared_experts", KEY_REQUIRED},
    {"expert_feed_forward_length", "moe_intermediate_size", KEY_REQUIRED},
    {"expert_weights_scale", "routed_scaling_factor", KEY_OPTIONAL},
    {"expert_weights_norm", "norm_topk_prob", KEY_OPTIONAL},
    {"expert_group_count", "n_group", KEY_OPTIONAL},
    {"expert_group_used_count", "topk_group", KEY_OPTIONAL},
};

/* Where a key's absence means something else in GGUF than in transformers. */
static void set_gguf_defaults(gguf_translation *t)
{
    gguf_set_int(t, "first_k_dense_replace", 0);
    gguf_set_int(t, "qk_rope_head_dim", 0);
    gguf_set_int(t, "routed_scaling_factor", 1);
    json_object_object_add(t->config, "norm_topk_prob", json_object_new_boolean(false));
}

bool glm_translate_gguf(gguf_translation *t)
{
    int32_t rope_dim = 0;
    int32_t head_dim = 0;
    int32_t gating = GATING_UNSET;
    set_gguf_defaults(t);
    if (!gguf_rename_keys(t, gguf_keys, COUNT_OF(gguf_keys)) ||
        !gguf_name_layers(t, "attention.indexer.types", "indexer_types", "shared", "full") ||
        !json_get_int32(t->metadata, gguf_full_key(t, "rope.dimension_count"), 0, INT32_MAX, &rope_dim,
                        t->err) ||
        !gguf_require_int(t, "attention.key_length_mla", 1, INT32_MAX, &head_dim) ||
        !json_get_int32(t->metadata, gguf_full_key(t, "expert_gating_func"), 0, INT32_MAX, &gating, t->err))
        return false;
    gguf_set_int(t, "qk_nope_head_dim", head_dim - rope_dim);
    return gating == GATING_UNSET || gating == GATING_SIGMOID ||
           fail(t->err, "%s is %d, but glim supports only %d, the sigmoid", t->key, gating, GATING_SIGMOID);
}
