#include "model/vision/vision_config.h"

#include <float.h>
#include <math.h>
#include <unistd.h>

/* Far above any model, and low enough that no count of an image's patches or a row's values overflows. */
enum { MAX_DEPTH = 256, MAX_WIDTH = 1 << 16, MAX_PATCH_SIDE = 64, MAX_MERGE = 8, MAX_TOKENS = 1 << 16 };

static const vision_config DEFAULTS = {
    .depth = 24,
    .width = 1024,
    .n_heads = 16,
    .mlp_width = 4096,
    .out_width = 1536,
    .merger_width = 10240,
    .patch_side = 14,
    .merge = 2,
    .n_frames = 2,
    .has_biases = true,
    .norm_eps = 1e-5F,
    .swiglu_limit = 10,
    .rope_theta = 10000,
    .token_id = 154854,
    .min_tokens = 16,
    .max_tokens = 8000,
    .mean = {255 * 0.48145466F, 255 * 0.4578275F, 255 * 0.40821073F},
    .deviation = {255 * 0.26862954F, 255 * 0.26130258F, 255 * 0.27577711F},
};

static bool read_size(const json_object *object, const char *key, int32_t max, int32_t *out, error *err)
{
    return json_get_int32(object, key, 1, max, out, err);
}

static bool read_positive(const json_object *object, const char *key, float *out, error *err)
{
    double value = *out;
    bool ok = json_get_number(object, key, FLT_MIN, FLT_MAX, &value, err);
    *out = (float)value;
    return ok;
}

/* Refuses a field that is present with another value. */
static bool expect_int(const json_object *object, const char *key, int32_t expected, error *err)
{
    int32_t value = expected;
    return json_get_int32(object, key, 0, INT32_MAX, &value, err) &&
           (value == expected || fail(err, "%s is %d, but must be %d", key, value, expected));
}

static bool expect_text(const json_object *object, const char *key, const char *expected, error *err)
{
    const json_object *value = json_field(object, key);
    return !value || json_is_text(value, expected) || fail(err, "%s must be \"%s\"", key, expected);
}

static bool expect_true(const json_object *object, const char *key, error *err)
{
    bool value = true;
    return json_get_bool(object, key, &value, err) && (value || fail(err, "%s must be true", key));
}

/* ---- config.json ---- */

static bool read_vision(vision_config *c, const json_object *vision, error *err)
{
    const json_object *rope = json_field(vision, "rope_parameters");
    return read_size(vision, "depth", MAX_DEPTH, &c->depth, err) &&
           read_size(vision, "hidden_size", MAX_WIDTH, &c->width, err) &&
           read_size(vision, "num_heads", MAX_WIDTH, &c->n_heads, err) &&
           read_size(vision, "intermediate_size", MAX_WIDTH, &c->mlp_width, err) &&
           read_size(vision, "out_hidden_size", MAX_WIDTH, &c->out_width, err) &&
           read_size(vision, "projection_intermediate_size", MAX_WIDTH, &c->merger_width, err) &&
           read_size(vision, "patch_size", MAX_PATCH_SIDE, &c->patch_side, err) &&
           read_size(vision, "spatial_merge_size", MAX_MERGE, &c->merge, err) &&
           read_size(vision, "temporal_patch_size", MAX_MERGE, &c->n_frames, err) &&
           json_get_bool(vision, "attention_bias", &c->has_biases, err) &&
           read_positive(vision, "rms_norm_eps", &c->norm_eps, err) &&
           read_positive(vision, "swiglu_limit", &c->swiglu_limit, err) &&
           read_positive(rope, "rope_theta", &c->rope_theta, err) &&
           expect_int(vision, "in_channels", 3, err) && expect_text(vision, "hidden_act", "silu", err) &&
           expect_text(rope, "rope_type", "axial", err) &&
           (c->width % (4 * c->n_heads) == 0 ||
            fail(err, "hidden_size is %d, but must be a multiple of four times num_heads", c->width));
}

bool vision_config_read(vision_config *config, const json_object *root, error *err)
{
    json_object *vision = NULL;
    if (!json_get_object(root, "vision_config", &vision, err))
        return false;
    *config = vision ? DEFAULTS : (vision_config){0};
    return !vision || (json_get_int32(root, "image_token_id", 0, INT32_MAX, &config->token_id, err) &&
                       (read_vision(config, vision, err) || error_prefix(err, "vision_config")));
}

/* ---- The processor ---- */

static bool read_channels(const json_object *processor, const char *key, double least, float out[3],
                          error *err)
{
    const json_object *list = json_field(processor, key);
    for (size_t i = 0; list && i < 3; i++) {
        const json_object *item = json_count(list) == 3 ? json_object_array_get_idx(list, i) : NULL;
        double value = json_object_get_double(item);
        bool is_number =
            json_object_is_type(item, json_type_double) || json_object_is_type(item, json_type_int);
        if (!is_number || value < least || value > 1)
            return fail(err, "%s must be three numbers from %g to 1", key, least);
        out[i] = (float)(255 * value);
    }
    return true;
}

bool vision_config_parse_processor(vision_config *c, const json_object *processor, error *err)
{
    enum { BICUBIC = 3 };
    double factor = 1.0 / 255;
    return expect_true(processor, "do_resize", err) && expect_true(processor, "do_rescale", err) &&
           expect_true(processor, "do_normalize", err) && expect_int(processor, "resample", BICUBIC, err) &&
           expect_int(processor, "patch_size", c->patch_side, err) &&
           expect_int(processor, "merge_size", c->merge, err) &&
           expect_int(processor, "temporal_patch_size", c->n_frames, err) &&
           expect_int(processor, "patch_expand_factor", 1, err) &&
           json_get_number(processor, "rescale_factor", 0, 1, &factor, err) &&
           (fabs(255 * factor - 1) < 1e-6 || fail(err, "rescale_factor must be 1/255")) &&
           read_channels(processor, "image_mean", 0, c->mean, err) &&
           read_channels(processor, "image_std", 0.001, c->deviation, err) &&
           read_size(processor, "max_image_tokens", MAX_TOKENS, &c->max_tokens, err) &&
           read_size(processor, "min_image_tokens", MAX_TOKENS, &c->min_tokens, err);
}

/* Older checkpoints keep the same fields in a file of their own. */
bool vision_config_read_processor(vision_config *c, const char *folder, error *err)
{
    static const struct {
        const char *file, *key;
    } places[] = {{"processor_config.json", "image_processor"}, {"preprocessor_config.json", NULL}};
    buffer path = {0};
    bool ok = true, is_found = false;
    for (size_t i = 0; ok && !is_found && i < COUNT_OF(places); i++) {
        buffer_truncate(&path, 0);
        buffer_printf(&path, "%s/%s", folder, places[i].file);
        if (access(path.data, F_OK) != 0)
            continue;
        json_object *root = json_read_file(path.data, err);
        const json_object *processor = places[i].key ? json_field(root, places[i].key) : root;
        is_found = processor != NULL;
        ok = root && (vision_config_parse_processor(c, processor, err) || error_prefix(err, "%s", path.data));
        json_object_put(root);
    }
    buffer_free(&path);
    return ok;
}
