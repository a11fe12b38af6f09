/* A picture as the vision tower takes it: scaled into the processor's bounds, padded with black to whole
 * tokens, and named by its content. It never changes, so threads may share it. */
#pragma once

#include "model/tower_config.h"
#include "state/prefix_key.h"

#include <stdatomic.h>

typedef struct glim_picture {
    atomic_int n_references;
    prefix_key digest;
    picture_grid grid;
    size_t n_bytes;
    uint8_t pixels[]; /* RGB, row by row */
} picture;

/* Sides are from 1 to MAX_PICTURE_SIDE, here and below. */
enum { MAX_PICTURE_SIDE = 1 << 16 };
picture_grid picture_grid_for(const tower_config *config, int32_t width, int32_t height);

/* From RGB [height, width, 3]. The caller holds the one reference. */
picture *picture_create(const tower_config *config, const uint8_t *rgb, int32_t width, int32_t height);
picture *picture_retain(picture *p);
/* Accepts null. */
void picture_release(picture *p);
