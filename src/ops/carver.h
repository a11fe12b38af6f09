/* Divides one allocation into aligned buffers. Run over a null base, the same code measures it. */
#pragma once

#include "base/common.h"

enum { CARVED_ALIGNMENT = 256 };

typedef struct {
    uint8_t *base;
    size_t n_bytes; /* taken so far */
} carver;

static inline void *carve(carver *c, int64_t count, size_t item_bytes)
{
    void *start = c->base ? c->base + c->n_bytes : NULL;
    c->n_bytes += ROUND_UP((size_t)count * item_bytes, CARVED_ALIGNMENT);
    return start;
}
