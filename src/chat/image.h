/* Decodes image files to what a viewer would show: upright, with white behind whatever is transparent.
 * JPEG, PNG, WebP and GIF are recognised by their first bytes. Any number of threads may decode at once. */
#pragma once

#include "base/buffer.h"

#include <stdint.h>

enum { IMAGE_MAX_PIXELS = 100 * 1000 * 1000, IMAGE_MAX_SIDE = 65500 };

typedef struct {
    int32_t width, height;
    uint8_t *rgb; /* [height, width, 3]; release it with free() */
} image;

/* Reads from the header the size that image_decode() would give. It decodes no pixels. */
bool image_measure(span file, image *out, error *err);

/* An animation gives its first frame. A failure leaves nothing to release. */
bool image_decode(span file, image *out, error *err);
