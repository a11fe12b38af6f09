/* Antialiased bicubic scaling of RGB bytes, in the fixed-point arithmetic of torchvision's. */
#pragma once

#include "base/common.h"

typedef struct {
    int32_t width, height;
} rgb_size;

/* Rows of `from` are dense, and those of `to` start to_stride bytes apart. */
void bicubic_resize(uint8_t *to, size_t to_stride, rgb_size to_size, const uint8_t *from, rgb_size from_size);
