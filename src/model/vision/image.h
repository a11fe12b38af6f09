/* A preprocessed image: scaled to fit the processor's bounds, padded with black to whole tokens, and
 * identified by a hash of its pixels. It is immutable and reference-counted, so threads may share it. */
#pragma once

#include "model/vision/vision_config.h"
#include "state/block_hash.h"

#include <stdatomic.h>

typedef struct glim_picture {
    atomic_int n_references;
    block_hash digest;
    image_grid grid;
    size_t n_bytes;
    uint8_t pixels[]; /* RGB, row by row */
} vision_image;

/* The width and height that these functions take must be from 1 to MAX_IMAGE_SIDE. */
enum { MAX_IMAGE_SIDE = 1 << 16 };
image_grid image_grid_for(const vision_config *config, int32_t width, int32_t height);

/* From RGB [height, width, 3]. The caller holds the one reference. */
vision_image *vision_image_create(const vision_config *config, const uint8_t *rgb, int32_t width,
                                  int32_t height);
vision_image *vision_image_retain(vision_image *p);
/* Accepts null. */
void vision_image_release(vision_image *p);
