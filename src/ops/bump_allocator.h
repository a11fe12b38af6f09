/* Divides one allocation into aligned buffers. With a null base it only adds up their sizes, so the same code
 * first measures an allocation and then lays it out. */
#pragma once

#include "base/common.h"

enum { BUMP_ALIGNMENT = 256 };

typedef struct {
    void *base;
    size_t n_bytes; /* allocated so far */
} bump_allocator;

/* Pads the buffer to `alignment`. Use one alignment for all of an allocator's buffers. */
static inline void *bump_alloc_aligned(bump_allocator *a, int64_t count, size_t item_bytes, size_t alignment)
{
    void *start = a->base ? (uint8_t *)a->base + a->n_bytes : NULL;
    a->n_bytes += ROUND_UP((size_t)count * item_bytes, alignment);
    return start;
}

static inline void *bump_alloc(bump_allocator *a, int64_t count, size_t item_bytes)
{
    return bump_alloc_aligned(a, count, item_bytes, BUMP_ALIGNMENT);
}
