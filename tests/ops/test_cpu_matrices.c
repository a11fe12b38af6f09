/* Projections, feed-forward blocks and routing on the CPU, against their definitions. */
#include "ops/cpu_fixture.h"

/* ---- Projections ---- */

static projection random_projection(weight_format format, int32_t n_tokens, int32_t n_out, int32_t n_in,
                                    int32_t n_groups, bool out_is_f32)
{
    projection p = {random_matrix(format, n_out, n_in), .n_groups = n_groups, .out_is_f32 = out_is_f32};
    p.x_group_stride = n_groups > 0 ? n_in + 3 : 0;
    p.x_stride = MAX(n_groups, 1) * (n_in + 3) + 2;
    p.out_stride = n_out + 5;
    p.x = random_tensor((int64_t)n_tokens * p.x_stride);
    p.out = poisoned(sizeof(float) * n_tokens * p.out_stride);
    return p;
}

static void expect_projection(const projection *p, int32_t n_tokens)
{
    int64_t n_out = p->weight.n_out, group_outs = n_out / MAX(p->n_groups, 1);
    int64_t value_bytes = p->out_is_f32 ? 4 : dtype_bytes(fixture.type);
    for (int64_t row = 0; row < n_tokens; row++) {
        const double *x = doubles_of(p->x, row * p->x_stride, p->x_stride);
        for (int64_t out = 0; out < n_out; out++) {
            double exact = exact_product(&p->weight, out, x + out / group_outs * p->x_group_stride);
            if (p->out_is_f32)
                expect_float(((const float *)p->out)[row * p->out_stride + out], exact);
            else
                expect_values(p->out, row * p->out_stride + out, &exact, 1);
        }
        expect_poison((const uint8_t *)p->out + (row * p->out_stride + n_out) * value_bytes,
                      (p->out_stride - n_out) * value_bytes);
    }
}

static void check_linear(void)
{
    static const int32_t row_counts[] = {1, 6, 101};
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        int32_t n_tokens = row_counts[i];
        linear_args a = {.n_tokens = n_tokens, .n_parts = 5};
        a.parts[0] = random_projection(FORMAT_FP8_BLOCK, n_tokens, 147, 291, 0, false);
        a.parts[1] = random_projection(FORMAT_BF16, n_tokens, 67, 130, 0, true);
        a.parts[2] = random_projection(FORMAT_F32, n_tokens, 1, 1, 0, false);
        a.parts[3] = random_projection(FORMAT_BF16, n_tokens, 3 * 70, 19, 3, false);
        a.parts[4] = random_projection(FORMAT_F32, n_tokens, 5 * 3, 33, 5, true);
        run_op(OP_LINEAR, &a);
        for (int32_t part = 0; part < a.n_parts; part++)
            expect_projection(&a.parts[part], n_tokens);
    }
}

TEST(linear_takes_every_format_stride_and_grouping)
{
    in_each_type(check_linear);
}

/* ---- Feed-forward blocks ---- */

static void add_exact_mlp(double *out, double share, const mlp_args *a, const double *x)
{
    double *inner = zero_doubles(a->gate.n_out);
    for (int32_t i = 0; i < a->gate.n_out; i++) {
        double gate = fmin(exact_product(&a->gate, i, x), a->limit);
        double up = fmax(-a->limit, fmin(exact_product(&a->up, i, x), a->limit));
        inner[i] = gate * exact_sigmoid(gate) * up;
    }
    for (int32_t i = 0; i < a->down.n_out; i++)
        out[i] += share * exact_product(&a->down, i, inner);
}

static void check_mlp_of(int32_t n_tokens, int32_t hidden, int32_t width, float limit)
{
    mlp_args a = {n_tokens, random_tensor((int64_t)n_tokens * hidden), blank((int64_t)n_tokens * hidden),
                  .limit = limit};
    a.gate = random_matrix(FORMAT_FP8_BLOCK, width, hidden);
    a.up = random_matrix(FORMAT_BF16, width, hidden);
    a.down = random_matrix(FORMAT_F32, hidden, width);
    run_op(OP_MLP, &a);
    for (int64_t row = 0; row < n_tokens; row++) {
        double *exact = zero_doubles(hidden);
        add_exact_mlp(exact, 1, &a, doubles_of(a.x, row * hidden, hidden));
        expect_values(a.out, row * hidden, exact, hidden);
    }
}

static void check_mlp(void)
{
    check_mlp_of(5, 135, 149, INFINITY);
    check_mlp_of(391, 21, 13, 0.4F);
}

TEST(mlp_matches_its_definition)
{
    in_each_type(check_mlp);
}

static expert_matrices table_of(const matrix *experts, int32_t n_experts)
{
    expert_pointers *table = poisoned(n_experts * sizeof *table);
    for (int32_t i = 0; i < n_experts; i++)
        table[i] = (expert_pointers){experts[i].data, experts[i].scales};
    return (expert_matrices){experts[0], table};
}

static void check_experts_of(weight_format format, int32_t n_tokens, int32_t hidden, int32_t width)
{
    enum { N_EXPERTS = 5, TOP_K = 3 };
    matrix gates[N_EXPERTS], ups[N_EXPERTS], downs[N_EXPERTS];
    for (int i = 0; i < N_EXPERTS; i++) {
        gates[i] = random_matrix(format, width, hidden);
        ups[i] = random_matrix(format, width, hidden);
        downs[i] = random_matrix(format, hidden, width);
    }
    /* Token 1 is padding, and no token picks the last expert. */
    int32_t *ids = poisoned(sizeof *ids * n_tokens * TOP_K), order[N_EXPERTS - 1];
    for (int64_t row = 0; row < n_tokens; row++) {
        shuffle_ids(order, N_EXPERTS - 1);
        for (int i = 0; i < TOP_K; i++)
            ids[row * TOP_K + i] = row == 1 ? NO_EXPERT : order[i];
    }
    int64_t n_values = (int64_t)n_tokens * hidden;
    experts_args a = {n_tokens, N_EXPERTS,    TOP_K, random_tensor(n_values), random_tensor(n_values),
                      ids,      .limit = 0.7F};
    a.topk_weights = random_floats((int64_t)n_tokens * TOP_K, 0, 1);
    a.gate = table_of(gates, N_EXPERTS);
    a.up = table_of(ups, N_EXPERTS);
    a.down = table_of(downs, N_EXPERTS);

    double *exact = doubles_of(a.out, 0, n_values), *x = doubles_of(a.x, 0, n_values);
    run_op(OP_EXPERTS, &a);
    for (int64_t i = 0; i < (int64_t)n_tokens * TOP_K; i++) {
        if (ids[i] == NO_EXPERT)
            continue;
        mlp_args expert = {.gate = gates[ids[i]], .up = ups[ids[i]], .down = downs[ids[i]], .limit = a.limit};
        add_exact_mlp(exact + i / TOP_K * hidden, a.topk_weights[i], &expert, x + i / TOP_K * hidden);
    }
    expect_values(a.out, 0, exact, n_values);
}

static void check_experts(void)
{
    check_experts_of(FORMAT_FP8_BLOCK, 7, 133, 131);
    check_experts_of(FORMAT_BF16, 601, 11, 6);
    /* Four-bit experts run all together, in several waves, and one by one in pieces. */
    for (int32_t n_tokens = 1; n_tokens <= 216; n_tokens *= 6)
        check_experts_of(FORMAT_Q4_0, n_tokens, 128, 256);
}

TEST(experts_add_their_weighted_results_to_the_shared_result)
{
    in_each_type(check_experts);
}

/* The fault: one kernel forgets the clamp. Gate 25 and up -25 must act as 10 and -10. */
static void check_limit(void)
{
    static const float gate = 25, up = -25, one = 1;
    static const int32_t expert = 0;
    matrix gates = {FORMAT_F32, 1, 1, &gate, NULL}, ups = gates, downs = gates;
    ups.data = &up;
    downs.data = &one;
    void *x = blank(1), *dense_out = blank(1), *routed_out = blank(1);
    set(x, 0, 1);
    set(routed_out, 0, 0);

    mlp_args dense = {1, x, dense_out, gates, ups, downs, 10};
    experts_args routed = {1,
                           1,
                           1,
                           x,
                           routed_out,
                           &expert,
                           &one,
                           table_of(&gates, 1),
                           table_of(&ups, 1),
                           table_of(&downs, 1),
                           10,
                           false};
    assert_ptr_equal(run_op(OP_MLP, &dense), cpu_kernels[OP_MLP]);
    assert_ptr_equal(run_op(OP_EXPERTS, &routed), cpu_kernels[OP_EXPERTS]);
    double exact = 10 * exact_sigmoid(10) * -10;
    expect_values(dense_out, 0, &exact, 1);
    expect_values(routed_out, 0, &exact, 1);
}

TEST(every_feed_forward_kernel_applies_the_limit)
{
    in_each_type(check_limit);
}

/* ---- Routing ---- */

enum { N_ROUTED = 37, N_PICKED = 5 };

static route_args route(batch_view batch, const float *logits, const float *bias, bool normalise)
{
    size_t n_bytes = sizeof(float) * batch.n_tokens * N_PICKED;
    route_args a = {batch,    logits,    bias, poisoned(n_bytes), poisoned(n_bytes), N_ROUTED,
                    N_PICKED, normalise, 2.5F};
    run_op(OP_ROUTE, &a);
    return a;
}

static void expect_route(const route_args *a, int64_t row)
{
    const float *logits = a->logits + row * N_ROUTED;
    const int32_t *ids = a->ids + row * N_PICKED;
    double total = 0;
    for (int32_t i = 0; i < N_PICKED; i++)
        total += exact_sigmoid(logits[ids[i]]);
    for (int32_t i = 0; i < N_PICKED; i++) {
        int32_t n_better = 0;
        for (int32_t other = 0; other < N_ROUTED; other++)
            n_better += exact_sigmoid(logits[other]) + a->bias[other] >
                        exact_sigmoid(logits[ids[i]]) + a->bias[ids[i]];
        assert_int_equal(n_better, i);
        expect_float(a->topk_weights[row * N_PICKED + i],
                     2.5 * exact_sigmoid(logits[ids[i]]) / (a->normalise ? total : 1));
    }
}

TEST(route_ranks_with_the_bias_and_weighs_without_it)
{
    for (int normalise = 0; normalise < 2; normalise++) {
        route_args a = route(BATCH(NULL, {0, 1, NO_SLOT}, {0, 20, 1}), random_floats(21L * N_ROUTED, -3, 3),
                             random_floats(N_ROUTED, -0.5F, 0.5F), normalise);
        for (int32_t i = 0; i < N_PICKED; i++)
            assert_true(a.ids[i] == NO_EXPERT && a.topk_weights[i] == 0);
        for (int32_t row = 1; row < a.batch.n_tokens; row++)
            expect_route(&a, row);
    }
}

/* The fault: the bias is rounded to BF16, in which 7.000 to 7.015 are one number. */
TEST(route_tells_apart_biases_a_thousandth_apart)
{
    float logits[N_ROUTED] = {0}, bias[N_ROUTED];
    for (int32_t i = 0; i < N_ROUTED; i++)
        bias[i] = 7.0F + 0.001F * (float)i;
    route_args a = route(BATCH(NULL, {0, 1, 0}), logits, bias, true);
    for (int32_t i = 0; i < N_PICKED; i++)
        assert_int_equal(a.ids[i], N_ROUTED - 1 - i);
}

TEST(route_gives_ties_and_nans_to_the_lowest_ids)
{
    float logits[2 * N_ROUTED] = {0}, bias[N_ROUTED] = {0};
    memset(logits + N_ROUTED, 0xFF, sizeof bias);
    route_args a = route(BATCH(NULL, {0, 2, 0}), logits, bias, true);
    for (int32_t i = 0; i < 2 * N_PICKED; i++)
        assert_int_equal(a.ids[i], i % N_PICKED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(linear_takes_every_format_stride_and_grouping),
        WITH_FIXTURE(mlp_matches_its_definition),
        WITH_FIXTURE(experts_add_their_weighted_results_to_the_shared_result),
        WITH_FIXTURE(every_feed_forward_kernel_applies_the_limit),
        WITH_FIXTURE(route_ranks_with_the_bias_and_weighs_without_it),
        WITH_FIXTURE(route_tells_apart_biases_a_thousandth_apart),
        WITH_FIXTURE(route_gives_ties_and_nans_to_the_lowest_ids),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
