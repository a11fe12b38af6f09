/* Reads and checks config.json and generation_config.json. */
#include "model/config.h"

#include "base/json.h"
#include "model/gguf_config.h"
#include "ops/ops.h"
#include "weights/checkpoint.h"
#include "weights/gguf/files.h"
#include "weights/packing.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

/* Far above any model, and low enough that no matrix's side overflows 32 bits, nor the model's bytes 64. */
enum {
    MAX_VOCAB = 1 << 22,
    MAX_WIDTH = 1 << 18,
    MAX_HEADS = 1 << 10,
    MAX_HEAD_DIM = 1 << 12,
    MAX_EXPERTS = 1 << 12,
    MAX_SMALL = 64, /* streams, taps, shared experts */
    MAX_SINKHORN_ITERS = 1000,
};

static const struct {
    const char *name, *model_type;
} architectures[] = {
    [ARCHITECTURE_FLASH] = {"Glm5NextForConditionalGeneration", "glm5_next"},
    [ARCHITECTURE_DSA] = {"GlmMoeDsaForCausalLM", "glm_moe_dsa"},
    [ARCHITECTURE_QWEN3] = {"Qwen3ForCausalLM", "qwen3"},
    [ARCHITECTURE_LLAMA] = {"LlamaForCausalLM", "llama"},
};

const char *architecture_name(architecture which)
{
    return architectures[which].name;
}

/* A key head count or head width of 0 follows from the other sizes. */
static model_config default_dense_config(architecture which)
{
    bool is_qwen = which == ARCHITECTURE_QWEN3;
    return (model_config){
        .architecture = which,
        .vocab_size = is_qwen ? 151936 : 32000,
        .hidden_size = 4096,
        .max_positions = is_qwen ? 32768 : 2048,
        .dense_width = is_qwen ? 22016 : 11008,
        .norm_eps = 1e-6F,
        .swiglu_limit = INFINITY,
        .residual = {.n_streams = 1},
        .gqa = is_qwen ? (gqa_config){32, 32, 128, .has_norms = true} : (gqa_config){.n_heads = 32},
        .rope = {.theta = 10000},
        .generation = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
        .n_layers = 32,
    };
}

static model_config default_config(architecture which)
{
    if (which != ARCHITECTURE_FLASH && which != ARCHITECTURE_DSA)
        return default_dense_config(which);
    model_config c = {
        .architecture = which,
        .vocab_size = 154880,
        .dense_width = 12288,
        .norm_eps = 1e-5F,
        .mla = {.n_heads = 64, .kv_rank = 512, .v_dim = 256},
        .indexer = {.n_heads = 32, .head_dim = 128, .top_k = 2048, .pool = 1, .norm_eps = 1e-6F},
        .moe = {.top_k = 8, .width = 2048, .normalise = true, .scale = 2.5F},
        .generation = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
    };
    if (which == ARCHITECTURE_FLASH) {
        c.n_layers = 45;
        c.hidden_size = 4096;
        c.max_positions = 1048576;
        c.swiglu_limit = 10;
        c.residual = (residual_config){.n_streams = 4, .sinkhorn_iters = 20, .mix_eps = 1e-6F};
        c.kda = (kda_config){.n_heads = 64, .head_dim = 128, .n_taps = 4, .gate_bound = -5};
        c.mla.q_rank = 1536;
        c.mla.nope_dim = 256;
        c.indexer.pool = 16;
        c.moe.n_experts = 288;
    } else {
        c.n_layers = 78;
        c.hidden_size = 6144;
        c.max_positions = 202752;
        c.swiglu_limit = INFINITY;
        c.residual.n_streams = 1;
        c.mla.q_rank = 2048;
        c.mla.nope_dim = 192;
        c.mla.rope_dim = 64;
        c.rope.theta = 10000;
        c.mla.rope_interleaved = c.indexer.rope_interleaved = true;
        c.moe.n_experts = 256;
    }
    return c;
}

/* ---- Fields ---- */

static bool get_size(const json_object *object, const char *key, int32_t max, int32_t *out, error *err)
{
    return json_get_int32(object, key, 1, max, out, err);
}

static bool get_float(const json_object *object, const char *key, double min, double max, float *out,
                      error *err)
{
    double value = *out;
    bool ok = json_get_number(object, key, min, max, &value, err);
    *out = (float)value;
    return ok;
}

static bool is_null(const json_object *object, const char *key)
{
    json_object *value = NULL;
    return object && json_object_object_get_ex(object, key, &value) && !value;
}

/* Refuses a field that is present with any value but the one that glim implements, given as JSON. */
static bool only(const json_object *object, const char *key, const char *supported, error *err)
{
    const json_object *value = json_field(object, key);
    if (!value)
        return true;
    buffer text = {0};
    json_write(&text, value, NULL);
    bool ok = strcmp(text.data, supported) == 0 ||
              fail(err, "%s is %.200s, but glim supports only %s", key, text.data, supported);
    buffer_free(&text);
    return ok;
}

/* ---- Dimensions ---- */

static bool read_architecture(const json_object *root, architecture *out, error *err)
{
    json_object *names = NULL;
    if (!json_get_array(root, "architectures", &names, err))
        return false;
    const json_object *name = names ? json_object_array_get_idx(names, 0) : json_field(root, "model_type");
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        if (json_is_text(name, names ? architectures[i].name : architectures[i].model_type)) {
            *out = (architecture)i;
            return true;
        }
    }
    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(architectures); i++)
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", architectures[i].name);
    fail(err, "unknown architecture \"%.200s\"; glim runs %s", json_span(name).data, known.data);
    buffer_free(&known);
    return false;
}

static bool get_format(const json_object *settings, const char *key, weight_format *format, error *err)
{
    for (*format = 0; (int)*format < N_FORMATS; ++*format)
        if (json_is_text(json_field(settings, key), format_name(*format)))
            return true;
    return fail(err, "%s must name a format, such as \"q8_0\"", key);
}

/* Those of the first group that holds four-bit weights stand for all. */
static weight_format compressed_format(const json_object *settings)
{
    json_object *groups = json_field(settings, "config_groups");
    if (!json_object_is_type(groups, json_type_object))
        return FORMAT_BF16;
    json_object_object_foreach(groups, name, group)
    {
        (void)name;
        const json_object *weights = json_field(group, "weights"),
                          *symmetric = json_field(weights, "symmetric");
        weight_format format = FORMAT_NVFP4;
        if (json_object_get_int(json_field(weights, "num_bits")) == 4 &&
            (!json_is_text(json_field(weights, "type"), "int") ||
             int4_format(&format, json_object_get_int(json_field(weights, "group_size")), false,
                         symmetric && !json_object_get_boolean(symmetric))))
            return format;
    }
    return FORMAT_BF16;
}

static bool read_method(declared_formats *formats, const json_object *settings, error *err)
{
    const json_object *method = json_field(settings, "quant_method");
    *formats = (declared_formats){FORMAT_FP8_BLOCK, FORMAT_FP8_BLOCK, FORMAT_FP8_BLOCK};
    if (json_is_text(method, "fp8"))
        return only(settings, "fmt", "\"e4m3\"", err) &&
               only(settings, "weight_block_size", "[128,128]", err) &&
               only(settings, "activation_scheme", "\"dynamic\"", err);
    if (json_is_text(method, "dummy"))
        return get_format(settings, "experts", &formats->experts, err) &&
               get_format(settings, "experts_down", &formats->experts_down, err) &&
               get_format(settings, "matrices", &formats->matrices, err);
    if (!json_is_text(method, "modelopt") && !json_is_text(method, "compressed-tensors"))
        return fail(err,
                    "quant_method is \"%.200s\", but glim supports only fp8, modelopt and compressed-tensors",
                    json_span(method).data);
    weight_format experts = json_is_text(method, "modelopt") ? FORMAT_NVFP4 : compressed_format(settings);
    *formats = (declared_formats){experts, experts, FORMAT_BF16};
    /* A rotation of the activations need have no tensor that would give it away. */
    return only(settings, "transform_config", "{}", err);
}

static bool read_quantization(model_config *c, const json_object *object, error *err)
{
    json_object *settings = NULL;
    if (!json_get_object(object, "quantization_config", &settings, err))
        return false;
    return !settings ||
           (json_require(settings, "quant_method", err) && read_method(&c->formats, settings, err)) ||
           error_prefix(err, "quantization_config");
}

static bool read_trunk(model_config *c, const json_object *text, error *err)
{
    return get_size(text, "vocab_size", MAX_VOCAB, &c->vocab_size, err) &&
           get_size(text, "hidden_size", MAX_WIDTH, &c->hidden_size, err) &&
           get_size(text, "intermediate_size", MAX_WIDTH, &c->dense_width, err) &&
           get_size(text, "max_position_embeddings", 1 << 30, &c->max_positions, err) &&
           get_size(text, "num_hidden_layers", MAX_LAYERS, &c->n_layers, err) &&
           json_get_int32(text, "num_nextn_predict_layers", 0, MAX_SMALL, &c->n_mtp_layers, err) &&
           get_float(text, "rms_norm_eps", FLT_MIN, 1, &c->norm_eps, err) &&
           only(text, "hidden_act", "\"silu\"", err) && only(text, "mlp_bias", "false", err) &&
           only(text, "attention_bias", "false", err);
}

static bool read_attention(model_config *c, const json_object *text, error *err)
{
    if (is_null(text, "q_lora_rank"))
        return fail(err, "q_lora_rank is null, but the indexer reads the query's latent");
    return get_size(text, "num_attention_heads", MAX_HEADS, &c->mla.n_heads, err) &&
           get_size(text, "q_lora_rank", MAX_WIDTH, &c->mla.q_rank, err) &&
           get_size(text, "kv_lora_rank", MAX_HEAD_DIM, &c->mla.kv_rank, err) &&
           get_size(text, "qk_nope_head_dim", MAX_HEAD_DIM, &c->mla.nope_dim, err) &&
           get_size(text, "v_head_dim", MAX_HEAD_DIM, &c->mla.v_dim, err) &&
           get_size(text, "index_n_heads", MAX_HEADS, &c->indexer.n_heads, err) &&
           get_size(text, "index_head_dim", MAX_HEAD_DIM, &c->indexer.head_dim, err) &&
           get_size(text, "index_topk", MAX_WIDTH, &c->indexer.top_k, err) &&
           json_get_bool(text, "index_share_for_mtp_iteration", &c->indexer.drafts_share_selection, err);
}

static bool read_experts(moe_config *moe, const json_object *text, error *err)
{
    int32_t n_shared = 1;
    if (!get_size(text, "n_routed_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !get_size(text, "num_local_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !get_size(text, "num_experts", MAX_EXPERTS, &moe->n_experts, err) ||
        !get_size(text, "num_experts_per_tok", MAX_EXPERTS, &moe->top_k, err) ||
        !get_size(text, "moe_intermediate_size", MAX_WIDTH, &moe->width, err) ||
        !get_size(text, "n_shared_experts", MAX_SMALL, &n_shared, err) ||
        !json_get_bool(text, "norm_topk_prob", &moe->normalise, err) ||
        !get_float(text, "routed_scaling_factor", 0, FLT_MAX, &moe->scale, err))
        return false;
    moe->shared_width = n_shared * moe->width;
    if (moe->top_k > moe->n_experts)
        return fail(err, "num_experts_per_tok is %d, but there are %d experts", moe->top_k, moe->n_experts);
    return only(text, "n_group", "1", err) && only(text, "topk_group", "1", err) &&
           only(text, "scoring_func", "\"sigmoid\"", err) && only(text, "topk_method", "\"noaux_tc\"", err);
}

static bool read_llama3_scaling(rope_config *rope, const json_object *settings, error *err)
{
    return json_require(settings, "factor", err) && json_require(settings, "low_freq_factor", err) &&
           json_require(settings, "high_freq_factor", err) &&
           get_float(settings, "factor", 1, FLT_MAX, &rope->factor, err) &&
           get_float(settings, "low_freq_factor", FLT_MIN, FLT_MAX, &rope->low_turns, err) &&
           get_float(settings, "high_freq_factor", FLT_MIN, FLT_MAX, &rope->high_turns, err) &&
           get_size(settings, "original_max_position_embeddings", INT32_MAX, &rope->original_positions,
                    err) &&
           (rope->high_turns > rope->low_turns ||
            fail(err, "high_freq_factor must be above low_freq_factor"));
}

static bool read_rope_settings(model_config *c, const json_object *settings, error *err)
{
    const char *key = json_field(settings, "rope_type") ? "rope_type" : "type";
    float rotated = 1;
    if (!get_float(settings, "rope_theta", 1, FLT_MAX, &c->rope.theta, err) ||
        !get_float(settings, "partial_rotary_factor", 1, 1, &rotated, err))
        return false;
    if (config_is_dense(c) && json_is_text(json_field(settings, key), "llama3"))
        return read_llama3_scaling(&c->rope, settings, err);
    return only(settings, key, "\"default\"", err);
}

/* Older files have rope_theta and rope_scaling, and newer ones rope_parameters. */
static bool read_rope(model_config *c, const json_object *text, int32_t width, error *err)
{
    static const char *const keys[] = {"rope_parameters", "rope_scaling"};
    c->rope.width = width;
    c->rope.original_positions = c->max_positions;
    if (!read_rope_settings(c, text, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *settings = NULL;
        if (!json_get_object(text, keys[i], &settings, err))
            return false;
        if (!read_rope_settings(c, settings, err))
            return error_prefix(err, "%s", keys[i]);
    }
    return true;
}

static bool read_dsa(model_config *c, const json_object *text, error *err)
{
    mla_config *mla = &c->mla;
    if (!json_get_int32(text, "qk_rope_head_dim", 0, MAX_HEAD_DIM, &mla->rope_dim, err))
        return false;
    if (mla->rope_dim % 2 != 0 || mla->rope_dim > c->indexer.head_dim)
        return fail(err, "qk_rope_head_dim is %d, but must be even and within index_head_dim, which is %d",
                    mla->rope_dim, c->indexer.head_dim);
    return read_rope(c, text, mla->rope_dim, err) &&
           json_get_bool(text, "rope_interleave", &mla->rope_interleaved, err) &&
           json_get_bool(text, "indexer_rope_interleave", &c->indexer.rope_interleaved, err);
}

/* The released config nests these settings, and transformers saves them flat. The nested ones win. */
static bool read_kda(kda_config *kda, const json_object *text, error *err)
{
    json_object *nested = NULL;
    bool is_safe = true;
    if (!get_size(text, "linear_num_heads", MAX_HEADS, &kda->n_heads, err) ||
        !get_size(text, "linear_head_dim", MAX_HEAD_DIM, &kda->head_dim, err) ||
        !get_size(text, "linear_conv_kernel_dim", MAX_SMALL, &kda->n_taps, err) ||
        !get_float(text, "linear_lower_bound", -FLT_MAX, 0, &kda->gate_bound, err) ||
        !json_get_object(text, "linear_attn_config", &nested, err))
        return false;
    if (!get_size(nested, "num_heads", MAX_HEADS, &kda->n_heads, err) ||
        !get_size(nested, "head_dim", MAX_HEAD_DIM, &kda->head_dim, err) ||
        !get_size(nested, "short_conv_kernel_size", MAX_SMALL, &kda->n_taps, err) ||
        !get_float(nested, "gate_lower_bound", -FLT_MAX, 0, &kda->gate_bound, err) ||
        !json_get_bool(nested, "safe_gate", &is_safe, err))
        return error_prefix(err, "linear_attn_config");

    const char *unset = is_null(nested, "gate_lower_bound") ? "gate_lower_bound" : NULL;
    if (!json_field(nested, "gate_lower_bound") && is_null(text, "linear_lower_bound"))
        unset = "linear_lower_bound";
    return !unset || (nested && is_safe) ||
           fail(err, "%s is null, but glim supports only a bounded forget gate", unset);
}

static bool read_flash(model_config *c, const json_object *text, error *err)
{
    if (!get_size(text, "index_kpool", MAX_WIDTH, &c->indexer.pool, err))
        return false;
    if (PAGE_TOKENS % c->indexer.pool != 0 || c->indexer.top_k % c->indexer.pool != 0)
        return fail(err, "index_kpool is %d, but must divide index_topk (%d) and a page's tokens (%d)",
                    c->indexer.pool, c->indexer.top_k, PAGE_TOKENS);
    /* Drafts must stay out of the open pool. Only their acceptance can depend on this. */
    c->indexer.drafts_share_selection |= c->indexer.pool > 1;
    return read_kda(&c->kda, text, err) &&
           json_get_int32(text, "hc_mult", 2, MAX_SMALL, &c->residual.n_streams, err) &&
           get_size(text, "hc_sinkhorn_iters", MAX_SINKHORN_ITERS, &c->residual.sinkhorn_iters, err) &&
           get_float(text, "hc_eps", 0, 1, &c->residual.mix_eps, err) &&
           get_float(text, "swiglu_limit", FLT_MIN, FLT_MAX, &c->swiglu_limit, err) &&
           only(text, "qk_rope_head_dim", "0", err) && only(text, "mhc", "true", err) &&
           only(text, "index_kpool_compress", "true", err) &&
           only(text, "index_kpool_always_select_tail", "true", err);
}

/* ---- Layers ---- */

/* Sets is_first[layer] from an array of `first` and `second`, if there is one. A longer array is cut, so
 * that lowering num_hidden_layers is enough to shorten a model. */
static bool read_choices(const json_object *text, const char *key, const char *first, const char *second,
                         int32_t n_layers, bool *is_first, error *err)
{
    json_object *list = NULL;
    if (!json_get_array(text, key, &list, err))
        return false;
    if (list && json_object_array_length(list) < (size_t)n_layers)
        return fail(err, "%s has %zu entries for %d layers", key, json_object_array_length(list), n_layers);
    for (int32_t i = 0; list && i < n_layers; i++) {
        const json_object *choice = json_object_array_get_idx(list, (size_t)i);
        if (json_is_text(choice, "full_attention") && strcmp(key, "layer_types") == 0)
            is_first[i] = false; /* an older name for the second */
        else if (json_is_text(choice, first) || json_is_text(choice, second))
            is_first[i] = json_is_text(choice, first);
        else
            return fail(err, "%s[%d] is \"%.200s\", but must be \"%s\" or \"%s\"", key, i,
                        json_span(choice).data, first, second);
    }
    return true;
}

/* A list outranks a pattern, which outranks a frequency. */
static bool read_indexer_schedule(const json_object *text, int32_t n_layers, bool *is_full, error *err)
{
    if (json_field(text, "indexer_types"))
        return read_choices(text, "indexer_types", "full", "shared", n_layers, is_full, err);

    const json_object *pattern = json_field(text, "index_topk_pattern");
    if (json_object_is_type(pattern, json_type_string)) {
        const char *letters = json_span(pattern).data;
        if (strspn(letters, "FS") < (size_t)n_layers)
            return fail(err, "index_topk_pattern must have an F or an S for each of %d layers", n_layers);
        for (int32_t i = 0; i < n_layers; i++)
            is_full[i] = letters[i] == 'F';
        return true;
    }

    int32_t frequency = 1, offset = 2;
    if (!json_get_int32(text, "index_topk_freq", 0, INT32_MAX, &frequency, err) ||
        !json_get_int32(text, "index_skip_topk_offset", 0, INT32_MAX, &offset, err))
        return false;
    for (int32_t i = 0; i < n_layers; i++)
        is_full[i] = MAX(i - offset + 1, 0) % MAX(frequency, 1) == 0;
    return read_choices(text, "index_topk_pattern", "full", "shared", n_layers, is_full, err);
}

static bool read_layers(model_config *c, const json_object *text, error *err)
{
    bool is_kda[MAX_LAYERS] = {0}, is_dense[MAX_LAYERS] = {0}, is_full[MAX_LAYERS] = {0};
    bool is_flash = c->architecture == ARCHITECTURE_FLASH;
    int32_t n_layers = c->n_layers, n_dense = 3;
    if (!json_get_int32(text, "first_k_dense_replace", 0, INT32_MAX, &n_dense, err))
        return false;
    for (int32_t i = 0; i < n_layers; i++) {
        is_kda[i] = is_flash && i % 4 != 3;
        is_dense[i] = i < n_dense;
    }
    if (!read_choices(text, "layer_types", "linear_attention", "deepseek_sparse_attention", n_layers, is_kda,
                      err) ||
        !read_choices(text, "mlp_layer_types", "dense", "sparse", n_layers, is_dense, err) ||
        !read_indexer_schedule(text, n_layers, is_full, err))
        return false;

    for (int32_t i = 0; i < n_layers; i++) {
        if (is_kda[i] && !is_flash)
            return fail(err, "layer_types[%d] is linear attention, which %s lacks", i,
                        architecture_name(c->architecture));
        if (!is_kda[i] && !is_full[i] && (i == 0 || is_kda[i - 1]))
            return fail(err, "indexer_types[%d] is shared, but no sparse attention comes just before it", i);
        c->layers[i] = (layer_config){
            .mixer = is_kda[i] ? MIXER_KDA : MIXER_MLA,
            .feed_forward = is_dense[i] ? FEED_FORWARD_DENSE : FEED_FORWARD_EXPERTS,
            .has_indexer = !is_kda[i] && is_full[i],
        };
    }
    return true;
}

/* ---- Architectures ---- */

static bool read_glm(model_config *c, const json_object *text, error *err)
{
    return read_attention(c, text, err) && read_experts(&c->moe, text, err) &&
           (c->architecture == ARCHITECTURE_FLASH ? read_flash(c, text, err) : read_dsa(c, text, err)) &&
           read_layers(c, text, err);
}

static bool read_gqa(gqa_config *gqa, const json_object *text, int32_t hidden_size, error *err)
{
    if (!get_size(text, "num_attention_heads", MAX_HEADS, &gqa->n_heads, err))
        return false;
    if (gqa->n_kv_heads == 0 || is_null(text, "num_key_value_heads"))
        gqa->n_kv_heads = gqa->n_heads;
    if (gqa->head_dim == 0)
        gqa->head_dim = hidden_size / gqa->n_heads;
    if (!get_size(text, "num_key_value_heads", MAX_HEADS, &gqa->n_kv_heads, err) ||
        !get_size(text, "head_dim", MAX_HEAD_DIM, &gqa->head_dim, err))
        return false;
    if (gqa->n_heads % gqa->n_kv_heads != 0)
        return fail(err, "num_key_value_heads is %d, but must divide num_attention_heads, which is %d",
                    gqa->n_kv_heads, gqa->n_heads);
    return (gqa->head_dim > 0 && gqa->head_dim % 2 == 0) ||
           fail(err, "head_dim is %d, but must be even and positive", gqa->head_dim);
}

static bool read_dense(model_config *c, const json_object *text, error *err)
{
    json_object *types = NULL;
    if (!read_gqa(&c->gqa, text, c->hidden_size, err) || !read_rope(c, text, c->gqa.head_dim, err) ||
        !only(text, "rope_interleaved", "false", err) || !only(text, "use_sliding_window", "false", err) ||
        !json_get_array(text, "layer_types", &types, err))
        return false;
    for (size_t i = 0; i < json_count(types); i++) {
        const json_object *type = json_object_array_get_idx(types, i);
        if (!json_is_text(type, "full_attention"))
            return fail(err, "layer_types[%zu] is \"%.200s\", but glim supports only \"full_attention\"", i,
                        json_span(type).data);
    }
    for (int32_t i = 0; i < c->n_layers; i++)
        c->layers[i] = (layer_config){.mixer = MIXER_GQA, .feed_forward = FEED_FORWARD_DENSE};
    return true;
}

/* ---- Generation ---- */

/* One id or a list, in place of any read before. An id beyond the vocabulary can end nothing. */
static bool read_eos_ids(model_config *c, const json_object *object, error *err)
{
    const char *key = "eos_token_id";
    const json_object *ids = json_field(object, key);
    if (!ids)
        return true;
    bool is_list = json_object_is_type(ids, json_type_array);
    size_t count = is_list ? json_object_array_length(ids) : 1;
    if (count > MAX_EOS_IDS)
        return fail(err, "%s has %zu entries, above the limit of %d", key, count, MAX_EOS_IDS);
    c->generation.n_eos_ids = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t id = 0;
        if (!json_to_int(is_list ? json_object_array_get_idx(ids, i) : ids, key, 0, INT32_MAX, &id, err))
            return false;
        if (id < c->vocab_size)
            c->generation.eos_ids[c->generation.n_eos_ids++] = (int32_t)id;
    }
    return true;
}

static bool read_generation(model_config *c, const json_object *root, error *err)
{
    generation_config *g = &c->generation;
    if (!read_eos_ids(c, root, err) || !get_float(root, "temperature", 0, FLT_MAX, &g->temperature, err) ||
        !get_float(root, "top_p", FLT_MIN, 1, &g->top_p, err) ||
        !json_get_int32(root, "top_k", -1, INT32_MAX, &g->top_k, err) ||
        !get_float(root, "repetition_penalty", FLT_MIN, FLT_MAX, &g->repetition_penalty, err) ||
        !get_float(root, "min_p", 0, 1, &g->min_p, err))
        return false;
    g->top_k = MAX(g->top_k, 0);
    return true;
}

/* ---- Files ---- */

/* Flash keeps its language model's settings in text_config. A few may be on either level. */
static bool read_tower(model_config *c, const json_object *root, error *err)
{
    if (!tower_config_read(&c->tower, root, err))
        return false;
    c->runs_tower = c->tower.depth > 0;
    return !c->runs_tower || (c->tower.out_width == c->hidden_size && c->tower.token_id < c->vocab_size) ||
           fail(err, "vision_config.out_hidden_size must equal hidden_size, and image_token_id be in the "
                     "vocabulary");
}

static bool read_model(model_config *c, const json_object *root, error *err)
{
    architecture which = ARCHITECTURE_FLASH;
    json_object *nested = NULL;
    bool text_ties = false;
    if (!read_architecture(root, &which, err) || !json_get_object(root, "text_config", &nested, err))
        return false;
    const json_object *text = nested ? nested : root;
    *c = default_config(which);
    bool ok = read_trunk(c, text, err) &&
              (config_is_dense(c) ? read_dense(c, text, err) : read_glm(c, text, err)) &&
              read_quantization(c, nested, err) && read_quantization(c, root, err) &&
              read_eos_ids(c, nested, err) && read_eos_ids(c, root, err) &&
              json_get_bool(nested, "tie_word_embeddings", &text_ties, err) &&
              json_get_bool(root, "tie_word_embeddings", &c->ties_embeddings, err);
    c->ties_embeddings |= text_ties;
    return ok && (which != ARCHITECTURE_FLASH || read_tower(c, root, err));
}

bool config_parse(model_config *config, span json, error *err)
{
    json_object *root = json_parse_object(json, err);
    bool ok = root && read_model(config, root, err);
    json_object_put(root);
    return ok;
}

static bool read_file(model_config *config, const char *path,
                      bool (*reader)(model_config *, const json_object *, error *), error *err)
{
    json_object *root = json_read_file(path, err);
    bool ok = root && (reader(config, root, err) || error_prefix(err, "%s", path));
    json_object_put(root);
    return ok;
}

static bool read_gguf(model_config *config, const char *path, error *err)
{
    json_object *metadata = gguf_read_metadata(path, false, err);
    if (!metadata)
        return false;
    json_object *root = config_from_gguf(metadata, err);
    bool ok = root && read_model(config, root, err) && read_generation(config, root, err);
    json_object_put(root);
    json_object_put(metadata);
    return ok || error_prefix(err, "%s", path);
}

bool config_read(model_config *config, const char *folder, error *err)
{
    if (checkpoint_is_gguf(folder))
        return read_gguf(config, folder, err);
    buffer model = {0}, generation = {0};
    buffer_printf(&model, "%s/config.json", folder);
    buffer_printf(&generation, "%s/generation_config.json", folder);
    bool has_generation = access(generation.data, F_OK) == 0 || errno != ENOENT;
    bool ok = read_file(config, model.data, read_model, err) &&
              (!has_generation || read_file(config, generation.data, read_generation, err)) &&
              (!config->runs_tower || tower_config_read_processor(&config->tower, folder, err));
    buffer_free(&model);
    buffer_free(&generation);
    return ok;
}
