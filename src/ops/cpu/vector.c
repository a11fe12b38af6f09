#include "ops/cpu/vector.h"

extern const vector_routines avx512_routines, avx2_routines, neon_routines, baseline_routines;

int32_t list_vector_routines(const vector_routines *list[MAX_INSTRUCTION_SETS])
{
    int32_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"))
        list[count++] = &avx512_routines;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) /* F16C is older than both */
        list[count++] = &avx2_routines;
#elif defined __aarch64__
    list[count++] = &neon_routines;
#endif
    list[count++] = &baseline_routines;
    return count;
}

const vector_routines *simd(void)
{
    const vector_routines *list[MAX_INSTRUCTION_SETS];
    list_vector_routines(list);
    return list[0];
}
