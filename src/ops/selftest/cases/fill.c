#include "ops/selftest/case.h"

static void check_fill(selftest_context *t, weight_format format, int64_t count, float bound)
{
    fill_args args = {selftest_blank(t, format, count), count, format, .seed = 7, -bound, bound / 2};
    selftest_set_work(t, (double)count * format_value_bytes(format), 0);
    selftest_run(t, OP_FILL, "portable/fill", &args, sizeof args);
    selftest_expect_equal(t, "out", args.out);
}

SELFTEST_CASE(fill_every_format, SELFTEST_SMALL)
{
    check_fill(t, FORMAT_F32, 1, 3);
    check_fill(t, FORMAT_F32, 4099, 3);
    check_fill(t, FORMAT_BF16, 9001, 0.02F);
    check_fill(t, FORMAT_FP8_BLOCK, 9001, 500);
    check_fill(t, FORMAT_FP8_BLOCK, 777, 0.03F);
}

SELFTEST_CASE(fill_an_expert, SELFTEST_LARGE)
{
    check_fill(t, FORMAT_FP8_BLOCK, (int64_t)4096 * 2048, 448);
}
