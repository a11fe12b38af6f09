#include "ops/cpu/cached.h"
#include "ops/twin.h"

#include <math.h>

enum { WIDTH = 128, CONTEXT_LIMIT = 1 << 20 };

/* ---- Inputs ---- */

/* Keys past each sequence's end, and pages that no sequence owns, hold NaN. */
static select_args make_args(twin *t, batch_view batch, int32_t n_heads, int32_t pool, int32_t top_k)
{
    select_args args = {.batch = batch, .n_heads = n_heads, .width = WIDTH, .pool = pool, .top_k = top_k};
    args.max_selected = top_k + pool - 1;
    args.queries = twin_random(t, FORMAT_BF16, (int64_t)batch.n_rows * n_heads * WIDTH, -1, 1);
    args.weights = twin_random(t, FORMAT_F32, (int64_t)batch.n_rows * n_heads, -1, 1);
    args.cache = twin_pages(t, &batch, TWIN_AFTER_BATCH, WIDTH, pool);
    args.positions = twin_blank_ints(t, (int64_t)batch.n_rows * args.max_selected);
    args.counts = twin_blank_ints(t, batch.n_rows);
    return args;
}

static select_args with_fp8_keys(twin *t, select_args args)
{
    args.cache = twin_fp8_keys(t, &args.batch, TWIN_AFTER_BATCH, WIDTH, args.pool);
    return args;
}

static batch_view in_graph(batch_view batch)
{
    batch.max_length = CONTEXT_LIMIT;
    return batch;
}

static int32_t length_of(const select_args *args, int32_t row)
{
    return args->batch.rows[row].slot == NO_SLOT ? 0 : args->batch.rows[row].position + 1;
}

static bf16 *key_of(const select_args *args, int32_t row, int32_t key)
{
    return paged_row(args->cache, args->batch.pages + args->batch.rows[row].first_page, key);
}

static void round_to_integers(bf16 *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = bf16_from_float(rintf(2 * bf16_to_float(values[i])));
}

/* With small integers, scores are exact in any order of summation, and often tie. */
static select_args with_exact_scores(select_args args)
{
    int64_t n_heads = (int64_t)args.batch.n_rows * args.n_heads;
    round_to_integers((bf16 *)args.queries, n_heads * WIDTH);
    for (int64_t i = 0; i < n_heads; i++)
        ((float *)args.weights)[i] = rintf(3 * args.weights[i]);
    for (int32_t i = 0; i < args.batch.n_seqs; i++) {
        int32_t row = args.batch.seqs[i].first_row + args.batch.seqs[i].n_rows - 1;
        for (int32_t key = 0; key < length_of(&args, row) / args.pool; key++)
            round_to_integers(key_of(&args, row, key), WIDTH);
    }
    return args;
}

/* One generating row, whose keys have exactly the given scores. A key holds its score in three BF16
 * parts, and each part has a head for either sign. */
static select_args with_scores(twin *t, int32_t n_keys, int32_t top_k, float (*score_of)(twin *, int32_t))
{
    enum { N_PARTS = 3 };
    select_args args = make_args(t, TWIN_BATCH(t, {n_keys - 1, 1, TWIN_GENERATING}), 2 * N_PARTS, 1, top_k);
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

static void run(twin *t, const select_args *args)
{
    double n_pairs = 0, n_keys_read = 0;
    for (int32_t row = 0; row < args->batch.n_rows; row++) {
        int32_t n_keys = length_of(args, row) / args->pool;
        if (n_keys <= args->top_k / args->pool)
            continue;
        n_pairs += n_keys;
        n_keys_read += row < args->batch.n_generating ? n_keys : 0;
    }
    twin_set_work(t, n_keys_read * args->cache.row_bytes, 2 * n_pairs * args->n_heads * WIDTH);
    twin_run(t, OP_SELECT, TWIN_EACH(t, "hopper/select", "portable/select"), args, sizeof *args);
}

/* A row lists as many whole pools as it may, in rising order, and directly after them its open pool.
 * Returns the GPU's lists. */
static const int32_t *expect_valid_lists(twin *t, const select_args *args)
{
    const int32_t *lists = twin_fetch(t, args->positions), *counts = twin_fetch(t, args->counts);
    int32_t pool = args->pool;
    for (int32_t row = 0; row < args->batch.n_rows; row++) {
        const int32_t *list = lists + (int64_t)row * args->max_selected;
        int32_t length = length_of(args, row), n_pooled = MIN(length / pool, args->top_k / pool) * pool;
        int32_t count = n_pooled + length % pool;
        twin_expect(t, counts[row] == count, "row %d lists %d, not %d", row, counts[row], count);
        for (int32_t i = 0, last = -1; i < count; last = list[i++]) {
            bool is_valid = i >= n_pooled ? list[i] == length - count + i
                            : i % pool    ? list[i] == last + 1
                                          : list[i] > last && list[i] % pool == 0 && list[i] + pool <= length;
            twin_expect(t, is_valid, "row %d, of length %d, lists %d after %d", row, length, list[i], last);
        }
    }
    return lists;
}

static void check_identical(twin *t, select_args args)
{
    run(t, &args);
    const int32_t *lists = expect_valid_lists(t, &args);
    twin_expect_equal(t, "counts", args.counts);
    for (int32_t row = 0; row < args.batch.n_rows; row++) {
        for (int32_t i = 0; i < args.counts[row]; i++) {
            int64_t at = (int64_t)row * args.max_selected + i;
            twin_expect(t, lists[at] == args.positions[at], "entry %d of row %d is %d, not %d", i, row,
                        lists[at], args.positions[at]);
        }
    }
}

static void check_exact(twin *t, batch_view batch, int32_t n_heads, int32_t pool, int32_t top_k)
{
    check_identical(t, with_exact_scores(make_args(t, batch, n_heads, pool, top_k)));
}

static double true_score(const select_args *args, int32_t row, int32_t position)
{
    float key[WIDTH];
    load_index_key(key, args->cache, args->batch.pages + args->batch.rows[row].first_page,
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
static void check_random(twin *t, select_args args)
{
    const double rounding = 1e-4;
    run(t, &args);
    const int32_t *lists = expect_valid_lists(t, &args);
    twin_expect_equal(t, "counts", args.counts);
    for (int32_t row = 0; row < args.batch.n_rows; row++) {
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
        twin_expect(t, highest - lowest <= rounding, "row %d differs in keys that score from %f to %f", row,
                    lowest, highest);
    }
}

/* ---- Shapes ---- */

/* Its prompts' tiles straddle sequences, and one crosses the length at which choosing starts. */
static batch_view ragged_batch(twin *t)
{
    return TWIN_BATCH(t, {700, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {17, 1, TWIN_GENERATING},
                      {255, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING}, {40, 37, TWIN_PROMPT},
                      {300, 1, TWIN_PROMPT}, {0, 6, TWIN_PROMPT}, {509, 7, TWIN_PROMPT});
}

TWIN_CASE(select_tokens, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 1, 50);
}

TWIN_CASE(select_pools_of_2_with_3_heads, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 3, 2, 51);
}

TWIN_CASE(select_pools_of_4, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 48);
}

TWIN_CASE(select_pools_of_8_with_70_heads, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 70, 8, 48);
}

TWIN_CASE(select_pools_of_16, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 16, 16);
}

TWIN_CASE(select_fewer_than_a_pool, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 3);
}

TWIN_CASE(select_everything_without_scoring, TWIN_SMALL)
{
    check_exact(t, ragged_batch(t), 32, 4, 2048);
}

TWIN_CASE(select_by_random_scores, TWIN_SMALL)
{
    check_random(t, make_args(t, ragged_batch(t), 32, 4, 48));
}

TWIN_CASE(select_reaches_pages_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_exact(t, ragged_batch(t), 32, 4, 48);
}

TWIN_CASE(select_splits_the_keys_of_a_short_piece, TWIN_SMALL)
{
    check_exact(t, TWIN_BATCH(t, {1022, 5, TWIN_PROMPT}), 32, 1, 700);
}

/* With this many rows, a block takes several tiles of keys in turn. */
TWIN_CASE(select_streams_the_keys_of_a_long_piece, TWIN_SMALL)
{
    check_exact(t, TWIN_BATCH(t, {0, 700, TWIN_PROMPT}, {1000, 20, TWIN_PROMPT}), 4, 1, 690);
}

/* There are more chunks of keys than warps, so a warp's share runs from one row into the next. */
TWIN_CASE(select_deals_out_uneven_rows, TWIN_SMALL)
{
    twin_seq seqs[70];
    for (int32_t i = 0; i < (int32_t)COUNT_OF(seqs); i++)
        seqs[i] = (twin_seq){twin_below(t, i % 2 ? 60 : 5000), 1, TWIN_GENERATING};
    check_exact(t, twin_batch(t, seqs, COUNT_OF(seqs)), 4, 1, 20);
}

/* The tokens of an unfinished pool must not be lost, on either side of the length where choosing starts. */
TWIN_CASE(select_keeps_the_open_pool_in_prompts, TWIN_SMALL)
{
    check_exact(t, TWIN_BATCH(t, {1, 8, TWIN_PROMPT}, {2045, 8, TWIN_PROMPT}), 32, 4, 2048);
}

TWIN_CASE(select_keeps_the_open_pool_when_generating, TWIN_SMALL)
{
    twin_seq seqs[16];
    for (int32_t i = 0; i < 16; i++)
        seqs[i] = (twin_seq){(i < 8 ? 1 : 2045) + i % 8, 1, TWIN_GENERATING};
    check_exact(t, in_graph(twin_batch(t, seqs, 16)), 32, 4, 2048);
}

/* One row uses its cluster, one leaves most of it idle, and one is padding. */
TWIN_CASE(select_long_and_short_rows_in_a_graph, TWIN_SMALL)
{
    batch_view batch =
        TWIN_BATCH(t, {99, 1, TWIN_GENERATING}, {17001, 1, TWIN_GENERATING}, {0, 1, TWIN_PADDING});
    check_exact(t, in_graph(batch), 32, 2, 64);
}

/* Scores for all of these rows at the context limit would take 540 MB. */
TWIN_CASE(select_works_within_a_bounded_workspace, TWIN_SMALL)
{
    enum { N_GENERATING = 70 };
    twin_seq seqs[N_GENERATING + 1] = {[N_GENERATING] = {20, 65, TWIN_PROMPT}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (twin_seq){twin_below(t, 100), 1, TWIN_GENERATING};
    select_args args = make_args(t, in_graph(twin_batch(t, seqs, N_GENERATING + 1)), 32, 1, 24);
    check_identical(t, with_exact_scores(args));

    args.batch.n_rows = 16384;
    size_t n_bytes = twin_scratch_bytes(t, &args);
    twin_expect(t, n_bytes <= (size_t)256 << 20, "a large step would take %zu bytes", n_bytes);
}

/* ---- FP8 keys, whose scales differ 128-fold ---- */

static void check_fp8(twin *t, batch_view batch, int32_t n_heads, int32_t pool, int32_t top_k)
{
    check_random(t, with_fp8_keys(t, make_args(t, batch, n_heads, pool, top_k)));
}

/* The fault: a prompt's piece and a generating row read the packed keys differently. */
TWIN_CASE(select_fp8_after_cached_tokens_beside_a_decode, TWIN_SMALL)
{
    check_fp8(t, TWIN_BATCH(t, {265, 1, TWIN_GENERATING}, {256, 10, TWIN_PROMPT}), 32, 1, 50);
}

TWIN_CASE(select_fp8_pools_of_4_beyond_4_gib, TWIN_SMALL)
{
    twin_place_state_far(t);
    check_fp8(t, ragged_batch(t), 32, 4, 48);
}

TWIN_CASE(select_fp8_pools_of_16_with_70_heads, TWIN_SMALL)
{
    check_fp8(t, ragged_batch(t), 70, 16, 64);
}

TWIN_CASE(select_fp8_streams_the_keys_of_a_long_piece, TWIN_SMALL)
{
    check_fp8(t, TWIN_BATCH(t, {0, 690, TWIN_PROMPT}, {1000, 20, TWIN_PROMPT}), 4, 1, 690);
}

/* ---- Distributions of scores ---- */

static float crowded_and_rising(twin *t, int32_t key)
{
    (void)t;
    return 1 + (float)key * 0x1p-23F;
}

/* Candidates must not be dropped when thousands fall in one bin. */
TWIN_CASE(select_among_crowded_scores, TWIN_SMALL)
{
    check_identical(t, with_scores(t, 9000, 2048, crowded_and_rising));
}

static float few_winners_among_zeros(twin *t, int32_t key)
{
    return key % 121 == 120 ? twin_uniform(t, 1, 2) : key % 2 ? 0.0F : -0.0F;
}

TWIN_CASE(select_breaks_ties_to_the_lowest, TWIN_SMALL)
{
    check_identical(t, with_scores(t, 6050, 2048, few_winners_among_zeros));
}

TWIN_CASE(select_breaks_ties_alike_in_100_runs, TWIN_LARGE)
{
    select_args args = with_scores(t, 6050, 2048, few_winners_among_zeros);
    for (int i = 0; i < 100; i++) {
        twin_resend(t, memset(args.positions, 0xFF, args.max_selected * sizeof *args.positions));
        check_identical(t, args);
    }
}

TWIN_CASE(select_breaks_ties_across_a_cluster, TWIN_SMALL)
{
    check_identical(t, with_scores(t, 8300, 7001, few_winners_among_zeros));
}

static float any_size_and_sign(twin *t, int32_t key)
{
    (void)key;
    return ldexpf(twin_uniform(t, -1, 1), twin_below(t, 120) - 60);
}

TWIN_CASE(select_cuts_among_negative_scores, TWIN_SMALL)
{
    check_identical(t, with_scores(t, 1001, 800, any_size_and_sign));
}

TWIN_CASE(select_all_but_one, TWIN_SMALL)
{
    check_identical(t, with_scores(t, 1001, 1000, any_size_and_sign));
}

TWIN_CASE(select_lists_validly_when_scores_are_not_finite, TWIN_SMALL)
{
    select_args args = make_args(t, ragged_batch(t), 32, 4, 48);
    for (int32_t row = 0; row < args.batch.n_rows; row++)
        ((float *)args.weights)[(int64_t)row * args.n_heads] = row % 3 == 0   ? NAN
                                                               : row % 3 == 1 ? INFINITY
                                                                              : -INFINITY;
    run(t, &args);
    expect_valid_lists(t, &args);
}

/* ---- Real shapes ---- */

static batch_view real_batch(twin *t)
{
    enum { N_GENERATING = 100 };
    twin_seq seqs[N_GENERATING + 2] = {[N_GENERATING] = {1801, 1500, TWIN_PROMPT}, {12002, 333, TWIN_PROMPT}};
    for (int32_t i = 0; i < N_GENERATING; i++)
        seqs[i] = (twin_seq){twin_below(t, i % 10 ? 9000 : 70000), 1, TWIN_GENERATING};
    return twin_batch(t, seqs, N_GENERATING + 2);
}

TWIN_CASE(select_real_tokens, TWIN_REAL)
{
    check_exact(t, real_batch(t), 32, 1, 2048);
}

TWIN_CASE(select_real_pools, TWIN_LARGE)
{
    check_exact(t, real_batch(t), 32, 4, 2048);
}

TWIN_CASE(select_real_random_scores, TWIN_LARGE)
{
    check_random(t, make_args(t, real_batch(t), 32, 1, 2048));
}

TWIN_CASE(select_fp8_real_tokens, TWIN_LARGE)
{
    check_fp8(t, real_batch(t), 32, 1, 2048);
}

TWIN_CASE(select_fp8_real_pools, TWIN_REAL)
{
    check_fp8(t, real_batch(t), 32, 4, 2048);
}

/* Launch shapes must cover more pools than a grid's side can count, and the whole context. */
TWIN_CASE(select_pools_up_to_the_context_limit, TWIN_LARGE)
{
    batch_view batch = TWIN_BATCH(t, {262143, 1, TWIN_GENERATING}, {CONTEXT_LIMIT - 1, 1, TWIN_GENERATING},
                                  {262144 - 9, 20, TWIN_PROMPT});
    check_exact(t, batch, 32, 4, 2048);
}

TWIN_CASE(select_tokens_at_the_context_limit, TWIN_LARGE)
{
    batch_view batch =
        TWIN_BATCH(t, {CONTEXT_LIMIT - 1, 1, TWIN_GENERATING}, {CONTEXT_LIMIT - 70, 70, TWIN_PROMPT});
    check_exact(t, batch, 32, 1, 2048);
}

/* ---- Timing ---- */

static void time_generating(twin *t, int32_t n_rows, int32_t length, int32_t pool, int32_t max_length)
{
    batch_view batch = twin_batch_of(t, n_rows, (twin_seq){length - 1, 1, TWIN_GENERATING});
    batch.max_length = max_length;
    select_args args = make_args(t, batch, 32, pool, 2048);
    run(t, &args);
}

static void time_prompt(twin *t, int32_t position, int32_t n_rows, int32_t pool)
{
    select_args args = make_args(t, TWIN_BATCH(t, {position, n_rows, TWIN_PROMPT}), 32, pool, 2048);
    run(t, &args);
}

static void time_fp8(twin *t, int32_t n_seqs, twin_seq each, int32_t pool)
{
    select_args args = with_fp8_keys(t, make_args(t, twin_batch_of(t, n_seqs, each), 32, pool, 2048));
    run(t, &args);
}

#define TIMED(name, call)                                                                                    \
    TWIN_CASE(select_time_##name, TWIN_TIMED)                                                                \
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
TIMED(fp8_1_row_of_1m_tokens, time_fp8(t, 1, (twin_seq){CONTEXT_LIMIT - 1, 1, TWIN_GENERATING}, 1))
TIMED(fp8_128_rows_of_8k_tokens, time_fp8(t, 128, (twin_seq){8191, 1, TWIN_GENERATING}, 1))
TIMED(fp8_prompt_of_8k_tokens, time_fp8(t, 1, (twin_seq){0, 8192, TWIN_PROMPT}, 1))
