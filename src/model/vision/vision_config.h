/* What config.json says of the vision encoder, and processor_config.json of the images that it takes. */
#pragma once

#include "base/common.h"
#include "base/json.h"

typedef struct {
    int32_t depth; /* 0 for a model without an encoder, whose other members are unset */
    int32_t width, n_heads, mlp_width;
    int32_t out_width, merger_width;
    int32_t patch_side; /* in pixels */
    int32_t merge;      /* patches along a token's side */
    int32_t n_frames;   /* that a patch spans; an image fills them all */
    bool has_biases;    /* in the blocks */
    float norm_eps, swiglu_limit, rope_theta;
    int32_t token_id; /* which stands for each of an image's tokens in a prompt */

    int32_t min_tokens, max_tokens; /* of one image */
    float mean[3], deviation[3];    /* of each channel, in levels from 0 to 255 */
} vision_config;

/* From the whole of config.json. Absent fields take the defaults of transformers. */
bool vision_config_read(vision_config *config, const json_object *root, error *err);
/* Adds what the folder's processor file says, if it has one. */
bool vision_config_read_processor(vision_config *config, const char *folder, error *err);
/* The same, from the fields of an image processor. */
bool vision_config_parse_processor(vision_config *config, const json_object *processor, error *err);

/* In tokens. */
typedef struct {
    int32_t columns, rows;
} image_grid;

static inline int32_t image_grid_tokens(image_grid grid)
{
    return grid.columns * grid.rows;
}

static inline int32_t vision_token_side(const vision_config *config)
{
    return config->patch_side * config->merge;
}

static inline int32_t vision_token_patches(const vision_config *config)
{
    return config->merge * config->merge;
}

static inline size_t vision_pixel_bytes(const vision_config *config, int32_t n_tokens)
{
    return 3 * (size_t)n_tokens * (size_t)vision_token_side(config) * (size_t)vision_token_side(config);
}
