/* Reads the matrices of GPTQ, AWQ and AutoRound, which are stored with one column for each output. They are
 * transposed into the same rows as the integers of compressed-tensors, and run on the same kernels. */
#include "weights/dequant/bits.h"
#include "weights/readers/readers.h"

#include <stdlib.h>

enum { WORD_BYTES = 4, WORD_BITS = 32 };

/* The nibble of its word in which AWQ keeps each of eight consecutive outputs. */
static const int AWQ_NIBBLE[8] = {0, 4, 1, 5, 2, 6, 3, 7};

static int32_t code_bits(const stored_matrix *m)
{
    return traits_of(m->format).code_bits;
}

static int64_t whole_outputs(const stored_matrix *m)
{
    return m->scales->shape.sizes[1];
}

static uint32_t word_at(const window_bytes *w, int64_t row, int64_t word)
{
    return read_bytes(window_row(w, row) + word * WORD_BYTES, WORD_BYTES);
}

/* The columns of the range's outputs, in a tensor that packs so many outputs into each item. */
static tensor_window columns_of(const stored_matrix *m, row_range r, int64_t item_outputs, int64_t item_bytes,
                                int64_t first_row, int64_t n_rows)
{
    int64_t first_item = r.first / item_outputs;
    return (tensor_window){
        .row_bytes = whole_outputs(m) / item_outputs * item_bytes,
        .first_row = first_row,
        .n_rows = n_rows,
        .first_byte = first_item * item_bytes,
        .n_bytes = (CEIL_DIV(r.first + r.count, item_outputs) - first_item) * item_bytes,
    };
}

/* ---- Codes ---- */

/* A word has consecutive inputs of one output, as in a row, so whole words are transposed. */
static bool read_gptq_codes(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    enum { TILE_ROWS = 16 }; /* the words of one cache line */
    int64_t word_values = WORD_BITS / code_bits(m), n_words = m->n_in / word_values;
    int64_t row_bytes = format_row_bytes(m->format, m->n_in);
    window_bytes codes;
    bool ok = stored_read_window(
        m->values, columns_of(m, r, 1, WORD_BYTES, m->first_in / word_values, n_words), &codes, err);
    for (int64_t tile = 0; ok && tile < r.count; tile += TILE_ROWS)
        for (int64_t word = 0; word < n_words; word++)
            for (int64_t i = tile; i < MIN(tile + TILE_ROWS, r.count); i++)
                memcpy(rows + i * row_bytes + word * WORD_BYTES, window_row(&codes, word) + i * WORD_BYTES,
                       WORD_BYTES);
    free(codes.memory);
    return ok;
}

/* Nibble j of word i changes places with nibble i of word j. */
static void transpose_nibbles(uint32_t words[8])
{
    static const uint32_t masks[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
    for (int stage = 0; stage < 3; stage++) {
        int distance = 1 << stage;
        for (int i = 0; i < 8; i++) {
            if (i & distance)
                continue;
            uint32_t differing = (words[i] >> 4 * distance ^ words[i + distance]) & masks[stage];
            words[i] ^= differing << 4 * distance;
            words[i + distance] ^= differing;
        }
    }
}

/* A word has eight outputs of one input, so squares of eight words are transposed. */
static bool read_awq_codes(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    int64_t row_bytes = format_row_bytes(m->format, m->n_in);
    tensor_window window = columns_of(m, r, 8, WORD_BYTES, m->first_in, m->n_in);
    window_bytes codes;
    bool ok = stored_read_window(m->values, window, &codes, err);
    for (int64_t column = 0; ok && column < window.n_bytes / WORD_BYTES; column++) {
        for (int64_t word = 0; word < m->n_in / 8; word++) {
            uint32_t square[8];
            for (int i = 0; i < 8; i++)
                square[i] = word_at(&codes, 8 * word + i, column);
            transpose_nibbles(square);
            for (int i = 0; i < 8; i++) {
                int64_t row = 8 * column + i - r.first % 8;
                if (row >= 0 && row < r.count)
                    memcpy(rows + row * row_bytes + word * WORD_BYTES, &square[AWQ_NIBBLE[i]], WORD_BYTES);
            }
        }
    }
    free(codes.memory);
    return ok;
}

/* ---- Scales and zero points ---- */

static uint32_t zero_point(const stored_matrix *m, uint32_t word, int64_t output)
{
    int bits = code_bits(m), position = (int)(output % (WORD_BITS / bits));
    /* GPTQModel subtracts from the whole word, so a zero point of 0 borrows from its neighbour. */
    if (m->zeros_are_one_less)
        word += bits == 4 ? 0x11111111U : 0x01010101U;
    return word >> bits * (m->arrangement == ARRANGED_AS_AWQ ? AWQ_NIBBLE[position] : position) &
           ((1U << bits) - 1);
}

/* Symmetric uploads are often labelled with the wrong version of GPTQ, which moves their zero points by one.
 * vLLM never reads them, so glim accepts that difference. */
static bool check_symmetric(const stored_matrix *m, uint32_t zero, error *err)
{
    uint32_t middle = 1U << (code_bits(m) - 1);
    return (zero + 1 >= middle && zero <= middle + 1) ||
           fail(err,
                "%s: tensor %s holds a zero point of %u, but the config says that the weights are symmetric",
                m->zeros->shard->path, m->zeros->name, zero);
}

static bool read_groups(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    row_layout layout = row_layout_of(m->format, m->n_in);
    int64_t own_values = format_block_values(m->format), word_outputs = WORD_BITS / code_bits(m);
    int64_t first = m->first_in / m->group_values,
            count = CEIL_DIV(m->first_in + m->n_in, m->group_values) - first;
    window_bytes scales = {0}, zeros = {0};
    bool ok =
        stored_read_window(m->scales, columns_of(m, r, 1, 2, first, count), &scales, err) &&
        stored_read_window(m->zeros, columns_of(m, r, word_outputs, WORD_BYTES, first, count), &zeros, err);
    for (int64_t i = 0; ok && i < r.count; i++, rows += layout.row_bytes) {
        memset(rows + layout.zeros_at, 0, (size_t)(layout.row_bytes - layout.zeros_at));
        for (int64_t group = 0; ok && group < m->n_in / own_values; group++) {
            int64_t stored = (m->first_in + group * own_values) / m->group_values - first;
            memcpy(rows + layout.coarse_at + 2 * group, window_row(&scales, stored) + 2 * i, 2);
            uint32_t word = word_at(&zeros, stored, (r.first % word_outputs + i) / word_outputs);
            uint32_t zero = zero_point(m, word, r.first + i);
            if (layout.has_zeros)
                rows[layout.zeros_at + group / 2] |= zero << group % 2 * 4;
            else
                ok = check_symmetric(m, zero, err);
        }
    }
    free(scales.memory);
    free(zeros.memory);
    return ok;
}

/* With activation ordering, a group's inputs are scattered over the row, which no kernel here can follow. */
static bool check_group_index(const stored_matrix *m, error *err)
{
    if (!m->group_index)
        return true;
    int32_t *groups = xmalloc((size_t)m->group_index->n_bytes);
    bool ok = stored_read(m->group_index, 0, (size_t)m->group_index->n_bytes, groups, err);
    for (int32_t k = 0; ok && k < stored_whole_inputs(m); k++)
        ok = groups[k] == k / m->group_values ||
             fail(err, "%s: tensor %s reorders the inputs (desc_act), which glim does not support",
                  m->group_index->shard->path, m->group_index->name);
    free(groups);
    return ok;
}

bool stored_read_transposed(const stored_matrix *m, row_range r, uint8_t *rows, error *err)
{
    return check_group_index(m, err) &&
           (m->arrangement == ARRANGED_AS_AWQ ? read_awq_codes : read_gptq_codes)(m, r, rows, err) &&
           read_groups(m, r, rows, err);
}
