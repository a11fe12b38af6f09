#include "ops/selftest/case.h"

static void check_reorder(selftest_context *t, weight_format format, int32_t n_rows, int32_t n_in)
{
    int64_t n_words = n_rows * format_row_bytes(format, n_in) / (int64_t)sizeof(int32_t);
    int32_t *words = selftest_blank_ints(t, n_words);
    for (int64_t i = 0; i < n_words; i++)
        words[i] =
            (int32_t)((uint32_t)selftest_below(t, 1 << 16) << 16 | (uint32_t)selftest_below(t, 1 << 16));
    reorder_args args = {n_rows, n_in, format, words};
    selftest_set_work(t, 2.0 * (double)n_words * sizeof *words, 0);
    selftest_run(t, OP_REORDER, "portable/reorder", &args, sizeof args);
    selftest_expect_equal(t, "rows", words);
}

SELFTEST_CASE(reorder_every_format, SELFTEST_SMALL)
{
    for (weight_format format = FORMAT_Q4_0; (int)format < N_FORMATS; format++)
        check_reorder(t, format, 3, 11 * format_block_values(format));
}

SELFTEST_CASE(reorder_the_longest_rows, SELFTEST_SMALL)
{
    check_reorder(t, FORMAT_Q8_0, 2, 30720);
}

SELFTEST_CASE(reorder_experts, SELFTEST_LARGE)
{
    check_reorder(t, FORMAT_IQ3_XXS, 16 * 4096, 2048);
}
