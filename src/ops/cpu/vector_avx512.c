/* vector.h for AVX-512. */
#include "ops/cpu/vector.h"

#ifdef __x86_64__
#include <immintrin.h>

#define ROUTINES avx512_routines
#define ROUTINES_NAME "AVX-512"
#define TARGET __attribute__((target("avx512f")))
#define MULTIPLY_ADD(a, b, c) _mm512_fmadd_ps(a, b, c)
#define WIDEN_BYTES(from) _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(from)))
#define WIDEN_HALVES(from) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(from)))
enum { LANES = 16, TILE_ROWS = 4 };

#include "ops/cpu/vector_loops.inc"
#endif
