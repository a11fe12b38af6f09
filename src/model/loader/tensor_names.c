#include "model/loader/tensor_names.h"

#include <stdio.h>

/* Of several GGUF names, the first is llama.cpp's. The others are from its early converters and from ds4. */
/* clang-format off */
static const tensor_aliases language_model_names[] = {
    {"embed_tokens.weight",                    {"token_embd"}, NULL},
    {"norm.weight",                            {"output_norm"}, NULL},
    {LM_HEAD_TENSOR,                           {"output"}, NULL},
    {"input_layernorm.weight",                 {"attn_norm"}, NULL},
    {"post_attention_layernorm.weight",        {"ffn_norm"}, NULL},
    {"hc_attn_fn",                             {"hc_attn_fn"}, "attn_hc.fn"},
    {"hc_attn_scale",                          {"hc_attn_scale"}, "attn_hc.scale"},
    {"hc_attn_base",                           {"hc_attn_base"}, "attn_hc.base"},
    {"hc_ffn_fn",                              {"hc_ffn_fn"}, "ffn_hc.fn"},
    {"hc_ffn_scale",                           {"hc_ffn_scale"}, "ffn_hc.scale"},
    {"hc_ffn_base",                            {"hc_ffn_base"}, "ffn_hc.base"},
    {"self_attn.q_proj.weight",                {"attn_q", "kda_q"}, NULL},
    {"self_attn.k_proj.weight",                {"attn_k", "kda_k"}, NULL},
    {"self_attn.v_proj.weight",                {"attn_v", "kda_v"}, NULL},
    {"self_attn.o_proj.weight",                {"attn_output", "kda_output"}, NULL},
    {"self_attn.f_a_proj.weight",              {"ssm_f_a", "kda_f_a"}, "self_attn.forget_gate.f_a_proj.weight"},
    {"self_attn.f_b_proj.weight",              {"ssm_f_b", "kda_f_b"}, "self_attn.forget_gate.f_b_proj.weight"},
    {"self_attn.A_log",                        {"ssm_a", "kda_a_log"}, "self_attn.forget_gate.A_log"},
    {"self_attn.dt_bias",                      {"ssm_dt.bias", "kda_dt_bias"}, "self_attn.forget_gate.dt_bias"},
    {"self_attn.g_a_proj.weight",              {"ssm_g_a", "kda_g_a"}, NULL},
    {"self_attn.g_b_proj.weight",              {"ssm_g_b", "kda_g_b"}, NULL},
    {"self_attn.b_proj.weight",                {"ssm_beta", "kda_beta"}, NULL},
    {"self_attn.#_conv1d.weight",              {"ssm_conv1d_#", "kda_#_conv"}, "self_attn.conv1d.weight"},
    {"self_attn.o_norm.weight",                {"ssm_norm", "kda_o_norm"}, NULL},
    {"self_attn.q_a_proj.weight",              {"attn_q_a"}, NULL},
    {"self_attn.q_a_layernorm.weight",         {"attn_q_a_norm"}, NULL},
    {"self_attn.q_b_proj.weight",              {"attn_q_b"}, NULL},
    {"self_attn.kv_a_proj_with_mqa.weight",    {"attn_kv_a_mqa"}, NULL},
    {"self_attn.kv_a_layernorm.weight",        {"attn_kv_a_norm"}, NULL},
    {"self_attn.kv_b_proj.weight",             {"attn_#_b"}, NULL},
    {"self_attn.indexer.wq_b.weight",          {"indexer.attn_q_b"}, NULL},
    {"self_attn.indexer.wk.weight",            {"indexer.attn_k"}, NULL},
    {"self_attn.indexer.weights_proj.weight",  {"indexer.proj"}, NULL},
    {"self_attn.indexer.k_norm.weight",        {"indexer.k_norm"}, NULL},
    {"self_attn.indexer.k_norm.bias",          {"indexer.k_norm.bias"}, NULL},
    {"self_attn.indexer.index_kpool_compress_gate", {"indexer_compressor_gate", "indexer.kpool_gate", "indexer.pool_gate"}, NULL},
    {"self_attn.indexer.index_kpool_compress_ape", {"indexer_compressor_ape", "indexer.kpool_ape", "indexer.pool_ape"}, NULL},
    {"mlp.gate_proj.weight",                   {"ffn_gate"}, NULL},
    {"mlp.up_proj.weight",                     {"ffn_up"}, NULL},
    {"mlp.down_proj.weight",                   {"ffn_down"}, NULL},
    {"mlp.gate.weight",                        {"ffn_gate_inp"}, NULL},
    {"mlp.gate.e_score_correction_bias",       {"exp_probs_b.bias"}, NULL},
    {"mlp.shared_experts.gate_proj.weight",    {"ffn_gate_shexp"}, NULL},
    {"mlp.shared_experts.up_proj.weight",      {"ffn_up_shexp"}, NULL},
    {"mlp.shared_experts.down_proj.weight",    {"ffn_down_shexp"}, NULL},
    {"mlp.experts.#.gate_proj.weight",         {"ffn_gate_exps"}, "mlp.experts.gate_up_proj"},
    {"mlp.experts.#.up_proj.weight",           {"ffn_up_exps"}, "mlp.experts.gate_up_proj"},
    {"mlp.experts.#.down_proj.weight",         {"ffn_down_exps"}, "mlp.experts.down_proj"},
    {"enorm.weight",                           {"nextn.enorm"}, NULL},
    {"hnorm.weight",                           {"nextn.hnorm"}, NULL},
    {"eh_proj.weight",                         {"nextn.eh_proj"}, NULL},
    {"shared_head.norm.weight",                {"nextn.shared_head_norm"}, NULL},
};

static const tensor_aliases vision_names[] = {
    {"patch_embed.proj.weight",                {"v.patch_embd"}, NULL},
    {"patch_embed.proj.bias",                  {"v.patch_embd.bias"}, NULL},
    {"post_layernorm.weight",                  {"v.post_ln"}, NULL},
    {"downsample.weight",                      {"mm.patch_merger"}, NULL},
    {"downsample.bias",                        {"mm.patch_merger.bias"}, NULL},
    {"merger.proj.weight",                     {"mm.model.fc"}, NULL},
    {"merger.post_projection_norm.weight",     {"mm.post_norm"}, NULL},
    {"merger.post_projection_norm.bias",       {"mm.post_norm.bias"}, NULL},
    {"merger.gate_proj.weight",                {"mm.gate"}, NULL},
    {"merger.up_proj.weight",                  {"mm.up"}, NULL},
    {"merger.down_proj.weight",                {"mm.down"}, NULL},
    {"norm1.weight",                           {"ln1"}, NULL},
    {"norm2.weight",                           {"ln2"}, NULL},
    {"attn.q_norm.weight",                     {"attn_q_norm"}, NULL},
    {"attn.k_norm.weight",                     {"attn_k_norm"}, NULL},
    {"attn.qkv.weight",                        {"attn_qkv"}, NULL},
    {"attn.qkv.bias",                          {"attn_qkv.bias"}, NULL},
    {"attn.proj.weight",                       {"attn_out"}, NULL},
    {"attn.proj.bias",                         {"attn_out.bias"}, NULL},
    {"mlp.gate_proj.weight",                   {"ffn_gate"}, NULL},
    {"mlp.gate_proj.bias",                     {"ffn_gate.bias"}, NULL},
    {"mlp.up_proj.weight",                     {"ffn_up"}, NULL},
    {"mlp.up_proj.bias",                       {"ffn_up.bias"}, NULL},
    {"mlp.down_proj.weight",                   {"ffn_down"}, NULL},
    {"mlp.down_proj.bias",                     {"ffn_down.bias"}, NULL},
};
/* clang-format on */

tensor_aliases tensor_aliases_of(const model_tensor *t)
{
    const tensor_aliases *table = t->is_vision ? vision_names : language_model_names;
    size_t count = t->is_vision ? COUNT_OF(vision_names) : COUNT_OF(language_model_names);
    for (size_t i = 0; i < count; i++)
        if (strcmp(table[i].official, t->name) == 0)
            return table[i];
    return (tensor_aliases){.official = t->name};
}

tensor_name tensor_layer_prefix(const model_config *config, const checkpoint *files, int32_t layer)
{
    tensor_name prefix = {""};
    const char *model = files->is_gguf ? "" : config->checkpoint.architecture->tensor_prefix;
    if (layer == NO_LAYER)
        return tensor_name_append(prefix, model);
    snprintf(prefix.text, sizeof prefix.text, "%s%s.%d.", model, files->is_gguf ? "blk" : "layers", layer);
    return prefix;
}

static tensor_name vision_prefix(const checkpoint *files, int32_t block)
{
    tensor_name prefix = {""};
    if (block == NO_LAYER)
        return tensor_name_append(prefix, files->is_gguf ? "" : VISION_PREFIX);
    snprintf(prefix.text, sizeof prefix.text, "%s.%d.", files->is_gguf ? "v.blk" : VISION_PREFIX "blocks",
             block);
    return prefix;
}

tensor_name tensor_full_name(const model_config *config, const checkpoint *files, const model_tensor *t,
                             const char *pattern, int32_t part)
{
    tensor_name name = {""};
    if (t->is_vision)
        name = vision_prefix(files, t->layer);
    else if (strcmp(pattern, LM_HEAD_TENSOR) != 0)
        name = tensor_layer_prefix(config, files, t->layer);
    const char *mark = strchr(pattern, '#');
    if (!mark)
        return tensor_name_append(name, pattern);

    char *end = name.text + strlen(name.text);
    size_t room = MAX_TENSOR_NAME - strlen(name.text);
    int32_t letter = t->keeping == KEEP_CONV_WEIGHT ? part : t->keeping == KEEP_K_UP ? 1 : 2;
    if (t->keeping == KEEP_EXPERTS)
        snprintf(end, room, "%.*s%d%s", (int)(mark - pattern), pattern, part, mark + 1);
    else
        snprintf(end, room, "%.*s%c%s", (int)(mark - pattern), pattern, "qkv"[letter], mark + 1);
    return name;
}

tensor_name tensor_name_append(tensor_name name, const char *suffix)
{
    size_t length = strlen(name.text);
    snprintf(name.text + length, MAX_TENSOR_NAME - length, "%s", suffix);
    return name;
}

bool tensor_name_ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(name + length - suffix_length, suffix) == 0;
}
