#include "ops/twin.h"

#include <math.h>

static route_args random_route(twin *t, batch_view batch, int32_t n_experts, int32_t top_k)
{
    int64_t n_rows = batch.n_rows;
    return (route_args){
        .batch = batch,
        .logits = twin_random(t, FORMAT_F32, n_rows * n_experts, -4, 4),
        .bias = twin_random(t, FORMAT_F32, n_experts, -1.5F, -0.5F),
        .ids = twin_blank_ints(t, n_rows * top_k),
        .shares = twin_blank(t, FORMAT_F32, n_rows * top_k),
        .n_experts = n_experts,
        .top_k = top_k,
        .normalise = true,
        .scale = 2.5F,
    };
}

static void check_route(twin *t, route_args args)
{
    twin_run(t, OP_ROUTE, "portable/route", &args, sizeof args);
    twin_expect_equal(t, "ids", args.ids);
    twin_expect_close(t, "shares", args.shares, 1e-6);
}

static batch_view mixed_batch(twin *t)
{
    return TWIN_BATCH(t, {5, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 7});
}

TWIN_CASE(route_many_sizes, TWIN_SMALL)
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
TWIN_CASE(route_keeps_biases_in_f32, TWIN_SMALL)
{
    route_args args = random_route(t, mixed_batch(t), 12, 4);
    args.logits = twin_random(t, FORMAT_F32, (int64_t)args.batch.n_rows * args.n_experts, 0, 1e-3F);
    for (int32_t i = 0; i < args.n_experts; i++)
        ((float *)args.bias)[i] = 7.0F + 0.001F * (float)i;
    check_route(t, args);
    twin_expect(t, args.ids[0] == 11 && args.ids[3] == 8, "the greatest biases did not win");
}

TWIN_CASE(route_gives_ties_to_the_lowest_id, TWIN_SMALL)
{
    route_args args = random_route(t, mixed_batch(t), 288, 8);
    args.bias = twin_random(t, FORMAT_F32, args.n_experts, 0, 0);
    for (int32_t i = 0; i < args.batch.n_rows * args.n_experts; i++)
        ((float *)args.logits)[i] = twin_below(t, 60) == 0 ? 1.0F : 0.0F;
    check_route(t, args);
}

TWIN_CASE(route_keeps_ids_in_range_among_nans, TWIN_SMALL)
{
    const float oddities[] = {NAN, -NAN, NAN, NAN, INFINITY, -INFINITY};
    route_args args = random_route(t, mixed_batch(t), 40, 20);
    for (int32_t i = 0; i < args.batch.n_rows * args.n_experts; i++)
        ((float *)args.logits)[i] = i < args.n_experts ? NAN : oddities[twin_below(t, COUNT_OF(oddities))];
    twin_run(t, OP_ROUTE, "portable/route", &args, sizeof args);
    twin_expect_equal(t, "ids", args.ids);
}

TWIN_CASE(route_decode, TWIN_LARGE)
{
    check_route(t, random_route(t, TWIN_BATCH(t, {9, 1, TWIN_GENERATING}), 288, 8));
}

TWIN_CASE(route_prefill, TWIN_TIMED)
{
    check_route(t, random_route(t, TWIN_BATCH(t, {0, 8192}), 288, 8));
}
