/* int8_routines for AVX-512 with VNNI, whose dot product takes any unsigned levels. */
#include "ops/cpu/gemv/internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vnni")))
#define INLINE static inline __attribute__((always_inline)) TARGET

INLINE __m512i dots(const __m512i levels[4], const __m512i x[4])
{
    __m512i sums = _mm512_setzero_si512();
#pragma GCC unroll 4
    for (int q = 0; q < 4; q++)
        sums = _mm512_dpbusd_epi32(sums, levels[q], x[q]);
    return sums;
}

/* A gather merges into its destination, and so waits for that register's last writer. GCC clears the register
 * first only if it cannot see that the mask is full. */
INLINE __m512i gather(const uint32_t *table, __m512i indices)
{
    __mmask16 all = 0xFFFF;
    __asm__("" : "+r"(all));
    return _mm512_mask_i32gather_epi32(_mm512_setzero_si512(), all, indices, table, 4);
}

#define ROUTINES avx512_int8_routines
#define ROUTINES_NAME "AVX-512 VNNI"
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define MULTIPLY_ADD(a, b, c) _mm512_fmadd_ps(a, b, c)
#define DOTS(levels, x, range) ((void)(range), dots((const __m512i *)(levels), (const __m512i *)(x)))
#define LOAD_BYTES(from, n) _mm512_maskz_loadu_epi8(((uint64_t)1 << (n)) - 1, from)
#define LOOK_UP_BYTES(table, indices) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define PICK_LANES(values, indices) _mm512_permutexvar_epi32((__m512i)(indices), (__m512i)(values))
#define EVEN_LANES(a, b) _mm512_permutex2var_epi32((__m512i)(a), (__m512i)(2 * lane_numbers()), (__m512i)(b))
#define ODD_LANES(a, b)                                                                                      \
    _mm512_permutex2var_epi32((__m512i)(a), (__m512i)(2 * lane_numbers() + 1), (__m512i)(b))
#define GATHER(table, indices) gather(table, (__m512i)(indices))
#define WIDEN_F16(codes) _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)(codes)))
enum { LANES = 16, WIDE_BIAS = 128 };

#include "ops/cpu/gemv/int8_loops.inc"
#endif
