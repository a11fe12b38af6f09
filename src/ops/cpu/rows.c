#include "ops/cpu/rows.h"

#include "weights/packing.h"

void load_floats(float *to, const void *tensor, int64_t offset, int64_t count, dtype type)
{
    if (type == DTYPE_F32)
        memcpy(to, (const float *)tensor + offset, count * sizeof *to);
    else
        simd()->widen_bf16(to, (const bf16 *)tensor + offset, count);
}

void store_floats(void *tensor, int64_t offset, const float *from, int64_t count, dtype type)
{
    if (type == DTYPE_F32)
        memcpy((float *)tensor + offset, from, count * sizeof *from);
    else
        simd()->encode_bf16((bf16 *)tensor + offset, from, count);
}

void load_matrix_rows(float *to, const matrix *m, int32_t first, int32_t n_rows)
{
    int64_t n_in = m->n_in;
    if (m->format >= FORMAT_F16) {
        for (int32_t row = 0; row < n_rows; row++)
            dequantise_matrix_row(to + row * n_in, m, first + row);
        return;
    }
    if (m->format != FORMAT_FP8_BLOCK) {
        load_floats(to, m->data, first * n_in, n_rows * n_in,
                    m->format == FORMAT_F32 ? DTYPE_F32 : DTYPE_BF16);
        return;
    }
    const vector_routines *routines = simd();
    for (int32_t row = first; row < first + n_rows; row++, to += n_in) {
        const uint8_t *codes = (const uint8_t *)m->data + row * n_in;
        const float *scales = m->scales + row / FP8_BLOCK * CEIL_DIV(n_in, FP8_BLOCK);
        for (int64_t k = 0; k < n_in; k += FP8_BLOCK)
            routines->dequantise_fp8(to + k, codes + k, scales[k / FP8_BLOCK], MIN(FP8_BLOCK, n_in - k));
    }
}

float sum_of_squares(const float *x, int64_t count)
{
    float sum;
    simd()->dot_products(&sum, 1, x, 1, x, 1, count);
    return sum;
}

void scale_floats(float *x, float factor, int64_t count)
{
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        x[i] *= factor;
}

void rms_norm(float *x, const float *weight, int32_t width, float eps)
{
    float factor = 1.0F / sqrtf(sum_of_squares(x, width) / (float)width + eps);
#pragma omp simd
    for (int32_t i = 0; i < width; i++)
        x[i] = x[i] * factor * weight[i];
}

void softmax(float *x, int32_t count)
{
    float greatest = -INFINITY, total = 0;
    for (int32_t i = 0; i < count; i++)
        greatest = MAX(greatest, x[i]);
    for (int32_t i = 0; i < count; i++) {
        x[i] = expf(x[i] - greatest);
        total += x[i];
    }
    scale_floats(x, 1.0F / total, count);
}

void rotate_floats(float *x, int32_t n_vectors, int64_t stride, const rope_view *rope, int32_t position)
{
    int32_t n_pairs = rope->width / 2;
    for (int32_t pair = 0; pair < n_pairs; pair++) {
        int32_t first = rope->interleaved ? 2 * pair : pair;
        int32_t second = rope->interleaved ? first + 1 : first + n_pairs;
        float angle = (float)position * rope->frequencies[pair], cosine = cosf(angle), sine = sinf(angle);
        for (int32_t i = 0; i < n_vectors; i++) {
            float *vector = x + i * stride, u = vector[first], v = vector[second];
            vector[first] = u * cosine - v * sine;
            vector[second] = v * cosine + u * sine;
        }
    }
}
