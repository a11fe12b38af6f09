/* `tap`, `block_conv`, `draft_logits` and `rescore`. */
#include "ops/selftest/case.h"

static void check_tap(selftest_context *t, int32_t n_streams, int32_t width, bool has_output)
{
    enum { N_TOKENS = 5, N_TAPS = 3 };
    int64_t n_values = (int64_t)N_TOKENS * width;
    tap_args args = {N_TOKENS,
                     {.n_streams = n_streams, .width = width, .sinkhorn_iters = 20, .mix_eps = 1e-6F},
                     .out_stride = N_TAPS * width};
    args.residual.streams = selftest_random(t, FORMAT_BF16, n_streams * n_values, -2, 2);
    args.residual.output = has_output ? selftest_random(t, FORMAT_BF16, n_values, -2, 2) : NULL;
    if (n_streams > 1)
        args.residual.mix =
            selftest_random(t, FORMAT_F32, (int64_t)N_TOKENS * n_streams * (1 + n_streams), -2, 2);
    args.out = (bf16 *)selftest_blank(t, FORMAT_BF16, N_TAPS * n_values) + width;
    selftest_run(t, OP_TAP, "portable/tap", &args, sizeof args);
    selftest_expect_close(t, "out", args.out, 1e-3);
    selftest_expect_equal(t, "streams", args.residual.streams);
}

SELFTEST_CASE(tap_of_one_stream, SELFTEST_SMALL)
{
    check_tap(t, 1, 1096, true);
}

SELFTEST_CASE(tap_of_four_streams, SELFTEST_SMALL)
{
    check_tap(t, 4, 4096, true);
}

SELFTEST_CASE(tap_before_the_first_layer, SELFTEST_SMALL)
{
    check_tap(t, 4, 256, false);
}

/* `args` has the sizes. */
static void check_conv(selftest_context *t, block_conv_args args)
{
    int64_t n_values = (int64_t)args.n_tokens * args.width;
    args.x = selftest_random(t, FORMAT_BF16, n_values, -1, 1);
    args.out = selftest_blank(t, FORMAT_BF16, n_values);
    args.deltas = selftest_random(t, FORMAT_BF16, n_values / args.group_width * 2 * args.kernel_size, -1, 1);
    args.base = selftest_random(t, FORMAT_F32, 2LL * args.kernel_size * args.width, -1, 1);
    selftest_run(t, OP_BLOCK_CONV, "portable/block_conv", &args, sizeof args);
    selftest_expect_close(t, "out", args.out, 1e-3);
}

SELFTEST_CASE(block_conv_real_width, SELFTEST_SMALL)
{
    check_conv(t, (block_conv_args){
                      .n_tokens = 16, .n_seqs = 2, .width = 4096, .group_width = 16, .kernel_size = 2});
}

SELFTEST_CASE(block_conv_with_odd_groups_after_a_block, SELFTEST_SMALL)
{
    check_conv(t,
               (block_conv_args){
                   .n_tokens = 15, .n_seqs = 3, .width = 120, .group_width = 5, .kernel_size = 3, .side = 1});
}

enum { N_ROWS = 3, VOCAB_SIZE = 5003 };

static void check_draft_logits(selftest_context *t, int32_t draft_vocab_size, bool has_bias)
{
    int64_t n_logits = (int64_t)N_ROWS * draft_vocab_size;
    draft_logits_args args = {N_ROWS, VOCAB_SIZE, draft_vocab_size};
    args.logits = selftest_random(t, FORMAT_F32, n_logits, -9, 9);
    args.bias = has_bias ? selftest_random(t, FORMAT_F32, n_logits, -9, 9) : NULL;
    args.out = selftest_blank(t, FORMAT_F32, (int64_t)N_ROWS * VOCAB_SIZE);
    if (draft_vocab_size < VOCAB_SIZE) {
        int32_t *ids = selftest_blank_ints(t, VOCAB_SIZE);
        selftest_distinct(t, ids, VOCAB_SIZE, VOCAB_SIZE);
        for (int32_t token = 0; token < VOCAB_SIZE; token++)
            ids[token] = ids[token] < draft_vocab_size ? ids[token] : NO_DRAFT_ID;
        args.draft_ids = ids;
    }
    selftest_run(t, OP_DRAFT_LOGITS, "portable/draft_logits", &args, sizeof args);
    selftest_expect_equal(t, "out", args.out);
}

SELFTEST_CASE(draft_logits_with_a_bias, SELFTEST_SMALL)
{
    check_draft_logits(t, VOCAB_SIZE, true);
}

SELFTEST_CASE(draft_logits_of_a_reduced_vocabulary, SELFTEST_SMALL)
{
    check_draft_logits(t, 700, false);
}

SELFTEST_CASE(rescore_with_a_broken_row, SELFTEST_SMALL)
{
    enum { RANK = 72, N_CANDIDATES = 17 };
    sample_result *candidates = (void *)selftest_blank_ints(t, N_ROWS * sizeof *candidates / sizeof(int32_t));
    for (int32_t row = 0; row < N_ROWS; row++) {
        candidates[row].is_broken = row == 1;
        selftest_distinct(t, candidates[row].top_ids, N_CANDIDATES, VOCAB_SIZE);
        for (int32_t i = 0; i < N_CANDIDATES; i++)
            candidates[row].top_logprobs[i] = selftest_uniform(t, -9, 0);
    }
    rescore_args args = {N_ROWS, N_CANDIDATES, candidates};
    args.hidden = selftest_random(t, FORMAT_BF16, (int64_t)N_ROWS * RANK, -3, 3);
    args.predecessors = selftest_random(t, FORMAT_BF16, (int64_t)N_ROWS * RANK, -3, 3);
    args.successors = selftest_matrix(t, FORMAT_BF16, VOCAB_SIZE, RANK);
    args.out = selftest_blank(t, FORMAT_F32, (int64_t)N_ROWS * VOCAB_SIZE);
    selftest_run(t, OP_RESCORE, "portable/rescore", &args, sizeof args);
    /* The tolerance is relative to a norm that UNDRAFTED_LOGIT dominates, and allows a score 0.0003. */
    selftest_expect_close(t, "out", args.out, 1e-9);
}
