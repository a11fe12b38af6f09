/* `join`, `feed`, `accept` and `rewind`. */
#include "ops/selftest/case.h"

static void check_join(selftest_context *t, int32_t n_tokens, int32_t width)
{
    int32_t *rows = selftest_blank_ints(t, n_tokens);
    selftest_distinct(t, rows, n_tokens, 2 * n_tokens);
    int64_t n_values = (int64_t)n_tokens * width;
    join_args args = {n_tokens, width, .hidden_rows = rows, .norm_eps = 0.1F};
    args.embeddings = selftest_random(t, FORMAT_BF16, n_values, -1, 1);
    args.hidden = selftest_random(t, FORMAT_BF16, 2 * n_values, -2, 5);
    args.out = selftest_blank(t, FORMAT_BF16, 2 * n_values);
    args.token_norm = selftest_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    args.hidden_norm = selftest_random(t, FORMAT_F32, width, 0.5F, 1.5F);
    selftest_run(t, OP_JOIN, "portable/join", &args, sizeof args);
    selftest_expect_close(t, "out", args.out, 1e-3);
}

SELFTEST_CASE(join_awkward_width, SELFTEST_SMALL)
{
    check_join(t, 3, 1096);
}

SELFTEST_CASE(join_real_width, SELFTEST_REAL)
{
    check_join(t, 300, 6144);
}

enum { N_SEQS = 70, RUN = 4, N_ROWS = N_SEQS * RUN };

static batch_view ragged_round(selftest_context *t)
{
    selftest_seq seqs[N_SEQS];
    for (int32_t i = 0; i < N_SEQS; i++)
        seqs[i] = i % 9 == 8 ? (selftest_seq){0, 1, SELFTEST_PADDING}
                             : (selftest_seq){5 + i, 1 + selftest_below(t, RUN)};
    return selftest_verify_batch(t, seqs, N_SEQS, RUN);
}

/* Small numbers, so that many are equal. */
static void *random_ints(selftest_context *t, size_t n_bytes, int32_t bound)
{
    int32_t *values = selftest_blank_ints(t, (int64_t)(n_bytes / sizeof *values));
    for (size_t i = 0; i < n_bytes / sizeof *values; i++)
        values[i] = selftest_below(t, bound);
    return values;
}

SELFTEST_CASE(feed_gives_rows_their_drafts, SELFTEST_SMALL)
{
    feed_args args = {ragged_round(t), selftest_blank_ints(t, N_ROWS)};
    for (int32_t row = 0; row < N_ROWS; row++)
        args.tokens[row] = selftest_below(t, 3) ? TOKEN_FROM_SLOT : row;
    args.n_slots = selftest_n_slots(t);
    args.drafts = random_ints(t, sizeof(int32_t[RUN - 1]) * (size_t)args.n_slots, 1000);
    selftest_run(t, OP_FEED, "portable/feed", &args, sizeof args);
    selftest_expect_equal(t, "tokens", args.tokens);
}

static draft_steps random_draft_steps(selftest_context *t)
{
    draft_steps steps = {.n_steps = 2, .n_seqs = N_SEQS};
    steps.last_rows = random_ints(t, sizeof(int32_t[N_SEQS]), 100);
    steps.seqs = random_ints(t, sizeof(batch_seq[2][N_SEQS]), 100);
    steps.token_info = random_ints(t, sizeof(batch_token[2][N_SEQS]), 100);
    steps.requests = random_ints(t, sizeof(sample_request[2][N_SEQS]), 100);
    return steps;
}

SELFTEST_CASE(accept_keeps_the_drafts_that_were_chosen, SELFTEST_SMALL)
{
    batch_view batch = ragged_round(t);
    sample_result *results = random_ints(t, sizeof(sample_result[N_ROWS]), 2);
    for (int32_t row = 0; row < N_ROWS; row++)
        results[row].is_broken = row % 11 == 0;
    accept_args args = {N_ROWS, N_SEQS, (batch_seq *)batch.seqs, (batch_token *)batch.token_info,
                        .results = results};
    args.tokens = random_ints(t, sizeof(int32_t[N_ROWS]), 2);
    args.next_tokens = selftest_blank_ints(t, N_ROWS);
    args.slot_tokens = selftest_blank_ints(t, selftest_n_slots(t));
    args.steps = random_draft_steps(t);
    int32_t *stop_positions = selftest_blank_ints(t, N_SEQS);
    for (int32_t i = 0; i < N_SEQS; i++)
        stop_positions[i] = i % 2 ? batch.seqs[i].position + selftest_below(t, RUN) : 0;
    args.stop_positions = stop_positions;
    sample_request *requests = random_ints(t, sizeof(sample_request[N_ROWS]), 1);
    for (int32_t row = 0; row < N_ROWS; row++)
        requests[row].presence_penalty = (float)selftest_below(t, 2);
    args.requests = requests;
    args.vocab_size = 2;
    args.token_counts = random_ints(t, sizeof(token_count[2]) * (size_t)selftest_n_slots(t), 5);
    selftest_run(t, OP_ACCEPT, "portable/accept", &args, sizeof args);
    const void *written[] = {
        args.seqs,       args.token_info,       args.next_tokens,    args.slot_tokens, args.steps.last_rows,
        args.steps.seqs, args.steps.token_info, args.steps.requests, args.token_counts};
    for (size_t i = 0; i < COUNT_OF(written); i++)
        selftest_expect_equal(t, "integers", written[i]);
}

SELFTEST_CASE(rewind_moves_sequences_to_where_they_ended, SELFTEST_SMALL)
{
    batch_view batch = ragged_round(t);
    int32_t *indices = selftest_blank_ints(t, N_SEQS);
    for (int32_t i = 0; i < N_SEQS; i++)
        indices[i] = i % 3 == 2 ? NO_EARLIER_SEQ : N_SEQS - 1 - i;
    rewind_args args = {.n_tokens = N_ROWS,
                        .n_seqs = N_SEQS,
                        .earlier_indices = indices,
                        .seqs = (batch_seq *)batch.seqs,
                        .token_info = (batch_token *)batch.token_info};
    args.second_seqs = random_ints(t, sizeof(batch_seq[N_SEQS]), 100);
    args.earlier_seqs = random_ints(t, sizeof(batch_seq[N_SEQS]), 3);
    args.requests = random_ints(t, sizeof(sample_request[N_ROWS]), 100);
    args.steps = random_draft_steps(t);
    selftest_run(t, OP_REWIND, "portable/rewind", &args, sizeof args);
    const void *written[] = {args.seqs,       args.second_seqs,      args.token_info,    args.requests,
                             args.steps.seqs, args.steps.token_info, args.steps.requests};
    for (size_t i = 0; i < COUNT_OF(written); i++)
        selftest_expect_equal(t, "integers", written[i]);
}
