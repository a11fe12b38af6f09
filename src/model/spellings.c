#include "model/spellings.h"

#include "weights/packing.h"

#include <inttypes.h>
#include <stdio.h>

/* ---- Names ---- */

/* GGUF's names lack ".weight" here, since some files leave it out. transformers' are those of its modules. */
typedef struct {
    const char *official;
    const char *gguf, *older_gguf;
    const char *module;
} spelling;

#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
/* clang-format off */
static const spelling spellings[] = {
{"embed_tokens.weight",                  "token_embd"},
{"norm.weight",                          "output_norm"},
{HEAD_TENSOR,                            "output"},
{"input_layernorm.weight",               "attn_norm"},
{"post_attention_layernorm.weight",      "ffn_norm"},
{"hc_attn_fn",                           "hc_attn_fn",    .module = "attn_hc.fn"},
{"hc_attn_scale",                        "hc_attn_scale", .module = "attn_hc.scale"},
{"hc_attn_base",                         "hc_attn_base",  .module = "attn_hc.base"},
{"hc_ffn_fn",                            "hc_ffn_fn",     .module = "ffn_hc.fn"},
{"hc_ffn_scale",                         "hc_ffn_scale",  .module = "ffn_hc.scale"},
{"hc_ffn_base",                          "hc_ffn_base",   .module = "ffn_hc.base"},
{"self_attn.q_proj.weight",              "attn_q"},
{"self_attn.k_proj.weight",              "attn_k"},
{"self_attn.v_proj.weight",              "attn_v"},
{"self_attn.o_proj.weight",              "attn_output"},
{"self_attn.f_a_proj.weight",            "ssm_f_a",       .module = "self_attn.forget_gate.f_a_proj.weight"},
{"self_attn.f_b_proj.weight",            "ssm_f_b",       .module = "self_attn.forget_gate.f_b_proj.weight"},
{"self_attn.A_log",                      "ssm_a",         .module = "self_attn.forget_gate.A_log"},
{"self_attn.dt_bias",                    "ssm_dt.bias",   .module = "self_attn.forget_gate.dt_bias"},
{"self_attn.g_a_proj.weight",            "ssm_g_a"},
{"self_attn.g_b_proj.weight",            "ssm_g_b"},
{"self_attn.b_proj.weight",              "ssm_beta"},
{"self_attn.#_conv1d.weight",            "ssm_conv1d_#",  .module = "self_attn.conv1d.weight"},
{"self_attn.o_norm.weight",              "ssm_norm"},
{"self_attn.q_a_proj.weight",            "attn_q_a"},
{"self_attn.q_a_layernorm.weight",       "attn_q_a_norm"},
{"self_attn.q_b_proj.weight",            "attn_q_b"},
{"self_attn.kv_a_proj_with_mqa.weight",  "attn_kv_a_mqa"},
{"self_attn.kv_a_layernorm.weight",      "attn_kv_a_norm"},
{"self_attn.kv_b_proj.weight",           "attn_#_b"},
{"self_attn.indexer.wq_b.weight",        "indexer.attn_q_b"},
{"self_attn.indexer.wk.weight",          "indexer.attn_k"},
{"self_attn.indexer.weights_proj.weight", "indexer.proj"},
{"self_attn.indexer.k_norm.weight",      "indexer.k_norm"},
{"self_attn.indexer.k_norm.bias",        "indexer.k_norm.bias"},
{"self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate", "indexer.kpool_gate"},
{"self_attn.indexer.index_kpool_compress_ape",  "indexer_compressor_ape",  "indexer.kpool_ape"},
{"mlp.gate_proj.weight",                 "ffn_gate"},
{"mlp.up_proj.weight",                   "ffn_up"},
{"mlp.down_proj.weight",                 "ffn_down"},
{"mlp.gate.weight",                      "ffn_gate_inp"},
{"mlp.gate.e_score_correction_bias",     "exp_probs_b.bias"},
{"mlp.shared_experts.gate_proj.weight",  "ffn_gate_shexp"},
{"mlp.shared_experts.up_proj.weight",    "ffn_up_shexp"},
{"mlp.shared_experts.down_proj.weight",  "ffn_down_shexp"},
{"mlp.experts.#.gate_proj.weight",       "ffn_gate_exps", .module = "mlp.experts.gate_up_proj"},
{"mlp.experts.#.up_proj.weight",         "ffn_up_exps",   .module = "mlp.experts.gate_up_proj"},
{"mlp.experts.#.down_proj.weight",       "ffn_down_exps", .module = "mlp.experts.down_proj"},
{"enorm.weight",                         "nextn.enorm"},
{"hnorm.weight",                         "nextn.hnorm"},
{"eh_proj.weight",                       "nextn.eh_proj"},
{"shared_head.norm.weight",              "nextn.shared_head_norm"},
};
/* clang-format on */

static spelling spelling_of(const model_tensor *t)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (strcmp(spellings[i].official, t->name) == 0)
            return spellings[i];
    return (spelling){.official = t->name};
}

void layer_prefix(char out[MAX_TENSOR_NAME], const claims *c, int32_t layer)
{
    const char *model = c->config->architecture == ARCHITECTURE_FLASH ? "model.language_model." : "model.";
    if (layer == NO_LAYER)
        snprintf(out, MAX_TENSOR_NAME, "%s", c->files->is_gguf ? "" : model);
    else if (c->files->is_gguf)
        snprintf(out, MAX_TENSOR_NAME, "blk.%d.", layer);
    else
        snprintf(out, MAX_TENSOR_NAME, "%slayers.%d.", model, layer);
}

bool has_head(const checkpoint *files)
{
    return checkpoint_has_prefix(files, files->is_gguf ? "output.weight" : "lm_head.");
}

typedef struct {
    char text[MAX_TENSOR_NAME];
} tensor_name;

static tensor_name spell(const claims *c, const model_tensor *t, const char *pattern, int32_t part)
{
    tensor_name name = {""};
    if (t->is_in_tower)
        snprintf(name.text, sizeof name.text, t->layer == NO_LAYER ? TOWER_PREFIX : TOWER_PREFIX "blocks.%d.",
                 t->layer);
    else if (strcmp(pattern, HEAD_TENSOR) != 0)
        layer_prefix(name.text, c, t->layer);
    char *end = name.text + strlen(name.text);
    size_t room = MAX_TENSOR_NAME - strlen(name.text);
    const char *mark = strchr(pattern, '#');
    int32_t letter = t->keeping == KEEP_TAPS ? part : t->keeping == KEEP_K_UP ? 1 : 2;
    if (!mark)
        snprintf(end, room, "%s", pattern);
    else if (t->keeping == KEEP_EXPERTS)
        snprintf(end, room, "%.*s%d%s", (int)(mark - pattern), pattern, part, mark + 1);
    else
        snprintf(end, room, "%.*s%c%s", (int)(mark - pattern), pattern, "qkv"[letter], mark + 1);
    return name;
}

/* ---- Claims ---- */

static tensor_name with_suffix(tensor_name name, const char *suffix)
{
    size_t length = strlen(name.text);
    snprintf(name.text + length, MAX_TENSOR_NAME - length, "%s", suffix);
    return name;
}

static const stored_tensor *claim(claims *c, tensor_name name, const char *suffix)
{
    ptrdiff_t place = checkpoint_find(c->files, with_suffix(name, suffix).text);
    if (place < 0)
        return NULL;
    c->is_claimed[place] = true;
    return c->files->tensors[place];
}

static const stored_tensor *require(claims *c, tensor_name name, const char *suffix)
{
    const stored_tensor *found = claim(c, name, suffix);
    if (!found && c->n_missing++ == 0)
        memcpy(c->first_missing, with_suffix(name, suffix).text, MAX_TENSOR_NAME);
    return found;
}

/* ---- Checks. A missing tensor passes them. ---- */

static void append_shape(buffer *text, const tensor_shape *shape)
{
    buffer_append_byte(text, '[');
    for (int32_t i = 0; i < shape->rank; i++)
        buffer_printf(text, "%s%" PRId64, i > 0 ? ", " : "", shape->sizes[i]);
    buffer_append_byte(text, ']');
}

static bool refuse_shape(const stored_tensor *stored, tensor_shape shape, error *err)
{
    buffer text = {0};
    append_shape(&text, &stored->shape);
    buffer_printf(&text, ", but %s implies ", stored->shard->metadata ? "the metadata" : "config.json");
    append_shape(&text, &shape);
    fail(err, "tensor %s has shape %s", stored->name, text.data);
    buffer_free(&text);
    return false;
}

static bool check_shape(const stored_tensor *stored, tensor_shape shape, error *err)
{
    return !stored ||
           (stored->shape.rank == shape.rank &&
            memcmp(stored->shape.sizes, shape.sizes, sizeof shape.sizes) == 0) ||
           refuse_shape(stored, shape, err);
}

static int64_t count_values(const tensor_shape *shape)
{
    int64_t count = 1;
    for (int32_t i = 0; i < shape->rank; i++)
        count *= shape->sizes[i];
    return count;
}

static bool is_float(const stored_tensor *stored)
{
    return stored->type == STORED_BF16 || stored->type == STORED_F32 || stored->type == STORED_F16;
}

static bool refuse_type(const stored_tensor *stored, const char *allowed, error *err)
{
    return fail(err, "tensor %s is %s, but must be %s", stored->name, stored->type_name, allowed);
}

static bool check_floats(const stored_tensor *stored, error *err)
{
    return !stored || is_float(stored) || refuse_type(stored, "BF16, F16 or F32", err);
}

static weight_format plain_format(const stored_tensor *stored)
{
    return stored->type == STORED_GGUF  ? stored->format
           : stored->type == STORED_F32 ? FORMAT_F32
           : stored->type == STORED_F16 ? FORMAT_F16
                                        : FORMAT_BF16;
}

/* ---- Safetensors ---- */

static bool claim_fp8(claims *c, tensor_name name, stored_matrix *m, error *err)
{
    m->format = FORMAT_FP8_BLOCK;
    m->scales = claim(c, name, "_scale");
    m->scales = m->scales ? m->scales : require(c, name, "_scale_inv");
    return check_shape(m->values, (tensor_shape){2, {m->n_out, m->n_in}}, err) &&
           check_floats(m->scales, err) &&
           check_shape(m->scales,
                       (tensor_shape){2, {CEIL_DIV(m->n_out, FP8_BLOCK), CEIL_DIV(m->n_in, FP8_BLOCK)}}, err);
}

/* The activations' scales are recognised and left, since glim does not round activations to four bits. */
static bool claim_nvfp4(claims *c, tensor_name name, bool is_modelopt, stored_matrix *m, error *err)
{
    m->format = FORMAT_NVFP4;
    m->scales = require(c, name, "_scale");
    m->global = require(c, name, is_modelopt ? "_scale_2" : "_global_scale");
    m->global_divides = !is_modelopt;
    name.text[strlen(name.text) - strlen("weight")] = '\0';
    claim(c, name, is_modelopt ? "input_scale" : "input_global_scale");
    if (m->scales && m->scales->type != STORED_E4M3)
        return refuse_type(m->scales, "F8_E4M3, as in NVFP4", err);
    if (m->global && count_values(&m->global->shape) != 1)
        return refuse_shape(m->global, (tensor_shape){1, {1}}, err);
    return check_shape(m->values, (tensor_shape){2, {m->n_out, m->n_in / 2}}, err) &&
           check_shape(m->scales, (tensor_shape){2, {m->n_out, m->n_in / 16}}, err) &&
           check_floats(m->global, err);
}

static bool claim_int4(claims *c, tensor_name name, stored_matrix *m, error *err)
{
    m->scales = require(c, name, "_scale");
    m->zeros = claim(c, name, "_zero_point");
    claim(c, name, "_shape");
    if (!check_shape(m->values, (tensor_shape){2, {m->n_out, m->n_in / 8}}, err))
        return error_prefix(err, "of packed integers, glim reads only 4 bits");
    if (!m->scales) {
        m->values = NULL; /* its format cannot be told */
        return true;
    }
    int64_t n_groups = m->scales->shape.rank == 2 ? MAX(m->scales->shape.sizes[1], 1) : 1;
    if (m->scales->type != STORED_BF16 && m->scales->type != STORED_F16)
        return refuse_type(m->scales, "BF16 or F16", err);
    if (m->zeros && m->zeros->type != STORED_I32)
        return refuse_type(m->zeros, "I32", err);
    if (m->n_in % n_groups != 0 ||
        !int4_format(&m->format, (int32_t)(m->n_in / n_groups), m->scales->type == STORED_F16, m->zeros))
        return fail(
            err, "tensor %s has %" PRId64 " scales for %d inputs, but INT4 groups must be of 32, 64 or 128",
            m->scales->name, n_groups, m->n_in);
    return check_shape(m->scales, (tensor_shape){2, {m->n_out, n_groups}}, err) &&
           check_shape(m->zeros, (tensor_shape){2, {CEIL_DIV(m->n_out, 8), n_groups}}, err);
}

/* transformers stacks a layer's experts, with each one's gate before its up, and the three convolutions. */
static bool claim_module(claims *c, const model_tensor *t, int32_t part, const char *module, stored_matrix *m,
                         error *err)
{
    m->values = claim(c, spell(c, t, module, part), "");
    if (!m->values)
        return true;
    int32_t n_fused = strstr(module, "gate_up") ? 2 : 1;
    tensor_shape shape = t->shape;
    if (t->keeping == KEEP_EXPERTS)
        shape = (tensor_shape){3, {t->n_parts, (int64_t)n_fused * m->n_out, m->n_in}};
    else
        shape.sizes[0] *= t->n_parts;
    m->rows_before = ((int64_t)part * n_fused + (n_fused > 1 && strstr(t->name, "up_proj"))) * m->n_out;
    m->format = plain_format(m->values);
    return check_floats(m->values, err) && check_shape(m->values, shape, err);
}

static bool claim_safetensors(claims *c, const model_tensor *t, int32_t part, stored_matrix *m, error *err)
{
    spelling names = spelling_of(t);
    if (names.module && !claim_module(c, t, part, names.module, m, err))
        return false;
    if (m->values)
        return true;

    tensor_name name = spell(c, t, t->name, part);
    bool is_linear = t->shape.rank == 2 && t->keeping != KEEP_FLOATS && t->keeping != KEEP_EMBEDDING;
    m->values = is_linear ? claim(c, name, "_packed") : NULL;
    if (m->values)
        return m->values->type == STORED_U8    ? claim_nvfp4(c, name, false, m, err)
               : m->values->type == STORED_I32 ? claim_int4(c, name, m, err)
                                               : refuse_type(m->values, "U8 or I32", err);
    m->values = require(c, name, "");
    if (!m->values) {
        claim(c, name, "_scale_inv"); /* or it would be called unknown */
        return true;
    }
    if (is_linear && m->values->type == STORED_E4M3)
        return claim_fp8(c, name, m, err);
    if (is_linear && m->values->type == STORED_U8)
        return claim_nvfp4(c, name, true, m, err);
    if (!is_float(m->values))
        return refuse_type(m->values,
                           is_linear ? "BF16, F16, F32, F8_E4M3 or NVFP4's U8" : "BF16, F16 or F32", err);
    const stored_tensor *scales = claim(c, name, "_scale_inv");
    if (scales)
        return fail(err, "tensor %s scales a weight that is %s, not FP8", scales->name, m->values->type_name);
    m->format = plain_format(m->values);
    return check_shape(m->values, t->shape, err);
}

/* ---- GGUF ---- */

static const stored_tensor *find_in_gguf(claims *c, const model_tensor *t, int32_t part)
{
    spelling names = spelling_of(t);
    INVARIANT(names.gguf);
    const char *patterns[] = {names.gguf, names.older_gguf};
    for (size_t i = 0; i < 2 * COUNT_OF(patterns) && patterns[i / 2]; i++) {
        const stored_tensor *found = claim(c, spell(c, t, patterns[i / 2], part), i % 2 ? "" : ".weight");
        if (found)
            return found;
    }
    bool is_whole_name = strstr(names.gguf, ".bias") || strcmp(names.gguf, "ssm_a") == 0;
    return require(c, spell(c, t, names.gguf, part), is_whole_name ? "" : ".weight");
}

static bool claim_gguf(claims *c, const model_tensor *t, int32_t part, stored_matrix *m, error *err)
{
    const mla_config *mla = &c->config->mla;
    m->values = part > 0 && t->keeping == KEEP_EXPERTS ? t->stored[0].values : find_in_gguf(c, t, part);
    if (!m->values)
        return true;
    if (m->values->type == STORED_OTHER)
        return fail(err, "tensor %s is %s, a type that glim does not run", m->values->name,
                    m->values->type_name);
    m->format = plain_format(m->values);

    tensor_shape shape = t->shape;
    if (t->keeping == KEEP_EXPERTS) {
        shape = (tensor_shape){3, {t->n_parts, m->n_out, m->n_in}};
        m->rows_before = (int64_t)part * m->n_out;
    } else if (t->keeping == KEEP_K_UP || t->keeping == KEEP_V_UP) {
        shape = t->keeping == KEEP_K_UP ? (tensor_shape){3, {mla->n_heads, mla->kv_rank, mla->nope_dim}}
                                        : (tensor_shape){3, {mla->n_heads, mla->v_dim, mla->kv_rank}};
        m->n_out = (int32_t)(shape.sizes[0] * shape.sizes[1]);
        m->n_in = (int32_t)shape.sizes[2];
    }
    /* Converters add and drop sides of 1. */
    bool is_vector =
        (t->keeping == KEEP_FLOATS || t->keeping == KEEP_TAPS) && !format_is_quantised(m->format);
    return (is_vector && count_values(&m->values->shape) == count_values(&shape)) ||
           check_shape(m->values, shape, err);
}

bool claim_part(claims *c, const model_tensor *t, int32_t part, stored_matrix *found, error *err)
{
    *found = (stored_matrix){.n_out = (int32_t)t->shape.sizes[0], .n_in = tensor_inputs(&t->shape)};
    if (!(c->files->is_gguf ? claim_gguf : claim_safetensors)(c, t, part, found, err))
        return false;
    return found->n_in % format_block_values(found->format) == 0 ||
           fail(err, "tensor %s has rows of %d values, but %s needs a multiple of %d", found->values->name,
                found->n_in, format_name(found->format), format_block_values(found->format));
}
