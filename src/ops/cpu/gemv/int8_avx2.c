/* int8_routines for AVX2. */
#include "ops/cpu/gemv/internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma,f16c")))
#define INLINE static inline __attribute__((always_inline)) TARGET

/* VPMADDUBSW saturates with unsigned bytes above 128, so wide levels are signed, and hand their signs to x.
 */
INLINE __m256i dots(const __m256i levels[4], const __m256i x[4], level_range range)
{
    __m256i sums = _mm256_setzero_si256(), ones = _mm256_set1_epi16(1);
#pragma GCC unroll 4
    for (int q = 0; q < 4; q++) {
        __m256i pairs = range == LEVELS_WIDE ? _mm256_maddubs_epi16(_mm256_abs_epi8(levels[q]),
                                                                    _mm256_sign_epi8(x[q], levels[q]))
                                             : _mm256_maddubs_epi16(levels[q], x[q]);
        sums = range == LEVELS_TO_32 ? _mm256_add_epi16(sums, pairs)
                                     : _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, ones));
    }
    return range == LEVELS_TO_32 ? _mm256_madd_epi16(sums, ones) : sums;
}

INLINE __m128i gather_four(const uint32_t *table, __m128i indices)
{
    uint64_t low = (uint64_t)_mm_cvtsi128_si64(indices), high = (uint64_t)_mm_extract_epi64(indices, 1);
    __m128i entries = _mm_cvtsi32_si128((int)table[(uint32_t)low]);
    entries = _mm_insert_epi32(entries, (int)table[low >> 32], 1);
    entries = _mm_insert_epi32(entries, (int)table[(uint32_t)high], 2);
    return _mm_insert_epi32(entries, (int)table[high >> 32], 3);
}

/* VPGATHERDD is slower than this on AMD's early Zen cores, and on Intel's that have the microcode against
 * Downfall. */
INLINE __m256i gather(const uint32_t *table, __m256i indices)
{
    return _mm256_set_m128i(gather_four(table, _mm256_extracti128_si256(indices, 1)),
                            gather_four(table, _mm256_castsi256_si128(indices)));
}

INLINE __m256i load_bytes(const uint8_t *from, int n_bytes)
{
    if (n_bytes == 16)
        return _mm256_castsi128_si256(_mm_loadu_si128((const void *)from));
    __m128i bytes = _mm_cvtsi64_si128((int64_t)read_few_bytes(from, MIN(n_bytes, 8)));
    if (n_bytes > 8)
        bytes = _mm_insert_epi64(bytes, (int64_t)read_few_bytes(from + 8, n_bytes - 8), 1);
    return _mm256_castsi128_si256(bytes);
}

#define EVERY_OTHER_LANE(a, b, choice)                                                                       \
    _mm256_permute4x64_pd((__m256d)_mm256_shuffle_ps((__m256)(a), (__m256)(b), choice), 0xD8)

#define ROUTINES avx2_int8_routines
#define ROUTINES_NAME "AVX2"
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define MULTIPLY_ADD(a, b, c) _mm256_fmadd_ps(a, b, c)
#define DOTS(levels, x, range) dots((const __m256i *)(levels), (const __m256i *)(x), range)
#define LOAD_BYTES(from, n) load_bytes(from, n)
#define LOOK_UP_BYTES(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define PICK_LANES(values, indices) _mm256_permutevar8x32_epi32((__m256i)(values), (__m256i)(indices))
#define EVEN_LANES(a, b) EVERY_OTHER_LANE(a, b, 0x88)
#define ODD_LANES(a, b) EVERY_OTHER_LANE(a, b, 0xDD)
#define GATHER(table, indices) gather(table, (__m256i)(indices))
#define WIDEN_F16(codes) _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)(codes)))
enum { LANES = 8, WIDE_BIAS = 0 };

#include "ops/cpu/gemv/int8_loops.inc"
#endif
