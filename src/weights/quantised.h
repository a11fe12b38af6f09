/* The dequantising front end that every CPU and GPU kernel shares.
 *
 * A file keeps each block's codes and scales together, at odd offsets. In memory a row is split into up to
 * five planes, whose widths the table in formats.h gives: codes, their high bits, fine scales, coarse scales
 * and zero points. Neighbouring threads then read neighbouring, aligned words.
 *
 * A run is 32 consecutive values. Whatever the format, it dequantises to 32 signed bytes, and a scale and an
 * offset for each half: value = scale * byte - offset. The product is exact in F32, so a fused multiply-add
 * changes nothing.
 *
 * A quad is four consecutive values, and an octet is eight. In a plane of 1, 2, 4 or 8 bits a value, a quad
 * has the same bits of each byte of a word, so that one shift and one mask yield its four bytes.
 *
 * A kernel is compiled for a family of formats, a constant that folds every switch here away:
 *     row_layout layout = row_layout_of(weight.format, weight.n_in);
 *     packed_run packed = load_run(FAMILY, &layout, row, run);
 *     dequantised_run values = dequantise_run(FAMILY, &layout, &packed, code_book(FAMILY));
 * NVFP4's global scale is left to the caller, who can apply it to a sum.
 *
 * To add a format, add a row to the table in formats.h, and a file weights/dequant/NAME.h that defines:
 *     NAME_octet()     the signed bytes of an octet
 *     NAME_scaling()   the scale and offset of half a run
 *     NAME_read_run()  one run of a GGUF block, as it is to lie in the planes */
#pragma once

#include "weights/dequant/fp4.h"
#include "weights/dequant/integer.h"
#include "weights/dequant/iq1.h"
#include "weights/dequant/iq2.h"
#include "weights/dequant/iq3.h"
#include "weights/dequant/iq4.h"
#include "weights/dequant/q2_k.h"
#include "weights/dequant/q3_k.h"
#include "weights/dequant/q4_k.h"
#include "weights/dequant/q4_q5.h"
#include "weights/dequant/q6_k.h"

/* Whether any offset can be other than zero. */
DEQUANT_INLINE bool family_has_offsets(weight_format family)
{
    return traits_of(family).coarse_bits == 32;
}

/* Whether the halves of a run can have different scales. */
DEQUANT_INLINE bool family_scales_halves(weight_format family)
{
    return (traits_of(family).flags & TWO_SCALES) != 0;
}

/* The signed bytes of values 8 * octet to 8 * octet + 7. */
DEQUANT_INLINE void dequantise_octet(uint32_t quads[2], weight_format family, const packed_run *p, int octet,
                                     const uint32_t *book)
{
#define OCTET_CASE(ID, FAMILY, file, ...)                                                                    \
    case FORMAT_##ID:                                                                                        \
        file##_octet(quads, FORMAT_##ID, p, octet, book);                                                    \
        break;
    switch (family) {
        FOR_EACH_FAMILY_ROW(OCTET_CASE)
    default:
        __builtin_unreachable();
    }
#undef OCTET_CASE
}

DEQUANT_INLINE half_scaling dequantise_scaling(weight_format family, const row_layout *layout,
                                               const packed_run *p, int half)
{
#define SCALING_CASE(ID, FAMILY, file, ...)                                                                  \
    case FORMAT_##ID:                                                                                        \
        return file##_scaling(FORMAT_##ID, layout, p, half);
    switch (family) {
        FOR_EACH_FAMILY_ROW(SCALING_CASE)
    default:
        __builtin_unreachable();
    }
#undef SCALING_CASE
}

/* The scale of values 16 * half to 16 * half + 15. */
DEQUANT_INLINE float dequantise_scale(weight_format family, const row_layout *layout, const packed_run *p,
                                      int half)
{
    return dequantise_scaling(family, layout, p, half).scale;
}

/* Their offset, which never depends on the layout. */
DEQUANT_INLINE float dequantise_offset(weight_format family, const packed_run *p, int half)
{
    const row_layout any_layout = {0, 0, 0, 0, 0, 0, false, false, false};
    return family_has_offsets(family) ? dequantise_scaling(family, &any_layout, p, half).offset : 0;
}

typedef struct {
    uint32_t quads[RUN_QUADS];
    float scales[2], offsets[2];
} dequantised_run;

DEQUANT_INLINE dequantised_run dequantise_run(weight_format family, const row_layout *layout,
                                              const packed_run *packed, const uint32_t *book)
{
    dequantised_run run;
    FULLY_UNROLLED
    for (int quad = 0; quad < RUN_QUADS; quad += 2)
        dequantise_octet(run.quads + quad, family, packed, quad / 2, book);
    FULLY_UNROLLED
    for (int half = 0; half < 2; half++) {
        run.scales[half] = dequantise_scale(family, layout, packed, half);
        run.offsets[half] = dequantise_offset(family, packed, half);
    }
    return run;
}

DEQUANT_INLINE float run_value(const dequantised_run *run, int index)
{
    return run->scales[index / HALF_RUN] * (float)(int8_t)byte_of(run->quads, index) -
           run->offsets[index / HALF_RUN];
}
