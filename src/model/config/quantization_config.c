/* A checkpoint's tensors state their own formats. The config is read for three things only: to refuse what no
 * tensor would reveal, to learn how GPTQ stored its zero points, and to choose the formats of dummy weights.
 */
#include "model/config/quantization_config.h"

#include "model/config/fields.h"
#include "weights/packing.h"

enum { USUAL_GROUP = 128 };

static void declare_experts(declared_formats *formats, weight_format format)
{
    formats->experts = format;
    formats->experts_down = format;
}

/* A missing group size, or -1, means one scale for each row. */
static weight_format declared_integers(int32_t bits, const json_object *group_size, bool has_f16_scales,
                                       bool has_zeros)
{
    int32_t group = json_object_get_int(group_size);
    integer_scheme scheme = {.bits = bits,
                             .group_values = group > 0 ? group : USUAL_GROUP,
                             .has_f16_scales = has_f16_scales,
                             .has_zeros = has_zeros};
    weight_format format = FORMAT_BF16;
    return integer_format(&format, scheme) ? format : FORMAT_BF16;
}

static bool is_false(const json_object *value)
{
    return value && !json_object_get_boolean(value);
}

/* ---- Floats ---- */

static bool read_mxfp8(declared_formats *formats, const json_object *settings, error *err)
{
    (void)settings, (void)err;
    declare_experts(formats, FORMAT_FP8_BLOCK);
    formats->matrices = FORMAT_FP8_BLOCK;
    return true;
}

static bool read_fp8(declared_formats *formats, const json_object *settings, error *err)
{
    return read_mxfp8(formats, settings, err) && config_expect(settings, "fmt", "\"e4m3\"", err) &&
           config_expect(settings, "weight_block_size", "[128,128]", err) &&
           config_expect(settings, "activation_scheme", "\"dynamic\"", err);
}

static bool read_modelopt(declared_formats *formats, const json_object *settings, error *err)
{
    declare_experts(formats, FORMAT_NVFP4);
    json_object *layers = NULL;
    if (!json_get_object(settings, "quantized_layers", &layers, err))
        return false;
    for (struct lh_entry *e = layers ? lh_table_head(json_object_get_object(layers)) : NULL; e;
         e = lh_entry_next(e))
        if (strncmp(json_span(json_field(lh_entry_v(e), "weight_scale_encoding")).data, "csf",
                    strlen("csf")) == 0)
            return fail(err, REFUSAL_OF_CSF);
    return true;
}

static bool read_quark(declared_formats *formats, const json_object *settings, error *err)
{
    (void)settings, (void)err;
    declare_experts(formats, FORMAT_MXFP4);
    return true;
}

/* ---- Integers ---- */

/* The first group with four-bit weights is taken to describe the experts. */
static weight_format compressed_format(json_object *groups)
{
    if (!json_object_is_type(groups, json_type_object))
        return FORMAT_BF16;
    for (struct lh_entry *e = lh_table_head(json_object_get_object(groups)); e; e = lh_entry_next(e)) {
        const json_object *weights = json_field(lh_entry_v(e), "weights"),
                          *group = json_field(weights, "group_size");
        if (json_object_get_int(json_field(weights, "num_bits")) != 4)
            continue;
        if (json_is_text(json_field(weights, "type"), "int"))
            return declared_integers(4, group, false, is_false(json_field(weights, "symmetric")));
        return json_object_get_int(group) == format_block_values(FORMAT_MXFP4) ? FORMAT_MXFP4 : FORMAT_NVFP4;
    }
    return FORMAT_BF16;
}

static bool read_compressed_tensors(declared_formats *formats, const json_object *settings, error *err)
{
    (void)err;
    declare_experts(formats, compressed_format(json_field(settings, "config_groups")));
    return true;
}

static bool read_w4afp8(declared_formats *formats, const json_object *settings, error *err)
{
    (void)err;
    declare_experts(formats, declared_integers(4, json_field(settings, "group_size"), false, false));
    formats->matrices = FORMAT_FP8_BLOCK;
    return true;
}

/* What GPTQ, AWQ and AutoRound share. */
static bool read_bits(declared_formats *formats, const json_object *settings, error *err)
{
    int32_t bits = 4;
    if (!json_get_int32(settings, "bits", 1, 16, &bits, err))
        return false;
    declare_experts(
        formats, declared_integers(bits, json_field(settings, "group_size"), true, !formats->is_symmetric));
    return bits == 4 || bits == 8 || fail(err, "bits is %d, but glim supports only 4 and 8", bits);
}

static bool read_gptq(declared_formats *formats, const json_object *settings, error *err)
{
    const char *key = json_field(settings, "checkpoint_format") ? "checkpoint_format" : "format";
    const json_object *version = json_field(settings, key);
    formats->packing = json_is_text(version, "gptq_v2") ? PACKING_GPTQ_V2 : PACKING_GPTQ_OR_AWQ;
    formats->is_symmetric = !is_false(json_field(settings, "sym"));
    /* With static groups, or one group to a row, reordering leaves no trace in the tensors. */
    bool reorders = json_object_get_boolean(json_field(settings, "desc_act")) &&
                    !json_object_get_boolean(json_field(settings, "static_groups")) &&
                    json_object_get_int(json_field(settings, "group_size")) != -1;
    if (reorders)
        return fail(err, "desc_act is true, but glim does not support GPTQ's activation ordering");
    return (formats->packing == PACKING_GPTQ_V2 || config_expect(settings, key, "\"gptq\"", err)) &&
           read_bits(formats, settings, err);
}

static bool read_awq(declared_formats *formats, const json_object *settings, error *err)
{
    const json_object *version = json_field(settings, "version");
    formats->packing = PACKING_GPTQ_OR_AWQ;
    return (json_is_text(version, "GEMM") || config_expect(settings, "version", "\"gemm\"", err)) &&
           read_bits(formats, settings, err);
}

static bool read_auto_round(declared_formats *formats, const json_object *settings, error *err)
{
    const json_object *packing = json_field(settings, "packing_format");
    bool is_v2 = json_is_text(packing, "auto_round") || json_is_text(packing, "auto_round:gptqmodel");
    formats->packing = is_v2 ? PACKING_GPTQ_V2 : PACKING_GPTQ_OR_AWQ;
    formats->is_symmetric = !is_false(json_field(settings, "sym"));
    /* Its optional rotations of the activations need have no tensors. */
    if (json_field(settings, "rotation_config") || json_field(settings, "hadamard_config"))
        return fail(err, "AutoRound's rotations are not supported");
    return read_bits(formats, settings, err);
}

/* ---- Methods ---- */

static bool get_format(const json_object *settings, const char *key, weight_format *format, error *err)
{
    for (*format = 0; (int)*format < N_FORMATS; ++*format)
        if (json_is_text(json_field(settings, key), format_name(*format)))
            return true;
    return fail(err, "%s must name a format, such as \"q8_0\"", key);
}

/* glim's own method, with which benchmarks choose the formats of dummy weights. */
static bool read_dummy(declared_formats *formats, const json_object *settings, error *err)
{
    return get_format(settings, "experts", &formats->experts, err) &&
           get_format(settings, "experts_down", &formats->experts_down, err) &&
           get_format(settings, "matrices", &formats->matrices, err);
}

static const struct {
    const char *name;
    bool (*read)(declared_formats *formats, const json_object *settings, error *err);
} methods[] = {
    {"fp8", read_fp8},           {"mxfp8", read_mxfp8},
    {"modelopt", read_modelopt}, {"compressed-tensors", read_compressed_tensors},
    {"quark", read_quark},       {"gptq", read_gptq},
    {"awq", read_awq},           {"auto-round", read_auto_round},
    {"w4afp8", read_w4afp8},
};

static bool read_method(declared_formats *formats, const json_object *settings, error *err)
{
    const json_object *method = json_field(settings, "quant_method");
    *formats =
        (declared_formats){.experts = FORMAT_BF16, .experts_down = FORMAT_BF16, .matrices = FORMAT_BF16};
    if (json_is_text(method, "dummy"))
        return read_dummy(formats, settings, err);
    if (json_is_text(method, "exl3"))
        return fail(err, REFUSAL_OF_EXL3);
    /* A transform such as a Hadamard rotation may have no tensors, so only the config reveals it.
     * compressed-tensors calls it transform_config, and GPTQModel rotation. */
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (json_is_text(method, methods[i].name))
            return methods[i].read(formats, settings, err) &&
                   config_expect(settings, "transform_config", "{}", err) &&
                   config_expect(settings, "rotation", "null", err);

    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", methods[i].name);
    fail(err, "quant_method is \"%.200s\", but glim supports only %s", json_span(method).data, known.data);
    buffer_free(&known);
    return false;
}

bool quantization_config_read(declared_formats *formats, const json_object *object, error *err)
{
    json_object *settings = NULL;
    if (!json_get_object(object, "quantization_config", &settings, err))
        return false;
    return !settings ||
           (json_require(settings, "quant_method", err) && read_method(formats, settings, err)) ||
           error_prefix(err, "quantization_config");
}
