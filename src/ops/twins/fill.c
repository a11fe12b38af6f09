#include "ops/twin.h"

static void check_fill(twin *t, weight_format format, int64_t count, float bound)
{
    fill_args args = {twin_blank(t, format, count), count, format, .seed = 7, -bound, bound / 2};
    twin_set_work(t, (double)count * format_value_bytes(format), 0);
    twin_run(t, OP_FILL, "portable/fill", &args, sizeof args);
    twin_expect_equal(t, "out", args.out);
}

TWIN_CASE(fill_every_format, TWIN_SMALL)
{
    check_fill(t, FORMAT_F32, 1, 3);
    check_fill(t, FORMAT_F32, 4099, 3);
    check_fill(t, FORMAT_BF16, 9001, 0.02F);
    check_fill(t, FORMAT_FP8_BLOCK, 9001, 500);
    check_fill(t, FORMAT_FP8_BLOCK, 777, 0.03F);
}

TWIN_CASE(fill_an_expert, TWIN_LARGE)
{
    check_fill(t, FORMAT_FP8_BLOCK, (int64_t)4096 * 2048, 448);
}
