#include "ops/twin.h"

enum { VOCAB_SIZE = 300 };

static void check_embed(twin *t, batch_view batch, weight_format format, int32_t width, int32_t n_streams)
{
    int32_t *tokens = twin_blank_ints(t, batch.n_rows), *slot_tokens = twin_blank_ints(t, twin_n_slots(t));
    for (int32_t row = 0; row < batch.n_rows; row++) {
        tokens[row] = row < batch.n_generating ? TOKEN_FROM_SLOT : twin_below(t, VOCAB_SIZE);
        if (batch.rows[row].slot != NO_SLOT)
            slot_tokens[batch.rows[row].slot] = twin_below(t, VOCAB_SIZE);
    }
    int64_t n_values = (int64_t)batch.n_rows * n_streams * width;
    embed_args args = {batch,       twin_blank(t, FORMAT_BF16, n_values),      tokens,
                       slot_tokens, twin_matrix(t, format, VOCAB_SIZE, width), n_streams};
    twin_set_work(t, 2.0 * (double)n_values, 0);
    twin_run(t, OP_EMBED, format < FORMAT_F16 ? "portable/embed" : "portable/decoded", &args, sizeof args);
    twin_expect_equal(t, "streams", args.streams);
}

static batch_view mixed_batch(twin *t)
{
    return TWIN_BATCH(t, {9, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {70, 1, TWIN_GENERATING}, {3, 5});
}

TWIN_CASE(embed_into_four_streams, TWIN_SMALL)
{
    check_embed(t, mixed_batch(t), FORMAT_BF16, 1032, 4);
}

TWIN_CASE(embed_from_an_f32_table, TWIN_SMALL)
{
    check_embed(t, mixed_batch(t), FORMAT_F32, 72, 1);
}

/* Every decoder, value for value. */
TWIN_CASE(embed_from_every_other_format, TWIN_SMALL)
{
    batch_view batch = mixed_batch(t);
    for (int format = FORMAT_F16; format < N_FORMATS; format++)
        check_embed(t, batch, (weight_format)format, 512, 2);
}

TWIN_CASE(embed_flash_decode, TWIN_REAL)
{
    check_embed(t, TWIN_BATCH(t, {9, 1, TWIN_GENERATING}), FORMAT_BF16, 4096, 4);
}

TWIN_CASE(embed_more_rows_than_a_grid_side, TWIN_LARGE)
{
    check_embed(t, TWIN_BATCH(t, {0, 66000}), FORMAT_BF16, 64, 2);
}
