/* Scales horizontally and then vertically, and rounds to bytes between the two passes, as torchvision does.
 */
#include "model/vision/bicubic.h"

#include "base/work_monitor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_FRACTION_BITS = 22 };

/* Along one axis: output i is a weighted sum of counts[i] inputs from firsts[i]. */
typedef struct {
    int32_t *firsts, *counts;
    int16_t *weights; /* [outputs, max_count] */
    size_t max_count;
    int fraction_bits;
} filter;

/* Keys's kernel with a = -1/2. */
static double cubic(double x)
{
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Converts the weights to fixed point, with as many fraction bits as the largest of them allows in 16 bits.
 */
static void round_weights(filter *f, const double *exact, size_t count)
{
    double greatest = 0;
    for (size_t i = 0; i < count; i++)
        greatest = fmax(greatest, exact[i]);
    while (f->fraction_bits < MAX_FRACTION_BITS && round(ldexp(greatest, f->fraction_bits + 1)) <= INT16_MAX)
        f->fraction_bits++;
    f->weights = xcalloc(count, sizeof *f->weights);
    for (size_t i = 0; i < count; i++)
        f->weights[i] = (int16_t)round(ldexp(exact[i], f->fraction_bits));
}

static filter filter_create(int32_t n_in, int32_t n_out)
{
    double scale = (double)n_in / n_out, stretch = fmax(scale, 1), reach = 2 * stretch;
    filter f = {.max_count = 2 * (size_t)ceil(reach) + 1};
    f.firsts = xcalloc((size_t)n_out, sizeof *f.firsts);
    f.counts = xcalloc((size_t)n_out, sizeof *f.counts);
    double *exact = xcalloc((size_t)n_out * f.max_count, sizeof *exact);
    for (int32_t i = 0; i < n_out; i++) {
        double centre = scale * (i + 0.5), *weights = exact + (size_t)i * f.max_count, total = 0;
        f.firsts[i] = MAX((int32_t)floor(centre - reach + 0.5), 0);
        f.counts[i] = MIN((int32_t)floor(centre + reach + 0.5), n_in) - f.firsts[i];
        for (int32_t j = 0; j < f.counts[i]; j++)
            total += weights[j] = cubic((f.firsts[i] + j - centre + 0.5) * (1 / stretch));
        for (int32_t j = 0; j < f.counts[i]; j++)
            weights[j] /= total;
    }
    round_weights(&f, exact, (size_t)n_out * f.max_count);
    free(exact);
    return f;
}

static void filter_free(filter *f)
{
    free(f->firsts);
    free(f->counts);
    free(f->weights);
}

static uint8_t to_byte(int32_t sum, int fraction_bits)
{
    int32_t level = (sum + (1 << (fraction_bits - 1))) >> fraction_bits;
    return (uint8_t)MIN(MAX(level, 0), 255);
}

static void scale_row(uint8_t *to, int32_t width, const uint8_t *from, const filter *f)
{
    for (size_t x = 0; x < (size_t)width; x++) {
        const int16_t *weights = f->weights + x * f->max_count;
        const uint8_t *pixel = from + 3 * (size_t)f->firsts[x];
        int32_t red = 0, green = 0, blue = 0;
        for (int32_t j = 0; j < f->counts[x]; j++, pixel += 3) {
            red += weights[j] * pixel[0];
            green += weights[j] * pixel[1];
            blue += weights[j] * pixel[2];
        }
        to[3 * x] = to_byte(red, f->fraction_bits);
        to[3 * x + 1] = to_byte(green, f->fraction_bits);
        to[3 * x + 2] = to_byte(blue, f->fraction_bits);
    }
}

static void blend_rows(uint8_t *to, const uint8_t *from, size_t row_bytes, const filter *f, size_t y,
                       int32_t *sums)
{
    memset(sums, 0, row_bytes * sizeof *sums);
    for (size_t j = 0; j < (size_t)f->counts[y]; j++) {
        const uint8_t *row = from + ((size_t)f->firsts[y] + j) * row_bytes;
        int16_t weight = f->weights[y * f->max_count + j];
#pragma omp simd
        for (size_t i = 0; i < row_bytes; i++)
            sums[i] += weight * row[i];
    }
    for (size_t i = 0; i < row_bytes; i++)
        to[i] = to_byte(sums[i], f->fraction_bits);
}

static uint8_t *scale_across(const uint8_t *from, rgb_size from_size, int32_t width)
{
    filter f = filter_create(from_size.width, width);
    uint8_t *to = xcalloc((size_t)from_size.height, 3 * (size_t)width);
    for (size_t y = 0; y < (size_t)from_size.height && work_may_continue(); y++)
        scale_row(to + 3 * y * (size_t)width, width, from + 3 * y * (size_t)from_size.width, &f);
    filter_free(&f);
    return to;
}

static void scale_down(uint8_t *to, size_t to_stride, rgb_size to_size, const uint8_t *from, int32_t height)
{
    size_t row_bytes = 3 * (size_t)to_size.width;
    filter f = filter_create(height, to_size.height);
    int32_t *sums = xcalloc(row_bytes, sizeof *sums);
    for (size_t y = 0; y < (size_t)to_size.height && work_may_continue(); y++) {
        if (height == to_size.height)
            memcpy(to + y * to_stride, from + y * row_bytes, row_bytes);
        else
            blend_rows(to + y * to_stride, from, row_bytes, &f, y, sums);
    }
    free(sums);
    filter_free(&f);
}

void bicubic_resize(uint8_t *to, size_t to_stride, rgb_size to_size, const uint8_t *from, rgb_size from_size)
{
    uint8_t *across = to_size.width == from_size.width ? NULL : scale_across(from, from_size, to_size.width);
    scale_down(to, to_stride, to_size, across ? across : from, from_size.height);
    free(across);
}
