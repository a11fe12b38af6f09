/* The routines of vector.h, written once for any vector width. The including file defines:
 *
 *   ROUTINES, ROUTINES_NAME    the table to define, and what to call it
 *   TARGET                     the attribute that enables its instructions
 *   LANES                      the floats in a register
 *   TILE_ROWS                  with TILE_COLUMNS, as many sums as fit the registers beside their operands
 *   MULTIPLY_ADD               spelled out, since a compiler may fuse one tile's products and not another's
 *   EXTEND_BYTES               loads LANES signed bytes into lanes of 16 bits
 *   WIDEN_HALVES               loads LANES unsigned values of 16 bits into lanes of 32
 *   WIDEN_F16                  converts a vector of LANES float16 codes; optional */

#include "weights/quantised.h"

enum { TILE_COLUMNS = 4 };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef float unaligned_floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quartet __attribute__((vector_size(16)));

/* Tiles take their sizes as arguments; inlined and unrolled, their arrays become registers. */
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

INLINE floats load(const float *from)
{
    return *(const unaligned_floats *)from;
}

INLINE void store(float *to, floats values)
{
    *(unaligned_floats *)to = values;
}

INLINE floats broadcast(float value)
{
    return value - (floats){0};
}

INLINE floats choose(integers mask, floats if_set, floats otherwise)
{
    return (floats)(((integers)if_set & mask) | ((integers)otherwise & ~mask));
}

INLINE float sum_lanes(floats values)
{
    quartet sum = {values[0], values[1], values[2], values[3]};
    UNROLLED
    for (int i = 4; i < LANES; i += 4)
        sum += (quartet){values[i], values[i + 1], values[i + 2], values[i + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* ---- Formats ---- */

#ifndef WIDEN_F16
/* Shifting subnormal codes into place would be shorter, but some processors take a hundred cycles to multiply
 * a subnormal float. */
INLINE floats WIDEN_F16(halves narrow)
{
    integers codes = __builtin_convertvector(narrow, integers), magnitudes = codes & 0x7FFF;
    floats normal = (floats)(((magnitudes << 13) + (112 << 23)) | ((magnitudes >= 0x7C00) & 0x7F800000));
    floats subnormal = __builtin_convertvector(magnitudes, floats) * 0x1p-24F;
    return (floats)((words)choose(magnitudes < 0x400, subnormal, normal) | (words)(codes ^ magnitudes) << 16);
}
#endif

static TARGET void widen_bf16(float *to, const bf16 *from, int64_t count)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(to + i, (floats)((words)WIDEN_HALVES(from + i) << 16));
    for (; i < count; i++)
        to[i] = bf16_to_float(from[i]);
}

static TARGET void encode_bf16(bf16 *to, const float *from, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        to[i] = bf16_from_float(from[i]);
}

/* An FP8 code's fields, moved to those of a float16, give its value over 256, subnormal or not. */
static TARGET void dequantise_fp8(float *to, const uint8_t *from, float scale, int64_t count)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        halves moved = (halves)EXTEND_BYTES(from + i) << 7;
        halves of_nans = ((moved & 0x3F80) + 0x80) & 0x4000;
        store(to + i, WIDEN_F16((moved & 0xBF80) | of_nans) * (256 * scale));
    }
    for (; i < count; i++)
        to[i] = fp8_to_float(from[i]) * scale;
}

/* ---- Dot products ---- */

/* Out of line, so that every tile shares one compilation of it. */
static __attribute__((noinline)) float dot_tail(const float *a, const float *b, int64_t count)
{
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

INLINE void dot_tile(float *out, int64_t out_stride, const float *a, int n_a, const float *b, int n_b,
                     int64_t width)
{
    floats sums[TILE_ROWS][TILE_COLUMNS];
    UNROLLED
    for (int i = 0; i < TILE_ROWS * TILE_COLUMNS; i++)
        sums[i / TILE_COLUMNS][i % TILE_COLUMNS] = (floats){0};

    int64_t k = 0;
    for (; k + LANES <= width; k += LANES) {
        UNROLLED
        for (int j = 0; j < n_b; j++) {
            floats of_b = load(b + j * width + k);
            UNROLLED
            for (int i = 0; i < n_a; i++)
                sums[i][j] = MULTIPLY_ADD(load(a + i * width + k), of_b, sums[i][j]);
        }
    }
    UNROLLED
    for (int i = 0; i < n_a; i++) {
        UNROLLED
        for (int j = 0; j < n_b; j++)
            out[i * out_stride + j] = sum_lanes(sums[i][j]);
    }
    for (int i = 0; k < width && i < n_a; i++)
        for (int j = 0; j < n_b; j++)
            out[i * out_stride + j] += dot_tail(a + i * width + k, b + j * width + k, width - k);
}

INLINE void dot_strip(float *out, int64_t out_stride, const float *a, int n_a, const float *b, int32_t n_b,
                      int64_t width)
{
    int32_t j = 0;
    for (; j + TILE_COLUMNS <= n_b; j += TILE_COLUMNS)
        dot_tile(out + j, out_stride, a, n_a, b + j * width, TILE_COLUMNS, width);
    for (; j < n_b; j++)
        dot_tile(out + j, out_stride, a, n_a, b + j * width, 1, width);
}

static TARGET void dot_products(float *out, int64_t out_stride, const float *a, int32_t n_a, const float *b,
                                int32_t n_b, int64_t width)
{
    int32_t i = 0;
    for (; i + TILE_ROWS <= n_a; i += TILE_ROWS)
        dot_strip(out + i * out_stride, out_stride, a + i * width, TILE_ROWS, b, n_b, width);
    for (; i < n_a; i++)
        dot_strip(out + i * out_stride, out_stride, a + i * width, 1, b, n_b, width);
}

/* ---- Weighted sums of rows ---- */

/* One column, for what is left after whole vectors. */
static __attribute__((noinline)) float weighted_tail(const float *weights, const float *column,
                                                     int32_t n_rows, int64_t width)
{
    float sum = 0;
    for (int32_t j = 0; j < n_rows; j++)
        sum += weights[j] * column[j * width];
    return sum;
}

INLINE void weighted_tile(float *out, int n_out, int n_vectors, const float *weights, int64_t weights_stride,
                          const float *rows, int32_t n_rows, int64_t width)
{
    floats sums[TILE_ROWS][TILE_COLUMNS];
    UNROLLED
    for (int i = 0; i < n_out; i++) {
        UNROLLED
        for (int64_t v = 0; v < n_vectors; v++)
            sums[i][v] = load(out + i * width + v * LANES);
    }
    for (int32_t j = 0; j < n_rows; j++) {
        UNROLLED
        for (int64_t v = 0; v < n_vectors; v++) {
            floats values = load(rows + j * width + v * LANES);
            UNROLLED
            for (int i = 0; i < n_out; i++)
                sums[i][v] = MULTIPLY_ADD(broadcast(weights[i * weights_stride + j]), values, sums[i][v]);
        }
    }
    UNROLLED
    for (int i = 0; i < n_out; i++) {
        UNROLLED
        for (int64_t v = 0; v < n_vectors; v++)
            store(out + i * width + v * LANES, sums[i][v]);
    }
}

INLINE void weighted_strip(float *out, int n_out, const float *weights, int64_t weights_stride,
                           const float *rows, int32_t n_rows, int64_t width)
{
    int64_t k = 0, tile_width = (int64_t)TILE_COLUMNS * LANES;
    for (; k + tile_width <= width; k += tile_width)
        weighted_tile(out + k, n_out, TILE_COLUMNS, weights, weights_stride, rows + k, n_rows, width);
    for (; k + LANES <= width; k += LANES)
        weighted_tile(out + k, n_out, 1, weights, weights_stride, rows + k, n_rows, width);
    for (; k < width; k++)
        for (int i = 0; i < n_out; i++)
            out[i * width + k] += weighted_tail(weights + i * weights_stride, rows + k, n_rows, width);
}

static TARGET void add_weighted_rows(float *out, int32_t n_out, const float *weights, int64_t weights_stride,
                                     const float *rows, int32_t n_rows, int64_t width)
{
    int32_t i = 0;
    for (; i + TILE_ROWS <= n_out; i += TILE_ROWS)
        weighted_strip(out + i * width, TILE_ROWS, weights + i * weights_stride, weights_stride, rows, n_rows,
                       width);
    for (; i < n_out; i++)
        weighted_strip(out + i * width, 1, weights + i * weights_stride, weights_stride, rows, n_rows, width);
}

static TARGET void blend(float *y, float keep, const float *x, float gain, int64_t count)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store(y + i, MULTIPLY_ADD(broadcast(gain), load(x + i), keep * load(y + i)));
    for (; i < count; i++)
        y[i] = keep * y[i] + gain * x[i];
}

#include "ops/cpu/vector_nibbles.inc"

const vector_routines ROUTINES = {
    .name = ROUTINES_NAME,
    .widen_bf16 = widen_bf16,
    .encode_bf16 = encode_bf16,
    .dequantise_fp8 = dequantise_fp8,
    .dot_products = dot_products,
    .add_weighted_rows = add_weighted_rows,
    .blend = blend,
    .prepare_for_nibbles = prepare_for_nibbles,
    .nibble_products = nibble_products,
};
