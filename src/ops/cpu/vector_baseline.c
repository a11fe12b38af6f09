/* vector.h for whatever the compiler makes of 128-bit vectors. */
#include "ops/cpu/vector.h"

#define ROUTINES baseline_routines
#define ROUTINES_NAME "128-bit vectors"
#define TARGET
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define EXTEND_BYTES(from)                                                                                   \
    ((halves){(int8_t)(from)[0], (int8_t)(from)[1], (int8_t)(from)[2], (int8_t)(from)[3]})
#define WIDEN_HALVES(from) ((integers){(from)[0], (from)[1], (from)[2], (from)[3]})
enum { LANES = 4, TILE_ROWS = 2 };

#include "ops/cpu/vector_loops.inc"
