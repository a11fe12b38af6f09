#include "ops/selftest/case.h"

#include <math.h>

static route_args random_route(selftest_context *t, batch_view batch, int32_t n_experts, int32_t top_k)
{
    int64_t n_tokens = batch.n_tokens;
    return (route_args){
        .batch = batch,
        .logits = selftest_random(t, FORMAT_F32, n_tokens * n_experts, -4, 4),
        .bias = selftest_random(t, FORMAT_F32, n_experts, -1.5F, -0.5F),
        .ids = selftest_blank_ints(t, n_tokens * top_k),
        .topk_weights = selftest_blank(t, FORMAT_F32, n_tokens * top_k),
        .n_experts = n_experts,
        .top_k = top_k,
        .normalise = true,
        .scale = 2.5F,
    };
}

static void check_route(selftest_context *t, route_args args)
{
    selftest_run(t, OP_ROUTE, "portable/route", &args, sizeof args);
    selftest_expect_equal(t, "ids", args.ids);
    selftest_expect_close(t, "topk_weights", args.topk_weights, 1e-6);
}

static batch_view mixed_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {5, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 7});
}

SELFTEST_CASE(route_many_sizes, SELFTEST_SMALL)
{
    const int32_t sizes[][2] = {{2, 2}, {8, 2}, {33, 32}, {288, 8}, {320, 1}, {321, 6}, {1024, 10}};
    batch_view batch = mixed_batch(t);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        route_args args = random_route(t, batch, sizes[i][0], sizes[i][1]);
        args.normalise = i % 2;
        check_route(t, args);
    }
}

/* In BF16 these biases would be equal, and the lowest ids would win. */
SELFTEST_CASE(route_keeps_biases_in_f32, SELFTEST_SMALL)
{
    route_args args = random_route(t, mixed_batch(t), 12, 4);
    args.logits = selftest_random(t, FORMAT_F32, (int64_t)args.batch.n_tokens * args.n_experts, 0, 1e-3F);
    for (int32_t i = 0; i < args.n_experts; i++)
        ((float *)args.bias)[i] = 7.0F + 0.001F * (float)i;
    check_route(t, args);
    selftest_expect(t, args.ids[0] == 11 && args.ids[3] == 8, "the greatest biases did not win");
}

SELFTEST_CASE(route_gives_ties_to_the_lowest_id, SELFTEST_SMALL)
{
    route_args args = random_route(t, mixed_batch(t), 288, 8);
    args.bias = selftest_random(t, FORMAT_F32, args.n_experts, 0, 0);
    for (int32_t i = 0; i < args.batch.n_tokens * args.n_experts; i++)
        ((float *)args.logits)[i] = selftest_below(t, 60) == 0 ? 1.0F : 0.0F;
    check_route(t, args);
}

SELFTEST_CASE(route_keeps_ids_in_range_among_nans, SELFTEST_SMALL)
{
    const float oddities[] = {NAN, -NAN, NAN, NAN, INFINITY, -INFINITY};
    route_args args = random_route(t, mixed_batch(t), 40, 20);
    for (int32_t i = 0; i < args.batch.n_tokens * args.n_experts; i++)
        ((float *)args.logits)[i] =
            i < args.n_experts ? NAN : oddities[selftest_below(t, COUNT_OF(oddities))];
    selftest_run(t, OP_ROUTE, "portable/route", &args, sizeof args);
    selftest_expect_equal(t, "ids", args.ids);
}

SELFTEST_CASE(route_decode, SELFTEST_LARGE)
{
    check_route(t, random_route(t, SELFTEST_BATCH(t, {9, 1, SELFTEST_DECODE}), 288, 8));
}

SELFTEST_CASE(route_prefill, SELFTEST_TIMED)
{
    check_route(t, random_route(t, SELFTEST_BATCH(t, {0, 8192}), 288, 8));
}
