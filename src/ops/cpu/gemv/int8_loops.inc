/* int8_routines, written once for any vector width. The limit is the vector ALUs below about 4 bits a weight,
 * and memory bandwidth above that.
 *
 * Each 32-bit lane works on 16 consecutive values, since no format has a scale for fewer. A step is therefore
 * 16 values for each lane. Its weights become four vectors of bytes (the levels), a scale and an offset, such
 * that weight = scale * level - offset. Four integer dot products then share one conversion to F32 and one
 * scaling.
 *
 * A single token meets each step of weights in registers. For several tokens, a panel of weights is unpacked
 * once into the first-level cache, and every token meets it there. Both ways give the same bits.
 *
 * The including file defines the following. The macros take vectors of words, and may return any vector type.
 *
 *   ROUTINES, ROUTINES_NAME         the table to define, and what to call it
 *   TARGET, INLINE                  the attribute that enables its instructions, and an inline function with
 * it LANES, LANE_NUMBERS             the words in a vector, and an initialiser that counts them from 0
 *   MULTIPLY_ADD(a, b, c)           of floats
 *   DOTS(levels, x, range)          each lane's dot product over two arrays of four vectors; x is signed
 * bytes WIDE_BIAS                       what DOTS() wants added to wide levels: 0 for signed bytes, or 128
 *   LOAD_BYTES(from, n)             reads exactly n bytes, up to half a vector; the rest may be anything
 *   LOOK_UP_BYTES(table, indices)   each byte, below 16, picks one from the same 16 bytes of the table
 *   PICK_LANES(values, indices)     each index picks a lane; one that is out of range may yield anything
 *   EVEN_LANES(a, b), ODD_LANES     every other lane of a, and then of b
 *   GATHER(table, indices)          looks up words in memory
 *   WIDEN_F16(codes)                converts the first LANES float16 values */

#include "ops/cpu/gemv/internal.h"

#include <math.h>

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef float four_floats __attribute__((vector_size(16)));

#define UNROLLED _Pragma("GCC unroll 16")

enum { STEP_VALUES = HALF_RUN * LANES, LANE_QUADS = HALF_RUN / 4 };
enum { PANEL_STEPS = 1024 / STEP_VALUES };

/* Lane i of quads[q] holds values 4 q to 4 q + 3 of the lane's 16. */
typedef struct __attribute__((may_alias)) {
    words quads[LANE_QUADS];
    floats scale, sum; /* the sum is of the lane's activations after rounding */
} input_step;

typedef struct {
    words quads[LANE_QUADS];
    floats scale, offset;
} weight_step;

#include "ops/cpu/gemv/int8_unpack.inc"

/* ---- Quantising activations ---- */

/* Plain loops over 16 values, which the compiler vectorises. */
INLINE void quantise_lane(input_step *step, int lane, const float *x)
{
    const float ROUNDER = 0x1.8p23F; /* adding it leaves the nearest integer in the low bits */
    int32_t greatest = (int32_t)float_to_bits(0x1p-100F), total = 0;
#pragma omp simd reduction(max : greatest)
    for (int i = 0; i < HALF_RUN; i++) {
        int32_t magnitude = (int32_t)magnitude_bits(x[i]);
        greatest = MAX(greatest, magnitude);
    }
    float bound = float_from_bits((uint32_t)greatest), factor = INT8_MAX / bound;
    int8_t codes[HALF_RUN];
#pragma omp simd reduction(+ : total)
    for (int i = 0; i < HALF_RUN; i++) {
        codes[i] = (int8_t)float_to_bits(x[i] * factor + ROUNDER);
        total += codes[i];
    }
    UNROLLED
    for (ptrdiff_t q = 0; q < LANE_QUADS; q++)
        memcpy((uint32_t *)&step->quads[q] + lane, codes + 4 * q, sizeof(uint32_t));
    /* The bound is not finite if any value is not, and that then spreads to every result. */
    float scale = bound / INT8_MAX;
    ((float *)&step->scale)[lane] = scale;
    ((float *)&step->sum)[lane] = scale * (float)total;
}

static TARGET void quantise(void *to, const float *x, int32_t first, int32_t count, int32_t n_in)
{
    static const float zeros[HALF_RUN];
    int32_t end = first + count, padded_end = end == n_in ? ROUND_UP(end, STEP_VALUES) : end;
    for (int32_t at = first; at < padded_end; at += HALF_RUN)
        quantise_lane((input_step *)to + at / STEP_VALUES, at / HALF_RUN % LANES,
                      at < end ? x + (at - first) : zeros);
}

/* ---- Multiplying ---- */

/* PANEL_ROWS rows of weights, of which PANEL_STEPS steps are unpacked at a time. */
typedef struct {
    weight_step steps[PANEL_ROWS][PANEL_STEPS];
    const uint8_t *rows[PANEL_ROWS], *next_rows[PANEL_ROWS];
    ptrdiff_t step_bytes; /* a step's share of a row, in all planes together */
} weight_panel;

INLINE floats add_products(floats sums, const weight_step *w, const input_step *x, level_range range)
{
    floats products = __builtin_convertvector((integers)DOTS(w->quads, x->quads, range), floats);
    return MULTIPLY_ADD(-w->offset, x->sum, MULTIPLY_ADD(products, w->scale * x->scale, sums));
}

INLINE weight_step load_step(weight_format family, const weight_panel *panel, const unpacker *u, int j,
                             int32_t step)
{
    /* The constant lets the loop unroll. Its extra bytes allow for zero points. */
    prefetch_bytes(panel->next_rows[j] + step * panel->step_bytes,
                   format_stored_bytes(family, 256) * STEP_VALUES / 256 + 4);
    return unpack_step(family, u, panel->rows[j], step * LANES);
}

/* Multiplies one token by the whole steps of each row. Returns their number, or 0 for a family without vector
 * code. */
static TARGET __attribute__((noinline)) int32_t multiply_in_registers(floats sums[restrict PANEL_ROWS],
                                                                      const weight_panel *panel,
                                                                      const unpacker *u, const input_step *x)
{
    int32_t n_steps = u->n_in / STEP_VALUES;
#define FAMILY_CASE(ID, range)                                                                               \
    case FORMAT_##ID:                                                                                        \
        for (int j = 0; j < PANEL_ROWS; j++) {                                                               \
            floats own = sums[j];                                                                            \
            for (int32_t step = 0; step < n_steps; step++) {                                                 \
                weight_step w = load_step(FORMAT_##ID, panel, u, j, step);                                   \
                own = add_products(own, &w, x + step, LEVELS_##range);                                       \
            }                                                                                                \
            sums[j] = own;                                                                                   \
        }                                                                                                    \
        return n_steps;
    switch (u->family) {
        FOR_EACH_VECTOR_FAMILY(FAMILY_CASE)
    default:
        return 0;
    }
#undef FAMILY_CASE
}

/* Field by field, since the compiler would copy the struct through the stack. */
INLINE void store_step(weight_step *to, weight_step w)
{
    UNROLLED
    for (int q = 0; q < LANE_QUADS; q++)
        to->quads[q] = w.quads[q];
    to->scale = w.scale;
    to->offset = w.offset;
}

/* Unpacks `count` steps of each row, starting with step `first`. */
static TARGET __attribute__((noinline)) void
unpack_panel(weight_panel *restrict panel, const unpacker *restrict u, int32_t first, int32_t count)
{
    int32_t n_whole = MIN(count, u->n_in / STEP_VALUES - first);
#define FAMILY_CASE(ID, range)                                                                               \
    case FORMAT_##ID:                                                                                        \
        for (int j = 0; j < PANEL_ROWS; j++)                                                                 \
            for (int32_t i = 0; i < n_whole; i++)                                                            \
                store_step(&panel->steps[j][i], load_step(FORMAT_##ID, panel, u, j, first + i));             \
        break;
    switch (u->family) {
        FOR_EACH_VECTOR_FAMILY(FAMILY_CASE)
    default:
        n_whole = 0;
    }
#undef FAMILY_CASE
    for (int32_t i = n_whole; i < count; i++)
        for (int j = 0; j < PANEL_ROWS; j++)
            unpack_with_dequantiser(&panel->steps[j][i], u, panel->rows[j], first + i);
}

INLINE void multiply_panel(floats sums[PANEL_ROWS], const weight_panel *panel, const input_step *x,
                           int32_t n_steps, level_range range)
{
    floats own[PANEL_ROWS];
    UNROLLED
    for (int j = 0; j < PANEL_ROWS; j++)
        own[j] = sums[j];
    for (int32_t step = 0; step < n_steps; step++) {
        UNROLLED
        for (int j = 0; j < PANEL_ROWS; j++)
            own[j] = add_products(own[j], &panel->steps[j][step], x + step, range);
    }
    UNROLLED
    for (int j = 0; j < PANEL_ROWS; j++)
        sums[j] = own[j];
}

/* Adds up each of four vectors. Every round of additions serves two of them. */
INLINE four_floats sum_lanes(const floats sums[PANEL_ROWS])
{
    floats low = (floats)EVEN_LANES(sums[0], sums[1]) + (floats)ODD_LANES(sums[0], sums[1]);
    floats high = (floats)EVEN_LANES(sums[2], sums[3]) + (floats)ODD_LANES(sums[2], sums[3]);
    floats all = (floats)EVEN_LANES(low, high) + (floats)ODD_LANES(low, high);
    UNROLLED
    for (int n_lanes = LANES; n_lanes > PANEL_ROWS; n_lanes /= 2)
        all = (floats)EVEN_LANES(all, all) + (floats)ODD_LANES(all, all);
    return (four_floats){all[0], all[1], all[2], all[3]};
}

static TARGET void multiply(const gemv_args *a)
{
    weight_panel panel;
    floats sums[GEMV_MAX_TOKENS][PANEL_ROWS];
    unpacker u = make_unpacker(&a->weight);
    level_range range = level_range_of(u.family);
    int32_t n_steps = CEIL_DIV(a->weight.n_in, STEP_VALUES);
    float global_scale = a->weight.format == FORMAT_NVFP4 ? *a->weight.scales : 1;
    panel.step_bytes = CEIL_DIV(u.layout.row_bytes, n_steps);
    prefetch_bytes(row_or_last(a, 0, u.layout.row_bytes),
                   (int64_t)MIN(PANEL_ROWS, a->n_outs) * u.layout.row_bytes);

    for (int32_t done = 0; done < a->n_outs; done += PANEL_ROWS) {
        for (int j = 0; j < PANEL_ROWS; j++) {
            panel.rows[j] = row_or_last(a, done + j, u.layout.row_bytes);
            panel.next_rows[j] = row_or_last(a, done + PANEL_ROWS + j, u.layout.row_bytes);
        }
        for (int32_t token = 0; token < a->n_tokens; token++) {
            UNROLLED
            for (int j = 0; j < PANEL_ROWS; j++)
                sums[token][j] = (floats){0};
        }
        int32_t first = a->n_tokens == 1 ? multiply_in_registers(sums[0], &panel, &u, a->inputs[0]) : 0;
        for (; first < n_steps; first += PANEL_STEPS) {
            int32_t count = MIN(PANEL_STEPS, n_steps - first);
            unpack_panel(&panel, &u, first, count);
            for (int32_t token = 0; token < a->n_tokens; token++) {
                const input_step *x = (const input_step *)a->inputs[token] + first;
                if (range == LEVELS_TO_32)
                    multiply_panel(sums[token], &panel, x, count, LEVELS_TO_32);
                else if (range == LEVELS_TO_127)
                    multiply_panel(sums[token], &panel, x, count, LEVELS_TO_127);
                else
                    multiply_panel(sums[token], &panel, x, count, LEVELS_WIDE);
            }
        }
        for (int32_t token = 0; token < a->n_tokens; token++) {
            four_floats results = sum_lanes(sums[token]) * global_scale;
            for (int j = 0; j < MIN(PANEL_ROWS, a->n_outs - done); j++)
                a->out[token * a->out_stride + done + j] = results[j];
        }
    }
}

const int8_routines ROUTINES = {.name = ROUTINES_NAME, .quantise = quantise, .multiply = multiply};
