/* `join`, `feed` and `accept`. */
#include "ops/twin.h"

static void check_join(twin *t, int32_t n_rows, int32_t width)
{
    int32_t *rows = twin_blank_ints(t, n_rows);
    twin_distinct(t, rows, n_rows, 2 * n_rows);
    int64_t n_values = (int64_t)n_rows * width;
    join_args args = {n_rows, width, .hidden_rows = rows, .norm_eps = 0.1F};
    args.embeddings = twin_random(t, FORMAT_BF16, n_values, -1, 1);
    args.hidden = twin_random(t, FORMAT_BF16, 2 * n_values, -2, 5);
    args.out = twin_blank(t, FORMAT_BF16, 2 * n_values);
    args.token_norm = twin_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    args.hidden_norm = twin_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    twin_run(t, OP_JOIN, "portable/join", &args, sizeof args);
    twin_expect_close(t, "out", args.out, 1e-3);
}

TWIN_CASE(join_awkward_width, TWIN_SMALL)
{
    check_join(t, 3, 1096);
}

TWIN_CASE(join_real_width, TWIN_REAL)
{
    check_join(t, 300, 6144);
}

enum { N_SEQS = 70, RUN = 4, N_ROWS = N_SEQS * RUN };

static batch_view ragged_round(twin *t)
{
    twin_seq seqs[N_SEQS];
    for (int32_t i = 0; i < N_SEQS; i++)
        seqs[i] = i % 9 == 8 ? (twin_seq){0, 1, TWIN_PADDING} : (twin_seq){5 + i, 1 + twin_below(t, RUN)};
    return twin_round(t, seqs, N_SEQS, RUN);
}

/* Small numbers, so that many are equal. */
static void *random_ints(twin *t, size_t n_bytes, int32_t bound)
{
    int32_t *values = twin_blank_ints(t, (int64_t)(n_bytes / sizeof *values));
    for (size_t i = 0; i < n_bytes / sizeof *values; i++)
        values[i] = twin_below(t, bound);
    return values;
}

TWIN_CASE(feed_gives_rows_their_drafts, TWIN_SMALL)
{
    feed_args args = {ragged_round(t), twin_blank_ints(t, N_ROWS)};
    args.n_slots = twin_n_slots(t);
    args.drafts = random_ints(t, sizeof(int32_t[RUN - 1]) * (size_t)args.n_slots, 1000);
    twin_run(t, OP_FEED, "portable/feed", &args, sizeof args);
    twin_expect_equal(t, "tokens", args.tokens);
}

TWIN_CASE(accept_keeps_the_drafts_that_were_chosen, TWIN_SMALL)
{
    batch_view batch = ragged_round(t);
    sample_result *results = random_ints(t, sizeof(sample_result[N_ROWS]), 2);
    for (int32_t row = 0; row < N_ROWS; row++)
        results[row].is_broken = row % 11 == 0;
    accept_args args = {N_ROWS, N_SEQS, (batch_seq *)batch.seqs, (batch_row *)batch.rows, .results = results};
    args.tokens = random_ints(t, sizeof(int32_t[N_ROWS]), 2);
    args.next_tokens = twin_blank_ints(t, N_ROWS);
    args.slot_tokens = twin_blank_ints(t, twin_n_slots(t));
    args.steps.n_steps = 2;
    args.steps.last_rows = random_ints(t, sizeof(int32_t[N_SEQS]), 100);
    args.steps.seqs = random_ints(t, sizeof(batch_seq[2][N_SEQS]), 100);
    args.steps.rows = random_ints(t, sizeof(batch_row[2][N_SEQS]), 100);
    args.steps.requests = random_ints(t, sizeof(sample_request[2][N_SEQS]), 100);
    twin_run(t, OP_ACCEPT, "portable/accept", &args, sizeof args);
    const void *written[] = {
        args.seqs,       args.rows,       args.next_tokens,   args.slot_tokens, args.steps.last_rows,
        args.steps.seqs, args.steps.rows, args.steps.requests};
    for (size_t i = 0; i < COUNT_OF(written); i++)
        twin_expect_equal(t, "integers", written[i]);
}
