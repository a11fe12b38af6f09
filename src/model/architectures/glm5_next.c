/* Glm5NextForConditionalGeneration, which is GLM-5.3-Flash. Three KDA layers alternate with one layer of
 * sparse MLA, which has no RoPE and whose indexer pools its keys. The residual is mHC, and there is a vision
 * encoder.
 */
#include "model/architectures/glm5_next.h"

#include "model/architectures/glm_common.h"
#include "ops/ops.h"

#include <float.h>

enum { MLA_INTERVAL = 4, MAX_SINKHORN_ITERS = 1000 };

static void set_defaults(checkpoint_config *c)
{
    glm_set_defaults(c);
    c->n_layers = 45;
    c->hidden_size = 4096;
    c->max_positions = 1048576;
    c->swiglu_limit = 10;
    c->residual = (residual_config){.n_streams = 4, .sinkhorn_iters = 20, .mix_eps = 1e-6F};
    c->kda = (kda_config){.n_heads = 64, .head_dim = 128, .conv_kernel_size = 4, .gate_bound = -5};
    c->mla.q_rank = 1536;
    c->mla.nope_dim = 256;
    c->indexer.pool = 16;
    c->indexer.has_pool_weights = true;
    c->moe.n_experts = 288;
}

/* The released config nests these settings in linear_attn_config, and transformers saves them at the top
 * level. As in transformers, the nested ones take precedence. */
static bool read_kda(kda_config *kda, const json_object *text, error *err)
{
    json_object *nested = NULL;
    bool has_safe_gate = true;
    if (!config_get_size(text, "linear_num_heads", MAX_HEADS, &kda->n_heads, err) ||
        !config_get_size(text, "linear_head_dim", MAX_HEAD_DIM, &kda->head_dim, err) ||
        !config_get_size(text, "linear_conv_kernel_dim", MAX_SMALL, &kda->conv_kernel_size, err) ||
        !config_get_float(text, "linear_lower_bound", -FLT_MAX, 0, &kda->gate_bound, err) ||
        !json_get_object(text, "linear_attn_config", &nested, err))
        return false;
    if (!config_get_size(nested, "num_heads", MAX_HEADS, &kda->n_heads, err) ||
        !config_get_size(nested, "head_dim", MAX_HEAD_DIM, &kda->head_dim, err) ||
        !config_get_size(nested, "short_conv_kernel_size", MAX_SMALL, &kda->conv_kernel_size, err) ||
        !config_get_float(nested, "gate_lower_bound", -FLT_MAX, 0, &kda->gate_bound, err) ||
        !json_get_bool(nested, "safe_gate", &has_safe_gate, err))
        return error_prefix(err, "linear_attn_config");

    /* A null bound means an unbounded gate, unless safe_gate restores the default. */
    const char *null_key = config_is_null(nested, "gate_lower_bound") ? "gate_lower_bound" : NULL;
    if (!json_field(nested, "gate_lower_bound") && config_is_null(text, "linear_lower_bound"))
        null_key = "linear_lower_bound";
    return !null_key || (nested && has_safe_gate) ||
           fail(err, "%s is null, but glim supports only a bounded forget gate", null_key);
}

static bool read_key_pooling(indexer_config *indexer, const json_object *text, error *err)
{
    if (!config_get_size(text, "index_kpool", MAX_WIDTH, &indexer->pool, err))
        return false;
    if (PAGE_TOKENS % indexer->pool != 0 || indexer->top_k % indexer->pool != 0)
        return fail(err, "index_kpool is %d, but must divide index_topk (%d) and a page's tokens (%d)",
                    indexer->pool, indexer->top_k, PAGE_TOKENS);
    /* Unverified draft tokens must not enter an incomplete pool, so later draft steps skip the indexer. This
     * can change the acceptance rate, but never the output. */
    if (indexer->pool > 1)
        indexer->drafts_share_selection = true;
    return config_expect(text, "index_kpool_compress", "true", err) &&
           config_expect(text, "index_kpool_always_select_tail", "true", err);
}

static bool read_mhc(residual_config *residual, const json_object *text, error *err)
{
    return json_get_int32(text, "hc_mult", 2, MAX_SMALL, &residual->n_streams, err) &&
           config_get_size(text, "hc_sinkhorn_iters", MAX_SINKHORN_ITERS, &residual->sinkhorn_iters, err) &&
           config_get_float(text, "hc_eps", 0, 1, &residual->mix_eps, err) &&
           config_expect(text, "mhc", "true", err);
}

bool glm5_next_read_text(checkpoint_config *c, const json_object *text, error *err)
{
    set_defaults(c);
    return glm_read_sizes(c, text, err) && read_key_pooling(&c->indexer, text, err) &&
           read_kda(&c->kda, text, err) && read_mhc(&c->residual, text, err) &&
           config_get_float(text, "swiglu_limit", FLT_MIN, FLT_MAX, &c->swiglu_limit, err) &&
           config_expect(text, "qk_rope_head_dim", "0", err) && glm_read_layers(c, text, MLA_INTERVAL, err);
}

static bool read_config(checkpoint_config *c, const json_object *root, const json_object *text, error *err)
{
    return glm5_next_read_text(c, text, err) && vision_config_read(&c->vision, root, err);
}

/* ---- GGUF ---- */

/* Early converters wrote ssm.state_size and indexer.block_size. */
static const gguf_key gguf_keys[] = {
    {"attention.head_count", "linear_num_heads", KEY_REQUIRED},
    {"linear_attention.head_count", "linear_num_heads", KEY_OPTIONAL},
    {"ssm.state_size", "linear_head_dim", KEY_OPTIONAL},
    {"kda.head_dim", "linear_head_dim", KEY_OPTIONAL},
    {"kda.gate_lower_bound", "linear_lower_bound", KEY_OPTIONAL},
    {"ssm.conv_kernel", "linear_conv_kernel_dim", KEY_OPTIONAL},
    {"attention.indexer.block_size", "index_kpool", KEY_OPTIONAL},
    {"attention.indexer.kpool", "index_kpool", KEY_OPTIONAL},
    {"attention.indexer.kpool_select_tail", "index_kpool_always_select_tail", KEY_OPTIONAL},
    {"hyper_connection.count", "hc_mult", KEY_REQUIRED},
    {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters", KEY_REQUIRED},
    {"hyper_connection.epsilon", "hc_eps", KEY_REQUIRED},
    {"swiglu_clamp_shexp", "swiglu_limit", KEY_OPTIONAL},
};

/* ds4's converter uses the same architecture name as llama.cpp, with other keys. */
static const gguf_alias ds4_keys[] = {
    {"attention.head_count_kv", "layer_types"},
    {"attention.key_length_mla", "attention.key_length"},
    {"attention.value_length_mla", "attention.value_length"},
    {"attention.indexer.kpool", "attention.indexer.pool_size"},
    {"rope.dimension_count", "attention.rope_dimension_count"},
    {"kda.head_dim", "linear_attention.head_dimension"},
    {"kda.gate_lower_bound", "linear_attention.gate_lower_bound"},
    {"ssm.conv_kernel", "linear_attention.conv_kernel"},
    {"swiglu_clamp_shexp", "swiglu_limit"},
};

static bool translate_gguf(gguf_translation *t)
{
    if (json_field(t->metadata, gguf_full_key(t, "linear_attention.head_dimension"))) {
        t->aliases = ds4_keys;
        t->n_aliases = COUNT_OF(ds4_keys);
    }
    gguf_set_int(t, "index_kpool", 4); /* what a file without the key means */
    if (!glm_translate_gguf(t))
        return false;
    int32_t n_dense = json_object_get_int(json_field(t->config, "first_k_dense_replace"));
    json_object *limit = NULL;
    if (!gguf_rename_keys(t, gguf_keys, COUNT_OF(gguf_keys)) ||
        !json_require(t->metadata, gguf_full_key(t, "attention.head_count_kv"), t->err) ||
        !gguf_name_layers(t, "attention.head_count_kv", "layer_types", "linear_attention",
                          "indexed_attention") ||
        !gguf_get_uniform(t, "swiglu_clamp_exp", MAX(n_dense, 0), &limit))
        return false;
    json_object *shared_limit = json_field(t->config, "swiglu_limit");
    if (limit && shared_limit && !json_object_equal(limit, shared_limit))
        return fail(t->err, "%s differs from swiglu_clamp_shexp, but glim supports only one limit", t->key);
    if (limit)
        json_object_object_add(t->config, "swiglu_limit", json_object_get(limit));
    return true;
}

const model_architecture ARCH_GLM5_NEXT = {
    .name = "Glm5NextForConditionalGeneration",
    .model_type = "glm5_next",
    .tensor_prefix = "model.language_model.",
    .has_mtp = true,
    .read_config = read_config,
    .gguf_names = {"glm5-next", "glm5next"},
    .translate_gguf = translate_gguf,
    .gguf_projectors = {"glm5v", "glm5next"},
};
