/* How misses of offloaded experts are divided between the CPU and the GPU, and how the GPU's are fetched. */
#include "ops/cpu_fixture.h"

enum { N_EXPERTS = 10 };

/* When the slower side finishes, if the CPU takes the experts in `mask`. */
static double finishing_time(miss_costs costs, const int32_t *token_counts, uint32_t mask)
{
    double on_cpu = 0, on_gpu = costs.cpu_head_start;
    for (int i = 0; i < N_EXPERTS; i++) {
        if (token_counts[i] > 0 && (mask >> i & 1))
            on_cpu += costs.cpu_expert + (token_counts[i] - 1) * (double)costs.cpu_token;
        else if (token_counts[i] > 0)
            on_gpu++;
    }
    return fmax(on_cpu, on_gpu);
}

TEST(no_other_division_of_the_misses_finishes_sooner)
{
    for (int trial = 0; trial < 200; trial++) {
        const float *random = random_floats(N_EXPERTS + 3, 0, 1);
        int32_t token_counts[N_EXPERTS];
        for (int i = 0; i < N_EXPERTS; i++)
            token_counts[i] = (int32_t)(random[3 + i] * random[3 + i] * 12);
        place_args args = {.n_offloaded = N_EXPERTS,
                           .costs = {.cpu_expert = 3 * random[0],
                                     .cpu_token = random[1] / 2,
                                     .cpu_head_start = 2 * random[2]}};
        uint32_t chosen = 0;
        for (int i = 0; i < N_EXPERTS; i++)
            chosen |= (uint32_t)is_run_by_cpu(&args, token_counts, i) << i;
        double best = INFINITY;
        for (uint32_t mask = 0; mask < 1U << N_EXPERTS; mask++)
            best = fmin(best, finishing_time(args.costs, token_counts, mask));
        assert_true(finishing_time(args.costs, token_counts, chosen) <= best + 1e-5);
    }
}

TEST(only_the_missed_experts_are_fetched)
{
    enum { EXPERT_FLOATS = 5, EXPERT_BYTES = EXPERT_FLOATS * sizeof(float) };
    const int32_t ids[] = {7, NO_EXPERT, 2, 7, NO_EXPERT, 9};
    const float *host = random_floats((int64_t)N_EXPERTS * EXPERT_FLOATS, -1, 1);
    float *staging = poisoned((size_t)N_EXPERTS * EXPERT_BYTES);
    run_op(OP_FETCH, &(fetch_args){.n_tokens = 3,
                                   .top_k = 2,
                                   .n_experts = N_EXPERTS,
                                   .n_arrays = 1,
                                   .ids = ids,
                                   .arrays = {{host, staging, EXPERT_BYTES}}});
    for (ptrdiff_t i = 0; i < N_EXPERTS; i++) {
        if (i == 2 || i == 7 || i == 9)
            assert_memory_equal(staging + i * EXPERT_FLOATS, host + i * EXPERT_FLOATS, EXPERT_BYTES);
        else
            expect_poison(staging + i * EXPERT_FLOATS, EXPERT_BYTES);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(no_other_division_of_the_misses_finishes_sooner),
        WITH_FIXTURE(only_the_missed_experts_are_fetched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
