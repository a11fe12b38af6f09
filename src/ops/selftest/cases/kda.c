/* Kimi delta attention. The CPU's kernel is the plain recurrence, in F32.
 *
 * Slots at position 0 and slots outside the batch hold poison in every case, so reading the first or
 * writing the second fails it. */
#include "ops/selftest/case.h"

enum { HEAD_DIM = 128, TAPS = 4 };

typedef struct {
    double out, state;
} tolerances;

/* The recurrent kernel computes in F32. The chunked one rounds its MMAs' operands to BF16, and is
 * allowed two units of that rounding. */
static const tolerances RECURRENT = {1e-3, 1e-5}, CHUNKED = {0x1p-7, 0x1p-7};

static const char PORTABLE[] = "portable/recurrent";

static void give_tokens(selftest_context *t, kda_args *args, batch_view batch)
{
    int64_t n_values = (int64_t)batch.n_tokens * args->n_heads * HEAD_DIM;
    args->batch = batch;
    args->qkv = selftest_random(t, FORMAT_BF16, 3 * n_values, -2, 2);
    args->forget = selftest_random(t, FORMAT_BF16, n_values, -2, 2);
    args->gate = selftest_random(t, FORMAT_BF16, n_values, -2, 2);
    args->beta = selftest_random(t, FORMAT_F32, n_values / HEAD_DIM, -3, 3);
    args->out = selftest_blank(t, FORMAT_BF16, n_values);
}

static kda_args make_kda(selftest_context *t, batch_view batch, int32_t n_heads)
{
    int64_t n_channels = (int64_t)n_heads * HEAD_DIM;
    kda_args args = {.n_heads = n_heads,
                     .head_dim = HEAD_DIM,
                     .conv_kernel_size = TAPS,
                     .gate_bound = -5,
                     .norm_eps = 1e-5F};
    args.conv_weight = selftest_random(t, FORMAT_F32, 3 * n_channels * TAPS, -1, 1);
    args.a_log = selftest_random(t, FORMAT_F32, n_heads, -0.3F, 0.5F);
    args.dt_bias = selftest_random(t, FORMAT_F32, n_channels, -8, 1);
    args.norm = selftest_random(t, FORMAT_F32, HEAD_DIM, 0.5F, 1.5F);
    args.recurrent_state = selftest_slots(t, &batch, FORMAT_F32, n_channels * HEAD_DIM, 0.2F);
    args.conv_state = selftest_slots(t, &batch, FORMAT_BF16, 3 * n_channels * (TAPS - 1), 2);
    give_tokens(t, &args, batch);
    return args;
}

static void check(selftest_context *t, const kda_args *args, tolerances allowed)
{
    double n_channels = (double)args->n_heads * HEAD_DIM, n_values = n_channels * args->batch.n_tokens;
    double state_bytes = args->batch.n_seqs * n_channels * HEAD_DIM * sizeof(float);
    selftest_set_work(t, 6 * n_values * sizeof(bf16) + 2 * state_bytes, 6 * n_values * HEAD_DIM);
    const char *name = SELFTEST_EACH(t, "hopper/chunked", PORTABLE);
    if (name == PORTABLE)
        allowed = RECURRENT;
    selftest_run(t, OP_KDA, name, args, sizeof *args);
    if (args->out)
        selftest_expect_close(t, "out", args->out, allowed.out);
    selftest_expect_close(t, "matrices", args->recurrent_state.base, allowed.state);
    selftest_expect_equal(t, "history", args->conv_state.base);
}

static void check_batch(selftest_context *t, batch_view batch, int32_t n_heads)
{
    kda_args args = make_kda(t, batch, n_heads);
    check(t, &args, batch.n_decode_tokens == batch.n_seqs ? RECURRENT : CHUNKED);
}

SELFTEST_CASE(kda_generates_from_old_and_fresh_slots, SELFTEST_SMALL)
{
    check_batch(
        t, SELFTEST_BATCH(t, {70, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_DECODE}, {1, 1, SELFTEST_DECODE}), 3);
}

SELFTEST_CASE(kda_padding_rows_write_no_state, SELFTEST_SMALL)
{
    check_batch(
        t, SELFTEST_BATCH(t, {9, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 1, SELFTEST_PADDING}), 2);
}

SELFTEST_CASE(kda_takes_ragged_prompts_beside_generated_rows, SELFTEST_SMALL)
{
    check_batch(t,
                SELFTEST_BATCH(t, {5, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 1}, {0, 2}, {7, 1},
                               {3, 2}, {0, 16}, {64, 17}, {0, 6}, {11, 15}, {5, 3}, {0, 37}),
                2);
}

/* This happens when a chunk is split for a snapshot of the state. */
SELFTEST_CASE(kda_skips_rows_that_belong_to_no_prompt, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {5, 1, SELFTEST_DECODE}, {0, 90}, {61, 40}, {0, 7}, {27, 101});
    batch_seq *seqs = (batch_seq *)batch.seqs;
    seqs[1].n_tokens = 64;
    seqs[2].n_tokens = 3;
    seqs[4].n_tokens = 37;
    check_batch(t, batch, 2);
}

SELFTEST_CASE(kda_prompt_outlasts_the_pipeline, SELFTEST_SMALL)
{
    check_batch(t, SELFTEST_BATCH(t, {37, 230}), 1);
}

SELFTEST_CASE(kda_takes_random_batches, SELFTEST_SMALL)
{
    enum { N_SEQS = 6, MAX_ROWS = 50, N_BATCHES = 4 };
    selftest_reserve(t, N_SEQS, 2 * MAX_ROWS);
    for (int32_t round = 0; round < N_BATCHES; round++) {
        selftest_seq seqs[N_SEQS];
        int32_t n_seqs = 1 + selftest_below(t, N_SEQS), n_decode_tokens = selftest_below(t, n_seqs);
        for (int32_t i = 0; i < n_seqs; i++) {
            seqs[i] =
                (selftest_seq){.position = selftest_below(t, 3), .n_tokens = 1, .role = SELFTEST_DECODE};
            if (i >= n_decode_tokens) {
                seqs[i].n_tokens += selftest_below(t, MAX_ROWS);
                seqs[i].role = SELFTEST_PREFILL;
            }
        }
        check_batch(t, selftest_batch(t, seqs, n_seqs), 1);
    }
}

SELFTEST_CASE(kda_carries_state_from_piece_to_piece, SELFTEST_SMALL)
{
    static const selftest_seq pieces[] = {{0, 1},  {1, 1}, {2, 21}, {23, 2}, {25, 1, SELFTEST_DECODE},
                                          {26, 18}};
    selftest_reserve(t, 1, 64);
    kda_args args = make_kda(t, selftest_batch(t, pieces, 1), 3);
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        give_tokens(t, &args, selftest_batch(t, &pieces[i], 1));
        check(t, &args, CHUNKED);
    }
}

SELFTEST_CASE(kda_reaches_slots_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_batch(t, SELFTEST_BATCH(t, {5, 1, SELFTEST_DECODE}, {9, 18}), 1);
}

/* Sixteen gates at the bound take exp(G) down to 1e-35; at zero, nothing is ever forgotten. */
static void check_extreme_gates(selftest_context *t, float bias)
{
    kda_args args = make_kda(t, SELFTEST_BATCH(t, {20, 100}), 1);
    args.dt_bias = selftest_random(t, FORMAT_F32, HEAD_DIM, bias, bias + 1);
    check(t, &args, CHUNKED);
}

SELFTEST_CASE(kda_takes_gates_at_the_bound, SELFTEST_SMALL)
{
    check_extreme_gates(t, 200);
}

SELFTEST_CASE(kda_takes_gates_near_zero, SELFTEST_SMALL)
{
    check_extreme_gates(t, -200);
}

SELFTEST_CASE(kda_honours_another_gate_bound, SELFTEST_SMALL)
{
    kda_args args = make_kda(t, SELFTEST_BATCH(t, {5, 1, SELFTEST_DECODE}, {9, 20}), 1);
    args.gate_bound = -1.5F;
    check(t, &args, CHUNKED);
}

/* With beta near 1 and no forgetting, each token all but erases the one before. The terms of a chunk then
 * cancel, and the powers of K R^T that a series for the inverse would sum reach thousands. */
SELFTEST_CASE(kda_takes_keys_that_are_nearly_alike, SELFTEST_SMALL)
{
    enum { N_ROWS = 160 };
    kda_args args = make_kda(t, SELFTEST_BATCH(t, {0, N_ROWS}), 1);
    bf16 *qkv = selftest_random(t, FORMAT_BF16, (int64_t)N_ROWS * 3 * HEAD_DIM, -2, 2);
    for (int32_t channel = 0; channel < 2 * HEAD_DIM; channel++) {
        float common = selftest_uniform(t, -2, 2);
        for (int32_t row = 0; row < N_ROWS; row++)
            qkv[row * 3 * HEAD_DIM + channel] = bf16_from_float(common + selftest_uniform(t, -0.05F, 0.05F));
    }
    args.qkv = qkv;
    args.dt_bias = selftest_random(t, FORMAT_F32, HEAD_DIM, -20, -10);
    args.beta = selftest_random(t, FORMAT_F32, N_ROWS, 2, 8);
    /* Each key's rounding stays in the state, in directions that no later key corrects. Rounding the
     * convolution's output to BF16, as transformers does, moves an exact recurrence's state by 0.02 here. */
    check(t, &args, (tolerances){.out = CHUNKED.out, .state = 2 * 0.02});
}

static void check_round(selftest_context *t, int32_t n_heads)
{
    static const selftest_seq seqs[] = {{70, 4}, {1, 1}, {9, 2}, {0, 1, SELFTEST_PADDING}};
    kda_args args = make_kda(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), 4), n_heads);
    args.skips_state_update = true;
    check(t, &args, RECURRENT);
    args.skips_state_update = false;
    args.out = NULL;
    check(t, &args, RECURRENT);
}

SELFTEST_CASE(kda_tries_a_round_and_then_keeps_it, SELFTEST_SMALL)
{
    check_round(t, 2);
}

SELFTEST_CASE(kda_takes_the_longest_round, SELFTEST_SMALL)
{
    static const selftest_seq seqs[] = {{5, MAX_DRAFTS + 1}, {64, 3}};
    kda_args args = make_kda(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), MAX_DRAFTS + 1), 1);
    check(t, &args, RECURRENT);
}

/* In these widths only some warps write a second token. Sequences end on both sides of the eighth token. */
SELFTEST_CASE(kda_verifies_and_commits_more_tokens_than_warps, SELFTEST_SMALL)
{
    selftest_reserve(t, 5, 128);
    for (int32_t width = 9; width <= MAX_DRAFTS; width += MAX_DRAFTS - 9) {
        const selftest_seq seqs[] = {{0, width}, {0, 1, SELFTEST_PADDING}, {2, 8}, {63, 9}, {1, 1}};
        kda_args args = make_kda(t, selftest_verify_batch(t, seqs, COUNT_OF(seqs), width), 1);
        args.skips_state_update = true;
        check(t, &args, RECURRENT);
        args.skips_state_update = false;
        args.out = NULL;
        check(t, &args, RECURRENT);
    }
}

SELFTEST_CASE(kda_real_round, SELFTEST_REAL)
{
    check_round(t, 64);
}

SELFTEST_CASE(kda_real_short_prompt, SELFTEST_REAL)
{
    check_batch(t, SELFTEST_BATCH(t, {1000, 1, SELFTEST_DECODE}, {4096, 133}), 64);
}

SELFTEST_CASE(kda_real_decode, SELFTEST_REAL)
{
    check_batch(t, selftest_batch_of(t, 16, (selftest_seq){1000, 1, SELFTEST_DECODE}), 64);
}

SELFTEST_CASE(kda_real_mixed_batch, SELFTEST_LARGE)
{
    check_batch(t,
                SELFTEST_BATCH(t, {1000, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {0, 1031},
                               {4096, 333}, {0, 5}),
                64);
}

SELFTEST_CASE(kda_more_chunks_than_a_grid_side, SELFTEST_LARGE)
{
    check_batch(t, SELFTEST_BATCH(t, {0, 262144}), 4);
}

SELFTEST_CASE(kda_1_sequence, SELFTEST_TIMED)
{
    check_batch(t, SELFTEST_BATCH(t, {1000, 1, SELFTEST_DECODE}), 64);
}

SELFTEST_CASE(kda_128_sequences, SELFTEST_TIMED)
{
    check_batch(t, selftest_batch_of(t, 128, (selftest_seq){1000, 1, SELFTEST_DECODE}), 64);
}

SELFTEST_CASE(kda_prompt_of_8192, SELFTEST_TIMED)
{
    check_batch(t, SELFTEST_BATCH(t, {0, 8192}), 64);
}

SELFTEST_CASE(kda_8_prompts_of_1024, SELFTEST_TIMED)
{
    check_batch(t, selftest_batch_of(t, 8, (selftest_seq){0, 1024, SELFTEST_PREFILL}), 64);
}
