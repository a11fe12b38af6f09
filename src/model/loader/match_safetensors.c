/* Matches weights with safetensors tensors. A linear layer's format follows from its tensors' names and
 * types:
 *
 *     weight         floats
 *     weight         F8_E4M3, with float scales (block FP8) or U8 scales (MXFP8)
 *     weight         U8, with F8_E4M3 scales (ModelOpt's NVFP4) or U8 scales (Quark's MXFP4)
 *     weight         I8: W4AFP8's pairs of nibbles, or plain INT8
 *     weight_packed  U8: the NVFP4 or MXFP4 of compressed-tensors
 *     weight_packed  I32: its INT4 or INT8
 *     qweight        I32: GPTQ, AWQ or AutoRound
 *
 * Here `module` is the layer's name with its final dot, to which those names are appended. */
#include "model/loader/tensor_matcher.h"
#include "weights/packing.h"

#include <inttypes.h>

enum { MX_GROUP = 32, NVFP4_GROUP = 16 };

static tensor_shape matrix_shape(int64_t n_rows, int64_t n_columns)
{
    return (tensor_shape){2, {n_rows, n_columns}};
}

static const stored_tensor *require_scales(tensor_matcher *c, tensor_name module, const char *usual_name)
{
    const stored_tensor *scales = matcher_find(c, module, "weight_scale");
    scales = scales ? scales : matcher_find(c, module, "weight_scale_inv");
    return scales ? scales : matcher_require(c, module, usual_name);
}

/* For a matrix whose format cannot be told because a tensor is missing. */
static bool leave_unmatched(stored_matrix *m)
{
    m->values = NULL;
    return true;
}

/* ---- Floats of 8 and 4 bits ---- */

static bool match_fp8(tensor_matcher *c, tensor_name module, stored_matrix *m, error *err)
{
    m->format = FORMAT_FP8_BLOCK;
    m->scales = require_scales(c, module, "weight_scale_inv");
    if (!matcher_check_shape(m->values, matrix_shape(m->n_out, m->n_in), err))
        return false;
    if (m->scales && m->scales->type == STORED_U8) {
        m->arrangement = ARRANGED_AS_MXFP8;
        return (m->n_in % MX_GROUP == 0 ||
                fail(err, "tensor %s has rows of %d values, but MXFP8 needs a multiple of %d",
                     m->values->name, m->n_in, MX_GROUP)) &&
               matcher_check_shape(m->scales, matrix_shape(m->n_out, m->n_in / MX_GROUP), err);
    }
    int64_t n_rows = CEIL_DIV(m->n_out, FP8_BLOCK), n_columns = CEIL_DIV(m->n_in, FP8_BLOCK);
    /* ModelOpt keeps the two axes over which it reduced each block. */
    bool keeps_axes = m->scales && m->scales->shape.rank == 4;
    return matcher_check_floats(m->scales, err) &&
           matcher_check_shape(m->scales,
                               keeps_axes ? (tensor_shape){4, {n_rows, 1, n_columns, 1}}
                                          : matrix_shape(n_rows, n_columns),
                               err);
}

static bool match_global_scale(tensor_matcher *c, tensor_name module, stored_matrix *m, error *err)
{
    m->global_divides = tensor_name_ends_with(m->values->name, "_packed");
    m->global = matcher_require(c, module, m->global_divides ? "weight_global_scale" : "weight_scale_2");
    return matcher_check_floats(m->global, err) &&
           (!m->global || tensor_count_values(&m->global->shape) == 1 ||
            matcher_check_shape(m->global, (tensor_shape){1, {1}}, err));
}

static bool match_fp4(tensor_matcher *c, tensor_name module, stored_matrix *m, error *err)
{
    m->scales = require_scales(c, module, "weight_scale");
    if (!m->scales) {
        /* Otherwise these would be reported as unknown. */
        matcher_find(c, module, "weight_scale_2");
        matcher_find(c, module, "weight_global_scale");
        return leave_unmatched(m);
    }
    bool is_mx = m->scales->type == STORED_U8;
    m->arrangement = ARRANGED_AS_PLANES;
    m->format = is_mx ? FORMAT_MXFP4 : FORMAT_NVFP4;
    m->group_values = is_mx ? MX_GROUP : NVFP4_GROUP;
    return matcher_check_type(m->scales, is_mx || m->scales->type == STORED_E4M3,
                              "F8_E4M3, as in NVFP4, or U8, as in MXFP4", err) &&
           matcher_check_shape(m->values, matrix_shape(m->n_out, m->n_in / 2), err) &&
           matcher_check_shape(m->scales, matrix_shape(m->n_out, m->n_in / m->group_values), err) &&
           (is_mx || match_global_scale(c, module, m, err));
}

/* ---- Integers ---- */

/* 4 or 8, by the tensor's size. Any other size is an error. */
static bool find_code_bits(const stored_matrix *m, int32_t *bits, error *err)
{
    int64_t n_values = (int64_t)m->n_out * m->n_in;
    *bits = m->values->n_bytes == n_values ? 8 : 4;
    return m->values->n_bytes == n_values * *bits / 8 ||
           fail(err,
                "tensor %s has %.3g bits for each of its %d x %d weights, but glim reads integers of only 4 "
                "or 8 bits",
                m->values->name, 8 * (double)m->values->n_bytes / (double)n_values, m->n_out, m->n_in);
}

/* The scales have the groups of a row along `group_axis`. */
static bool choose_integer_format(stored_matrix *m, int32_t bits, int group_axis, bool has_zeros, error *err)
{
    int64_t n_groups = m->scales->shape.rank == 2 ? MAX(m->scales->shape.sizes[group_axis], 1) : 1;
    m->group_values = (int32_t)(m->n_in / n_groups);
    integer_scheme scheme = {.bits = bits,
                             .group_values = m->group_values,
                             .has_f16_scales = m->scales->type == STORED_F16,
                             .has_zeros = has_zeros};
    if (bits == 8 && has_zeros)
        return fail(err, "tensor %s has zero points for 8-bit weights, but glim runs only symmetric INT8",
                    m->zeros->name);
    if (m->n_in % n_groups != 0 || !integer_format(&m->format, scheme))
        return fail(err,
                    "tensor %s has %" PRId64
                    " scales for %d inputs, but a group must be a multiple of 32 inputs",
                    m->scales->name, n_groups, m->n_in);
    return matcher_check_shape(
        m->scales, group_axis == 1 ? matrix_shape(m->n_out, n_groups) : matrix_shape(n_groups, m->n_out),
        err);
}

static bool check_16_bit_scales(const stored_matrix *m, error *err)
{
    return matcher_check_type(m->scales, m->scales->type == STORED_BF16 || m->scales->type == STORED_F16,
                              "BF16 or F16", err);
}

static bool check_words(const stored_tensor *stored, tensor_shape shape, error *err)
{
    return matcher_check_type(stored, stored && stored->type == STORED_I32, "I32", err) &&
           matcher_check_shape(stored, shape, err);
}

static bool match_integers(tensor_matcher *c, tensor_name module, stored_matrix *m, error *err)
{
    m->arrangement = ARRANGED_AS_PLANES;
    m->has_signed_codes = m->values->type == STORED_I8;
    m->scales = require_scales(c, module, "weight_scale");
    m->zeros = m->has_signed_codes ? NULL : matcher_find(c, module, "weight_zero_point");
    matcher_find(c, module, "weight_shape");
    int32_t bits = 0;
    if (!find_code_bits(m, &bits, err))
        return false;
    if (!m->scales)
        return leave_unmatched(m);
    bool is_w4afp8 = m->has_signed_codes && bits == 4;
    return matcher_check_shape(
               m->values, matrix_shape(m->n_out, (int64_t)m->n_in * bits / (m->has_signed_codes ? 8 : 32)),
               err) &&
           (is_w4afp8 ? matcher_check_floats(m->scales, err) : check_16_bit_scales(m, err)) &&
           choose_integer_format(m, bits, 1, m->zeros != NULL, err) &&
           check_words(m->zeros, matrix_shape(CEIL_DIV(m->n_out, 8), m->n_in / m->group_values), err);
}

/* GPTQ's zero points mean nothing without the config, which says whether they are stored less one. */
static bool match_transposed(tensor_matcher *c, tensor_name module, stored_matrix *m, error *err)
{
    const declared_formats *declared = &c->config->checkpoint.formats;
    if (declared->packing == PACKING_NONE)
        return fail(err, "tensor %s is GPTQ or AWQ, but config.json has no quantization_config for those",
                    m->values->name);
    m->scales = matcher_require(c, module, "scales");
    m->zeros = matcher_require(c, module, "qzeros");
    m->group_index = matcher_find(c, module, "g_idx");
    int32_t bits = 0;
    if (!find_code_bits(m, &bits, err))
        return false;
    if (!m->scales || !m->zeros)
        return leave_unmatched(m);

    /* AutoRound's AWQ files can hold layers in GPTQ's arrangement, so the shape decides. */
    bool is_awq = m->values->shape.sizes[0] == m->n_in && bits == 4;
    int32_t word_values = 32 / bits;
    m->arrangement = is_awq ? ARRANGED_AS_AWQ : ARRANGED_AS_GPTQ;
    m->zeros_are_one_less = !is_awq && declared->packing != PACKING_GPTQ_V2;
    if (m->n_out % word_values != 0)
        return fail(err, "tensor %s has %d outputs, but packing needs a multiple of %d", m->values->name,
                    m->n_out, word_values);
    return check_words(m->values,
                       is_awq ? matrix_shape(m->n_in, m->n_out / 8)
                              : matrix_shape(m->n_in / word_values, m->n_out),
                       err) &&
           check_16_bit_scales(m, err) && choose_integer_format(m, bits, 0, !declared->is_symmetric, err) &&
           check_words(m->zeros, matrix_shape(m->n_in / m->group_values, m->n_out / word_values), err) &&
           check_words(m->group_index, (tensor_shape){1, {m->n_in}}, err);
}

/* ---- Any weight ---- */

static bool match_floats(tensor_matcher *c, const model_tensor *t, tensor_name name, stored_matrix *m,
                         error *err)
{
    const stored_tensor *scales =
        matcher_find(c, name, "_scale_inv"); /* or it would be reported as unknown */
    if (!m->values)
        return true;
    if (!matcher_check_floats(m->values, err))
        return false;
    if (scales)
        return fail(err, "tensor %s scales a weight that is %s, not FP8", scales->name, m->values->type_name);
    m->format = tensor_own_format(m->values);
    return matcher_check_shape(m->values, t->shape, err);
}

static bool match_linear(tensor_matcher *c, const model_tensor *t, tensor_name name, stored_matrix *m,
                         error *err)
{
    tensor_name module = name;
    module.text[strlen(module.text) - strlen("weight")] = '\0';
    m->values = matcher_find(c, module, "qweight");
    if (m->values)
        return match_transposed(c, module, m, err);
    m->values = matcher_find(c, module, "weight_packed");
    if (m->values && m->values->type == STORED_I32)
        return match_integers(c, module, m, err);
    if (m->values)
        return matcher_check_type(m->values, m->values->type == STORED_U8, "U8 or I32", err) &&
               match_fp4(c, module, m, err);

    m->values = matcher_require(c, name, "");
    if (!m->values || tensor_is_float(m->values))
        return match_floats(c, t, name, m, err);
    switch (m->values->type) {
    case STORED_E4M3:
        return match_fp8(c, module, m, err);
    case STORED_U8:
        return match_fp4(c, module, m, err);
    case STORED_I8:
        return match_integers(c, module, m, err);
    default:
        return matcher_check_type(m->values, false, "BF16, F16, F32, F8_E4M3, U8 or I8", err);
    }
}

/* transformers stacks a layer's experts, each with its gate rows before its up rows, and joins the three
 * convolutions. */
static bool match_stacked(const model_tensor *t, int32_t part, stored_matrix *m, error *err)
{
    int32_t n_fused = tensor_name_ends_with(m->values->name, "gate_up_proj") ? 2 : 1;
    tensor_shape shape = t->shape;
    if (t->keeping == KEEP_EXPERTS)
        shape = (tensor_shape){3, {t->n_parts, (int64_t)n_fused * m->n_out, m->n_in}};
    else
        shape.sizes[0] *= t->n_parts;
    m->rows_before = ((int64_t)part * n_fused + (n_fused > 1 && strstr(t->name, "up_proj"))) * m->n_out;
    m->format = tensor_own_format(m->values);
    return matcher_check_floats(m->values, err) && matcher_check_shape(m->values, shape, err);
}

/* Whether any tensor's name starts with this one, less a final "weight". */
static bool has_module(const tensor_matcher *c, tensor_name name)
{
    if (tensor_name_ends_with(name.text, ".weight"))
        name.text[strlen(name.text) - strlen("weight")] = '\0';
    return checkpoint_has_prefix(c->files, name.text);
}

bool tensor_match_safetensors(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *m,
                              error *err)
{
    const char *in_transformers = tensor_aliases_of(t).module;
    tensor_name name = tensor_full_name(c->config, c->files, t, t->name, part);
    if (in_transformers) {
        tensor_name other = tensor_full_name(c->config, c->files, t, in_transformers, part);
        bool is_stacked = t->keeping == KEEP_EXPERTS || t->keeping == KEEP_CONV_WEIGHT;
        m->values = is_stacked ? matcher_find(c, other, "") : NULL;
        if (m->values)
            return match_stacked(t, part, m, err);
        name = !is_stacked && has_module(c, other) ? other : name;
    }
    if (t->shape.rank == 2 && t->keeping != KEEP_EMBEDDING && tensor_name_ends_with(name.text, ".weight"))
        return match_linear(c, t, name, m, err);
    m->values = matcher_require(c, name, "");
    return match_floats(c, t, name, m, err);
}
