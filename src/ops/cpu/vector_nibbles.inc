/* Products with 4-bit weights, which are never dequantised to memory. Part of vector_loops.inc. The including
 * file may define these, all or none:
 *
 *   LOOK_UP_BYTES(table, indices)  each byte, below 16, picks one of a table that repeats every 16
 *   MULTIPLY_PAIRS(a, b)           the sum of the two products of signed 16-bit halves in each lane
 *   PICK_LANES(values, indices)
 *
 * A lane holds one word of codes: eight weights that share a scale. They become unsigned levels, so that
 * masks and shifts are enough to widen them, and what those exceed the weights by is taken off through the
 * inputs' sum. */

typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef uint16_t unsigned_halves __attribute__((vector_size(4 * LANES)));
typedef uint32_t pairs_of_halves __attribute__((vector_size(2 * LANES)));
typedef int32_t eight_integers __attribute__((vector_size(32)));
typedef float eight_floats __attribute__((vector_size(32)));

#ifndef MULTIPLY_PAIRS
INLINE bytes LOOK_UP_BYTES(bytes table, bytes indices)
{
    for (int i = 0; i < 4 * LANES; i++)
        indices[i] = table[indices[i]];
    return indices;
}

INLINE integers MULTIPLY_PAIRS(words a, words b)
{
    return ((integers)(a << 16) >> 16) * ((integers)(b << 16) >> 16) +
           ((integers)a >> 16) * ((integers)b >> 16);
}

INLINE floats PICK_LANES(floats values, integers indices)
{
    floats picked = values;
    for (int i = 0; i < LANES; i++)
        picked[i] = values[indices[i]];
    return picked;
}
#endif

enum { STEP_VALUES = 8 * LANES, STEP_BYTES = STEP_VALUES / 2, LINE_BYTES = 64, NIBBLE_TILE_ROWS = 4 };

/* Quarter q of a lane holds the inputs of its word's nibbles q and q + 4. */
typedef struct __attribute__((packed, may_alias)) {
    words quarters[4];
    floats scale;
    floats excess; /* the inputs' sum, times minus the family's bias if it has one */
} input_step;

/* What a level exceeds its signed byte by; 0 for weights that bring offsets of their own. */
INLINE int32_t level_bias(weight_format format)
{
    if (format == FORMAT_Q4_K || traits_of(format).zero_bits != 0)
        return 0;
    return format == FORMAT_NVFP4 || format == FORMAT_IQ4_NL || format == FORMAT_IQ4_XS ? 128 : 8;
}

static TARGET void prepare_for_nibbles(void *to, const float *x, const matrix *weight)
{
    _Static_assert(sizeof(input_step) == 3 * STEP_VALUES, "as nibble_input_bytes() says");
    const float LARGEST = 32767, ROUNDER = 0x1.8p23F;
    int32_t bias = level_bias(weight->format);
    input_step *step = to;
    for (const float *end = x + weight->n_in; x < end; x += STEP_VALUES, step++) {
        floats values[8], greatest = broadcast(0x1p-100F), poison = {0};
        UNROLLED
        for (int i = 0; i < 8; i++) {
            floats gathered = {0};
            UNROLLED
            for (int lane = 0; lane < LANES; lane++)
                gathered[lane] = x[8 * lane + i];
            values[i] = gathered;
            floats magnitude = (floats)((words)values[i] & 0x7FFFFFFF);
            greatest = choose(magnitude > greatest, magnitude, greatest);
            poison += values[i] * 0; /* which keeps a NaN or an infinity from passing for a number */
        }
        floats factor = LARGEST / greatest, total = {0};
        words rounded[8];
        UNROLLED
        for (int i = 0; i < 8; i++) {
            floats shifted = MULTIPLY_ADD(values[i], factor, broadcast(ROUNDER));
            rounded[i] = (words)shifted & 0xFFFF;
            total += shifted - ROUNDER;
        }
        UNROLLED
        for (int q = 0; q < 4; q++) /* byte i of a word has values i and i + 4 */
            step->quarters[q] = rounded[q / 2 + q % 2 * 4] | rounded[2 + q / 2 + q % 2 * 4] << 16;
        step->scale = greatest / LARGEST + poison;
        step->excess = total * step->scale * (float)(bias ? -bias : -1);
    }
}

/* ---- A row's scales ---- */

static TARGET void widen_f16(float *to, const uint16_t *from, int64_t count)
{
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        halves codes;
        memcpy(&codes, from + i, sizeof codes);
        store(to + i, WIDEN_F16(codes));
    }
    for (; i < count; i++)
        to[i] = f16_to_float(from[i]);
}

/* One or two float16 values, in the first lanes. */
INLINE floats widen_few(const uint16_t *from, int count)
{
    uint32_t both = 0;
    memcpy(&both, from, (size_t)count * sizeof *from);
    return WIDEN_F16((halves)((pairs_of_halves){0} + both));
}

/* weight = scale * level - offset, where lane i of the row takes entry i >> shift of each. */
typedef struct {
    float *scales, *offsets;
    int shift;
} row_scales;

/* Unpacks eight fields. The low six bits of each, less `bias`, times factors[0], give a scale; in a field of
 * twelve, the rest give an offset by factors[1]. This reads a byte of the plane that follows theirs. */
INLINE void scale_by_fields(const row_scales *s, ptrdiff_t first, const uint8_t *fields, int n_bits, int bias,
                            floats factors)
{
    const eight_integers starts = (eight_integers){0, 1, 2, 3, 4, 5, 6, 7} * n_bits;
    eight_integers all = {0};
    UNROLLED
    for (ptrdiff_t i = 0; i < n_bits / 3; i++) { /* no field crosses a multiple of three bytes */
        int32_t word;
        memcpy(&word, fields + 3 * i, sizeof word);
        all |= word & (starts / 24 == (int32_t)i);
    }
    all >>= starts % 24;
    UNROLLED
    for (int i = 0; i < n_bits / 6; i++) {
        eight_floats scaled = __builtin_convertvector((all >> 6 * i & 63) - bias, eight_floats) * factors[i];
        memcpy((i == 0 ? s->scales : s->offsets) + first, &scaled, sizeof scaled);
    }
}

INLINE void scale_zero_points(const row_scales *s, const uint8_t *zeros, int32_t count)
{
    int32_t i = 0;
    for (; i + 8 <= count; i += 8) {
        int32_t word;
        eight_floats scaled;
        memcpy(&word, zeros + i / 2, sizeof word);
        memcpy(&scaled, s->scales + i, sizeof scaled);
        scaled *=
            __builtin_convertvector(word >> (eight_integers){0, 4, 8, 12, 16, 20, 24, 28} & 15, eight_floats);
        memcpy(s->offsets + i, &scaled, sizeof scaled);
    }
    for (; i < count; i++)
        s->offsets[i] = s->scales[i] * (float)load_field(zeros, i, 4);
}

INLINE void dequantise_scales(const row_scales *s, const matrix *weight, const row_layout *layout,
                              const uint8_t *row)
{
    int32_t n_in = weight->n_in, count = n_in / 8 >> s->shift;
    const uint16_t *coarse = (const uint16_t *)(row + layout->coarse_at);
    if (weight->format == FORMAT_NVFP4) {
        dequantise_fp8(s->scales, row + layout->fine_at, 0.5F * *weight->scales, count);
    } else if (weight->format == FORMAT_Q4_K) {
        for (ptrdiff_t i = 0; i < n_in / 256; i++)
            scale_by_fields(s, 8 * i, row + layout->fine_at + 12 * i, 12, 0, widen_few(coarse + 2 * i, 2));
    } else if (weight->format == FORMAT_IQ4_XS) {
        for (ptrdiff_t i = 0; i < n_in / 256; i++)
            scale_by_fields(s, 8 * i, row + layout->fine_at + 6 * i, 6, 32, widen_few(coarse + i, 1));
    } else {
        (layout->has_bf16_scales ? widen_bf16 : widen_f16)(s->scales, coarse, count);
        if (layout->has_zeros)
            scale_zero_points(s, row + layout->zeros_at, count);
    }
}

/* ---- Products ---- */

typedef enum { LEVELS_LOOKED_UP, LEVELS_EVEN, LEVELS_WITH_OFFSETS } level_kind;

typedef struct {
    row_scales of_row;
    const uint8_t *codes;
    int32_t n_steps, row_bytes;
    bytes table;
} nibble_row;

INLINE void widen_levels(words levels[4], const uint8_t *from, bytes table, level_kind kind)
{
    unsigned_halves codes;
    memcpy(&codes, from, sizeof codes);
    if (kind != LEVELS_LOOKED_UP) {
        UNROLLED
        for (int q = 0; q < 4; q++)
            levels[q] = (words)(q < 3 ? codes >> 4 * q & 15 : codes >> 12);
        return;
    }
    UNROLLED
    for (int high = 0; high < 2; high++) {
        unsigned_halves both = (unsigned_halves)LOOK_UP_BYTES(table, (bytes)(codes >> 4 * high & 0x0F0F));
        levels[high] = (words)(both & 0xFF);
        levels[2 + high] = (words)(both >> 8);
    }
}

/* The processor's own prefetching stops at each page, and is thrown by the scales at a row's end. It has more
 * requests in flight for its second cache than for its first, so memory is fetched in two stages. */
INLINE void prefetch_beyond(const uint8_t *line, const nibble_row *row)
{
    const ptrdiff_t FAR_BYTES = 8192;
    __builtin_prefetch(line + FAR_BYTES, 0, 2);
    __builtin_prefetch(line + row->row_bytes);
}

INLINE void multiply_row(float *out, int64_t out_stride, const input_step *x, int n_rows,
                         const nibble_row *row, level_kind kind)
{
    int shift = row->of_row.shift;
    integers spread = {0};
    for (int lane = 0; lane < LANES; lane++)
        spread[lane] = lane;
    spread >>= shift;
    floats sums[NIBBLE_TILE_ROWS] = {{0}}, taken[NIBBLE_TILE_ROWS] = {{0}};
    const uint8_t *end = row->codes + (ptrdiff_t)row->n_steps * STEP_BYTES;
    ptrdiff_t n_passed = 0, scales_a_line = LINE_BYTES / 4 >> shift;
    for (const uint8_t *line = row->codes; line < end; line += LINE_BYTES, n_passed += scales_a_line) {
        prefetch_beyond(line, row);
        UNROLLED
        for (ptrdiff_t step = 0; step < LINE_BYTES / STEP_BYTES; step++, x++) {
            words levels[4];
            widen_levels(levels, line + step * STEP_BYTES, row->table, kind);
            ptrdiff_t first = n_passed + (step * LANES >> shift);
            floats scale = (floats)PICK_LANES(load(row->of_row.scales + first), spread);
            UNROLLED
            for (int i = 0; i < n_rows; i++) {
                const input_step *in = x + (ptrdiff_t)i * row->n_steps;
                integers dot = {0};
                UNROLLED
                for (int q = 0; q < 4; q++)
                    dot += (integers)MULTIPLY_PAIRS(levels[q], in->quarters[q]);
                floats product = __builtin_convertvector(dot, floats);
                if (kind == LEVELS_WITH_OFFSETS) {
                    taken[i] = MULTIPLY_ADD((floats)PICK_LANES(load(row->of_row.offsets + first), spread),
                                            in->excess, taken[i]);
                    sums[i] = MULTIPLY_ADD(product * in->scale, scale, sums[i]);
                } else {
                    sums[i] = MULTIPLY_ADD(MULTIPLY_ADD(product, in->scale, in->excess), scale, sums[i]);
                }
            }
        }
    }
    UNROLLED
    for (int i = 0; i < n_rows; i++)
        out[i * out_stride] = sum_lanes(sums[i] + taken[i]);
}

INLINE void multiply_rows(float *out, int64_t out_stride, const input_step *x, int32_t n_rows,
                          const nibble_row *row, level_kind kind)
{
    int64_t i = 0;
    for (; i + NIBBLE_TILE_ROWS <= n_rows; i += NIBBLE_TILE_ROWS)
        multiply_row(out + i * out_stride, out_stride, x + i * row->n_steps, NIBBLE_TILE_ROWS, row, kind);
    for (; i < n_rows; i++)
        multiply_row(out + i * out_stride, out_stride, x + i * row->n_steps, 1, row, kind);
}

static TARGET void nibble_products(float *out, int64_t out_stride, const void *prepared, int32_t n_rows,
                                   const matrix *weight, int32_t first_out, int32_t n_outs, float *room)
{
    row_layout layout = row_layout_of(weight->format, weight->n_in);
    int32_t bias = level_bias(weight->format);
    int shift = weight->format == FORMAT_NVFP4        ? 1
                : traits_of(weight->format).fine_bits ? 2
                                                      : 2 + layout.block_shift;
    /* Zeros, since the last step loads a whole vector of scales. */
    memset(room, 0, (size_t)nibble_room_floats(weight->n_in) * sizeof *room);
    nibble_row row = {{room, room + weight->n_in / 16 + LANES, shift},
                      .n_steps = weight->n_in / STEP_VALUES,
                      .row_bytes = layout.row_bytes};
    for (int i = 0; i < 4 * LANES; i++)
        row.table[i] = (uint8_t)(four_bit_levels(weight->format, i / 8 % 2) >> 8 * (i % 8)) ^ 0x80;

    for (int32_t j = 0; j < n_outs; j++) {
        row.codes = (const uint8_t *)weight->data + (int64_t)(first_out + j) * layout.row_bytes;
        for (int32_t at = layout.high_at; at < layout.row_bytes; at += LINE_BYTES)
            prefetch_beyond(row.codes + at, &row);
        dequantise_scales(&row.of_row, weight, &layout, row.codes);
        if (bias == 128)
            multiply_rows(out + j, out_stride, prepared, n_rows, &row, LEVELS_LOOKED_UP);
        else if (bias == 8)
            multiply_rows(out + j, out_stride, prepared, n_rows, &row, LEVELS_EVEN);
        else
            multiply_rows(out + j, out_stride, prepared, n_rows, &row, LEVELS_WITH_OFFSETS);
    }
}
