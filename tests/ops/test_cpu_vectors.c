/* The vector routines of every instruction set that this processor has. */
#include "ops/cpu/vector.h"
#include "ops/cpu_fixture.h"
#include "weights/packing.h"

static const int64_t WIDTHS[] = {1, 3, 16, 31, 64, 85, 203};
enum { N_A = 11, N_B = 7, STRIDE = 9 };

static void with_each_instruction_set(void (*body)(const vector_routines *routines, int64_t width))
{
    const vector_routines *list[MAX_INSTRUCTION_SETS];
    int32_t count = list_vector_routines(list);
    for (int32_t i = 0; i < count; i++)
        for (size_t j = 0; j < COUNT_OF(WIDTHS); j++)
            body(list[i], WIDTHS[j]);
}

static void check_formats(const vector_routines *routines, int64_t width)
{
    float *dequantised = poisoned(width * sizeof(float));
    uint8_t *codes = poisoned(width);
    for (int first = 0; first < 256; first++) {
        for (int64_t i = 0; i < width; i++)
            codes[i] = (uint8_t)(first + i);
        routines->dequantise_fp8(dequantised, codes, 0.3F, width);
        for (int64_t i = 0; i < width; i++)
            if ((codes[i] & 0x7F) == 0x7F)
                assert_true(isnan(dequantised[i]));
            else
                assert_int_equal(float_to_bits(dequantised[i]), float_to_bits(fp8_to_float(codes[i]) * 0.3F));
    }

    float *values = random_floats(width, -9, 9);
    bf16 *halves = poisoned(width * sizeof(bf16));
    routines->encode_bf16(halves, values, width);
    routines->widen_bf16(dequantised, halves, width);
    for (int64_t i = 0; i < width; i++)
        assert_true(dequantised[i] == bf16_to_float(bf16_from_float(values[i])));
}

TEST(formats_dequantise_as_their_scalar_definitions_do)
{
    with_each_instruction_set(check_formats);
}

static void check_dot_products(const vector_routines *routines, int64_t width)
{
    float *a = random_floats(N_A * width, -1, 1), *b = random_floats(N_B * width, -1, 1);
    float *out = poisoned(sizeof(float) * N_A * STRIDE);
    routines->dot_products(out, STRIDE, a, N_A, b, N_B, width);
    for (int64_t i = 0; i < N_A; i++) {
        for (int64_t j = 0; j < N_B; j++) {
            double exact = 0;
            for (int64_t k = 0; k < width; k++)
                exact += (double)a[i * width + k] * b[j * width + k];
            expect_float(out[i * STRIDE + j], exact);
            float alone;
            routines->dot_products(&alone, 1, a + i * width, 1, b + j * width, 1, width);
            assert_true(alone == out[i * STRIDE + j]);
        }
        expect_poison(out + i * STRIDE + N_B, sizeof(float) * (STRIDE - N_B));
    }
}

TEST(a_dot_product_is_the_same_in_any_tile)
{
    with_each_instruction_set(check_dot_products);
}

static void check_weighted_rows(const vector_routines *routines, int64_t width)
{
    float *weights = random_floats((int64_t)N_A * STRIDE, -1, 1), *rows = random_floats(N_B * width, -1, 1);
    float *before = random_floats(N_A * width, -1, 1), *out = copy_of(before, sizeof(float) * N_A * width);
    routines->add_weighted_rows(out, N_A, weights, STRIDE, rows, N_B, width);
    for (int64_t i = 0; i < N_A; i++) {
        for (int64_t k = 0; k < width; k++) {
            double exact = before[i * width + k];
            for (int64_t j = 0; j < N_B; j++)
                exact += (double)weights[i * STRIDE + j] * rows[j * width + k];
            expect_float(out[i * width + k], exact);
        }
        routines->add_weighted_rows(before + i * width, 1, weights + i * STRIDE, 0, rows, N_B, width);
    }
    assert_memory_equal(before, out, sizeof(float) * N_A * width);

    routines->blend(out, 0.5F, rows, -3.0F, width);
    for (int64_t k = 0; k < width; k++)
        expect_float(out[k], 0.5 * before[k] - 3.0 * rows[k]);
}

TEST(a_weighted_sum_is_the_same_in_any_tile)
{
    with_each_instruction_set(check_weighted_rows);
}

static void check_nibbles(const vector_routines *routines, const matrix *weight)
{
    enum { N_ROWS = 6, FIRST_OUT = 1, N_OUTS = 7 };
    int32_t n_in = weight->n_in;
    float *x = random_floats((int64_t)N_ROWS * n_in, -1, 1),
          *room = poisoned(nibble_room_floats(n_in) * sizeof(float));
    for (int32_t i = 0; i < n_in; i++) {
        x[n_in + i] *= i % 61 == 0 ? 1e6F : 1e-3F;
        x[2 * n_in + i] = 0;
    }
    x[3 * n_in + 77] = NAN;
    uint8_t *prepared = poisoned(N_ROWS * nibble_input_bytes(n_in));
    for (int64_t row = 0; row < N_ROWS; row++)
        routines->prepare_for_nibbles(prepared + row * nibble_input_bytes(n_in), x + row * n_in, weight);
    float out[N_ROWS][N_OUTS], alone[N_OUTS];
    routines->nibble_products(out[0], N_OUTS, prepared, N_ROWS, weight, FIRST_OUT, N_OUTS, room);
    routines->nibble_products(alone, N_OUTS, prepared, 1, weight, FIRST_OUT, N_OUTS, room);
    assert_memory_equal(out[0], alone, sizeof alone);

    float *dequantised = poisoned(n_in * sizeof(float));
    for (int32_t j = 0; j < N_OUTS; j++) {
        dequantise_matrix_row(dequantised, weight, FIRST_OUT + j);
        for (int32_t row = 0; row < N_ROWS; row++) {
            double exact = 0, squares = 0;
            for (int32_t i = 0; i < n_in; i++) {
                double term = (double)dequantised[i] * x[row * n_in + i];
                exact += term, squares += term * term;
            }
            assert_true(row == 3 ? isnan(out[row][j]) : fabs(out[row][j] - exact) <= 1e-4 * sqrt(squares));
        }
    }
}

TEST(four_bit_products_agree_with_the_dequantiser)
{
    const vector_routines *list[MAX_INSTRUCTION_SETS];
    int32_t count = list_vector_routines(list), n_checked = 0;
    for (int format = 0; format < N_FORMATS; format++)
        for (int32_t n_in = 128; n_in <= 2560; n_in += 1216) {
            int32_t width = ROUND_UP(n_in, MAX(128, format_block_values(format)));
            float scale = 0.37F;
            void *data = poisoned(8 * (size_t)format_row_bytes(format, width));
            matrix weight = {format, 8, width, data, &scale};
            if (!multiplies_nibbles(&weight))
                continue;
            run_op(OP_FILL, &(fill_args){data, 8LL * width, format, 1, -1, 1, width});
            for (int32_t i = 0; i < count; i++)
                check_nibbles(list[i], &weight);
            n_checked++;
        }
    assert_int_equal(n_checked, 3 * 17);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(formats_dequantise_as_their_scalar_definitions_do),
        WITH_FIXTURE(four_bit_products_agree_with_the_dequantiser),
        WITH_FIXTURE(a_dot_product_is_the_same_in_any_tile),
        WITH_FIXTURE(a_weighted_sum_is_the_same_in_any_tile),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
