/* vector.h for AVX-512. */
#include "ops/cpu/vector.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ROUTINES avx512_routines
#define ROUTINES_NAME "AVX-512"
#define TARGET __attribute__((target("avx512f,avx512bw")))
#define MULTIPLY_ADD(a, b, c) _mm512_fmadd_ps(a, b, c)
#define EXTEND_BYTES(from) _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(from)))
#define WIDEN_F16(codes) _mm512_cvtph_ps((__m256i)(codes))
#define WIDEN_HALVES(from) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from)))
#define LOOK_UP_BYTES(table, indices) _mm512_shuffle_epi8((__m512i)(table), (__m512i)(indices))
#define MULTIPLY_PAIRS(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
#define PICK_LANES(values, indices) _mm512_permutexvar_ps((__m512i)(indices), values)
enum { LANES = 16, TILE_ROWS = 4 };

#include "ops/cpu/vector_loops.inc"
#endif
