#include "ops/inbox.h"
#include "ops/twin.h"

/* Without a link, these only move a rank's own rows. */
TWIN_CASE(gather_alone_repeats_its_rows, TWIN_SMALL)
{
    enum { N_ROWS = 5, WIDTH = 333, N_RANKS = 3 };
    for (int is_side_by_side = 0; is_side_by_side < 2; is_side_by_side++) {
        gather_args args = {N_ROWS,
                            1,
                            {NULL, 1, N_RANKS},
                            {{twin_random(t, FORMAT_F32, (int64_t)N_ROWS * WIDTH, -1, 1),
                              twin_blank(t, FORMAT_F32, (int64_t)N_RANKS * N_ROWS * WIDTH), 4 * WIDTH}},
                            is_side_by_side};
        twin_run(t, OP_GATHER, "portable/nccl", &args, sizeof args);
        twin_expect_equal(t, "all", args.parts->all);
    }
}

TWIN_CASE(sum_alone_keeps_its_own_part, TWIN_SMALL)
{
    sum_args args = {4,
                     72,
                     {NULL, 2, 3},
                     twin_random(t, FORMAT_BF16, 3LL * 4 * 72, -1, 1),
                     twin_blank(t, FORMAT_BF16, 4LL * 72)};
    twin_run(t, OP_SUM, "portable/nccl", &args, sizeof args);
    twin_expect_equal(t, "own", args.own);
}

/* The other ranks' terms have come already, each vector's in the stage that is its turn. */
static inbox_view filled_inboxes(twin *t, int32_t n_ranks, int32_t n_vectors)
{
    int32_t *is_abandoned = twin_blank_ints(t, 1);
    *is_abandoned = 0;
    inbox_view v = {{NULL}, n_ranks / 2, n_ranks, n_vectors + 4, is_abandoned};
    for (int32_t rank = 0; rank < n_ranks; rank++)
        v.inboxes[rank] = (uint8_t *)twin_blank_ints(t, inbox_bytes(n_ranks, v.n_vectors) / 4);
    const inbox_vector *terms = twin_random(t, FORMAT_BF16, 8LL * n_ranks * n_vectors, -1, 1);
    for (int32_t i = 0; i < n_vectors; i++) {
        uint8_t turn = *inbox_turn(&v, i) ^= (uint8_t)twin_below(t, 2);
        for (int32_t sender = 0; sender < n_ranks; sender++, terms++)
            if (sender != v.rank)
                memcpy((void *)inbox_words(&v, v.rank, turn, sender, i), terms, sizeof *terms);
    }
    return v;
}

static void check_sum_mix(twin *t, const char *kernel_name, int32_t n_ranks, int32_t n_rows,
                          int32_t n_streams, int32_t width)
{
    int64_t n_values = (int64_t)n_rows * width;
    int32_t n_logits = n_streams + n_streams * n_streams;
    sum_mix_args args = {{n_rows,
                          {twin_random(t, FORMAT_BF16, n_values * n_streams, -2, 2), NULL,
                           twin_random(t, FORMAT_BF16, n_values, -1, 1), n_streams, width, 20, 1e-6F},
                          twin_blank(t, FORMAT_BF16, n_values),
                          twin_random(t, FORMAT_F32, width, 0.5F, 1.5F),
                          .norm_eps = 1e-5F},
                         filled_inboxes(t, n_ranks, (int32_t)(n_values / 8))};
    if (n_streams > 1) {
        args.mix.residual.mix = twin_random(t, FORMAT_F32, (int64_t)n_rows * n_logits, -2, 2);
        args.mix.projection = twin_matrix(t, FORMAT_BF16, n_streams + n_logits, n_streams * width);
        args.mix.scale = twin_random(t, FORMAT_F32, 3, 0.2F, 0.6F);
        args.mix.base = twin_random(t, FORMAT_F32, n_streams + n_logits, -1, 1);
    }
    twin_run(t, OP_SUM_MIX, kernel_name, &args, sizeof args);
    twin_expect_close(t, "streams", args.mix.residual.streams, 1e-3);
    twin_expect_close(t, "x", args.mix.x, 4e-3);
    for (int32_t rank = 0; rank < n_ranks; rank++)
        twin_expect_equal(t, "inbox", args.ranks.inboxes[rank]);
}

TWIN_CASE(sum_mix_of_one_stream, TWIN_SMALL)
{
    check_sum_mix(t, "portable/one_shot", 3, 4, 1, 264);
    check_sum_mix(t, "portable/one_shot", 8, 2, 1, 6144);
}

TWIN_CASE(sum_mix_of_four_streams, TWIN_SMALL)
{
    check_sum_mix(t, "hopper/one_shot", 2, 3, 4, 256);
    check_sum_mix(t, "hopper/one_shot", 8, 1, 4, 4096);
}

TWIN_CASE(pack_and_unpack_from_the_middle_of_a_run, TWIN_SMALL)
{
    enum { N_ITEMS = 6, ITEM_WORDS = 1000 };
    for (int unpacks = 0; unpacks < 2; unpacks++) {
        int32_t *items = twin_blank_ints(t, 4);
        twin_distinct(t, items, 4, N_ITEMS);
        pack_args args = {500,
                          77,
                          twin_random(t, FORMAT_F32, 4LL * 500, -1, 1),
                          twin_random(t, FORMAT_F32, (int64_t)N_ITEMS * ITEM_WORDS, -1, 1),
                          items,
                          4LL * ITEM_WORDS,
                          1200,
                          3,
                          50,
                          unpacks,
                          (uint64_t *)twin_blank_ints(t, 2)};
        twin_run(t, OP_PACK, "portable/pack", &args, sizeof args);
        twin_expect_equal(t, "packed", args.packed);
        twin_expect_equal(t, "unpacked", args.base);
        twin_expect_equal(t, "checksum", args.checksum);
    }
}
