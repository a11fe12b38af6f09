#include "ops/selftest/case.h"

enum { VOCAB_SIZE = 300 };

static void check_embed(selftest_context *t, batch_view batch, weight_format format, int32_t width,
                        int32_t n_streams)
{
    int32_t *tokens = selftest_blank_ints(t, batch.n_tokens),
            *slot_tokens = selftest_blank_ints(t, selftest_n_slots(t));
    for (int32_t row = 0; row < batch.n_tokens; row++) {
        tokens[row] = row < batch.n_decode_tokens ? TOKEN_FROM_SLOT : selftest_below(t, VOCAB_SIZE);
        if (batch.token_info[row].slot != NO_SLOT)
            slot_tokens[batch.token_info[row].slot] = selftest_below(t, VOCAB_SIZE);
    }
    int64_t n_values = (int64_t)batch.n_tokens * n_streams * width;
    embed_args args = {batch,       selftest_blank(t, FORMAT_BF16, n_values),      tokens,
                       slot_tokens, selftest_matrix(t, format, VOCAB_SIZE, width), n_streams};
    selftest_set_work(t, 2.0 * (double)n_values, 0);
    selftest_run(t, OP_EMBED, format < FORMAT_F16 ? "portable/embed" : "portable/decoded", &args,
                 sizeof args);
    selftest_expect_equal(t, "streams", args.streams);
}

static batch_view mixed_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {9, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {70, 1, SELFTEST_DECODE},
                          {3, 5});
}

SELFTEST_CASE(embed_into_four_streams, SELFTEST_SMALL)
{
    check_embed(t, mixed_batch(t), FORMAT_BF16, 1032, 4);
}

SELFTEST_CASE(embed_from_an_f32_table, SELFTEST_SMALL)
{
    check_embed(t, mixed_batch(t), FORMAT_F32, 72, 1);
}

/* This checks every format's dequantising, value for value. */
SELFTEST_CASE(embed_from_every_other_format, SELFTEST_SMALL)
{
    batch_view batch = mixed_batch(t);
    for (int format = FORMAT_F16; format < N_FORMATS; format++)
        check_embed(t, batch, (weight_format)format, 512, 2);
}

SELFTEST_CASE(embed_flash_decode, SELFTEST_REAL)
{
    check_embed(t, SELFTEST_BATCH(t, {9, 1, SELFTEST_DECODE}), FORMAT_BF16, 4096, 4);
}

SELFTEST_CASE(embed_more_rows_than_a_grid_side, SELFTEST_LARGE)
{
    check_embed(t, SELFTEST_BATCH(t, {0, 66000}), FORMAT_BF16, 64, 2);
}
