/* Kimi delta attention. The CPU's kernel is the plain recurrence, in F32.
 *
 * Slots at position 0 and slots outside the batch hold poison in every case, so reading the first or
 * writing the second fails it. */
#include "ops/twin.h"

enum { HEAD_DIM = 128, TAPS = 4 };

typedef struct {
    double out, state;
} tolerances;

/* The recurrent kernel computes in F32. The chunked one rounds its MMAs' operands to BF16, and is
 * allowed two units of that rounding. */
static const tolerances RECURRENT = {1e-3, 1e-5}, CHUNKED = {0x1p-7, 0x1p-7};

static const char PORTABLE[] = "portable/recurrent";

static void give_tokens(twin *t, kda_args *args, batch_view batch)
{
    int64_t n_values = (int64_t)batch.n_rows * args->n_heads * HEAD_DIM;
    args->batch = batch;
    args->qkv = twin_random(t, FORMAT_BF16, 3 * n_values, -2, 2);
    args->forget = twin_random(t, FORMAT_BF16, n_values, -2, 2);
    args->gate = twin_random(t, FORMAT_BF16, n_values, -2, 2);
    args->beta = twin_random(t, FORMAT_F32, n_values / HEAD_DIM, -3, 3);
    args->out = twin_blank(t, FORMAT_BF16, n_values);
}

static kda_args make_kda(twin *t, batch_view batch, int32_t n_heads)
{
    int64_t n_channels = (int64_t)n_heads * HEAD_DIM;
    kda_args args = {
        .n_heads = n_heads, .head_dim = HEAD_DIM, .n_taps = TAPS, .gate_bound = -5, .norm_eps = 1e-5F};
    args.taps = twin_random(t, FORMAT_F32, 3 * n_channels * TAPS, -1, 1);
    args.a_log = twin_random(t, FORMAT_F32, n_heads, -0.3F, 0.5F);
    args.dt_bias = twin_random(t, FORMAT_F32, n_channels, -8, 1);
    args.norm = twin_random(t, FORMAT_F32, HEAD_DIM, 0.5F, 1.5F);
    args.matrices = twin_slots(t, &batch, FORMAT_F32, n_channels * HEAD_DIM, 0.2F);
    args.history = twin_slots(t, &batch, FORMAT_BF16, 3 * n_channels * (TAPS - 1), 2);
    give_tokens(t, &args, batch);
    return args;
}

static void check(twin *t, const kda_args *args, tolerances allowed)
{
    double n_channels = (double)args->n_heads * HEAD_DIM, n_values = n_channels * args->batch.n_rows;
    double state_bytes = args->batch.n_seqs * n_channels * HEAD_DIM * sizeof(float);
    twin_set_work(t, 6 * n_values * sizeof(bf16) + 2 * state_bytes, 6 * n_values * HEAD_DIM);
    const char *name = TWIN_EACH(t, "hopper/chunked", PORTABLE);
    if (name == PORTABLE)
        allowed = RECURRENT;
    twin_run(t, OP_KDA, name, args, sizeof *args);
    if (args->out)
        twin_expect_close(t, "out", args->out, allowed.out);
    twin_expect_close(t, "matrices", args->matrices.base, allowed.state);
    twin_expect_equal(t, "history", args->history.base);
}

static void check_batch(twin *t, batch_view batch, int32_t n_heads)
{
    kda_args args = make_kda(t, batch, n_heads);
    check(t, &args, batch.n_generating == batch.n_seqs ? RECURRENT : CHUNKED);
}

TWIN_CASE(kda_generates_from_old_and_fresh_slots, TWIN_SMALL)
{
    check_batch(t, TWIN_BATCH(t, {70, 1, TWIN_GENERATING}, {0, 1, TWIN_GENERATING}, {1, 1, TWIN_GENERATING}),
                3);
}

TWIN_CASE(kda_padding_rows_write_no_state, TWIN_SMALL)
{
    check_batch(t, TWIN_BATCH(t, {9, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 1, TWIN_PADDING}), 2);
}

TWIN_CASE(kda_takes_ragged_prompts_beside_generated_rows, TWIN_SMALL)
{
    check_batch(t,
                TWIN_BATCH(t, {5, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 1}, {0, 2}, {7, 1}, {3, 2},
                           {0, 16}, {64, 17}, {0, 6}, {11, 15}, {5, 3}, {0, 37}),
                2);
}

/* As when prompts pause for a snapshot. */
TWIN_CASE(kda_skips_rows_that_belong_to_no_prompt, TWIN_SMALL)
{
    batch_view batch = TWIN_BATCH(t, {5, 1, TWIN_GENERATING}, {0, 90}, {61, 40}, {0, 7}, {27, 101});
    batch_seq *seqs = (batch_seq *)batch.seqs;
    seqs[1].n_rows = 64;
    seqs[2].n_rows = 3;
    seqs[4].n_rows = 37;
    check_batch(t, batch, 2);
}

TWIN_CASE(kda_prompt_outlasts_the_pipeline, TWIN_SMALL)
{
    check_batch(t, TWIN_BATCH(t, {37, 230}), 1);
}

TWIN_CASE(kda_takes_random_batches, TWIN_SMALL)
{
    enum { N_SEQS = 6, MAX_ROWS = 50, N_BATCHES = 4 };
    twin_reserve(t, N_SEQS, 2 * MAX_ROWS);
    for (int32_t round = 0; round < N_BATCHES; round++) {
        twin_seq seqs[N_SEQS];
        int32_t n_seqs = 1 + twin_below(t, N_SEQS), n_generating = twin_below(t, n_seqs);
        for (int32_t i = 0; i < n_seqs; i++) {
            seqs[i] = (twin_seq){.position = twin_below(t, 3), .n_rows = 1, .role = TWIN_GENERATING};
            if (i >= n_generating) {
                seqs[i].n_rows += twin_below(t, MAX_ROWS);
                seqs[i].role = TWIN_PROMPT;
            }
        }
        check_batch(t, twin_batch(t, seqs, n_seqs), 1);
    }
}

TWIN_CASE(kda_carries_state_from_piece_to_piece, TWIN_SMALL)
{
    static const twin_seq pieces[] = {{0, 1}, {1, 1}, {2, 21}, {23, 2}, {25, 1, TWIN_GENERATING}, {26, 18}};
    twin_reserve(t, 1, 64);
    kda_args args = make_kda(t, twin_batch(t, pieces, 1), 3);
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        give_tokens(t, &args, twin_batch(t, &pieces[i], 1));
        check(t, &args, CHUNKED);
    }
}

TWIN_CASE(kda_reaches_slots_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_batch(t, TWIN_BATCH(t, {5, 1, TWIN_GENERATING}, {9, 18}), 1);
}

/* Sixteen gates at the bound take exp(G) down to 1e-35; at zero, nothing is ever forgotten. */
static void check_extreme_gates(twin *t, float bias)
{
    kda_args args = make_kda(t, TWIN_BATCH(t, {20, 100}), 1);
    args.dt_bias = twin_random(t, FORMAT_F32, HEAD_DIM, bias, bias + 1);
    check(t, &args, CHUNKED);
}

TWIN_CASE(kda_takes_gates_at_the_bound, TWIN_SMALL)
{
    check_extreme_gates(t, 200);
}

TWIN_CASE(kda_takes_gates_near_zero, TWIN_SMALL)
{
    check_extreme_gates(t, -200);
}

TWIN_CASE(kda_honours_another_gate_bound, TWIN_SMALL)
{
    kda_args args = make_kda(t, TWIN_BATCH(t, {5, 1, TWIN_GENERATING}, {9, 20}), 1);
    args.gate_bound = -1.5F;
    check(t, &args, CHUNKED);
}

/* With beta near 1 and no forgetting, each token all but erases the one before. The terms of a chunk then
 * cancel, and the powers of K R^T that a series for the inverse would sum reach thousands. */
TWIN_CASE(kda_takes_keys_that_are_nearly_alike, TWIN_SMALL)
{
    enum { N_ROWS = 160 };
    kda_args args = make_kda(t, TWIN_BATCH(t, {0, N_ROWS}), 1);
    bf16 *qkv = twin_random(t, FORMAT_BF16, (int64_t)N_ROWS * 3 * HEAD_DIM, -2, 2);
    for (int32_t channel = 0; channel < 2 * HEAD_DIM; channel++) {
        float common = twin_uniform(t, -2, 2);
        for (int32_t row = 0; row < N_ROWS; row++)
            qkv[row * 3 * HEAD_DIM + channel] = bf16_from_float(common + twin_uniform(t, -0.05F, 0.05F));
    }
    args.qkv = qkv;
    args.dt_bias = twin_random(t, FORMAT_F32, HEAD_DIM, -20, -10);
    args.beta = twin_random(t, FORMAT_F32, N_ROWS, 2, 8);
    /* Each key's rounding stays in the state, in directions that no later key corrects. Rounding the
     * convolution's output to BF16, as transformers does, moves an exact recurrence's state by 0.02 here. */
    check(t, &args, (tolerances){.out = CHUNKED.out, .state = 2 * 0.02});
}

static void check_round(twin *t, int32_t n_heads)
{
    static const twin_seq seqs[] = {{70, 4}, {1, 1}, {9, 2}, {0, 1, TWIN_PADDING}};
    kda_args args = make_kda(t, twin_round(t, seqs, COUNT_OF(seqs), 4), n_heads);
    args.is_trial = true;
    check(t, &args, RECURRENT);
    args.is_trial = false;
    args.out = NULL;
    check(t, &args, RECURRENT);
}

TWIN_CASE(kda_tries_a_round_and_then_keeps_it, TWIN_SMALL)
{
    check_round(t, 2);
}

TWIN_CASE(kda_takes_the_longest_round, TWIN_SMALL)
{
    static const twin_seq seqs[] = {{5, MAX_DRAFTS + 1}, {64, 3}};
    kda_args args = make_kda(t, twin_round(t, seqs, COUNT_OF(seqs), MAX_DRAFTS + 1), 1);
    check(t, &args, RECURRENT);
}

TWIN_CASE(kda_real_round, TWIN_REAL)
{
    check_round(t, 64);
}

TWIN_CASE(kda_real_short_prompt, TWIN_REAL)
{
    check_batch(t, TWIN_BATCH(t, {1000, 1, TWIN_GENERATING}, {4096, 133}), 64);
}

TWIN_CASE(kda_real_decode, TWIN_REAL)
{
    check_batch(t, twin_batch_of(t, 16, (twin_seq){1000, 1, TWIN_GENERATING}), 64);
}

TWIN_CASE(kda_real_mixed_batch, TWIN_LARGE)
{
    check_batch(
        t, TWIN_BATCH(t, {1000, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {0, 1031}, {4096, 333}, {0, 5}),
        64);
}

TWIN_CASE(kda_more_chunks_than_a_grid_side, TWIN_LARGE)
{
    check_batch(t, TWIN_BATCH(t, {0, 262144}), 4);
}

TWIN_CASE(kda_1_sequence, TWIN_TIMED)
{
    check_batch(t, TWIN_BATCH(t, {1000, 1, TWIN_GENERATING}), 64);
}

TWIN_CASE(kda_128_sequences, TWIN_TIMED)
{
    check_batch(t, twin_batch_of(t, 128, (twin_seq){1000, 1, TWIN_GENERATING}), 64);
}

TWIN_CASE(kda_prompt_of_8192, TWIN_TIMED)
{
    check_batch(t, TWIN_BATCH(t, {0, 8192}), 64);
}

TWIN_CASE(kda_8_prompts_of_1024, TWIN_TIMED)
{
    check_batch(t, twin_batch_of(t, 8, (twin_seq){0, 1024, TWIN_PROMPT}), 64);
}
