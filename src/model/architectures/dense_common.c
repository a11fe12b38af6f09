#include "model/architectures/dense_common.h"

#include <math.h>

static bool read_gqa(gqa_config *gqa, const json_object *text, int32_t hidden_size, error *err)
{
    if (!config_get_size(text, "num_attention_heads", MAX_HEADS, &gqa->n_heads, err))
        return false;
    if (gqa->n_kv_heads == 0 || config_is_null(text, "num_key_value_heads"))
        gqa->n_kv_heads = gqa->n_heads;
    if (gqa->head_dim == 0)
        gqa->head_dim = hidden_size / gqa->n_heads;
    if (!config_get_size(text, "num_key_value_heads", MAX_HEADS, &gqa->n_kv_heads, err) ||
        !config_get_size(text, "head_dim", MAX_HEAD_DIM, &gqa->head_dim, err))
        return false;
    if (gqa->n_heads % gqa->n_kv_heads != 0)
        return fail(err, "num_key_value_heads is %d, but must divide num_attention_heads, which is %d",
                    gqa->n_kv_heads, gqa->n_heads);
    return (gqa->head_dim > 0 && gqa->head_dim % 2 == 0) ||
           fail(err, "head_dim is %d, but must be even and positive", gqa->head_dim);
}

static bool check_full_attention(const json_object *text, error *err)
{
    json_object *types = NULL;
    if (!config_expect(text, "use_sliding_window", "false", err) ||
        !json_get_array(text, "layer_types", &types, err))
        return false;
    for (size_t i = 0; i < json_count(types); i++) {
        const json_object *type = json_object_array_get_idx(types, i);
        if (!json_is_text(type, "full_attention"))
            return fail(err, "layer_types[%zu] is \"%.200s\", but glim supports only \"full_attention\"", i,
                        json_span(type).data);
    }
    return true;
}

bool dense_decoder_read_sizes(checkpoint_config *c, const json_object *text, error *err)
{
    c->norm_eps = 1e-6F;
    c->swiglu_limit = INFINITY;
    c->residual.n_streams = 1;
    c->rope.theta = 10000;
    if (!config_read_decoder(c, text, err))
        return false;
    for (int32_t i = 0; i < c->n_layers; i++)
        c->layers[i] = (layer_config){.mixer = MIXER_GQA, .feed_forward = FEED_FORWARD_DENSE};
    return read_gqa(&c->gqa, text, c->hidden_size, err) &&
           config_read_rope(c, text, c->gqa.head_dim, ROPE_ALLOWS_LLAMA3_SCALING, err) &&
           config_expect(text, "rope_interleaved", "false", err);
}

bool dense_decoder_read(checkpoint_config *c, const json_object *text, error *err)
{
    return dense_decoder_read_sizes(c, text, err) && check_full_attention(text, err);
}
