/* The CPU reference of `pack`, for KV transfer. It uses only the calling thread, since it runs beside the
 * engine. */
#include "ops/kernel.h"

#if defined __x86_64__ && !defined __SANITIZE_THREAD__ /* whose runtime starts after clones are chosen */
__attribute__((target_clones("avx2", "default")))
#endif
static uint64_t
copy_and_weigh(uint32_t *restrict to, const uint32_t *restrict from, int64_t n_words, uint32_t first_word)
{
    uint64_t sum = 0;
    uint32_t weight = pack_weight(first_word), step = pack_weight(1) - pack_weight(0);
#pragma omp simd reduction(+ : sum) linear(weight : step)
    for (int64_t i = 0; i < n_words; i++) {
        to[i] = from[i];
        sum += (uint64_t)from[i] * weight;
        weight += step;
    }
    return sum;
}

static void run_pack(const void *args, const op_context *context)
{
    (void)context;
    const pack_args *a = args;
    for (int64_t done = 0, count; done < a->n_vectors; done += count) {
        int64_t vector = a->first_vector + done;
        count = MIN(a->run_vectors - vector % a->run_vectors, a->n_vectors - done);
        uint32_t *packed = (uint32_t *)a->packed + 4 * done,
                 *unpacked = (uint32_t *)unpacked_vector(a, vector);
        *a->checksum += copy_and_weigh(a->unpacks ? unpacked : packed, a->unpacks ? packed : unpacked,
                                       4 * count, (uint32_t)(4 * vector));
    }
}

const kernel cpu_pack = {OP_PACK, "cpu/reference", 0, NULL, NULL, run_pack};
