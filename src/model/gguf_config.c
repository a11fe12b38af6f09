/* Most keys are only renamed here. config.c checks their values, as it does those of any config. */
#include "model/gguf_config.h"

#include "model/config.h"

#include <stdio.h>
#include <string.h>

enum { GATING_UNSET = 0, GATING_SIGMOID = 2, MAX_KEY = 96 };

typedef enum { REQUIRED, OPTIONAL } need;

/* Keys follow the architecture's name. Of two that give one field, the later wins. */
typedef struct {
    const char *key, *field;
    need need;
} renaming;

static const renaming common_keys[] = {
    {"vocab_size", "vocab_size", REQUIRED},
    {"context_length", "max_position_embeddings", REQUIRED},
    {"embedding_length", "hidden_size", REQUIRED},
    {"feed_forward_length", "intermediate_size", REQUIRED},
    {"leading_dense_block_count", "first_k_dense_replace", OPTIONAL},
    {"nextn_predict_layers", "num_nextn_predict_layers", OPTIONAL},
    {"rope.dimension_count", "qk_rope_head_dim", OPTIONAL},
    {"attention.head_count", "num_attention_heads", REQUIRED},
    {"attention.q_lora_rank", "q_lora_rank", REQUIRED},
    {"attention.kv_lora_rank", "kv_lora_rank", REQUIRED},
    {"attention.value_length_mla", "v_head_dim", REQUIRED},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps", REQUIRED},
    {"attention.indexer.head_count", "index_n_heads", REQUIRED},
    {"attention.indexer.key_length", "index_head_dim", REQUIRED},
    {"attention.indexer.top_k", "index_topk", REQUIRED},
    {"expert_count", "n_routed_experts", REQUIRED},
    {"expert_used_count", "num_experts_per_tok", REQUIRED},
    {"expert_shared_count", "n_shared_experts", REQUIRED},
    {"expert_feed_forward_length", "moe_intermediate_size", REQUIRED},
    {"expert_weights_scale", "routed_scaling_factor", OPTIONAL},
    {"expert_weights_norm", "norm_topk_prob", OPTIONAL},
    {"expert_group_count", "n_group", OPTIONAL},
    {"expert_group_used_count", "topk_group", OPTIONAL},
};

static const renaming dsa_keys[] = {
    {"rope.freq_base", "rope_theta", OPTIONAL},
};

/* Early converters wrote ssm.state_size and indexer.block_size. */
static const renaming flash_keys[] = {
    {"attention.head_count", "linear_num_heads", REQUIRED},
    {"ssm.state_size", "linear_head_dim", OPTIONAL},
    {"kda.head_dim", "linear_head_dim", OPTIONAL},
    {"kda.gate_lower_bound", "linear_lower_bound", OPTIONAL},
    {"ssm.conv_kernel", "linear_conv_kernel_dim", OPTIONAL},
    {"attention.indexer.block_size", "index_kpool", OPTIONAL},
    {"attention.indexer.kpool", "index_kpool", OPTIONAL},
    {"attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", OPTIONAL},
    {"hyper_connection.count", "hc_mult", REQUIRED},
    {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", REQUIRED},
    {"hyper_connection.epsilon", "hc_eps", REQUIRED},
    {"swiglu_clamp_shexp", "swiglu_limit", OPTIONAL},
};

/* What an absent key means in GGUF, where transformers' default is another. */
static const char DEFAULTS[] =
    "{\"first_k_dense_replace\": 0, \"qk_rope_head_dim\": 0, \"routed_scaling_factor\": 1,"
    " \"norm_topk_prob\": false, \"index_kpool\": 4, \"architectures\": [], \"eos_token_id\": []}";

typedef struct {
    const json_object *metadata;
    const char *architecture;
    json_object *config;
    int32_t n_layers;
    char key[MAX_KEY]; /* the latest that was looked up */
    error *err;
} translation;

static const char *full_key(translation *t, const char *key)
{
    snprintf(t->key, sizeof t->key, "%s.%s", t->architecture, key);
    return t->key;
}

static void set_int(translation *t, const char *field, int32_t value)
{
    json_object_object_add(t->config, field, json_object_new_int(value));
}

static bool require_int(translation *t, const char *key, int32_t min, int32_t max, int32_t *out)
{
    return json_require(t->metadata, full_key(t, key), t->err) &&
           json_get_int32(t->metadata, t->key, min, max, out, t->err);
}

/* Leaves *list null if the key is absent. */
static bool get_layer_list(translation *t, const char *key, json_object **list)
{
    *list = NULL;
    if (!json_get_array(t->metadata, full_key(t, key), list, t->err))
        return false;
    return !*list || json_count(*list) >= (size_t)t->n_layers ||
           fail(t->err, "%s has %zu entries for %d layers", t->key, json_count(*list), t->n_layers);
}

/* A key may have a value for each layer. From `first_layer` on, they must be the same. */
static bool get_uniform(translation *t, const char *key, int32_t first_layer, json_object **value)
{
    json_object *list = *value = json_field(t->metadata, full_key(t, key));
    if (!json_object_is_type(list, json_type_array))
        return true;
    if (!get_layer_list(t, key, &list))
        return false;
    *value = json_object_array_get_idx(list, (size_t)t->n_layers - 1);
    for (int32_t i = first_layer; i < t->n_layers; i++)
        if (!json_object_equal(json_object_array_get_idx(list, (size_t)i), *value))
            return fail(t->err, "%s differs between layers, but glim supports only one value", t->key);
    return true;
}

static bool rename_keys(translation *t, const renaming *keys, size_t count)
{
    for (const renaming *r = keys; r < keys + count; r++) {
        json_object *value = NULL;
        if (!get_uniform(t, r->key, 0, &value) ||
            (r->need == REQUIRED && !json_require(t->metadata, t->key, t->err)))
            return false;
        if (value)
            json_object_object_add(t->config, r->field, json_object_get(value));
    }
    return true;
}

/* Names each layer's kind by whether its entry in a list is zero. */
static bool name_layers(translation *t, const char *key, const char *field, const char *if_zero,
                        const char *otherwise)
{
    json_object *list = NULL;
    if (!get_layer_list(t, key, &list))
        return false;
    if (!list)
        return true;
    json_object *names = json_object_new_array();
    for (size_t i = 0; i < (size_t)t->n_layers; i++) {
        bool is_zero = json_object_get_int(json_object_array_get_idx(list, i)) == 0;
        json_object_array_add(names, json_object_new_string(is_zero ? if_zero : otherwise));
    }
    json_object_object_add(t->config, field, names);
    return true;
}

/* block_count includes the MTP layers. */
static bool count_layers(translation *t)
{
    int32_t n_blocks = 0, n_mtp_layers = 0;
    if (!require_int(t, "block_count", 1, MAX_LAYERS, &n_blocks) ||
        !json_get_int32(t->metadata, full_key(t, "nextn_predict_layers"), 0, n_blocks - 1, &n_mtp_layers,
                        t->err))
        return false;
    t->n_layers = n_blocks - n_mtp_layers;
    set_int(t, "num_hidden_layers", t->n_layers);
    return true;
}

static bool translate_common(translation *t)
{
    int32_t rope_dim = 0, head_dim = 0, gating = GATING_UNSET;
    if (!count_layers(t) || !rename_keys(t, common_keys, COUNT_OF(common_keys)) ||
        !name_layers(t, "attention.indexer.types", "indexer_types", "shared", "full") ||
        !json_get_int32(t->metadata, full_key(t, "rope.dimension_count"), 0, INT32_MAX, &rope_dim, t->err) ||
        !require_int(t, "attention.key_length_mla", 1, INT32_MAX, &head_dim) ||
        !json_get_int32(t->metadata, full_key(t, "expert_gating_func"), 0, INT32_MAX, &gating, t->err))
        return false;
    set_int(t, "qk_nope_head_dim", head_dim - rope_dim);
    return gating == GATING_UNSET || gating == GATING_SIGMOID ||
           fail(t->err, "%s is %d, but glim supports only %d, the sigmoid", t->key, gating, GATING_SIGMOID);
}

static bool translate_dsa(translation *t)
{
    /* Files without indexer.types have an indexer in every layer, though GLM-5.2 must use only one in four.
     * Its longer context is all that tells it from GLM-5 and 5.1. */
    if (json_object_get_int64(json_field(t->config, "max_position_embeddings")) >= 1 << 20) {
        set_int(t, "index_topk_freq", 4);
        set_int(t, "index_skip_topk_offset", 3);
        json_object_object_add(t->config, "index_share_for_mtp_iteration", json_object_new_boolean(true));
    }
    const json_object *scaling = json_field(t->metadata, full_key(t, "rope.scaling.type"));
    if (scaling && !json_is_text(scaling, "none"))
        return fail(t->err, "%s is \"%.200s\", but glim supports only \"none\"", t->key,
                    json_span(scaling).data);
    return rename_keys(t, dsa_keys, COUNT_OF(dsa_keys));
}

static bool translate_flash(translation *t)
{
    int32_t n_dense = json_object_get_int(json_field(t->config, "first_k_dense_replace"));
    json_object *limit = NULL;
    if (!rename_keys(t, flash_keys, COUNT_OF(flash_keys)) ||
        !json_require(t->metadata, full_key(t, "attention.head_count_kv"), t->err) ||
        !name_layers(t, "attention.head_count_kv", "layer_types", "linear_attention",
                     "deepseek_sparse_attention") ||
        !get_uniform(t, "swiglu_clamp_exp", MAX(n_dense, 0), &limit))
        return false;
    json_object *shared_limit = json_field(t->config, "swiglu_limit");
    if (limit && shared_limit && !json_object_equal(limit, shared_limit))
        return fail(t->err, "%s differs from swiglu_clamp_shexp, but glim supports only one limit", t->key);
    if (limit)
        json_object_object_add(t->config, "swiglu_limit", json_object_get(limit));
    return true;
}

/* The converter spreads eos_token_id over three keys. */
static void translate_generation(translation *t)
{
    static const char *const end_keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                           "tokenizer.ggml.eom_token_id"};
    static const renaming sampling_keys[] = {
        {"general.sampling.temp", "temperature", OPTIONAL},
        {"general.sampling.top_p", "top_p", OPTIONAL},
        {"general.sampling.top_k", "top_k", OPTIONAL},
        {"general.sampling.min_p", "min_p", OPTIONAL},
        {"general.sampling.penalty_repeat", "repetition_penalty", OPTIONAL},
    };
    for (size_t i = 0; i < COUNT_OF(end_keys); i++) {
        json_object *id = json_field(t->metadata, end_keys[i]);
        if (id)
            json_object_array_add(json_field(t->config, "eos_token_id"), json_object_get(id));
    }
    for (const renaming *r = sampling_keys; r < sampling_keys + COUNT_OF(sampling_keys); r++)
        json_object_object_add(t->config, r->field, json_object_get(json_field(t->metadata, r->key)));
}

json_object *config_from_gguf(const json_object *metadata, error *err)
{
    const json_object *name = json_field(metadata, "general.architecture");
    bool is_flash = json_is_text(name, "glm5-next") || json_is_text(name, "glm5next");
    if (!is_flash && !json_is_text(name, "glm-dsa")) {
        fail(err, "unknown architecture \"%.200s\"; in GGUF, glim runs glm5-next, glm5next and glm-dsa",
             json_span(name).data);
        return NULL;
    }
    translation t = {metadata, json_span(name).data, json_parse_object(span_of(DEFAULTS), err), .err = err};
    json_object_array_add(
        json_field(t.config, "architectures"),
        json_object_new_string(architecture_name(is_flash ? ARCHITECTURE_FLASH : ARCHITECTURE_DSA)));
    translate_generation(&t);
    if (translate_common(&t) && (is_flash ? translate_flash(&t) : translate_dsa(&t)))
        return t.config;
    json_object_put(t.config);
    return NULL;
}
