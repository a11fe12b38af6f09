/* Picture files, decoded to what a viewer would show: upright, with white behind whatever is transparent.
 * JPEG, PNG and WebP are known by their first bytes. Any number of threads may decode at once. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

enum { IMAGE_MAX_PIXELS = 100 * 1000 * 1000, IMAGE_MAX_SIDE = 65500 };

typedef struct {
    int32_t width, height;
    uint8_t *rgb; /* [height, width, 3]; release it with free() */
} image;

/* The size that image_decode() would give, from the file's header, and no pixels. */
bool image_measure(span file, image *out, error *err);

/* Of an animation, the first frame. A failure leaves nothing to release. */
bool image_decode(span file, image *out, error *err);
