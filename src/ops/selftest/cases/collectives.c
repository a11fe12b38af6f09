#include "ops/lamport.h"
#include "ops/selftest/case.h"

/* Without a communicator, these only move a rank's own rows. */
SELFTEST_CASE(gather_alone_repeats_its_rows, SELFTEST_SMALL)
{
    enum { N_ROWS = 5, WIDTH = 333, N_RANKS = 3 };
    for (int is_side_by_side = 0; is_side_by_side < 2; is_side_by_side++) {
        gather_args args = {N_ROWS,
                            1,
                            {NULL, 1, N_RANKS},
                            {{selftest_random(t, FORMAT_F32, (int64_t)N_ROWS * WIDTH, -1, 1),
                              selftest_blank(t, FORMAT_F32, (int64_t)N_RANKS * N_ROWS * WIDTH), 4 * WIDTH}},
                            is_side_by_side};
        selftest_run(t, OP_GATHER, "portable/nccl", &args, sizeof args);
        selftest_expect_equal(t, "all", args.parts->all);
    }
}

SELFTEST_CASE(sum_alone_keeps_its_own_part, SELFTEST_SMALL)
{
    sum_args args = {4,
                     72,
                     {NULL, 2, 3},
                     selftest_random(t, FORMAT_BF16, 3LL * 4 * 72, -1, 1),
                     selftest_blank(t, FORMAT_BF16, 4LL * 72)};
    selftest_run(t, OP_SUM, "portable/nccl", &args, sizeof args);
    selftest_expect_equal(t, "own", args.own);
}

SELFTEST_CASE(all_to_all_alone_repeats_its_own_rows, SELFTEST_SMALL)
{
    enum { N_ROWS = 9, WIDTH = 75 };
    static const token_range sent[] = {{0, 2}, {2, 3}, {5, 4}};
    static const token_range received[] = {{6, 3}, {0, 3}, {3, 0}};
    all_to_all_args args = {
        .n_tokens = N_ROWS, .n_parts = 1, .ranks = {NULL, 1, 3}, .sent = sent, .received = received};
    args.parts->from = selftest_random(t, FORMAT_F32, (int64_t)N_ROWS * WIDTH, -1, 1);
    args.parts->to = selftest_blank(t, FORMAT_F32, (int64_t)N_ROWS * WIDTH);
    args.parts->row_bytes = WIDTH * sizeof(float);
    selftest_run(t, OP_ALL_TO_ALL, "portable/nccl", &args, sizeof args);
    selftest_expect_equal(t, "to", args.parts->to);
}

static block_copy transposition(selftest_context *t, int64_t n_tokens, int32_t n_blocks, int32_t block_bytes)
{
    int64_t count = n_tokens * n_blocks * block_bytes / (int64_t)sizeof(bf16);
    return (block_copy){
        .from = {selftest_random(t, FORMAT_BF16, count, -1, 1), block_bytes, n_tokens * block_bytes},
        .to = {selftest_blank(t, FORMAT_BF16, count), (int64_t)n_blocks * block_bytes, block_bytes},
        .n_blocks = n_blocks,
        .block_bytes = block_bytes};
}

SELFTEST_CASE(copy_blocks_of_whole_vectors_and_of_less, SELFTEST_SMALL)
{
    copy_blocks_args args = {.n_tokens = 5, .n_parts = 2};
    args.parts[0] = transposition(t, args.n_tokens, 2, 13008);
    args.parts[1] = transposition(t, args.n_tokens, 3, 12);
    selftest_run(t, OP_COPY_BLOCKS, "portable/copy_blocks", &args, sizeof args);
    selftest_expect_equal(t, "vectors", args.parts[0].to.base);
    selftest_expect_equal(t, "words", args.parts[1].to.base);
}

/* The other ranks' terms have already arrived, each vector in its current phase. */
static lamport_view filled_lamport_buffers(selftest_context *t, int32_t n_ranks, int32_t n_vectors)
{
    int32_t *is_abandoned = selftest_blank_ints(t, 1);
    *is_abandoned = 0;
    lamport_view v = {{NULL}, n_ranks / 2, n_ranks, ROUND_UP(n_vectors, 4) + 4, is_abandoned};
    for (int32_t rank = 0; rank < n_ranks; rank++)
        v.lamport_buffers[rank] =
            (uint8_t *)selftest_blank_ints(t, lamport_buffer_bytes(n_ranks, v.n_vectors) / 4);
    const lamport_vector *terms = selftest_random(t, FORMAT_BF16, 8LL * n_ranks * n_vectors, -1, 1);
    for (int32_t i = 0; i < n_vectors; i++) {
        uint8_t phase = *lamport_phase(&v, i) ^= (uint8_t)selftest_below(t, 2);
        for (int32_t sender = 0; sender < n_ranks; sender++, terms++)
            if (sender != v.rank)
                *lamport_slot(&v, v.rank, phase, sender, i) = *terms;
    }
    return v;
}

static void check_sum_mix(selftest_context *t, const char *kernel_name, int32_t n_ranks, int32_t n_tokens,
                          int32_t n_streams, int32_t width)
{
    int64_t n_values = (int64_t)n_tokens * width;
    int32_t n_logits = n_streams + n_streams * n_streams;
    sum_mix_args args = {{n_tokens,
                          {selftest_random(t, FORMAT_BF16, n_values * n_streams, -2, 2), NULL,
                           selftest_random(t, FORMAT_BF16, n_values, -1, 1), n_streams, width, 20, 1e-6F},
                          selftest_blank(t, FORMAT_BF16, n_values),
                          selftest_random(t, FORMAT_F32, width, 0.5F, 1.5F),
                          .norm_eps = 1e-5F},
                         filled_lamport_buffers(t, n_ranks, (int32_t)(n_values / 8))};
    if (n_streams > 1) {
        args.mix.residual.mix = selftest_random(t, FORMAT_F32, (int64_t)n_tokens * n_logits, -2, 2);
        args.mix.projection = selftest_matrix(t, FORMAT_BF16, n_streams + n_logits, n_streams * width);
        args.mix.scale = selftest_random(t, FORMAT_F32, 3, 0.2F, 0.6F);
        args.mix.base = selftest_random(t, FORMAT_F32, n_streams + n_logits, -1, 1);
    }
    selftest_run(t, OP_SUM_MIX, kernel_name, &args, sizeof args);
    selftest_expect_close(t, "streams", args.mix.residual.streams, 1e-3);
    selftest_expect_close(t, "x", args.mix.x, 4e-3);
    if (n_streams > 1)
        selftest_expect_close(t, "mix", args.mix.residual.mix, 1e-3);
    for (int32_t rank = 0; rank < n_ranks; rank++)
        selftest_expect_equal(t, "lamport buffer", args.ranks.lamport_buffers[rank]);
}

SELFTEST_CASE(sum_mix_of_one_stream, SELFTEST_SMALL)
{
    check_sum_mix(t, "portable/one_shot", 3, 4, 1, 264);
    check_sum_mix(t, "portable/one_shot", 8, 2, 1, 6144);
}

/* The first is too wide for the fused kernel, and the second has more tokens than any GPU has SMs. */
SELFTEST_CASE(sum_mix_of_one_stream_in_two_launches, SELFTEST_SMALL)
{
    check_sum_mix(t, "portable/one_shot", 2, 1, 1, 8200);
    check_sum_mix(t, "portable/one_shot", 3, 305, 1, 8);
}

#define FOUR_STREAMS SELFTEST_EACH(t, "hopper/one_shot", "portable/one_shot")

SELFTEST_CASE(sum_mix_of_four_streams, SELFTEST_SMALL)
{
    check_sum_mix(t, FOUR_STREAMS, 2, 3, 4, 256);
    check_sum_mix(t, FOUR_STREAMS, 8, 1, 4, 4096);
}

/* These lie on both sides of the limits of the fused kernel and of hopper/row. */
SELFTEST_CASE(sum_mix_of_four_streams_up_to_64_tokens, SELFTEST_SMALL)
{
    check_sum_mix(t, FOUR_STREAMS, 5, 8, 4, 72);
    check_sum_mix(t, FOUR_STREAMS, 3, 9, 4, 72);
    check_sum_mix(t, FOUR_STREAMS, 7, 17, 4, 136);
    check_sum_mix(t, FOUR_STREAMS, 8, 64, 4, 40);
    check_sum_mix(t, FOUR_STREAMS, 2, 1, 4, 4104);
}

/* In the second, some threads of the all-reduce have two vectors. */
SELFTEST_CASE(sum_mix_real_shapes, SELFTEST_REAL)
{
    check_sum_mix(t, FOUR_STREAMS, 8, 64, 4, 4096);
    check_sum_mix(t, FOUR_STREAMS, 4, 61, 4, 6144);
    check_sum_mix(t, "portable/one_shot", 8, 64, 1, 6144);
}

SELFTEST_CASE(pack_and_unpack_from_the_middle_of_a_run, SELFTEST_SMALL)
{
    enum { N_ITEMS = 6, ITEM_WORDS = 1000 };
    for (int unpacks = 0; unpacks < 2; unpacks++) {
        int32_t *items = selftest_blank_ints(t, 4);
        selftest_distinct(t, items, 4, N_ITEMS);
        pack_args args = {500,
                          77,
                          selftest_random(t, FORMAT_F32, 4LL * 500, -1, 1),
                          selftest_random(t, FORMAT_F32, (int64_t)N_ITEMS * ITEM_WORDS, -1, 1),
                          items,
                          4LL * ITEM_WORDS,
                          1200,
                          3,
                          50,
                          unpacks,
                          (uint64_t *)selftest_blank_ints(t, 2)};
        selftest_run(t, OP_PACK, "portable/pack", &args, sizeof args);
        selftest_expect_equal(t, "packed", args.packed);
        selftest_expect_equal(t, "unpacked", args.base);
        selftest_expect_equal(t, "checksum", args.checksum);
    }
}

SELFTEST_CASE(copy_pages_both_ways, SELFTEST_SMALL)
{
    enum { N_PAGES = 3, N_CACHE_PAGES = 7, N_COMPONENTS = 3, PAGE_BYTES = 9280 };
    static const int64_t offsets[N_COMPONENTS + 1] = {0, 64, 8448, PAGE_BYTES};
    for (int to_cache = 0; to_cache < 2; to_cache++) {
        int32_t *pages = selftest_blank_ints(t, N_PAGES);
        selftest_distinct(t, pages, N_PAGES, N_CACHE_PAGES);
        copy_pages_args args = {
            .n_pages = N_PAGES,
            .n_components = N_COMPONENTS,
            .pages = pages,
            .offsets =
                memcpy(selftest_blank_ints(t, 2 * (int64_t)COUNT_OF(offsets)), offsets, sizeof offsets),
            .cache = selftest_random(t, FORMAT_F32, N_CACHE_PAGES * PAGE_BYTES / 4, -1, 1),
            .staged = selftest_random(t, FORMAT_F32, N_PAGES * PAGE_BYTES / 4, -1, 1),
            .n_cache_pages = N_CACHE_PAGES,
            .to_cache = to_cache};
        selftest_run(t, OP_COPY_PAGES, "portable/copy_pages", &args, sizeof args);
        selftest_expect_equal(t, "cache", args.cache);
        selftest_expect_equal(t, "staged", args.staged);
    }
}
