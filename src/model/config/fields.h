/* Readers for config.json's fields, shared by the architectures. A field that is missing or null leaves *out,
 * which holds the default, unchanged. Every error names the field. */
#pragma once

#include "base/json.h"
#include "model/config/checkpoint_config.h"

/* These limits are far above any real model, and low enough that no matrix dimension overflows 32 bits and no
 * model's size overflows 64. */
enum {
    MAX_VOCAB = 1 << 22,
    MAX_WIDTH = 1 << 18,
    MAX_HEADS = 1 << 10,
    MAX_HEAD_DIM = 1 << 12,
    MAX_EXPERTS = 1 << 12,
    MAX_SMALL = 64, /* residual streams, convolution size, shared experts and MTP layers */
};

/* Reads an integer from 1 to `max`. */
bool config_get_size(const json_object *object, const char *key, int32_t max, int32_t *out, error *err);
bool config_get_float(const json_object *object, const char *key, double min, double max, float *out,
                      error *err);
bool config_get_flag(const json_object *object, const char *key, config_flag *out, error *err);

/* Whether the field is present and explicitly null. */
bool config_is_null(const json_object *object, const char *key);
/* Fails if the field has any value but the one that glim implements, which is given as JSON text. */
bool config_expect(const json_object *object, const char *key, const char *supported, error *err);

/* Reads what every decoder has: the vocabulary, widths, depth, context length and the norms' epsilon. */
bool config_read_decoder(checkpoint_config *c, const json_object *text, error *err);

typedef enum { ROPE_UNSCALED, ROPE_ALLOWS_LLAMA3_SCALING } rope_support;

/* Reads c->rope, for `width` rotated channels. Call it after config_read_decoder(). */
bool config_read_rope(checkpoint_config *c, const json_object *text, int32_t width, rope_support support,
                      error *err);
