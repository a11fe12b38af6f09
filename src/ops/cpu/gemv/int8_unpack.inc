/* Unpacks quantised rows into weight_steps: the vector form of weights/quantised.h, which describes the
 * planes. It is part of int8_loops.inc. A family that has no code here still works, through the shared scalar
 * dequantiser.
 *
 * `half` below counts runs of 16 values from the start of the row.
 */

/* clang-format off */
#define FOR_EACH_VECTOR_FAMILY(X)                                                                           \
    X(Q4_0, TO_32)      X(Q5_0, TO_32)      X(Q5_1, TO_32)      X(Q8_0, WIDE)       X(INT4_G32, TO_32)      \
    X(Q2_K, TO_32)      X(Q3_K, TO_32)      X(Q4_K, TO_32)      X(Q5_K, TO_32)      X(Q6_K, TO_127)         \
    X(IQ1_S, TO_32)     X(IQ1_M, TO_32)     X(IQ2_XXS, TO_127)  X(IQ2_XS, TO_127)   X(IQ2_S, TO_127)        \
    X(IQ3_XXS, TO_127)  X(IQ3_S, TO_32)     X(IQ4_NL, WIDE)     X(IQ4_XS, WIDE)     X(MXFP4, TO_32)         \
    X(NVFP4, TO_32)
/* clang-format on */

/* A field of a plane covers 16 << shift values. */
enum { PER_HALF = 0, PER_RUN = 1, PER_256 = 4 };

typedef struct {
    weight_format family;
    row_layout layout;
    int32_t n_in;
    const uint32_t *book;
    words levels; /* the level of each nibble, in a family that looks them up */
} unpacker;

INLINE level_range level_range_of(weight_format family)
{
#define RANGE_OF_FAMILY(ID, range) family == FORMAT_##ID ? LEVELS_##range:
    return FOR_EACH_VECTOR_FAMILY(RANGE_OF_FAMILY) LEVELS_WIDE;
#undef RANGE_OF_FAMILY
}

/* What brings the dequantiser's signed bytes into that range. Families with offsets have no negative bytes.
 */
INLINE uint32_t level_bias(weight_format family)
{
    level_range range = level_range_of(family);
    if (range == LEVELS_TO_32)
        return family_has_offsets(family) ? 0 : 16;
    return range == LEVELS_TO_127 ? 64 : WIDE_BIAS;
}

/* ---- Loading from planes ---- */

INLINE words lane_numbers(void)
{
    return (words){LANE_NUMBERS};
}

/* 0 in the lanes that have the first half of a run, and 1 in the others. */
INLINE words half_of_run(void)
{
    return lane_numbers() & 1;
}

INLINE floats to_floats(words values)
{
    return __builtin_convertvector((integers)values, floats);
}

/* Vector number `index` of those that a step has in a plane of n_bits for each value. */
INLINE words load_codes(const uint8_t *plane, int32_t half, int n_bits, ptrdiff_t index)
{
    words codes;
    memcpy(&codes, plane + (ptrdiff_t)half * 2 * n_bits + index * (ptrdiff_t)sizeof codes, sizeof codes);
    return codes;
}

/* Gives each lane its field of a plane of n_bits fields. */
INLINE words load_fields(const uint8_t *plane, int32_t half, int n_bits, int shift)
{
    int step_bits = MAX(LANES >> shift, 1) * n_bits;
    uint32_t first_bit = (uint32_t)((half >> shift) * n_bits);
    words all = (words)LOAD_BYTES(plane + first_bit / 8, CEIL_DIV(step_bits, 8));
    words starts = (lane_numbers() >> shift) * (uint32_t)n_bits + (step_bits % 8 ? first_bit % 8 : 0);
    words fields = (words)PICK_LANES(all, starts / 32) >> starts % 32;
    if (32 % n_bits != 0 && step_bits > 32) /* a field can straddle two words */
        fields |= (words)PICK_LANES(all, starts / 32 + 1) << 1 << (31 - starts % 32);
    return n_bits < 32 ? fields & ((1U << n_bits % 32) - 1) : fields;
}

/* Gives each lane F16 number `which` of its block's n_per_block. */
INLINE floats load_f16(const uint8_t *plane, int32_t half, int shift, int n_per_block, uint32_t which)
{
    int block_bytes = 2 * n_per_block;
    words codes = (words)LOAD_BYTES(plane + (ptrdiff_t)(half >> shift) * block_bytes,
                                    MAX(LANES >> shift, 1) * block_bytes);
    return (floats)PICK_LANES(WIDEN_F16(codes), (lane_numbers() >> shift) * (uint32_t)n_per_block + which);
}

/* The block's scale (0) or offset (1), in a family whose block size is fixed. */
INLINE floats load_coarse(weight_format family, const unpacker *u, const uint8_t *row, int32_t half,
                          uint32_t which)
{
    format_traits t = traits_of(family);
    return load_f16(row + u->layout.coarse_at, half, t.block_values == 256 ? PER_256 : PER_RUN,
                    t.coarse_bits / 16, which);
}

INLINE words load_fine(weight_format family, const unpacker *u, const uint8_t *row, int32_t half, int shift)
{
    return load_fields(row + u->layout.fine_at, half,
                       traits_of(family).fine_bits / (shift == PER_HALF ? 2 : 1), shift);
}

/* ---- Evenly spaced levels ---- */

INLINE void unpack_codes(words quads[LANE_QUADS], const uint8_t *plane, int32_t half, int n_bits)
{
    words first = load_codes(plane, half, n_bits, 0);
    if (n_bits == 2) {
        UNROLLED
        for (int q = 0; q < LANE_QUADS; q++)
            quads[q] = first >> 2 * q & EACH_BYTE(3);
        return;
    }
    words second = load_codes(plane, half, n_bits, 1);
    words pairs[2] = {(words)EVEN_LANES(first, second), (words)ODD_LANES(first, second)};
    if (n_bits == 4) {
        UNROLLED
        for (int q = 0; q < LANE_QUADS; q++)
            quads[q] = pairs[q / 2] >> 4 * (q % 2) & EACH_BYTE(15);
        return;
    }
    words third = load_codes(plane, half, n_bits, 2), fourth = load_codes(plane, half, n_bits, 3);
    words later[2] = {(words)EVEN_LANES(third, fourth), (words)ODD_LANES(third, fourth)};
    UNROLLED
    for (int q = 0; q < 2; q++) {
        quads[q] = (words)EVEN_LANES(pairs[q], later[q]);
        quads[q + 2] = (words)ODD_LANES(pairs[q], later[q]);
    }
}

INLINE void add_high_bits(words quads[LANE_QUADS], format_traits t, const uint8_t *plane, int32_t half)
{
    words high = t.high_bits == 2 ? load_codes(plane, half, 2, 0)
                                  : load_fields(plane, half, 32, PER_RUN) >> 4 * half_of_run();
    UNROLLED
    for (int q = 0; q < LANE_QUADS; q++) {
        int up = t.code_bits - q * t.high_bits;
        quads[q] |= (up >= 0 ? high << MAX(up, 0) : high >> MAX(-up, 0)) &
                    EACH_BYTE(((1U << t.high_bits) - 1) << t.code_bits);
    }
}

/* The integer families, whose members differ in group size, in the type of their scales and in their zero
 * points. */
INLINE void scale_groups(weight_step *w, weight_format family, const row_layout *layout, const uint8_t *row,
                         int32_t half, int shift)
{
    const uint8_t *coarse = row + layout->coarse_at;
    w->scale = layout->has_bf16_scales ? (floats)(load_fields(coarse, half, 16, shift) << 16)
                                       : load_f16(coarse, half, shift, 1, 0);
    if (family == FORMAT_Q8_0)
        w->offset = w->scale * (float)WIDE_BIAS;
    else if (layout->has_zeros)
        w->offset = w->scale * to_floats(load_fields(row + layout->zeros_at, half, 4, shift));
    else
        w->offset = w->scale * 8;
}

INLINE weight_step unpack_uniform(weight_format family, const unpacker *u, const uint8_t *row, int32_t half)
{
    weight_step w;
    format_traits t = traits_of(family);
    unpack_codes(w.quads, row, half, t.code_bits);
    if (t.high_bits > 0 && (family != FORMAT_Q5_1 || !u->layout.lacks_high_bits))
        add_high_bits(w.quads, t, row + u->layout.high_at, half);
    UNROLLED
    for (int q = 0; q < LANE_QUADS; q++)
        w.quads[q] ^= family == FORMAT_Q8_0 ? EACH_BYTE(WIDE_BIAS) : 0;

    if (family == FORMAT_Q8_0 || family == FORMAT_INT4_G32) {
        if (u->layout.block_shift == 0)
            scale_groups(&w, family, &u->layout, row, half, PER_RUN);
        else if (u->layout.block_shift == 1)
            scale_groups(&w, family, &u->layout, row, half, PER_RUN + 1);
        else
            scale_groups(&w, family, &u->layout, row, half, PER_RUN + 2);
        return w;
    }
    w.scale = load_coarse(family, u, row, half, 0);
    if (family == FORMAT_Q5_1) {
        w.offset = -load_coarse(family, u, row, half, 1);
    } else if (family_has_offsets(
                   family)) { /* a fine field is a scale, and then a minimum of the same width */
        int n_bits = family == FORMAT_Q2_K ? 4 : 6;
        words fine = load_fine(family, u, row, half, family == FORMAT_Q2_K ? PER_HALF : PER_RUN);
        w.scale *= to_floats(fine & ((1U << n_bits) - 1));
        w.offset = load_coarse(family, u, row, half, 1) * to_floats(fine >> n_bits);
    } else {
        if (family == FORMAT_Q3_K)
            w.scale *= to_floats(load_fine(family, u, row, half, PER_HALF) - 32);
        if (family == FORMAT_Q6_K)
            w.scale *= to_floats((load_fine(family, u, row, half, PER_HALF) ^ 128) - 128);
        w.offset = w.scale * (float)code_bias(family);
    }
    return w;
}

/* ---- Levels that are looked up ---- */

/* The signed value of a nibble. With a code book, its top bit is a sign and the rest is a digit of an entry.
 */
static int8_t value_of_nibble(weight_format family, int nibble)
{
    static const int8_t iq1_values[16] = {-7, 1, 9, [8] = -9, -1, 7};
    if (family == FORMAT_IQ1_S || family == FORMAT_IQ1_M)
        return iq1_values[nibble];
    if (code_book_entries(family) == 0)
        return (int8_t)(four_bit_levels(family, nibble / 8) >> 8 * (nibble % 8));
    int magnitude = (int)(book_magnitudes(family) >> 8 * (nibble % 8) & 255);
    return (int8_t)(nibble < 8 ? magnitude : -magnitude);
}

/* Turns a vector of eight nibbles for each lane into two quads. */
INLINE void look_up_octet(words quads[2], const unpacker *u, words nibbles)
{
    quads[0] = (words)LOOK_UP_BYTES(u->levels, nibbles & EACH_BYTE(15));
    quads[1] = (words)LOOK_UP_BYTES(u->levels, nibbles >> 4 & EACH_BYTE(15));
}

INLINE words choose(integers mask, words if_set, words otherwise)
{
    return (if_set & (words)mask) | (otherwise & ~(words)mask);
}

INLINE floats widen_fp8(words codes)
{
    integers magnitudes = (integers)(codes & 0x7F);
    words normal = (words)((magnitudes << 20) + (120 << 23));
    words subnormal = (words)(to_floats((words)magnitudes) * 0x1p-9F);
    return (floats)(choose(magnitudes < 8, subnormal, normal) | (words)(magnitudes == 0x7F) |
                    codes >> 7 << 31);
}

INLINE weight_step unpack_four_bit_table(weight_format family, const unpacker *u, const uint8_t *row,
                                         int32_t half)
{
    weight_step w;
    unpack_codes(w.quads, row, half, 4);
    UNROLLED
    for (int q = 0; q < LANE_QUADS; q++)
        w.quads[q] = (words)LOOK_UP_BYTES(u->levels, w.quads[q]);
    if (family == FORMAT_NVFP4) {
        w.scale = 0.5F * widen_fp8(load_fine(family, u, row, half, PER_HALF));
    } else if (family == FORMAT_MXFP4) {
        words exponents = load_fine(family, u, row, half, PER_RUN);
        w.scale = 0.5F * (floats)(exponents << 23 | ((words)(exponents == 0) & 1U << 22));
    } else {
        w.scale = load_coarse(family, u, row, half, 0);
        if (family == FORMAT_IQ4_XS)
            w.scale *= to_floats(load_fine(family, u, row, half, PER_RUN) - 32);
    }
    w.offset = w.scale * (float)level_bias(family);
    return w;
}

/* ---- Code books. A lane has two octets. ---- */

INLINE floats odd_numbers(words steps)
{
    return to_floats(2 * steps + 1);
}

/* Moves the eight signs in byte `index` of each lane to the top bits of its nibbles. */
INLINE words spread_signs(words signs, uint32_t index)
{
    const uint32_t OWN_BITS = 0x88442211, TOP_BITS = 0x88888888;
    words copies = (words)LOOK_UP_BYTES(signs, (lane_numbers() % 4 * 4 + index) * EACH_BYTE(1));
    return ((copies & OWN_BITS) + (TOP_BITS - OWN_BITS)) &
           TOP_BITS; /* a set bit carries to its nibble's top */
}

/* Adds the eighth sign to the seven in bytes 0 and 2. */
INLINE words add_parity(words signs)
{
    /* The top bit of byte n is the parity of n. */
    words parities = 0x00808000 ^ ((words)((lane_numbers() + 1) % 4 >= 2) & EACH_BYTE(0x80));
    return signs | (words)LOOK_UP_BYTES(parities, (signs ^ signs >> 4) & EACH_BYTE(15));
}

/* IQ2_XXS and IQ3_XXS keep a run's four sets of seven signs in one word, below its scale. */
INLINE words signs_from_word(words word)
{
    words own = word >> 14 * half_of_run();
    return add_parity((own & 0x7F) | (own << 9 & 0x7F0000));
}

INLINE weight_step unpack_iq2(weight_format family, const unpacker *u, const uint8_t *row, int32_t half)
{
    weight_step w;
    words codes = load_codes(row, half, 2, 0), entries[2], signs, step;
    if (family == FORMAT_IQ2_XS) {
        entries[0] = codes & 511;
        entries[1] = codes >> 16 & 511;
        signs = add_parity(codes >> 9 & 0x7F007F);
        step = load_fine(family, u, row, half, PER_HALF);
    } else { /* a run has a word of codes, and then a word with their signs */
        words own = (words)PICK_LANES(codes, lane_numbers() & ~1U) >> 16 * half_of_run();
        words second = (words)PICK_LANES(codes, lane_numbers() | 1);
        entries[0] = own & 255;
        entries[1] = own >> 8 & 255;
        if (family == FORMAT_IQ2_XXS) {
            signs = signs_from_word(second);
            step = second >> 28;
        } else {
            words fine = load_fine(family, u, row, half, PER_RUN) >> 4 * half_of_run();
            entries[0] |= fine & 0x300;
            entries[1] |= fine >> 2 & 0x300;
            signs = second >> 16 * half_of_run();
            step = fine & 15;
        }
    }
    UNROLLED
    for (size_t i = 0; i < 2; i++)
        look_up_octet(w.quads + 2 * i, u,
                      (words)GATHER(u->book, entries[i]) |
                          spread_signs(signs, family == FORMAT_IQ2_S ? i : 2 * i));
    w.scale = load_coarse(family, u, row, half, 0) * 0.125F * odd_numbers(step);
    w.offset = w.scale * (float)level_bias(family);
    return w;
}

INLINE weight_step unpack_iq3(weight_format family, const unpacker *u, const uint8_t *row, int32_t half)
{
    weight_step w;
    words codes = load_codes(row, half, 2, 0), ninth_bits = {0}, signs, digits[LANE_QUADS];
    w.scale = load_coarse(family, u, row, half, 0);
    if (family == FORMAT_IQ3_XXS) {
        words word = load_fields(row + u->layout.high_at, half, 32, PER_RUN);
        signs = signs_from_word(word);
        w.scale *= 0.25F * odd_numbers(word >> 28);
    } else {
        words fine = load_fine(family, u, row, half, PER_RUN);
        signs = load_fields(row + u->layout.high_at, half, 16, PER_HALF);
        ninth_bits = fine << 4 >> 4 * half_of_run();
        w.scale *= odd_numbers(fine & 15);
    }
    UNROLLED
    for (int q = 0; q < LANE_QUADS; q++)
        digits[q] = (words)GATHER(u->book, (codes >> 8 * q & 255) | (ninth_bits >> q & 256));
    UNROLLED
    for (size_t i = 0; i < 2; i++)
        look_up_octet(w.quads + 2 * i, u,
                      digits[2 * i] | digits[2 * i + 1] << 4 |
                          spread_signs(signs, family == FORMAT_IQ3_S ? i : 2 * i));
    w.offset = w.scale * (float)level_bias(family);
    return w;
}

INLINE weight_step unpack_iq1(weight_format family, const unpacker *u, const uint8_t *row, int32_t half)
{
    weight_step w;
    bool is_small = family == FORMAT_IQ1_S;
    words codes = load_fields(row, half, 16, PER_HALF), fine = load_fine(family, u, row, half, PER_RUN);
    UNROLLED
    for (size_t i = 0; i < 2; i++) {
        words own = fine >> (2 * half_of_run() + (uint32_t)i) * (is_small ? 3 : 4);
        words is_negative = (words)((integers)(is_small ? fine << 16 : own << 28) >> 31);
        words entries = (codes >> 8 * i & 255) | (own & 7) << 8;
        look_up_octet(w.quads + 2 * i, u, (words)GATHER(u->book, entries) | (is_negative & 0x88888888));
    }
    words step = (is_small ? fine >> 12 : fine >> (16 + 3 * half_of_run())) & 7;
    w.scale = load_coarse(family, u, row, half, 0) * 0.125F * odd_numbers(step);
    w.offset = w.scale * (float)level_bias(family);
    return w;
}

/* ---- Any family ---- */

INLINE weight_step unpack_step(weight_format family, const unpacker *u, const uint8_t *row, int32_t half)
{
    if (family == FORMAT_IQ1_S || family == FORMAT_IQ1_M)
        return unpack_iq1(family, u, row, half);
    if (code_book_entries(family) > 0)
        return has_entries_of_four(family) ? unpack_iq3(family, u, row, half)
                                           : unpack_iq2(family, u, row, half);
    if (family == FORMAT_IQ4_NL || family == FORMAT_IQ4_XS || family == FORMAT_MXFP4 ||
        family == FORMAT_NVFP4)
        return unpack_four_bit_table(family, u, row, half);
    return unpack_uniform(family, u, row, half);
}

/* This takes any family, and a step that the row does not fill. The lanes past the row's end get zeros. */
static TARGET void unpack_with_dequantiser(weight_step *w, const unpacker *u, const uint8_t *row,
                                           int32_t step)
{
    uint32_t bias = level_bias(u->family);
    int32_t first_run = step * STEP_VALUES / RUN_VALUES,
            n_runs = MIN(LANES / 2, u->n_in / RUN_VALUES - first_run);
    memset(w, 0, sizeof *w);
    for (int32_t i = 0; i < n_runs; i++) {
        dequantised_run run = gemv_dequantise_run(u->family, &u->layout, row, first_run + i);
        for (int q = 0; q < RUN_QUADS; q++) /* adds the bias to each byte, without carries between them */
            w->quads[q % LANE_QUADS][2 * i + q / LANE_QUADS] =
                ((run.quads[q] & EACH_BYTE(127)) + EACH_BYTE(bias)) ^ (run.quads[q] & EACH_BYTE(128));
        for (int half = 0; half < 2; half++) {
            w->scale[2 * i + half] = run.scales[half];
            w->offset[2 * i + half] = run.offsets[half] + run.scales[half] * (float)bias;
        }
    }
}

INLINE unpacker make_unpacker(const matrix *weight)
{
    unpacker u = {.family = format_family(weight->format),
                  .layout = row_layout_of(weight->format, weight->n_in),
                  .n_in = weight->n_in};
    u.book = gemv_nibble_book(u.family);
    uint8_t levels[sizeof u.levels];
    for (size_t i = 0; i < sizeof levels; i++)
        levels[i] =
            i < 16 ? (uint8_t)(value_of_nibble(u.family, (int)i) + level_bias(u.family)) : levels[i - 16];
    memcpy(&u.levels, levels, sizeof levels);
    return u;
}
