/* The residual streams on the CPU, against their definitions. */
#include "ops/cpu_fixture.h"

enum { N_ROWS = 11, WIDTH = 37, MAX_STREAMS = 5 };
static const int32_t STREAM_COUNTS[] = {1, 2, MAX_STREAMS};

static void check_embed(void)
{
    enum { N_STREAMS = 3 };
    static const int32_t tokens[] = {TOKEN_FROM_SLOT, TOKEN_FROM_SLOT, 8, 0}, slot_tokens[] = {1, 2, 5};
    static const int32_t expected[] = {5, 0, 8, 0};
    embed_args a = {BATCH(NULL, {9, 1, 2}, {0, 1, NO_SLOT}, {0, 2, 0}),
                    blank(4L * N_STREAMS * WIDTH),
                    tokens,
                    slot_tokens,
                    random_matrix(FORMAT_BF16, 9, WIDTH),
                    N_STREAMS};
    run_op(OP_EMBED, &a);
    for (int64_t i = 0; i < 4L * N_STREAMS * WIDTH; i++)
        assert_true(get(a.streams, i) == exact_weight(&a.table, expected[i / WIDTH / N_STREAMS], i % WIDTH));
}

TEST(embed_copies_tokens_into_every_stream)
{
    in_each_type(check_embed);
}

/* Few iterations and a large eps, so that a wrong order of steps shows. */
static residual_view random_residual(int32_t n, bool has_output)
{
    return (residual_view){
        .streams = random_tensor((int64_t)N_ROWS * n * WIDTH),
        .mix = n > 1 ? random_floats((int64_t)N_ROWS * (n + n * n), -3, 3) : NULL,
        .output = has_output ? random_tensor((int64_t)N_ROWS * WIDTH) : NULL,
        .n_streams = n,
        .width = WIDTH,
        .sinkhorn_iters = 3,
        .mix_eps = 0.01F,
    };
}

static void exact_comb(double comb[MAX_STREAMS][MAX_STREAMS], const float *logits, const residual_view *r)
{
    int32_t n = r->n_streams;
    for (int32_t i = 0; i < n; i++) {
        double total = 0;
        for (int32_t j = 0; j < n; j++)
            total += exp((double)logits[i * n + j]);
        for (int32_t j = 0; j < n; j++)
            comb[i][j] = exp((double)logits[i * n + j]) / total + r->mix_eps;
    }
    for (int32_t step = 0; step < 2 * r->sinkhorn_iters - 1; step++) {
        double sums[MAX_STREAMS] = {0};
        for (int32_t at = 0; at < n * n; at++)
            sums[step % 2 ? at / n : at % n] += comb[at / n][at % n];
        for (int32_t at = 0; at < n * n; at++)
            comb[at / n][at % n] /= sums[step % 2 ? at / n : at % n] + r->mix_eps;
    }
}

/* Every row's streams with the output added. */
static double *exact_streams(const residual_view *r)
{
    int64_t n = r->n_streams;
    double *streams = doubles_of(r->streams, 0, N_ROWS * n * WIDTH);
    for (int64_t row = 0; r->output && row < N_ROWS; row++) {
        double comb[MAX_STREAMS][MAX_STREAMS] = {{1}};
        const float *logits = n > 1 ? r->mix + row * (n + n * n) : NULL;
        if (logits)
            exact_comb(comb, logits + n, r);
        for (int64_t at = 0; at < n * WIDTH; at++) {
            int64_t j = at / WIDTH, channel = at % WIDTH;
            double sum = (logits ? 2 * exact_sigmoid(logits[j]) : 1) * get(r->output, row * WIDTH + channel);
            for (int64_t i = 0; i < n; i++)
                sum += comb[i][j] * get(r->streams, (row * n + i) * WIDTH + channel);
            streams[row * n * WIDTH + at] = sum;
        }
    }
    return streams;
}

static void expect_block_input(const mix_args *a, int64_t row)
{
    int64_t n = a->residual.n_streams;
    double *streams = doubles_of(a->residual.streams, row * n * WIDTH, n * WIDTH);
    double *flat = copy_of(streams, sizeof(double) * n * WIDTH), pre[MAX_STREAMS] = {1}, x[WIDTH] = {0};
    exact_rms_norm(flat, NULL, n * WIDTH, a->norm_eps);
    for (int64_t i = 0; i < a->projection.n_out; i++) {
        double logit =
            exact_product(&a->projection, i, flat) * a->scale[(i >= n) + (i >= 2 * n)] + a->base[i];
        if (i < n)
            pre[i] = exact_sigmoid(logit) + a->residual.mix_eps;
        else
            expect_float(a->residual.mix[row * (n + n * n) + i - n], logit);
    }
    for (int64_t at = 0; at < n * WIDTH; at++)
        x[at % WIDTH] += pre[at / WIDTH] * streams[at];
    exact_rms_norm(x, a->norm, WIDTH, a->norm_eps);
    expect_values(a->x, row * WIDTH, x, WIDTH);
}

static void check_mix(void)
{
    for (size_t variant = 0; variant < 2 * COUNT_OF(STREAM_COUNTS); variant++) {
        int32_t n = STREAM_COUNTS[variant / 2];
        mix_args a = {N_ROWS, random_residual(n, variant % 2), blank((int64_t)N_ROWS * WIDTH),
                      random_floats(WIDTH, 0.5F, 1.5F), .norm_eps = 0.01F};
        if (n > 1) {
            a.projection = random_matrix(FORMAT_BF16, n * (n + 2), n * WIDTH);
            a.scale = random_floats(3, 0.2F, 1);
            a.base = random_floats(a.projection.n_out, -1, 1);
        }
        double *streams = exact_streams(&a.residual);
        run_op(OP_MIX, &a);
        expect_values(a.residual.streams, 0, streams, (int64_t)N_ROWS * n * WIDTH);
        for (int32_t row = 0; row < N_ROWS; row++)
            expect_block_input(&a, row);
    }
}

TEST(mix_adds_the_output_and_makes_the_next_input)
{
    in_each_type(check_mix);
}

static void check_read_out(void)
{
    static const int32_t rows[] = {10, 0, 4, 4};
    for (size_t variant = 0; variant < COUNT_OF(STREAM_COUNTS); variant++) {
        int64_t n = STREAM_COUNTS[variant];
        read_out_args a = {COUNT_OF(rows),
                           rows,
                           random_residual(STREAM_COUNTS[variant], true),
                           blank(COUNT_OF(rows) * WIDTH),
                           random_floats(WIDTH, 0.5F, 1.5F),
                           0.01F};
        double *streams = exact_streams(&a.residual);
        run_op(OP_READ_OUT, &a);
        for (int64_t i = 0; i < a.n_tokens; i++) {
            double mean[WIDTH] = {0};
            for (int64_t at = 0; at < n * WIDTH; at++)
                mean[at % WIDTH] += streams[rows[i] * n * WIDTH + at] / (double)n;
            exact_rms_norm(mean, a.norm, WIDTH, a.norm_eps);
            expect_values(a.x, i * WIDTH, mean, WIDTH);
        }
        assert_memory_equal(exact_streams(&a.residual), streams, sizeof(double) * N_ROWS * n * WIDTH);
    }
}

TEST(read_out_normalises_the_mean_and_changes_nothing)
{
    in_each_type(check_read_out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(embed_copies_tokens_into_every_stream),
        WITH_FIXTURE(mix_adds_the_output_and_makes_the_next_input),
        WITH_FIXTURE(read_out_normalises_the_mean_and_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
