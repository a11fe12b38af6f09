/* Kimi delta attention on the CPU, against its definition over a whole sequence. */
#include "ops/cpu_fixture.h"

enum { N_HEADS = 3, DIM = 21, CHANNELS = N_HEADS * DIM, LENGTH = 24, SLOT = 2 };

static void exact_convolution(double *out, const kda_args *a, int64_t position, int64_t first_channel)
{
    for (int64_t i = 0; i < DIM; i++) {
        double sum = 0;
        for (int64_t age = 0; age < a->conv_kernel_size && age <= position; age++)
            sum += a->conv_weight[(first_channel + i + 1) * a->conv_kernel_size - 1 - age] *
                   get(a->qkv, (position - age) * 3 * CHANNELS + first_channel + i);
        out[i] = sum * exact_sigmoid(sum);
    }
}

static void exact_normalise(double *x, double length)
{
    double sum = 1e-6;
    for (int i = 0; i < DIM; i++)
        sum += x[i] * x[i];
    for (int i = 0; i < DIM; i++)
        x[i] *= length / sqrt(sum);
}

static void exact_step(double *out, double s[DIM][DIM], const kda_args *a, int64_t position, int64_t head)
{
    double q[DIM], k[DIM], v[DIM], beta = exact_sigmoid(a->beta[position * N_HEADS + head]);
    int64_t first = head * DIM, at = position * CHANNELS + first;
    exact_convolution(q, a, position, first);
    exact_convolution(k, a, position, CHANNELS + first);
    exact_convolution(v, a, position, 2L * CHANNELS + first);
    exact_normalise(q, 1 / sqrt(DIM));
    exact_normalise(k, 1);
    for (int j = 0; j < DIM; j++) {
        double recalled = 0;
        for (int i = 0; i < DIM; i++) {
            double forget = get(a->forget, at + i) + a->dt_bias[first + i];
            s[i][j] *= exp(a->gate_bound * exact_sigmoid(exp((double)a->a_log[head]) * forget));
            recalled += s[i][j] * k[i];
        }
        for (int i = 0; i < DIM; i++) {
            s[i][j] += k[i] * beta * (v[j] - recalled);
            out[j] += s[i][j] * q[i];
        }
    }
    exact_rms_norm(out, a->norm, DIM, a->norm_eps);
    for (int j = 0; j < DIM; j++)
        out[j] *= exact_sigmoid(get(a->gate, at + j));
}

/* Rows [first, first + n_tokens) of the whole, which has one spare row so that padding can follow them. */
static void run_piece(kda_args a, int32_t first, int32_t n_tokens)
{
    int64_t offset = (int64_t)first * CHANNELS * dtype_bytes(fixture.type);
    a.batch = BATCH(NULL, {first, n_tokens, SLOT}, {0, 1, NO_SLOT});
    a.qkv = (const uint8_t *)a.qkv + 3 * offset;
    a.forget = (const uint8_t *)a.forget + offset;
    a.gate = (const uint8_t *)a.gate + offset;
    a.beta += (int64_t)first * N_HEADS;
    a.out = (uint8_t *)a.out + offset;
    run_op(OP_KDA, &a);
    for (int64_t i = 0; i < CHANNELS; i++)
        assert_true(isfinite(get(a.out, (int64_t)n_tokens * CHANNELS + i)));
}

static void check_taps(int32_t conv_kernel_size)
{
    int64_t n_values = (LENGTH + 1L) * CHANNELS;
    kda_args a = {
        .qkv = random_tensor(3 * n_values),
        .forget = random_tensor(n_values),
        .gate = random_tensor(n_values),
        .beta = random_floats((LENGTH + 1L) * N_HEADS, -2, 2),
        .out = blank(n_values),
        .conv_weight = random_floats(3L * CHANNELS * conv_kernel_size, -1, 1),
        .a_log = random_floats(N_HEADS, -0.3F, 0.5F),
        .dt_bias = random_floats(CHANNELS, -6, 0),
        .norm = random_floats(DIM, 0.5F, 1.5F),
        .recurrent_state = blank_slots(sizeof(float) * CHANNELS * DIM),
        .conv_state = blank_slots(3L * CHANNELS * (conv_kernel_size - 1) * dtype_bytes(fixture.type)),
        .n_heads = N_HEADS,
        .head_dim = DIM,
        .conv_kernel_size = conv_kernel_size,
        .gate_bound = -5,
        .norm_eps = 1e-5F,
    };
    static const int32_t starts[] = {0, 1, 3, 4, 17, LENGTH};
    for (size_t i = 0; i + 1 < COUNT_OF(starts); i++)
        run_piece(a, starts[i], starts[i + 1] - starts[i]);

    for (int64_t head = 0; head < N_HEADS; head++) {
        double s[DIM][DIM] = {{0}};
        for (int64_t position = 0; position < LENGTH; position++) {
            double out[DIM] = {0};
            exact_step(out, s, &a, position, head);
            expect_values(a.out, position * CHANNELS + head * DIM, out, DIM);
        }
        const float *kept = (const float *)slot_state(a.recurrent_state, SLOT) + head * DIM * DIM;
        for (int i = 0; i < DIM * DIM; i++)
            expect_float(kept[i], s[i / DIM][i % DIM]);
    }
    for (int64_t i = 0; i < 3L * CHANNELS * (conv_kernel_size - 1); i++)
        assert_true(get(slot_state(a.conv_state, SLOT), i) ==
                    get(a.qkv, 3L * CHANNELS * (LENGTH - conv_kernel_size + 1) + i));
    expect_poison(a.recurrent_state.base, SLOT * a.recurrent_state.slot_bytes);
    expect_poison(a.conv_state.base, SLOT * a.conv_state.slot_bytes);
}

static void check_kda(void)
{
    check_taps(1);
    check_taps(4);
    check_taps(6);
}

TEST(kda_resumes_from_its_slot_at_any_position)
{
    in_each_type(check_kda);
}

int main(void)
{
    const struct CMUnitTest tests[] = {WITH_FIXTURE(kda_resumes_from_its_slot_at_any_position)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
