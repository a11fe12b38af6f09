/* Sparse attention and its indexer on the CPU, against their definitions. */
#include "ops/cpu_fixture.h"

#include <sys/mman.h>

enum { SLOT = 1 };

static rope_view random_rope(int32_t width, bool interleaved)
{
    return (rope_view){random_floats(width / 2, 0, 1), width, interleaved};
}

static void exact_rotate(double *x, const rope_view *rope, int32_t position)
{
    double *before = copy_of(x, rope->width * sizeof *x);
    int32_t half = rope->width / 2;
    for (int32_t i = 0; i < rope->width; i++) {
        int32_t pair = rope->interleaved ? i / 2 : i % half;
        int32_t partner = rope->interleaved ? i ^ 1 : (i + half) % rope->width;
        double angle = (float)position * rope->frequencies[pair];
        x[i] = before[i] * cos(angle) + (partner > i ? -1 : 1) * before[partner] * sin(angle);
    }
}

/* Writes random rows for a slot's first n_tokens. */
static void fill_cache(paged_view cache, const page_table *table, int32_t slot, int32_t n_tokens,
                       int32_t width)
{
    for (int32_t row = 0; row < n_tokens; row++)
        for (int32_t i = 0; i < width; i++)
            set(cached_row(cache, table, slot, row), i, random_between(-1, 1));
}

/* ---- Storing and rotating ---- */

static void check_store_latent(void)
{
    enum { Q_RANK = 19, KV_RANK = 45, N_ROWS = 8 };
    for (int32_t variant = 0; variant < 3; variant++) {
        page_table table = shuffled_pages(100);
        rope_view rope = random_rope(variant > 0 ? 6 : 0, variant == 1);
        int32_t width = KV_RANK + rope.width;
        store_latent_args a = {BATCH(&table, {0, 1, NO_SLOT}, {60, N_ROWS - 1, SLOT}),
                               random_tensor((int64_t)N_ROWS * Q_RANK),
                               random_tensor((int64_t)N_ROWS * width),
                               random_floats(Q_RANK, 0.5F, 1.5F),
                               random_floats(KV_RANK, 0.5F, 1.5F),
                               blank_pages(&table, width, 1),
                               rope,
                               Q_RANK,
                               KV_RANK,
                               .norm_eps = 0.01F};
        double *queries = doubles_of(a.q_latent, 0, (int64_t)N_ROWS * Q_RANK);
        run_op(OP_STORE_LATENT, &a);
        for (int64_t row = 1; row < N_ROWS; row++) {
            int32_t position = a.batch.token_info[row].position;
            double *kv = doubles_of(a.kv, row * width, width);
            exact_rms_norm(queries + row * Q_RANK, a.q_norm, Q_RANK, a.norm_eps);
            exact_rms_norm(kv, a.kv_norm, KV_RANK, a.norm_eps);
            exact_rotate(kv + KV_RANK, &rope, position);
            expect_values(a.q_latent, row * Q_RANK, queries + row * Q_RANK, Q_RANK);
            expect_values(cached_row(a.cache, &table, SLOT, position), 0, kv, width);
            memset(cached_row(a.cache, &table, SLOT, position), 0xFF,
                   (size_t)width * dtype_bytes(fixture.type));
        }
        expect_poison(a.cache.base, table.n_pages * a.cache.page_bytes);
    }
}

TEST(store_latent_writes_its_rows_and_no_others)
{
    in_each_type(check_store_latent);
}

static void check_rotate(void)
{
    enum { N_ROWS = 3, N_HEADS = 5, HEAD_WIDTH = 17, N_VALUES = N_ROWS * N_HEADS * HEAD_WIDTH };
    for (int interleaved = 0; interleaved < 2; interleaved++) {
        rotate_args a = {BATCH(NULL, {1000000, 1, 0}, {7, 2, 1}),
                         random_tensor(N_VALUES),
                         random_rope(10, interleaved),
                         N_HEADS,
                         HEAD_WIDTH,
                         4};
        double *exact = doubles_of(a.x, 0, N_VALUES);
        for (int64_t head = 0; head < (int64_t)N_ROWS * N_HEADS; head++)
            exact_rotate(exact + head * HEAD_WIDTH + a.first_channel, &a.rope,
                         a.batch.token_info[head / N_HEADS].position);
        run_op(OP_ROTATE, &a);
        expect_values(a.x, 0, exact, N_VALUES);
    }
}

TEST(rotate_turns_either_pairing)
{
    in_each_type(check_rotate);
}

enum { KEY_WIDTH = 23, KEYS_LENGTH = 75 };

static double *exact_key(const store_keys_args *a, int32_t position)
{
    double *key = doubles_of(a->keys, (int64_t)position * KEY_WIDTH, KEY_WIDTH), mean = 0;
    for (int i = 0; i < KEY_WIDTH; i++)
        mean += key[i] / KEY_WIDTH;
    for (int i = 0; i < KEY_WIDTH; i++)
        key[i] -= mean;
    exact_rms_norm(key, a->norm, KEY_WIDTH, a->norm_eps);
    for (int i = 0; i < KEY_WIDTH; i++)
        key[i] += a->norm_bias[i];
    exact_rotate(key, &a->rope, position);
    return key;
}

/* Each key is rounded before pooling, and their sum after it. */
static void expect_pooled_key(const store_keys_args *a, const void *cached, int32_t first)
{
    for (int64_t channel = 0; channel < KEY_WIDTH; channel++) {
        double sum = 0, size = 0, total = 0;
        for (int32_t i = 0; i < a->pool; i++) {
            double gate = a->pool > 1 ? get(a->gates, (int64_t)(first + i) * KEY_WIDTH + channel) : 0;
            double weight = exp(gate + a->pool_bias[(int64_t)i * KEY_WIDTH + channel]);
            double key = exact_key(a, first + i)[channel];
            sum += weight * key;
            size += weight * fabs(key);
            total += weight;
        }
        expect_within(get(cached, channel), sum / total,
                      2e-5 + (fixture.type == DTYPE_BF16) * 0x1p-7 * size / total);
    }
}

static void check_store_keys(void)
{
    for (int32_t pool = 1; pool <= 8; pool *= 2) {
        page_table table = shuffled_pages(KEYS_LENGTH);
        int64_t row_bytes = (int64_t)KEY_WIDTH * dtype_bytes(fixture.type),
                n_values = (KEYS_LENGTH + 1L) * KEY_WIDTH;
        store_keys_args a = {
            .keys = random_tensor(n_values),
            .gates = pool > 1 ? random_tensor(n_values) : NULL,
            .norm = random_floats(KEY_WIDTH, 0.5F, 1.5F),
            .norm_bias = random_floats(KEY_WIDTH, -0.3F, 0.3F),
            .pool_bias = random_floats((int64_t)pool * KEY_WIDTH, -1, 1),
            .cache = blank_pages(&table, KEY_WIDTH, pool),
            .kpool_tail = blank_slots(2 * row_bytes * (pool - 1)),
            .rope = random_rope(pool == 4 ? 0 : 8, pool == 1),
            .width = KEY_WIDTH,
            .pool = pool,
            .norm_eps = 0.01F,
        };
        for (int32_t first = 0, count = 1; first < KEYS_LENGTH;
             first += count, count = 1 + random_below(11)) {
            store_keys_args piece = a;
            piece.batch = BATCH(&table, {first, MIN(count, KEYS_LENGTH - first), SLOT}, {0, 1, NO_SLOT});
            piece.keys = (const uint8_t *)a.keys + first * row_bytes;
            piece.gates = a.gates ? (const uint8_t *)a.gates + first * row_bytes : NULL;
            run_op(OP_STORE_KEYS, &piece);
        }
        for (int32_t i = 0; i < KEYS_LENGTH / pool; i++) {
            expect_pooled_key(&a, cached_row(a.cache, &table, SLOT, i), i * pool);
            memset(cached_row(a.cache, &table, SLOT, i), 0xFF, row_bytes);
        }
        expect_poison(a.cache.base, table.n_pages * a.cache.page_bytes);
        expect_poison(a.kpool_tail.base, SLOT * a.kpool_tail.slot_bytes);
    }
}

TEST(store_keys_completes_pools_across_steps)
{
    in_each_type(check_store_keys);
}

/* ---- Selecting ---- */

static select_args random_selection(batch_view batch, const page_table *table, int32_t n_heads, int32_t width,
                                    int32_t pool, int32_t top_k)
{
    int64_t n_tokens = batch.n_tokens;
    select_args a = {batch,
                     random_tensor(n_tokens * n_heads * width),
                     random_floats(n_tokens * n_heads, -1, 1),
                     blank_pages(table, width, pool),
                     .n_heads = n_heads,
                     .width = width,
                     .pool = pool,
                     .top_k = top_k,
                     .max_selected = top_k + pool - 1};
    a.positions = poisoned(sizeof(int32_t) * n_tokens * a.max_selected);
    a.counts = poisoned(sizeof(int32_t) * n_tokens);
    fill_cache(a.cache, table, SLOT, batch.max_length / pool, width);
    return a;
}

static double exact_score(const select_args *a, int64_t row, const void *key)
{
    double score = 0;
    for (int64_t head = row * a->n_heads; head < (row + 1) * a->n_heads; head++) {
        double product = 0;
        for (int32_t i = 0; i < a->width; i++)
            product += get(a->queries, head * a->width + i) * get(key, i);
        score += a->weights[head] * fmax(product, 0);
    }
    return score;
}

/* Whole pools in rising order, none of them worse than one left out, and then the incomplete pool. */
static void expect_selection(const select_args *a, const page_table *table, int64_t row)
{
    int32_t length = a->batch.token_info[row].position + 1, n_pools = length / a->pool;
    int32_t n_ranked = MIN(a->top_k, n_pools * a->pool), at = 0;
    const int32_t *positions = a->positions + row * a->max_selected;
    assert_int_equal(a->counts[row], n_ranked + length % a->pool);

    double worst_in = INFINITY, best_out = -INFINITY;
    for (int32_t pool = 0; pool < n_pools; pool++) {
        double score = exact_score(a, row, cached_row(a->cache, table, SLOT, pool));
        if (at == n_ranked || positions[at] != pool * a->pool) {
            best_out = fmax(best_out, score);
            continue;
        }
        worst_in = fmin(worst_in, score);
        for (int32_t i = 0; i < a->pool; i++)
            assert_int_equal(positions[at++], pool * a->pool + i);
    }
    assert_int_equal(at, n_ranked);
    assert_true(best_out <= worst_in + 1e-5);
    for (int32_t position = n_pools * a->pool; position < length; position++)
        assert_int_equal(positions[at++], position);
}

static void check_select(void)
{
    for (int32_t pool = 1; pool <= 8; pool *= 8) {
        page_table table = shuffled_pages(700);
        batch_view batch = BATCH(&table, {0, 1, NO_SLOT}, {15, 30, SLOT}, {690, 10, SLOT});
        select_args a = random_selection(batch, &table, 5, 19, pool, 24);
        run_op(OP_SELECT, &a);
        assert_int_equal(a.counts[0], 0);
        for (int32_t row = 1; row < batch.n_tokens; row++)
            expect_selection(&a, &table, row);
    }
}

TEST(select_lists_the_best_pools)
{
    in_each_type(check_select);
}

/* The fault: tokens that do not yet fill a pool are left out, or follow a hole. */
TEST(the_open_pool_directly_follows_the_selected_history)
{
    page_table table = shuffled_pages(2053);
    select_args a = random_selection(BATCH(&table, {1, 8, SLOT}, {2045, 8, SLOT}), &table, 4, 8, 4, 2048);
    run_op(OP_SELECT, &a);
    static const int32_t counts[] = {2, 3, 4, 5, 6, 7, 8, 9, 2046, 2047, 2048, 2049, 2050, 2051, 2048, 2049};
    assert_memory_equal(a.counts, counts, sizeof counts);
    for (int32_t row = 0; row < a.batch.n_tokens; row++)
        expect_selection(&a, &table, row);
}

/* The last row of a sequence whose scores are these, exactly. */
static select_args selection_of_scores(const float *scores, int32_t count, int32_t top_k)
{
    static const float one = 1;
    fixture.type = DTYPE_F32;
    page_table table = shuffled_pages(count);
    select_args a = random_selection(BATCH(&table, {count - 1, 1, SLOT}), &table, 1, 1, 1, top_k);
    a.queries = a.weights = &one;
    for (int32_t i = 0; i < count; i++)
        set(cached_row(a.cache, &table, SLOT, i), 0, scores[i]);
    return a;
}

/* The fault: a selection by bins drops candidates when one bin holds too many. */
TEST(select_is_exact_among_crowded_scores)
{
    enum { COUNT = 9000, TOP_K = 2048 };
    float *scores = poisoned(COUNT * sizeof(float));
    for (int32_t i = 0; i < COUNT; i++)
        scores[i] = 1.0F + 0.002F * (float)i / COUNT;
    select_args a = selection_of_scores(scores, COUNT, TOP_K);
    run_op(OP_SELECT, &a);
    assert_int_equal(a.counts[0], TOP_K);
    for (int32_t i = 0; i < TOP_K; i++)
        assert_int_equal(a.positions[i], COUNT - TOP_K + i);
}

/* The fault: which of many equal scores win depends on timing. */
TEST(tied_scores_go_to_the_lowest_positions_in_every_run)
{
    enum { N_WINNERS = 50, N_ZEROS = 6000, TOP_K = 2048, N_TIED = TOP_K - N_WINNERS, SPACING = 40 };
    float *scores = random_floats(N_WINNERS + N_ZEROS, -2, -1);
    int32_t expected[TOP_K];
    for (int32_t i = 0; i < TOP_K; i++)
        expected[i] = i < N_TIED ? i : 3000 + SPACING * (i - N_TIED);
    for (int32_t i = N_TIED; i < TOP_K; i++)
        scores[expected[i]] = random_between(1, 2);
    select_args a = selection_of_scores(scores, N_WINNERS + N_ZEROS, TOP_K);
    for (int run = 0; run < 100; run++) {
        memset(a.positions, 0xFF, sizeof expected);
        run_op(OP_SELECT, &a);
        assert_memory_equal(a.positions, expected, sizeof expected);
    }
}

/* ---- Attending ---- */

static void expect_attention(const attend_args *a, const page_table *table, int64_t head)
{
    int64_t row = head / a->n_heads;
    double *out = zero_doubles(a->kv_rank), total = 0;
    for (int32_t i = 0; i < a->counts[row]; i++) {
        const void *cached = cached_row(a->cache, table, SLOT, a->positions[row * a->max_selected + i]);
        double score = 0;
        for (int32_t k = 0; k < a->kv_rank; k++)
            score += get(a->q_latent, head * a->kv_rank + k) * get(cached, k);
        for (int32_t k = 0; k < a->rope_width; k++)
            score += get(a->q_rope, head * a->q_rope_stride + k) * get(cached, a->kv_rank + k);
        total += exp(a->scale * score);
        for (int32_t k = 0; k < a->kv_rank; k++)
            out[k] += exp(a->scale * score) * get(cached, k);
    }
    for (int32_t k = 0; total > 0 && k < a->kv_rank; k++)
        out[k] /= total;
    expect_values(a->out, head * a->kv_rank, out, a->kv_rank);
}

/* Rows past the sequence's end, and entries past a row's count, are poison. */
static void check_attend(void)
{
    enum {
        N_ROWS = 4,
        N_HEADS = 19,
        RANK = 83,
        LENGTH = 150,
        MAX_SELECTED = 80,
        ALL_HEADS = N_ROWS * N_HEADS
    };
    static const int32_t counts[N_ROWS] = {0, 1, 33, 77};
    for (int32_t rope_width = 0; rope_width <= 6; rope_width += 6) {
        page_table table = shuffled_pages(LENGTH);
        int32_t *positions = poisoned(sizeof(int32_t) * N_ROWS * MAX_SELECTED), order[LENGTH];
        for (int64_t row = 0; row < N_ROWS; row++) {
            shuffle_ids(order, LENGTH);
            memcpy(positions + row * MAX_SELECTED, order, counts[row] * sizeof *order);
        }
        attend_args a = {BATCH(&table, {0, 1, NO_SLOT}, {LENGTH - 3, 3, SLOT}),
                         random_tensor((int64_t)ALL_HEADS * RANK),
                         rope_width ? random_tensor(ALL_HEADS * 9L) : NULL,
                         blank((int64_t)ALL_HEADS * RANK),
                         blank_pages(&table, RANK + rope_width, 1),
                         positions,
                         counts,
                         MAX_SELECTED,
                         N_HEADS,
                         RANK,
                         rope_width,
                         9,
                         .scale = 0.7F};
        fill_cache(a.cache, &table, SLOT, LENGTH, RANK + rope_width);
        run_op(OP_ATTEND, &a);
        for (int32_t head = 0; head < ALL_HEADS; head++)
            expect_attention(&a, &table, head);
    }
}

TEST(attend_reads_the_listed_rows_and_no_others)
{
    in_each_type(check_attend);
}

/* ---- Far pages ---- */

enum { FAR_WIDTH = 64, FAR_LENGTH = 2 * PAGE_TOKENS, FAR_TOP_K = 32 };

/* Stores, selects and attends with the sequence in two given pages. */
static void *attend_in_pages(paged_view latents, paged_view keys, const int32_t pages[2])
{
    int64_t n_values = (int64_t)FAR_LENGTH * FAR_WIDTH;
    fixture.n_draws = 0;
    page_table table = shuffled_pages(FAR_LENGTH);
    batch_view batch = BATCH(&table, {0, FAR_LENGTH, 0});
    memcpy(table.pages, pages, 2 * sizeof *pages);
    const float *norm = random_floats(FAR_WIDTH, 0.5F, 1.5F);
    void *x = random_tensor(n_values), *queries = random_tensor(n_values), *out = blank(n_values);
    select_args selection = random_selection(batch, &table, 1, FAR_WIDTH, 1, FAR_TOP_K);
    selection.cache = keys;

    run_op(OP_STORE_LATENT, &(store_latent_args){batch, queries, x, norm, norm, latents, .q_rank = FAR_WIDTH,
                                                 .kv_rank = FAR_WIDTH});
    run_op(OP_STORE_KEYS, &(store_keys_args){batch, x, .norm = norm, .norm_bias = norm, .cache = keys,
                                             .width = FAR_WIDTH, .pool = 1});
    run_op(OP_SELECT, &selection);
    run_op(OP_ATTEND, &(attend_args){batch, queries, NULL, out, latents, selection.positions,
                                     selection.counts, FAR_TOP_K, 1, FAR_WIDTH, .scale = 0.1F});
    expect_values(out, 0, doubles_of(cached_row(latents, &table, 0, 0), 0, FAR_WIDTH), FAR_WIDTH);
    return out;
}

/* The fault: page times page size is computed in 32 bits. Only the touched parts of the mapping exist. */
TEST(pages_and_slots_beyond_4_gib_act_like_low_ones)
{
    enum {
        ROW_BYTES = FAR_WIDTH * sizeof(bf16),
        HALF_PAGE = PAGE_TOKENS * ROW_BYTES,
        PAGE_BYTES = 2 * HALF_PAGE
    };
    static const int32_t low[] = {2, 1}, far[] = {(4LL << 30) / PAGE_BYTES + 3, (2LL << 30) / PAGE_BYTES + 4};
    size_t n_bytes = (far[0] + 1LL) * PAGE_BYTES;
    uint8_t *memory =
        mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(memory != MAP_FAILED);
    paged_view latents = {memory, PAGE_BYTES, ROW_BYTES, PAGE_TOKENS, false, false}, keys = latents;
    keys.base += HALF_PAGE;

    const void *from_low = attend_in_pages(latents, keys, low),
               *from_far = attend_in_pages(latents, keys, far);
    assert_memory_equal(from_low, from_far, sizeof(bf16) * FAR_LENGTH * FAR_WIDTH);
    for (int i = 0; i < 2; i++) {
        uint8_t *far_page = memory + (int64_t)far[i] * PAGE_BYTES;
        assert_memory_equal(memory + (int64_t)low[i] * PAGE_BYTES, far_page, PAGE_BYTES);
        assert_ptr_equal(slot_state((slot_view){memory, PAGE_BYTES}, far[i]), far_page);
    }
    munmap(memory, n_bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(store_latent_writes_its_rows_and_no_others),
        WITH_FIXTURE(rotate_turns_either_pairing),
        WITH_FIXTURE(store_keys_completes_pools_across_steps),
        WITH_FIXTURE(select_lists_the_best_pools),
        WITH_FIXTURE(the_open_pool_directly_follows_the_selected_history),
        WITH_FIXTURE(select_is_exact_among_crowded_scores),
        WITH_FIXTURE(tied_scores_go_to_the_lowest_positions_in_every_run),
        WITH_FIXTURE(attend_reads_the_listed_rows_and_no_others),
        WITH_FIXTURE(pages_and_slots_beyond_4_gib_act_like_low_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
