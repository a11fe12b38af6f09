#include "ops/cpu/kv_cache.h"
#include "ops/selftest/case.h"

#include <math.h>

enum { WIDTH = 128, CONTEXT_LIMIT = 1 << 20 };

/* ---- Inputs ---- */

/* Keys past each sequence's end, and pages that no sequence owns, hold NaN. */
static select_args make_args(selftest_context *t, batch_view batch, int32_t n_heads, int32_t pool,
                             int32_t top_k)
{
    select_args args = {.batch = batch, .n_heads = n_heads, .width = WIDTH, .pool = pool, .top_k = top_k};
    args.max_selected = top_k + pool - 1;
    args.queries = selftest_random(t, FORMAT_BF16, (int64_t)batch.n_tokens * n_heads * WIDTH, -1, 1);
    args.weights = selftest_random(t, FORMAT_F32, (int64_t)batch.n_tokens * n_heads, -1, 1);
    args.cache = selftest_pages(t, &batch, SELFTEST_AFTER_BATCH, WIDTH, pool);
    args.positions = selftest_blank_ints(t, (int64_t)batch.n_tokens * args.max_selected);
    args.counts = selftest_blank_ints(t, batch.n_tokens);
    return args;
}

static select_args with_fp8_keys(selftest_context *t, select_args args)
{
    args.cache = selftest_fp8_keys(t, &args.batch, SELFTEST_AFTER_BATCH, WIDTH, args.pool);
    return args;
}

static batch_view in_graph(batch_view batch)
{
    batch.max_length = CONTEXT_LIMIT;
    return batch;
}

static int32_t length_of(const select_args *args, int32_t row)
{
    return args->batch.token_info[row].slot == NO_SLOT ? 0 : args->batch.token_info[row].position + 1;
}

static bf16 *key_of(const select_args *args, int32_t row, int32_t key)
{
    return paged_row(args->cache, args->batch.pages + args->batch.token_info[row].first_page, key);
}

static void round_to_integers(bf16 *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = bf16_from_float(rintf(2 * bf16_to_float(values[i])));
}

/* With small integers, scores are exact in any order of summation, and often tie. */
static select_args with_exact_scores(select_args args)
{
    int64_t n_heads = (int64_t)args.batch.n_tokens * args.n_heads;
    round_to_integers((bf16 *)args.queries, n_heads * WIDTH);
    for (int64_t i = 0; i < n_heads; i++)
        ((float *)args.weights)[i] = rintf(3 * args.weights[i]);
    for (int32_t i = 0; i < args.batch.n_seqs; i++) {
        int32_t row = args.batch.seqs[i].first_row + args.batch.seqs[i].n_tokens - 1;
        for (int32_t key = 0; key < length_of(&args, row) / args.pool; key++)
            round_to_integers(key_of(&args, row, key), WIDTH);
    }
    return args;
}

/* One decode token, whose keys have exactly the given scores. A key holds its score in three BF16
 * parts, and each part has a head for either sign. */
static select_args with_scores(selftest_context *t, int32_t n_keys, int32_t top_k,
                               float (*score_of)(selftest_context *, int32_t))
{
    enum { N_PARTS = 3 };
    select_args args =
        make_args(t, SELFTEST_BATCH(t, {n_keys - 1, 1, SELFTEST_DECODE}), 2 * N_PARTS, 1, top_k);
    bf16 *query = memset((void *)args.queries, 0, sizeof(bf16) * args.n_heads * WIDTH);
    for (int32_t head = 0; head < args.n_heads; head++) {
        float sign = head < N_PARTS ? 1 : -1;
        query[head * WIDTH + head % N_PARTS] = bf16_from_float(sign);
        ((float *)args.weights)[head] = sign;
    }
    for (int32_t key = 0; key < n_keys; key++) {
        bf16 *parts = key_of(&args, 0, key);
        float rest = score_of(t, key);
        for (int32_t i = 0; i < N_PARTS; i++) {
            parts[i] = (bf16)(float_to_bits(rest) >> 16);
            rest -= bf16_to_float(parts[i]);
        }
    }
    return args;
}

/* ---- Checks ---- */

static void run(selftest_context *t, const select_args *args)
{
    double n_pairs = 0, n_keys_read = 0;
    for (int32_t row = 0; row < args->batch.n_tokens; row++) {
        int32_t n_keys = length_of(args, row) / args->pool;
        if (n_keys <= args->top_k / args->pool)
            continue;
        n_pairs += n_keys;
        n_keys_read += row < args->batch.n_decode_tokens ? n_keys : 0;
    }
    selftest_set_work(t, n_keys_read * args->cache.row_bytes, 2 * n_pairs * args->n_heads * WIDTH);
    selftest_run(t, OP_SELECT, SELFTEST_EACH(t, "hopper/select", "portable/select"), args, sizeof *args);
}

/* A row lists as many whole pools as it may, in rising order, and directly after them the tokens of its
 * incomplete pool. Returns the GPU's lists. */
static const int32_t *expect_valid_lists(selftest_context *t, const select_args *args)
{
    const int32_t *lists = selftest_fetch(t, args->positions), *counts = selftest_fetch(t, args->counts);
    int32_t pool = args->pool;
    for (int32_t row = 0; row < args->batch.n_tokens; row++) {
        const int32_t *list = lists + (int64_t)row * args->max_selected;
        int32_t length = length_of(args, row), n_pooled = MIN(length / pool, args->top_k / pool) * pool;
        int32_t count = n_pooled + length % pool;
        selftest_expect(t, counts[row] == count, "row %d lists %d, not %d", row, counts[row], count);
        for (int32_t i = 0, last = -1; i < count; last = list[i++]) {
            bool is_valid = i >= n_pooled ? list[i] == length - count + i
                            : i % pool    ? list[i] == last + 1
                                          : list[i] > last && list[i] % pool == 0 && list[i] + pool <= length;
            selftest_expect(t, is_valid, "row %d, of length %d, lists %d after %d", row, length, list[i],
                            last);
        }
    }
    return lists;
}

static void check_identical(selftest_context *t, select_args args)
{
    run(t, &args);
    const int32_t *lists = expect_valid_lists(t, &args);
    selftest_expect_equal(t, "counts", args.counts);
    for (int32_t row = 0; row < args.batch.n_tokens; row++) {
        for (int32_t i = 0; i < args.counts[row]; i++) {
            int64_t at = (int64_t)row * args.max_selected + i;
            selftest_expect(t, lists[at] == args.positions[at], "entry %d of row %d is %d, not %d", i, row,
                            lists[at], args.positions[at]);
        }
    }
}

static void check_exact(selftest_context *t, batch_view batch, int32_t n_heads, int32_t pool, int32_t top_k)
{
    check_identical(t, with_exact_scores(make_args(t, batch, n_heads, pool, top_k)));
}

static double true_score(const select_args *args, int32_t row, int32_t position)
{
    float key[WIDTH];
    load_index_key(key, args->cache, args->batch.pages + args->batch.token_info[row].first_page,
                   position / args->pool, WIDTH, DTYPE_BF16);
    double score = 0;
    for (int64_t head = (int64_t)row * args->n_heads; head < (row + 1LL) * args->n_heads; head++) {
        const bf16 *query = (const bf16 *)args->queries + head * WIDTH;
        double dot = 0;
        for (int32_t c = 0; c < WIDTH; c++)
            dot += (double)bf16_to_float(query[c]) * key[c];
        score += args->weights[head] * fmax(dot, 0);
    }
    return score;
}

/* With random inputs, the sides may differ only in keys whose scores are within rounding of each other.
 * Scores are about 10 in size. */
static void check_random(selftest_context *t, select_args args)
{
    const double rounding = 1e-4;
    run(t, &args);
    const int32_t *lists = expect_valid_lists(t, &args);
    selftest_expect_equal(t, "counts", args.counts);
    for (int32_t row = 0; row < args.batch.n_tokens; row++) {
        const int32_t *gpu = lists + (int64_t)row * args.max_selected;
        const int32_t *cpu = args.positions + (int64_t)row * args.max_selected;
        double lowest = INFINITY, highest = -INFINITY;
        for (int32_t i = 0, j = 0, count = args.counts[row]; i < count || j < count;) {
            int32_t ours = i < count ? gpu[i] : INT32_MAX, theirs = j < count ? cpu[j] : INT32_MAX;
            i += ours <= theirs;
            j += theirs <= ours;
            if (ours == theirs)
                continue;
            double score = true_score(&args, row, MIN(ours, theirs));
            lowest = fmin(lowest, score);
            highest = fmax(highest, score);
        }
        selftest_expect(t, highest - lowest <= rounding, "row %d differs in keys that score from %f to %f",
                        row, lowest, highest);
    }
}

/* ---- Shapes ---- */

/* In this batch, prefill tiles straddle sequences, and one crosses the length at which the top-k starts to
 * drop keys. */
static batch_view ragged_batch(selftest_context *t)
{
    return SELFTEST_BATCH(t, {700, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {17, 1, SELFTEST_DECODE},
                          {255, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {40, 37, SELFTEST_PREFILL},
                          {300, 1, SELFTEST_PREFILL}, {0, 6, SELFTEST_PREFILL}, {509, 7, SELFTEST_PREFILL});
}

SELFTEST_CASE(select_tokens, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 1, 50);
}

SELFTEST_CASE(select_pools_of_2_with_3_heads, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 3, 2, 51);
}

SELFTEST_CASE(select_pools_of_4, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 48);
}

SELFTEST_CASE(select_pools_of_8_with_70_heads, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 70, 8, 48);
}

SELFTEST_CASE(select_pools_of_16, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 16, 16);
}

SELFTEST_CASE(select_fewer_than_a_pool, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 3);
}

SELFTEST_CASE(select_everything_without_scoring, SELFTEST_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 2048);
}

SELFTEST_CASE(select_by_random_scores, SELFTEST_SMALL)
{
    check_random(t, make_args(t, ragged_batch(t), 32, 4, 48));
}

SELFTEST_CASE(select_reaches_pages_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_exact(t, ragged_batch(t), 32, 4, 48);
}

SELFTEST_CASE(select_splits_the_keys_of_a_short_piece, SELFTEST_SMALL)
{
    check_exact(t, SELFTEST_BATCH(t, {1022, 5, SELFTEST_PREFILL}), 32, 1, 700);
}

/* With this many rows, a block takes several tiles of keys in turn. */
SELFTEST_CASE(select_streams_the_keys_of_a_long_piece, SELFTEST_SMALL)
{
    check_exact(t, SELFTEST_BATCH(t, {0, 700, SELFTEST_PREFILL}, {1000, 20, SELFTEST_PREFILL}), 4, 1, 690);
}

/* There are more chunks of keys than warps, so a warp's share runs from one row into the next. */
SELFTEST_CASE(select_deals_out_uneven_rows, SELFTEST_SMALL)
{
    selftest_seq seqs[70];
    for (int32_t i = 0; i < (int32_t)COUNT_OF(seqs); i++)
        seqs[i] = (selftest_seq){selftest_below(t, i % 2 ? 60 : 5000), 1, SELFTEST_DECODE};
    check_exact(t, selftest_batch(t, seqs, COUNT_OF(seqs)), 4, 1, 20);
}

/* The tokens of an unfinished pool must not be lost, on either side of the length at which the top-k starts
 * to drop keys. */
SELFTEST_CASE(select_keeps_the_open_pool_in_prompts, SELFTEST_SMALL)
{
    check_exact(t, SELFTEST_BATCH(t, {1, 8, SELFTEST_PREFILL}, {2045, 8, SELFTEST_PREFILL}), 32, 4, 2048);
}

SELFTEST_CASE(select_keeps_the_open_pool_when_generating, SELFTEST_SMALL)
{
    selftest_seq seqs[16];
    for (int32_t i = 0; i < 16; i++)
        seqs[i] = (selftest_seq){(i < 8 ? 1 : 2045) + i % 8, 1, SELFTEST_DECODE};
    check_exact(t, in_graph(selftest_batch(t, seqs, 16)), 32, 4, 2048);
}

/* One row uses its cluster, one leaves most of it idle, and one is padding. */
SELFTEST_CASE(select_long_and_short_rows_in_a_graph, SELFTEST_SMALL)
{
    batch_view batch =
        SELFTEST_BATCH(t, {99, 1, SELFTEST_DECODE}, {17001, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING});
    check_exact(t, in_graph(batch), 32, 2, 64);
}

/* Scores for all of these rows at the context limit would take 540 MB. */
SELFTEST_CASE(select_works_within_a_bounded_workspace, SELFTEST_SMALL)
{
    enum { N_GENERATING = 70 };
    selftest_seq seqs[N_GENERATING + 1] = {[N_GENERATING] = {20, 65, SELFTEST_PREFILL}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (selftest_seq){selftest_below(t, 100), 1, SELFTEST_DECODE};
    select_args args = make_args(t, in_graph(selftest_batch(t, seqs, N_GENERATING + 1)), 32, 1, 24);
    check_identical(t, with_exact_scores(args));

    args.batch.n_tokens = 16384;
    size_t n_bytes = selftest_scratch_bytes(t, &args);
    selftest_expect(t, n_bytes <= (size_t)256 << 20, "a large step would take %zu bytes", n_bytes);
}

/* ---- FP8 keys, whose scales differ 128-fold ---- */

static void check_fp8(selftest_context *t, batch_view batch, int32_t n_heads, int32_t pool, int32_t top_k)
{
    check_random(t, with_fp8_keys(t, make_args(t, batch, n_heads, pool, top_k)));
}

/* The fault: a prefill chunk and a decode token read the packed keys differently. */
SELFTEST_CASE(select_fp8_after_cached_tokens_beside_a_decode, SELFTEST_SMALL)
{
    check_fp8(t, SELFTEST_BATCH(t, {265, 1, SELFTEST_DECODE}, {256, 10, SELFTEST_PREFILL}), 32, 1, 50);
}

SELFTEST_CASE(select_fp8_pools_of_4_beyond_4_gib, SELFTEST_SMALL)
{
    selftest_place_state_far(t);
    check_fp8(t, ragged_batch(t), 32, 4, 48);
}

SELFTEST_CASE(select_fp8_pools_of_16_with_70_heads, SELFTEST_SMALL)
{
    check_fp8(t, ragged_batch(t), 70, 16, 64);
}

SELFTEST_CASE(select_fp8_streams_the_keys_of_a_long_piece, SELFTEST_SMALL)
{
    check_fp8(t, SELFTEST_BATCH(t, {0, 690, SELFTEST_PREFILL}, {1000, 20, SELFTEST_PREFILL}), 4, 1, 690);
}

/* ---- Distributions of scores ---- */

static float crowded_and_rising(selftest_context *t, int32_t key)
{
    (void)t;
    return 1 + (float)key * 0x1p-23F;
}

/* Candidates must not be dropped when thousands fall in one bin. */
SELFTEST_CASE(select_among_crowded_scores, SELFTEST_SMALL)
{
    check_identical(t, with_scores(t, 9000, 2048, crowded_and_rising));
}

static float few_winners_among_zeros(selftest_context *t, int32_t key)
{
    return key % 121 == 120 ? selftest_uniform(t, 1, 2) : key % 2 ? 0.0F : -0.0F;
}

SELFTEST_CASE(select_breaks_ties_to_the_lowest, SELFTEST_SMALL)
{
    check_identical(t, with_scores(t, 6050, 2048, few_winners_among_zeros));
}

SELFTEST_CASE(select_breaks_ties_alike_in_100_runs, SELFTEST_LARGE)
{
    select_args args = with_scores(t, 6050, 2048, few_winners_among_zeros);
    for (int i = 0; i < 100; i++) {
        selftest_resend(t, memset(args.positions, 0xFF, args.max_selected * sizeof *args.positions));
        check_identical(t, args);
    }
}

SELFTEST_CASE(select_breaks_ties_across_a_cluster, SELFTEST_SMALL)
{
    check_identical(t, with_scores(t, 8300, 7001, few_winners_among_zeros));
}

static float any_size_and_sign(selftest_context *t, int32_t key)
{
    (void)key;
    return ldexpf(selftest_uniform(t, -1, 1), selftest_below(t, 120) - 60);
}

SELFTEST_CASE(select_cuts_among_negative_scores, SELFTEST_SMALL)
{
    check_identical(t, with_scores(t, 1001, 800, any_size_and_sign));
}

SELFTEST_CASE(select_all_but_one, SELFTEST_SMALL)
{
    check_identical(t, with_scores(t, 1001, 1000, any_size_and_sign));
}

SELFTEST_CASE(select_lists_validly_when_scores_are_not_finite, SELFTEST_SMALL)
{
    select_args args = make_args(t, ragged_batch(t), 32, 4, 48);
    for (int32_t row = 0; row < args.batch.n_tokens; row++)
        ((float *)args.weights)[(int64_t)row * args.n_heads] = row % 3 == 0   ? NAN
                                                               : row % 3 == 1 ? INFINITY
                                                                              : -INFINITY;
    run(t, &args);
    expect_valid_lists(t, &args);
}

/* ---- Real shapes ---- */

static batch_view real_batch(selftest_context *t)
{
    enum { N_GENERATING = 100 };
    selftest_seq seqs[N_GENERATING + 2] = {[N_GENERATING] = {1801, 1500, SELFTEST_PREFILL},
                                           {12002, 333, SELFTEST_PREFILL}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (selftest_seq){selftest_below(t, i % 10 ? 9000 : 70000), 1, SELFTEST_DECODE};
    return selftest_batch(t, seqs, N_GENERATING + 2);
}

SELFTEST_CASE(select_real_tokens, SELFTEST_REAL)
{
    check_exact(t, real_batch(t), 32, 1, 2048);
}

SELFTEST_CASE(select_real_pools, SELFTEST_LARGE)
{
    check_exact(t, real_batch(t), 32, 4, 2048);
}

SELFTEST_CASE(select_real_random_scores, SELFTEST_LARGE)
{
    check_random(t, make_args(t, real_batch(t), 32, 1, 2048));
}

SELFTEST_CASE(select_fp8_real_tokens, SELFTEST_LARGE)
{
    check_fp8(t, real_batch(t), 32, 1, 2048);
}

SELFTEST_CASE(select_fp8_real_pools, SELFTEST_REAL)
{
    check_fp8(t, real_batch(t), 32, 4, 2048);
}

/* Launch shapes must cover more pools than a grid's side can count, and the whole context. */
SELFTEST_CASE(select_pools_up_to_the_context_limit, SELFTEST_LARGE)
{
    batch_view batch =
        SELFTEST_BATCH(t, {262143, 1, SELFTEST_DECODE}, {CONTEXT_LIMIT - 1, 1, SELFTEST_DECODE},
                       {262144 - 9, 20, SELFTEST_PREFILL});
    check_exact(t, batch, 32, 4, 2048);
}

SELFTEST_CASE(select_tokens_at_the_context_limit, SELFTEST_LARGE)
{
    batch_view batch = SELFTEST_BATCH(t, {CONTEXT_LIMIT - 1, 1, SELFTEST_DECODE},
                                      {CONTEXT_LIMIT - 70, 70, SELFTEST_PREFILL});
    check_exact(t, batch, 32, 1, 2048);
}

/* ---- Context parallelism ---- */

/* `args` has pools of n tokens, and so pages of 64 / n keys. This searches them as a rank does its shard. */
static select_args on_a_shard(selftest_context *t, select_args args)
{
    batch_token *tokens = (batch_token *)selftest_blank_ints(
        t, args.batch.n_tokens * (int64_t)(sizeof *tokens / sizeof(int32_t)));
    for (int32_t row = 0; row < args.batch.n_tokens; row++) {
        int32_t n_keys = count_visible_keys(args.batch.token_info[row], args.pool);
        tokens[row] = args.batch.token_info[row];
        tokens[row].position = MAX(n_keys - 1, 0);
        tokens[row].slot = n_keys > 0 ? tokens[row].slot : NO_SLOT;
    }
    args.batch.token_info = tokens;
    args.batch.max_length /= args.pool;
    args.pool = 1;
    args.has_logits = true;
    args.logits = selftest_blank(t, FORMAT_F32, (int64_t)args.batch.n_tokens * args.max_selected);
    return args;
}

static void check_shard(selftest_context *t, batch_view batch, int32_t page_keys, int32_t top_k)
{
    select_args args =
        on_a_shard(t, with_exact_scores(make_args(t, batch, 32, PAGE_TOKENS / page_keys, top_k)));
    check_identical(t, args);
    selftest_expect_close(t, "logits", args.logits, 0);
}

/* Tokens see from none to many more keys than they select. A rank of 8 has 8 keys in a page, or 2 with
 * GLM-5.3-Flash's pools, and a rank of 16 then has one. */
SELFTEST_CASE(select_reports_the_logits_of_a_shard, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {2000, 1, SELFTEST_DECODE}, {40, 1, SELFTEST_DECODE},
                                      {0, 1, SELFTEST_PADDING}, {5, 12}, {195, 9});
    check_shard(t, batch, 8, 24);
    check_shard(t, batch, 2, 5);
    check_shard(t, batch, 1, 2);
}

/* The longest context is spread over a cluster, or cut into slices. */
SELFTEST_CASE(select_reports_the_logits_of_a_long_shard, SELFTEST_LARGE)
{
    check_shard(t, SELFTEST_BATCH(t, {70001, 1, SELFTEST_DECODE}, {0, 21}, {4090, 37}), 32, 2048);
}

/* Every key is selected, so rounding cannot change the lists. */
SELFTEST_CASE(select_on_a_shard_of_fp8_keys, SELFTEST_SMALL)
{
    batch_view batch = SELFTEST_BATCH(t, {2100, 1, SELFTEST_DECODE}, {0, 1, SELFTEST_PADDING}, {317, 6});
    select_args args = on_a_shard(t, with_fp8_keys(t, make_args(t, batch, 32, PAGE_TOKENS / 2, 70)));
    check_identical(t, args);
    selftest_expect_close(t, "logits", args.logits, 1e-5);
}

/* ---- Timing ---- */

static void time_generating(selftest_context *t, int32_t n_tokens, int32_t length, int32_t pool,
                            int32_t max_length)
{
    batch_view batch = selftest_batch_of(t, n_tokens, (selftest_seq){length - 1, 1, SELFTEST_DECODE});
    batch.max_length = max_length;
    select_args args = make_args(t, batch, 32, pool, 2048);
    run(t, &args);
}

static void time_prompt(selftest_context *t, int32_t position, int32_t n_tokens, int32_t pool)
{
    select_args args =
        make_args(t, SELFTEST_BATCH(t, {position, n_tokens, SELFTEST_PREFILL}), 32, pool, 2048);
    run(t, &args);
}

static void time_fp8(selftest_context *t, int32_t n_seqs, selftest_seq each, int32_t pool)
{
    select_args args = with_fp8_keys(t, make_args(t, selftest_batch_of(t, n_seqs, each), 32, pool, 2048));
    run(t, &args);
}

#define TIMED(name, call)                                                                                    \
    SELFTEST_CASE(select_time_##name, SELFTEST_TIMED)                                                        \
    {                                                                                                        \
        call;                                                                                                \
    }

TIMED(1_row_too_short_to_score, time_generating(t, 1, 1024, 4, CONTEXT_LIMIT))
TIMED(1_row_of_1k_pools, time_generating(t, 1, 4096, 4, CONTEXT_LIMIT))
TIMED(1_row_of_1k_pools_without_cluster, time_generating(t, 1, 4096, 4, 4096))
TIMED(1_row_of_8k_pools, time_generating(t, 1, 32768, 4, CONTEXT_LIMIT))
TIMED(1_row_of_32k_pools, time_generating(t, 1, 131072, 4, CONTEXT_LIMIT))
TIMED(1_row_of_1m_tokens, time_generating(t, 1, CONTEXT_LIMIT, 1, CONTEXT_LIMIT))
TIMED(128_rows_of_2k_pools, time_generating(t, 128, 8192, 4, CONTEXT_LIMIT))
TIMED(128_rows_of_8k_tokens, time_generating(t, 128, 8192, 1, 202752))
TIMED(128_rows_of_8k_tokens_in_two_passes, time_generating(t, 128, 8192, 1, CONTEXT_LIMIT))
TIMED(prompt_of_8k_tokens, time_prompt(t, 0, 8192, 1))
TIMED(prompt_of_8k_tokens_pooled, time_prompt(t, 0, 8192, 4))
TIMED(prompt_up_to_128k_tokens_pooled, time_prompt(t, 131072 - 8192, 8192, 4))
TIMED(fp8_1_row_of_1m_tokens, time_fp8(t, 1, (selftest_seq){CONTEXT_LIMIT - 1, 1, SELFTEST_DECODE}, 1))
TIMED(fp8_128_rows_of_8k_tokens, time_fp8(t, 128, (selftest_seq){8191, 1, SELFTEST_DECODE}, 1))
TIMED(fp8_prompt_of_8k_tokens, time_fp8(t, 1, (selftest_seq){0, 8192, SELFTEST_PREFILL}, 1))
