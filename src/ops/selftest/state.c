/* A case's batches, and the pages and slots of their sequences. */
#include "ops/cpu/kv_cache.h"
#include "ops/selftest/internal.h"

enum { N_SPARE = 2, GAP_BYTES = 256, FAR_PAGE = 1 << 16, FAR_SLOT = 1 << 10 };

#define FAR_BYTES ((int64_t)1 << 32)

void selftest_place_state_far(selftest_context *t)
{
    INVARIANT(!t->reserved);
    t->first_page = FAR_PAGE;
    t->first_slot = FAR_SLOT;
}

/* Entry 0 of the page list, where padding tokens point, is a page that no sequence owns. */
static void reserve(selftest_context *t, const int32_t *lengths, int32_t n_seqs)
{
    INVARIANT(!t->reserved);
    t->reserved = case_alloc(t, (size_t)n_seqs, sizeof *t->reserved);
    t->n_reserved = n_seqs;
    t->n_slots = n_seqs + N_SPARE;
    int32_t *slots = case_alloc(t, (size_t)n_seqs, sizeof *slots);
    selftest_distinct(t, slots, n_seqs, t->n_slots);

    int32_t n_listed = 1;
    for (int32_t i = 0; i < n_seqs; i++) {
        t->reserved[i] =
            (reserved_seq){t->first_slot + slots[i], n_listed, CEIL_DIV(lengths[i], PAGE_TOKENS)};
        n_listed += t->reserved[i].n_pages;
    }
    t->n_pages = n_listed + N_SPARE;
    t->pages = selftest_blank_ints(t, n_listed);
    selftest_distinct(t, t->pages, n_listed, t->n_pages);
    for (int32_t i = 0; i < n_listed; i++)
        t->pages[i] += t->first_page;
}

void selftest_reserve(selftest_context *t, int32_t n_seqs, int32_t max_length)
{
    int32_t *lengths = case_alloc(t, (size_t)n_seqs, sizeof *lengths);
    for (int32_t i = 0; i < n_seqs; i++)
        lengths[i] = max_length;
    reserve(t, lengths, n_seqs);
}

int32_t selftest_n_slots(const selftest_context *t)
{
    return t->first_slot + t->n_slots;
}

static int32_t reservation_of(const selftest_seq *seqs, int32_t place)
{
    return seqs[place].id ? seqs[place].id - 1 : place;
}

static void reserve_for_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs)
{
    int32_t n_reserved = 0;
    for (int32_t i = 0; i < n_seqs; i++)
        n_reserved = MAX(n_reserved, reservation_of(seqs, i) + 1);
    int32_t *lengths = case_alloc(t, (size_t)n_reserved, sizeof *lengths);
    for (int32_t i = 0; i < n_seqs; i++)
        if (seqs[i].role != SELFTEST_PADDING)
            lengths[reservation_of(seqs, i)] = seqs[i].position + seqs[i].n_tokens;
    reserve(t, lengths, n_reserved);
}

static reserved_seq find_home(selftest_context *t, const selftest_seq *seqs, int32_t place)
{
    if (seqs[place].role == SELFTEST_PADDING)
        return (reserved_seq){.slot = NO_SLOT};
    int32_t index = reservation_of(seqs, place), length = seqs[place].position + seqs[place].n_tokens;
    selftest_expect(t, index < t->n_reserved && length <= t->reserved[index].n_pages * PAGE_TOKENS,
                    "sequence %d needs more than was reserved", index + 1);
    return t->reserved[index];
}

/* Each sequence is padded to `run` tokens. With a run of 0 there is no padding. */
static batch_view lay_out_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs, int32_t run)
{
    if (!t->reserved)
        reserve_for_batch(t, seqs, n_seqs);
    batch_view batch = {.n_seqs = n_seqs, .pages = t->pages};
    for (int32_t i = 0; i < n_seqs; i++) {
        batch.n_tokens += MAX(seqs[i].n_tokens, run);
        batch.max_length = MAX(batch.max_length, seqs[i].position + seqs[i].n_tokens);
    }

    batch_seq *out = (batch_seq *)blank_tensor(t, HOLDS_INTS, 0, (size_t)n_seqs * sizeof *out)->host;
    batch_token *rows =
        (batch_token *)blank_tensor(t, HOLDS_INTS, 0, (size_t)batch.n_tokens * sizeof *rows)->host;
    for (int32_t i = 0, row = 0; i < n_seqs; i++) {
        reserved_seq home = find_home(t, seqs, i);
        out[i] = (batch_seq){row, seqs[i].n_tokens, seqs[i].position, home.slot};
        for (int32_t j = 0; j < seqs[i].n_tokens; j++)
            rows[row++] = (batch_token){i, seqs[i].position + j, home.slot, home.first_page};
        for (int32_t j = seqs[i].n_tokens; j < run; j++)
            rows[row++] = (batch_token){.seq = i, .slot = NO_SLOT};
    }
    batch.seqs = out;
    batch.token_info = rows;
    return batch;
}

batch_view selftest_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs)
{
    batch_view batch = lay_out_batch(t, seqs, n_seqs, 0);
    for (int32_t i = 0; i < n_seqs; i++)
        if (seqs[i].role != SELFTEST_PREFILL)
            selftest_expect(t, batch.n_decode_tokens++ == i && seqs[i].n_tokens == 1,
                            "sequence %d must have one row, and come before the prompts", i + 1);
    return batch;
}

batch_view selftest_verify_batch(selftest_context *t, const selftest_seq *seqs, int32_t n_seqs, int32_t run)
{
    batch_view batch = lay_out_batch(t, seqs, n_seqs, run);
    batch.n_decode_tokens = batch.n_tokens;
    batch.verify_width = batch.n_tokens / batch.n_seqs;
    return batch;
}

batch_view selftest_batch_of(selftest_context *t, int32_t n_seqs, selftest_seq each)
{
    selftest_seq *seqs = case_alloc(t, (size_t)n_seqs, sizeof *seqs);
    for (int32_t i = 0; i < n_seqs; i++)
        seqs[i] = each;
    return selftest_batch(t, seqs, n_seqs);
}

/* The stride from one page or slot to the next. */
static int64_t choose_stride(int64_t n_bytes, int32_t first)
{
    return MAX(ROUND_UP(n_bytes, GAP_BYTES), first ? FAR_BYTES / first : 0) + GAP_BYTES;
}

/* Poisoned, or random throughout when there is no CPU side to write the live parts. */
static uint8_t *new_state(selftest_context *t, weight_format format, int32_t first, int32_t count,
                          int64_t stride, float bound)
{
    size_t skipped_bytes = (size_t)(first * stride);
    int64_t n_values = count * stride / format_value_bytes(format);
    if (!t->has_cpu_side)
        return random_tensor(t, format, skipped_bytes, n_values, -bound, bound)->host;
    return blank_tensor(t, contents_of(format), skipped_bytes, (size_t)(count * stride))->host;
}

/* `width` values, and for FP8 latents `rope_width` more. */
typedef struct {
    void (*fill)(paged_view view, const int32_t *pages, int32_t row, int32_t width, int32_t rope_width,
                 uint64_t seed);
    int32_t width, rope_width;
} row_filler;

enum { MAX_FP8_WIDTH = 1024 };

static void fill_bf16_row(paged_view view, const int32_t *pages, int32_t row, int32_t width,
                          int32_t rope_width, uint64_t seed)
{
    fill_host(paged_row(view, pages, row), FORMAT_BF16, width + rope_width, seed, -1, 1);
}

static void fill_uneven_blocks(float *values, int32_t width, int32_t rope_width, uint64_t seed)
{
    INVARIANT(width + rope_width <= MAX_FP8_WIDTH);
    float halvings[MAX_FP8_WIDTH / FP8_BLOCK];
    fill_host(halvings, FORMAT_F32, COUNT_OF(halvings), ~seed, 0, 8);
    fill_host(values, FORMAT_F32, width + rope_width, seed, -1, 1);
    for (int32_t i = 0; i < width; i++)
        values[i] /= (float)(1 << (int)halvings[i / FP8_BLOCK]);
}

static void fill_fp8_latent(paged_view view, const int32_t *pages, int32_t row, int32_t width,
                            int32_t rope_width, uint64_t seed)
{
    float values[MAX_FP8_WIDTH];
    fill_uneven_blocks(values, width, rope_width, seed);
    save_latent_row(view, paged_row(view, pages, row), values, width, rope_width, DTYPE_BF16);
}

static void fill_fp8_key(paged_view view, const int32_t *pages, int32_t row, int32_t width,
                         int32_t rope_width, uint64_t seed)
{
    float values[MAX_FP8_WIDTH];
    fill_uneven_blocks(values, width, rope_width, seed);
    save_index_key(view, pages, row, values, width, DTYPE_BF16);
}

/* Gives memory to a view that has its rows' format. A page holds `extra_bytes` besides for each row. */
static paged_view new_pages(selftest_context *t, const batch_view *batch, selftest_moment moment,
                            paged_view view, int32_t extra_bytes, row_filler rows)
{
    int32_t pool = PAGE_TOKENS / view.rows_per_page;
    view.page_bytes =
        choose_stride((int64_t)view.rows_per_page * (view.row_bytes + extra_bytes), t->first_page);
    /* Random BF16 values read as finite scales too, where random codes would not. */
    weight_format format = view.is_fp8 && t->has_cpu_side ? FORMAT_FP8_BLOCK : FORMAT_BF16;
    view.base = new_state(t, format, t->first_page, t->n_pages, view.page_bytes, 1);
    for (int32_t i = 0; i < batch->n_seqs && t->has_cpu_side; i++) {
        const batch_seq *seq = &batch->seqs[i];
        if (seq->slot == NO_SLOT)
            continue;
        const int32_t *pages = batch->pages + batch->token_info[seq->first_row].first_page;
        int32_t n_complete = (seq->position + (moment == SELFTEST_AFTER_BATCH ? seq->n_tokens : 0)) / pool;
        uint64_t seed = draw(t);
#pragma omp parallel for if (n_complete > 1024)
        for (int32_t row = 0; row < n_complete; row++)
            rows.fill(view, pages, row, rows.width, rows.rope_width, seed + (uint64_t)row);
    }
    return view;
}

paged_view selftest_pages(selftest_context *t, const batch_view *batch, selftest_moment moment, int32_t width,
                          int32_t pool)
{
    paged_view view = {.row_bytes = width * (int32_t)sizeof(bf16), .rows_per_page = PAGE_TOKENS / pool};
    return new_pages(t, batch, moment, view, 0, (row_filler){fill_bf16_row, width, 0});
}

paged_view selftest_fp8_latents(selftest_context *t, const batch_view *batch, selftest_moment moment,
                                int32_t kv_rank, int32_t rope_width)
{
    paged_view view = {.row_bytes = fp8_latent_rope_at(kv_rank) + rope_width * (int32_t)sizeof(bf16),
                       .rows_per_page = PAGE_TOKENS,
                       .is_fp8 = true};
    return new_pages(t, batch, moment, view, 0, (row_filler){fill_fp8_latent, kv_rank, rope_width});
}

paged_view selftest_fp8_keys(selftest_context *t, const batch_view *batch, selftest_moment moment,
                             int32_t width, int32_t pool)
{
    paged_view view = {.row_bytes = width, .rows_per_page = PAGE_TOKENS / pool, .is_fp8 = true};
    return new_pages(t, batch, moment, view, sizeof(float), (row_filler){fill_fp8_key, width, 0});
}

slot_view selftest_slots(selftest_context *t, const batch_view *batch, weight_format format, int64_t count,
                         float bound)
{
    slot_view view = {.slot_bytes = choose_stride(count * format_value_bytes(format), t->first_slot)};
    view.base = new_state(t, format, t->first_slot, t->n_slots, view.slot_bytes, bound);
    for (int32_t i = 0; i < batch->n_seqs && t->has_cpu_side; i++)
        if (batch->seqs[i].slot != NO_SLOT && batch->seqs[i].position > 0)
            fill_host(slot_state(view, batch->seqs[i].slot), format, count, draw(t), -bound, bound);
    return view;
}
