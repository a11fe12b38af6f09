/* The SIMD loops in which the CPU spends its time, compiled for each instruction set.
 *
 * Arrays need no alignment. The order in which a result is summed depends on the length of its sum alone,
 * never on how many results a call makes, so a token's values do not depend on its batch. */
#pragma once

#include "weights/formats.h"

typedef struct {
    const char *name;

    void (*widen_bf16)(float *to, const bf16 *from, int64_t count);
    void (*encode_bf16)(bf16 *to, const float *from, int64_t count);
    void (*dequantise_fp8)(float *to, const uint8_t *from, float scale, int64_t count);

    /* out[i * out_stride + j] = a[i] . b[j], for a [n_a, width] and b [n_b, width] */
    void (*dot_products)(float *out, int64_t out_stride, const float *a, int32_t n_a, const float *b,
                         int32_t n_b, int64_t width);

    /* out[i] += sum over j of weights[i * weights_stride + j] * rows[j],
     * for out [n_out, width] and rows [n_rows, width] */
    void (*add_weighted_rows)(float *out, int32_t n_out, const float *weights, int64_t weights_stride,
                              const float *rows, int32_t n_rows, int64_t width);

    /* y = keep * y + gain * x */
    void (*blend)(float *y, float keep, const float *x, float gain, int64_t count);

    /* For a weight that multiplies_nibbles(). Each 8 inputs are rounded to 16-bit integers with a scale of
     * their own, and written to nibble_input_bytes() in an order that only this instruction set knows. */
    void (*prepare_for_nibbles)(void *to, const float *x, const matrix *weight);
    /* out[i * out_stride + j] = prepared row i . weight row first_out + j. `room` has nibble_room_floats().
     */
    void (*nibble_products)(float *out, int64_t out_stride, const void *prepared, int32_t n_rows,
                            const matrix *weight, int32_t first_out, int32_t n_outs, float *room);
} vector_routines;

static inline bool multiplies_nibbles(const matrix *weight)
{
    const int32_t WIDEST_STEP = 128;
    format_traits t = traits_of(weight->format);
    bool has_loops = t.family != FORMAT_MXFP4 && t.family != FORMAT_Q5_1;
    return has_loops && t.code_bits == 4 && t.high_bits == 0 && weight->n_in % WIDEST_STEP == 0;
}

static inline int64_t nibble_input_bytes(int32_t n_in)
{
    return 3 * (int64_t)n_in;
}

static inline int64_t nibble_room_floats(int32_t n_in)
{
    return n_in / 4 + 64;
}

enum { MAX_INSTRUCTION_SETS = 3 };

/* Lists those that this processor runs, widest first, and returns their number. */
int32_t list_vector_routines(const vector_routines *list[MAX_INSTRUCTION_SETS]);

/* Returns the routines of the widest instruction set that this processor has. */
const vector_routines *simd(void);
