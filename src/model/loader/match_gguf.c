/* Matches weights with GGUF tensors. GGUF stacks a layer's experts, splits kv_b_proj into its key and value
 * halves, and splits the vision encoder's patch embedding into its two frames. */
#include "model/loader/tensor_matcher.h"

static const stored_tensor *find_by_any_name(tensor_matcher *c, const model_tensor *t, int32_t part)
{
    tensor_aliases names = tensor_aliases_of(t);
    INVARIANT(names.gguf[0]);
    for (size_t i = 0; i < COUNT_OF(names.gguf) && names.gguf[i]; i++) {
        tensor_name name = tensor_full_name(c->config, c->files, t, names.gguf[i], part);
        const stored_tensor *found = matcher_find(c, name, ".weight");
        found = found ? found : matcher_find(c, name, "");
        if (found)
            return found;
    }
    bool is_whole_name = strstr(names.gguf[0], ".bias") || strcmp(names.gguf[0], "ssm_a") == 0;
    return matcher_require(c, tensor_full_name(c->config, c->files, t, names.gguf[0], part),
                           is_whole_name ? "" : ".weight");
}

static bool match_frames(tensor_matcher *c, const model_tensor *t, stored_matrix *m, error *err)
{
    const int64_t *sizes = t->shape.sizes;
    tensor_shape frame = {4, {sizes[0], sizes[1], sizes[3], sizes[4]}};
    m->arrangement = ARRANGED_AS_FRAMES;
    m->second_frame = matcher_require(c, tensor_name_append((tensor_name){""}, m->values->name), ".1");
    bool is_alike = m->second_frame && strcmp(m->second_frame->type_name, m->values->type_name) == 0;
    return matcher_check_type(m->values, !format_is_quantised(m->format), "BF16, F16 or F32", err) &&
           matcher_check_type(m->second_frame, is_alike, m->values->type_name, err) &&
           matcher_check_shape(m->values, frame, err) && matcher_check_shape(m->second_frame, frame, err);
}

bool tensor_match_gguf(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *m, error *err)
{
    const mla_config *mla = &c->config->checkpoint.mla;
    m->values = part > 0 && t->keeping == KEEP_EXPERTS ? t->stored[0].values : find_by_any_name(c, t, part);
    if (!m->values)
        return true;
    if (m->values->type == STORED_OTHER)
        return fail(err, "tensor %s is %s, and glim cannot run that; choose another quantisation",
                    m->values->name, m->values->type_name);
    m->format = tensor_own_format(m->values);
    if (t->shape.rank > MAX_GGUF_RANK)
        return match_frames(c, t, m, err);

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
    /* Converters add and drop dimensions of size 1, so only a vector's number of values is compared. */
    bool is_vector =
        (t->keeping == KEEP_FLOATS || t->keeping == KEEP_CONV_WEIGHT) && !format_is_quantised(m->format);
    return (is_vector && tensor_count_values(&m->values->shape) == tensor_count_values(&shape)) ||
           matcher_check_shape(m->values, shape, err);
}
