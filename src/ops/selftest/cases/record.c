#include "ops/selftest/case.h"

SELFTEST_CASE(record_skips_the_rows_of_this_rank, SELFTEST_SMALL)
{
    enum { N_ROWS = 70, VOCAB = 6, N_COUNT_WORDS = N_ROWS * VOCAB * sizeof(token_count) / sizeof(int32_t) };
    sample_request *requests =
        (sample_request *)selftest_blank_ints(t, N_ROWS * (sizeof *requests / sizeof(int32_t)));
    sample_result *results =
        (sample_result *)selftest_blank_ints(t, N_ROWS * (sizeof *results / sizeof(int32_t)));
    for (int32_t row = 0; row < N_ROWS; row++) {
        requests[row] = (sample_request){.slot = row % 7 ? N_ROWS - 1 - row : NO_SLOT,
                                         .presence_penalty = (float)selftest_below(t, 2),
                                         .record = selftest_below(t, RECORD_NOTHING + 1)};
        results[row].token = selftest_below(t, VOCAB);
    }
    record_args args = {
        .all = {.n_tokens = N_ROWS, .vocab_size = VOCAB, .requests = requests, .results = results},
        .first_own = 20,
        .n_own = 20};
    args.all.slot_tokens = selftest_blank_ints(t, N_ROWS);
    args.all.token_counts = memset(selftest_blank_ints(t, N_COUNT_WORDS), 0, sizeof(int32_t[N_COUNT_WORDS]));
    selftest_run(t, OP_RECORD, "portable/record", &args, sizeof args);
    selftest_expect_equal(t, "slot_tokens", args.all.slot_tokens);
    selftest_expect_equal(t, "token_counts", args.all.token_counts);
}
