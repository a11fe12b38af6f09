/* What the GEMV's loops share across instruction sets. */
#pragma once

#include "ops/cpu/gemv/gemv.h"
#include "weights/quantised.h"

/* How large a format's levels (the bytes that stand for its weights) can be. Narrow ones are cheaper for
 * AVX2. */
typedef enum {
    LEVELS_TO_32,  /* the sum of a lane's 16 products fits two 16-bit words */
    LEVELS_TO_127, /* the sum of two products fits one */
    LEVELS_WIDE,   /* all eight bits are needed */
} level_range;

/* The loops work on panels of this many weight rows. The hardware's prefetchers lose track of rows that are
 * read plane by plane, and stop at every page, so the loops prefetch the next panel at the rate at which they
 * use this one. */
enum { PANEL_ROWS = 4, CACHE_LINE_BYTES = 64 };

/* Prefetches to the second-level cache, which allows more requests in flight than the first. */
static inline __attribute__((always_inline)) void prefetch_bytes(const uint8_t *from, int64_t n_bytes)
{
    for (int64_t at = 0; at < n_bytes; at += CACHE_LINE_BYTES)
        __builtin_prefetch(from + at, 0, 2);
}

/* Row `index` of those that `args` uses. An index past the end gives the last of them. */
static inline const uint8_t *row_or_last(const gemv_args *args, int32_t index, int64_t row_bytes)
{
    return (const uint8_t *)args->weight.data + (args->first_out + MIN(index, args->n_outs - 1)) * row_bytes;
}

/* Reads up to eight bytes. It composes them in registers, where memcpy() of an odd size would go through the
 * stack and stall the load that follows. */
static inline __attribute__((always_inline)) uint64_t read_few_bytes(const uint8_t *from, int n_bytes)
{
    uint64_t all = 0;
    int at = 0;
#pragma GCC unroll 4
    for (int size = 8; size > 0; size /= 2) {
        if (n_bytes - at >= size) {
            uint64_t part = 0;
            memcpy(&part, from + at, (size_t)size);
            all |= part << 8 * at;
            at += size;
        }
    }
    return all;
}

/* The code book of an IQ1, IQ2 or IQ3 family, or null. An entry has a nibble for each value, arranged as in a
 * plane of 4-bit codes: the first four values are the low nibbles of its bytes, and any others the high
 * nibbles. */
const uint32_t *gemv_nibble_book(weight_format family);

/* dequantise_run() for a format that is known only at run time. */
dequantised_run gemv_dequantise_run(weight_format family, const row_layout *layout, const void *row,
                                    int32_t run);
