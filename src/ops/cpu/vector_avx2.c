/* vector.h for AVX2. */
#include "ops/cpu/vector.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ROUTINES avx2_routines
#define ROUTINES_NAME "AVX2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define MULTIPLY_ADD(a, b, c) _mm256_fmadd_ps(a, b, c)
#define EXTEND_BYTES(from) _mm_cvtepi8_epi16(_mm_loadu_si64(from))
#define WIDEN_F16(codes) _mm256_cvtph_ps((__m128i)(codes))
#define WIDEN_HALVES(from) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(from)))
#define LOOK_UP_BYTES(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define MULTIPLY_PAIRS(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
#define PICK_LANES(values, indices) _mm256_permutevar8x32_ps(values, (__m256i)(indices))
enum { LANES = 8, TILE_ROWS = 3 };

#include "ops/cpu/vector_loops.inc"
#endif
