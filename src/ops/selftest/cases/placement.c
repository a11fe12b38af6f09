#include "ops/selftest/case.h"

enum { TOP_K = 8, WIDTH = 264 };

static cpu_moe_view blank_cpu_moe(selftest_context *t, int64_t n_tokens)
{
    return (cpu_moe_view){
        (cpu_moe_mailbox *)selftest_blank_ints(t, sizeof(cpu_moe_mailbox) / sizeof(int32_t)),
        selftest_blank_ints(t, n_tokens * TOP_K),
        selftest_blank(t, FORMAT_F32, n_tokens * TOP_K),
        selftest_blank(t, FORMAT_BF16, n_tokens * WIDTH),
        selftest_random(t, FORMAT_BF16, n_tokens * WIDTH, -1, 1),
        WIDTH};
}

/* If there are several tokens, the last is padding. */
static place_args random_placing(selftest_context *t, int32_t n_tokens, int32_t n_resident,
                                 int32_t n_offloaded)
{
    int32_t n_experts = n_resident + n_offloaded, n_pairs = n_tokens * TOP_K;
    int32_t *ids = selftest_blank_ints(t, n_pairs), *places = selftest_blank_ints(t, n_experts),
            *uses = selftest_blank_ints(t, n_experts + 1);
    for (int64_t row = 0; row < MAX(n_tokens - 1, 1); row++)
        selftest_distinct(t, ids + row * TOP_K, TOP_K, n_experts);
    selftest_distinct(t, places, n_experts, n_experts);
    for (int32_t i = 0; i <= n_experts; i++)
        uses[i] = selftest_below(t, 1000);
    return (place_args){n_tokens,
                        TOP_K,
                        ids,
                        selftest_random(t, FORMAT_F32, n_pairs, 0, 1),
                        selftest_blank_ints(t, n_pairs),
                        selftest_blank_ints(t, n_pairs),
                        places,
                        (uint32_t *)uses,
                        0,
                        n_resident,
                        n_offloaded,
                        .x = selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * WIDTH, -1, 1),
                        .layer = 5};
}

static void check_placing(selftest_context *t, place_args args)
{
    selftest_run(t, OP_PLACE, "portable/place", &args, sizeof args);
    selftest_expect_equal(t, "resident_ids", args.resident_ids);
    selftest_expect_equal(t, "offloaded_ids", args.offloaded_ids);
    selftest_expect_equal(t, "uses", args.uses);
}

SELFTEST_CASE(place_many_rows, SELFTEST_SMALL)
{
    check_placing(t, random_placing(t, 130, 200, 88));
}

SELFTEST_CASE(place_shares_misses_with_the_cpu, SELFTEST_SMALL)
{
    const struct {
        int32_t n_tokens, n_resident, n_offloaded;
        float cpu_cost;
    } cases[] = {{1, 0, 288, 1.5F}, {40, 200, 88, 0.5F}, {3, 8, 64, 0}, {2, 8, 8, 100}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        place_args args = random_placing(t, cases[i].n_tokens, cases[i].n_resident, cases[i].n_offloaded);
        args.cpu_moe = blank_cpu_moe(t, args.n_tokens);
        args.costs = (miss_costs){
            .cpu_expert = cases[i].cpu_cost, .cpu_token = cases[i].cpu_cost / 4, .cpu_head_start = 0.125F};
        check_placing(t, args);
        selftest_expect(t, (args.cpu_moe.mailbox->state == CPU_MOE_REQUESTED) == (cases[i].cpu_cost < 100),
                        "the wrong side has the misses");
        selftest_expect_equal(t, "mailbox", args.cpu_moe.mailbox);
        selftest_expect_equal(t, "ids", args.cpu_moe.ids);
        selftest_expect_equal(t, "topk_weights", args.cpu_moe.topk_weights);
        selftest_expect_equal(t, "x", args.cpu_moe.x);
    }
}

SELFTEST_CASE(fetch_copies_only_the_chosen_experts, SELFTEST_SMALL)
{
    enum { N_TOKENS = 3, N_EXPERTS = 14 };
    /* Only the first size is a multiple of 16 bytes. The last needs several loads from each thread. */
    const int64_t n_floats[] = {8204, 1, 70001};
    int32_t *ids = selftest_blank_ints(t, (int64_t)N_TOKENS * TOP_K);
    for (int64_t token = 0; token < N_TOKENS - 1; token++)
        selftest_distinct(t, ids + token * TOP_K, TOP_K, N_EXPERTS);
    fetch_args args = {.n_tokens = N_TOKENS,
                       .top_k = TOP_K,
                       .n_experts = N_EXPERTS,
                       .n_arrays = COUNT_OF(n_floats),
                       .ids = ids};
    for (int32_t i = 0; i < args.n_arrays; i++) {
        args.arrays[i].from = selftest_random(t, FORMAT_F32, N_EXPERTS * n_floats[i], -1, 1);
        args.arrays[i].to = selftest_blank(t, FORMAT_F32, N_EXPERTS * n_floats[i]);
        args.arrays[i].expert_bytes = n_floats[i] * (int64_t)sizeof(float);
    }
    selftest_run(t, OP_FETCH, "portable/fetch", &args, sizeof args);
    for (int32_t i = 0; i < args.n_arrays; i++)
        selftest_expect_equal(t, "copies", args.arrays[i].to);
}

SELFTEST_CASE(collect_adds_only_experts_that_the_cpu_ran, SELFTEST_SMALL)
{
    for (int32_t n_tokens = 1; n_tokens <= 151; n_tokens += 75) {
        collect_args args = {n_tokens, blank_cpu_moe(t, n_tokens),
                             selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * WIDTH, -1, 1)};
        args.cpu_moe.mailbox->state = n_tokens == 76 ? CPU_MOE_IDLE : CPU_MOE_DONE;
        selftest_run(t, OP_COLLECT, "portable/collect", &args, sizeof args);
        selftest_expect_equal(t, "out", args.out);
    }
}
