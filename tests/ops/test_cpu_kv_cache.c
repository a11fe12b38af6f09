/* The FP8 cache's bytes, against a reading of the format that shares no code with its writers. */
#include "ops/cpu/kv_cache.h"
#include "ops/cpu_fixture.h"

enum { RANK = 512, ROPE = 64, ROW_BYTES = 656, KEY = 128, PAGE_KEYS = 16 };

static double e4m3(uint8_t code)
{
    int exponent = code >> 3 & 15, fraction = code & 7;
    return (code & 0x80 ? -1 : 1) * (exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9));
}

static void draw_values(float *values, int32_t count, float bound)
{
    for (int32_t i = 0; i < count; i++)
        values[i] = bound * (float)(random_below(20001) - 10000) / 10000;
}

/* Values are exact in BF16 and use the top of the range, and no code is nearer than the one chosen. */
static void expect_block(const uint8_t *codes, const uint8_t *scale_bytes, const float *written,
                         const float *read)
{
    float scale;
    double greatest = 0;
    memcpy(&scale, scale_bytes, sizeof scale);
    for (int32_t i = 0; i < FP8_BLOCK; i++) {
        assert_true(read[i] == e4m3(codes[i]) * scale && read[i] == bf16_to_float(bf16_from_float(read[i])));
        for (int32_t other = 0; other < 256; other++)
            assert_true((other & 0x7F) == 0x7F || fabs((double)read[i] - written[i]) <=
                                                      fabs(e4m3((uint8_t)other) * scale - written[i]));
        greatest = fmax(greatest, fabs((double)written[i] / scale));
    }
    assert_true(greatest > 112 && greatest <= 448);
}

TEST(a_latent_row_has_a_scale_for_each_block_and_rotary_values_in_bf16)
{
    static const float bounds[] = {3, 300, 0.03F, 1e-6F};
    float written[RANK + ROPE], read[RANK + ROPE];
    for (size_t block = 0; block < COUNT_OF(bounds); block++)
        draw_values(written + block * FP8_BLOCK, FP8_BLOCK, bounds[block]);
    draw_values(written + RANK, ROPE, 1);
    uint8_t *row = poisoned(ROW_BYTES);
    save_latent_row((paged_view){.is_fp8 = true}, row, written, RANK, ROPE, DTYPE_F32);
    load_latent_row(read, (paged_view){.is_fp8 = true}, row, RANK, ROPE, DTYPE_F32);
    for (size_t i = 0; i < RANK; i += FP8_BLOCK)
        expect_block(row + i, row + RANK + i / FP8_BLOCK * sizeof(float), written + i, read + i);
    for (int32_t i = 0; i < ROPE; i++) {
        assert_int_equal(((bf16 *)(row + 528))[i], bf16_from_float(written[RANK + i]));
        assert_true(read[RANK + i] == bf16_to_float(bf16_from_float(written[RANK + i])));
    }
}

TEST(latents_are_rounded_better_than_by_mapping_the_greatest_to_448)
{
    enum { N_ROWS = 50 };
    float written[FP8_BLOCK], read[FP8_BLOCK];
    uint8_t *row = poisoned(ROW_BYTES);
    double ours = 0, usual = 0;
    for (int32_t n = 0; n < N_ROWS; n++) {
        draw_values(written, FP8_BLOCK, 1);
        float greatest = 0;
        for (int32_t i = 0; i < FP8_BLOCK; i++) {
            written[i] = atanhf(0.999F * written[i]); /* which gives the values tails */
            greatest = fmaxf(greatest, fabsf(written[i]));
        }
        save_latent_row((paged_view){.is_fp8 = true}, row, written, FP8_BLOCK, 0, DTYPE_F32);
        load_latent_row(read, (paged_view){.is_fp8 = true}, row, FP8_BLOCK, 0, DTYPE_F32);
        for (int32_t i = 0; i < FP8_BLOCK; i++) {
            ours += pow(read[i] - written[i], 2);
            usual += pow(e4m3(fp8_from_float(written[i] * 448 / greatest)) * greatest / 448 - written[i], 2);
        }
    }
    print_message("squared error: %.2f of the usual\n", ours / usual);
    assert_true(ours < usual);
}

TEST(the_scales_of_index_keys_follow_their_page)
{
    enum { PAGE_BYTES = PAGE_KEYS * 132 };
    static const int32_t pages[] = {1, 0};
    paged_view cache = {poisoned(2 * (size_t)PAGE_BYTES), PAGE_BYTES, KEY, PAGE_KEYS, true, false};
    float written[2 * PAGE_KEYS][KEY], read[KEY];
    for (int32_t i = 0; i < 2 * PAGE_KEYS; i++) {
        draw_values(written[i], KEY, i % 2 ? (float)i : 0.01F);
        save_index_key(cache, pages, i, written[i], KEY, DTYPE_BF16);
    }
    for (int32_t i = 0; i < 2 * PAGE_KEYS; i++) {
        const uint8_t *page = cache.base + (i < PAGE_KEYS ? PAGE_BYTES : 0);
        size_t place = i % PAGE_KEYS;
        load_index_key(read, cache, pages, i, KEY, DTYPE_BF16);
        expect_block(page + place * KEY, page + (size_t)PAGE_KEYS * KEY + place * sizeof(float), written[i],
                     read);
    }
}

TEST(scales_hold_at_the_edges)
{
    assert_true(fp8_scale_for(magnitude_bits(-448)) == 1);
    assert_true(fp8_scale_for(magnitude_bits(nextafterf(448, 500))) == 2);
    assert_true(fp8_scale_for(magnitude_bits(0)) == 0x1p-64F);
    assert_true(fp8_scale_for(magnitude_bits(0x1.fffffep127F)) == 0x1p120F);
    assert_true(isnan(fp8_scale_for(magnitude_bits(INFINITY))) && isnan(fp8_scale_for(magnitude_bits(NAN))));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(a_latent_row_has_a_scale_for_each_block_and_rotary_values_in_bf16),
        WITH_FIXTURE(latents_are_rounded_better_than_by_mapping_the_greatest_to_448),
        WITH_FIXTURE(the_scales_of_index_keys_follow_their_page),
        WITH_FIXTURE(scales_hold_at_the_edges),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
