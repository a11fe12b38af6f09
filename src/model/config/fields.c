#include "model/config/fields.h"

#include <float.h>
#include <string.h>

bool config_get_size(const json_object *object, const char *key, int32_t max, int32_t *out, error *err)
{
    return json_get_int32(object, key, 1, max, out, err);
}

bool config_get_float(const json_object *object, const char *key, double min, double max, float *out,
                      error *err)
{
    double value = *out;
    bool ok = json_get_number(object, key, min, max, &value, err);
    *out = (float)value;
    return ok;
}

bool config_get_flag(const json_object *object, const char *key, config_flag *out, error *err)
{
    bool value = *out;
    bool ok = json_get_bool(object, key, &value, err);
    *out = value;
    return ok;
}

bool config_is_null(const json_object *object, const char *key)
{
    json_object *value = NULL;
    return object && json_object_object_get_ex(object, key, &value) && !value;
}

bool config_expect(const json_object *object, const char *key, const char *supported, error *err)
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

/* With per_layer_config, transformers lets single layers override any field. glim has one value for each. */
bool config_read_decoder(checkpoint_config *c, const json_object *text, error *err)
{
    return config_get_size(text, "vocab_size", MAX_VOCAB, &c->vocab_size, err) &&
           config_get_size(text, "hidden_size", MAX_WIDTH, &c->hidden_size, err) &&
           config_get_size(text, "intermediate_size", MAX_WIDTH, &c->dense_width, err) &&
           config_get_size(text, "max_position_embeddings", 1 << 30, &c->max_positions, err) &&
           config_get_size(text, "num_hidden_layers", MAX_LAYERS, &c->n_layers, err) &&
           json_get_int32(text, "num_nextn_predict_layers", 0, MAX_SMALL, &c->n_mtp_layers, err) &&
           config_get_float(text, "rms_norm_eps", FLT_MIN, 1, &c->norm_eps, err) &&
           config_expect(text, "hidden_act", "\"silu\"", err) &&
           config_expect(text, "mlp_bias", "false", err) &&
           config_expect(text, "attention_bias", "false", err) &&
           config_expect(text, "per_layer_config", "{}", err);
}

/* ---- RoPE ---- */

static bool read_llama3_scaling(checkpoint_config *c, const json_object *settings, error *err)
{
    rope_config *rope = &c->rope;
    if (rope->original_positions == 0)
        rope->original_positions = c->max_positions;
    return json_require(settings, "factor", err) && json_require(settings, "low_freq_factor", err) &&
           json_require(settings, "high_freq_factor", err) &&
           config_get_float(settings, "factor", 1, FLT_MAX, &rope->factor, err) &&
           config_get_float(settings, "low_freq_factor", FLT_MIN, FLT_MAX, &rope->low_freq_factor, err) &&
           config_get_float(settings, "high_freq_factor", FLT_MIN, FLT_MAX, &rope->high_freq_factor, err) &&
           config_get_size(settings, "original_max_position_embeddings", INT32_MAX, &rope->original_positions,
                           err) &&
           (rope->high_freq_factor > rope->low_freq_factor ||
            fail(err, "high_freq_factor must be above low_freq_factor"));
}

static bool read_rope_settings(checkpoint_config *c, const json_object *settings, rope_support support,
                               error *err)
{
    const char *key = json_field(settings, "rope_type") ? "rope_type" : "type";
    float rotated_fraction = 1;
    if (!config_get_float(settings, "rope_theta", 1, FLT_MAX, &c->rope.theta, err) ||
        !config_get_float(settings, "partial_rotary_factor", 1, 1, &rotated_fraction, err))
        return false;
    if (support == ROPE_ALLOWS_LLAMA3_SCALING && json_is_text(json_field(settings, key), "llama3"))
        return read_llama3_scaling(c, settings, err);
    return config_expect(settings, key, "\"default\"", err);
}

/* transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters. */
bool config_read_rope(checkpoint_config *c, const json_object *text, int32_t width, rope_support support,
                      error *err)
{
    static const char *const keys[] = {"rope_parameters", "rope_scaling"};
    c->rope.width = width;
    if (!read_rope_settings(c, text, support, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *settings = NULL;
        if (!json_get_object(text, keys[i], &settings, err))
            return false;
        if (!read_rope_settings(c, settings, support, err))
            return error_prefix(err, "%s", keys[i]);
    }
    return true;
}
