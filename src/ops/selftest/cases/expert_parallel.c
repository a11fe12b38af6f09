#include "ops/selftest/case.h"

/* The ranks hold every second shard of the experts, and the shards are unequal. */
static void check_round_trip(selftest_context *t, int32_t n_tokens, int32_t width, int32_t n_ranks)
{
    enum { TOP_K = 3, N_EXPERTS = 37 };
    int64_t n_rows = (int64_t)n_ranks * n_tokens;
    int32_t *ids = selftest_blank_ints(t, (int64_t)n_tokens * TOP_K);
    for (int64_t token = 1; token < n_tokens; token++) /* the first is padding */
        selftest_distinct(t, ids + token * TOP_K, TOP_K, N_EXPERTS);
    ep_dispatch_args sending = {.n_tokens = n_tokens,
                                .width = width,
                                .top_k = TOP_K,
                                .n_ranks = n_ranks,
                                .n_experts = N_EXPERTS,
                                .n_shards = 2 * n_ranks,
                                .first_shard = 1,
                                .shard_stride = 2,
                                .ids = ids};
    sending.x = selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * width, -1, 1);
    sending.topk_weights = selftest_random(t, FORMAT_F32, (int64_t)n_tokens * TOP_K, 0, 1);
    sending.counts = selftest_blank_ints(t, n_ranks);
    sending.places = selftest_blank_ints(t, n_rows);
    sending.sent_x = selftest_blank(t, FORMAT_BF16, n_rows * width);
    sending.sent_ids = selftest_blank_ints(t, n_rows * TOP_K);
    sending.sent_topk_weights = selftest_blank(t, FORMAT_F32, n_rows * TOP_K);
    selftest_run(t, OP_EP_DISPATCH, "portable/ep_dispatch", &sending, sizeof sending);
    selftest_expect_equal(t, "counts", sending.counts);
    selftest_expect_equal(t, "places", sending.places);
    selftest_expect_equal(t, "sent_x", sending.sent_x);
    selftest_expect_equal(t, "sent_ids", sending.sent_ids);
    selftest_expect_equal(t, "sent_topk_weights", sending.sent_topk_weights);

    ep_combine_args adding = {.n_tokens = n_tokens,
                              .width = width,
                              .n_ranks = n_ranks,
                              .places = sending.places,
                              .results = sending.sent_x};
    adding.out = selftest_random(t, FORMAT_BF16, (int64_t)n_tokens * width, -1, 1);
    selftest_run(t, OP_EP_COMBINE, "portable/ep_combine", &adding, sizeof adding);
    selftest_expect_close(t, "out", adding.out, 1e-3);
}

SELFTEST_CASE(ep_dispatch_and_combine_wide_rows, SELFTEST_SMALL)
{
    check_round_trip(t, 9, 2056, 3);
}

SELFTEST_CASE(ep_dispatch_and_combine_a_prefill_chunk, SELFTEST_REAL)
{
    check_round_trip(t, 1100, 256, 8);
}
