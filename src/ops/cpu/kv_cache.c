#include "ops/cpu/kv_cache.h"

#include "ops/cpu/rows.h"

static float coarse_scale(const float *values, int32_t count)
{
    uint32_t greatest = 0;
    for (int32_t i = 0; i < count; i++)
        greatest = MAX(greatest, magnitude_bits(values[i]));
    return fp8_scale_for(greatest);
}

static float fine_scale(const float *values, int32_t count)
{
    float coarse = coarse_scale(values, count), inverse = 1.0F / coarse, least = INFINITY, best = coarse;
    for (int32_t step = 0; step < FP8_FINE_STEPS; step++) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int32_t i = 0; i < count; i++)
            squares += fp8_squared_error(values[i] * inverse, step);
        if (squares < least) {
            least = squares;
            best = coarse * fp8_fine_factor(step);
        }
    }
    return best;
}

static void encode_fp8(uint8_t *codes, const float *from, int32_t count, float scale)
{
    float inverse = 1.0F / scale;
    for (int32_t i = 0; i < count; i++)
        codes[i] = fp8_from_float(from[i] * inverse);
}

static dtype plain_type(paged_view cache, dtype activations)
{
    return cache.is_bf16 ? DTYPE_BF16 : activations;
}

void load_latent_row(float *to, paged_view cache, const void *row, int32_t kv_rank, int32_t rope_width,
                     dtype type)
{
    if (!cache.is_fp8) {
        load_floats(to, row, 0, kv_rank + rope_width, plain_type(cache, type));
        return;
    }
    const uint8_t *codes = row;
    const float *scales = (const float *)(codes + fp8_latent_scales_at(kv_rank));
    for (int32_t i = 0; i < kv_rank; i += FP8_BLOCK)
        simd()->dequantise_fp8(to + i, codes + i, scales[i / FP8_BLOCK], MIN(FP8_BLOCK, kv_rank - i));
    load_floats(to + kv_rank, codes + fp8_latent_rope_at(kv_rank), 0, rope_width, DTYPE_BF16);
}

void save_latent_row(paged_view cache, void *row, const float *from, int32_t kv_rank, int32_t rope_width,
                     dtype type)
{
    if (!cache.is_fp8) {
        store_floats(row, 0, from, kv_rank + rope_width, plain_type(cache, type));
        return;
    }
    uint8_t *codes = row;
    float *scales = (float *)(codes + fp8_latent_scales_at(kv_rank));
    for (int32_t i = 0; i < kv_rank; i += FP8_BLOCK) {
        int32_t count = MIN(FP8_BLOCK, kv_rank - i);
        scales[i / FP8_BLOCK] = fine_scale(from + i, count);
        encode_fp8(codes + i, from + i, count, scales[i / FP8_BLOCK]);
    }
    store_floats(codes + fp8_latent_rope_at(kv_rank), 0, from + kv_rank, rope_width, DTYPE_BF16);
}

void load_index_key(float *to, paged_view cache, const int32_t *pages, int32_t index, int32_t width,
                    dtype type)
{
    if (cache.is_fp8)
        simd()->dequantise_fp8(to, paged_row(cache, pages, index), *fp8_key_scale(cache, pages, index),
                               width);
    else
        load_floats(to, paged_row(cache, pages, index), 0, width, plain_type(cache, type));
}

void save_index_key(paged_view cache, const int32_t *pages, int32_t index, const float *from, int32_t width,
                    dtype type)
{
    if (!cache.is_fp8) {
        store_floats(paged_row(cache, pages, index), 0, from, width, plain_type(cache, type));
        return;
    }
    float scale = coarse_scale(from, width);
    *fp8_key_scale(cache, pages, index) = scale;
    encode_fp8(paged_row(cache, pages, index), from, width, scale);
}
