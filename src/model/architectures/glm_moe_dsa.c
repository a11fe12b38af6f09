/* GlmMoeDsaForCausalLM, which is GLM-5 to GLM-5.3. Every layer is sparse MLA with RoPE, and the residual is a
 * plain one. From GLM-5.2 on, most layers reuse an earlier layer's top-k indices. */
#include "model/architectures/glm_common.h"

#include <math.h>

static void set_defaults(checkpoint_config *c)
{
    glm_set_defaults(c);
    c->n_layers = 78;
    c->hidden_size = 6144;
    c->max_positions = 202752;
    c->swiglu_limit = INFINITY;
    c->residual.n_streams = 1;
    c->mla.q_rank = 2048;
    c->mla.nope_dim = 192;
    c->mla.rope_dim = 64;
    c->mla.rope_interleaved = true;
    c->indexer.rope_interleaved = true;
    c->rope.theta = 10000;
    c->moe.n_experts = 256;
}

static bool read_rope(checkpoint_config *c, const json_object *text, error *err)
{
    mla_config *mla = &c->mla;
    if (!json_get_int32(text, "qk_rope_head_dim", 0, MAX_HEAD_DIM, &mla->rope_dim, err))
        return false;
    if (mla->rope_dim % 2 != 0 || mla->rope_dim > c->indexer.head_dim)
        return fail(err, "qk_rope_head_dim is %d, but must be even and within index_head_dim, which is %d",
                    mla->rope_dim, c->indexer.head_dim);
    return config_read_rope(c, text, mla->rope_dim, ROPE_UNSCALED, err) &&
           config_get_flag(text, "rope_interleave", &mla->rope_interleaved, err) &&
           config_get_flag(text, "indexer_rope_interleave", &c->indexer.rope_interleaved, err);
}

static bool read_config(checkpoint_config *c, const json_object *root, const json_object *text, error *err)
{
    (void)root;
    set_defaults(c);
    return glm_read_sizes(c, text, err) && read_rope(c, text, err) && glm_read_layers(c, text, 1, err);
}

static bool translate_gguf(gguf_translation *t)
{
    static const gguf_key keys[] = {{"rope.freq_base", "rope_theta", KEY_OPTIONAL}};
    if (!glm_translate_gguf(t))
        return false;
    /* A file without indexer.types has an indexer in every layer, although GLM-5.2 must use only one in four.
     * Its longer context is the only thing that distinguishes it from GLM-5 and GLM-5.1. */
    if (json_object_get_int64(json_field(t->config, "max_position_embeddings")) >= 1 << 20) {
        gguf_set_int(t, "index_topk_freq", 4);
        gguf_set_int(t, "index_skip_topk_offset", 3);
        json_object_object_add(t->config, "index_share_for_mtp_iteration", json_object_new_boolean(true));
    }
    const json_object *scaling = json_field(t->metadata, gguf_full_key(t, "rope.scaling.type"));
    if (scaling && !json_is_text(scaling, "none"))
        return fail(t->err, "%s is \"%.200s\", but glim supports only \"none\"", t->key,
                    json_span(scaling).data);
    return gguf_rename_keys(t, keys, COUNT_OF(keys));
}

const model_architecture ARCH_GLM_MOE_DSA = {
    .name = "GlmMoeDsaForCausalLM",
    .model_type = "glm_moe_dsa",
    .tensor_prefix = "model.",
    .has_mtp = true,
    .fp8_covers_indexer = true,
    .read_config = read_config,
    .gguf_names = {"glm-dsa"},
    .translate_gguf = translate_gguf,
};
