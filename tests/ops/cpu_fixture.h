/* What tests of the CPU back end share: a device, seeded random tensors that last as long as a test,
 * batches, and comparison with definitions in double precision. */
#pragma once

#include "ops/backend.h"
#include "ops/dispatch.h"
#include "ops/random.h"
#include "weights/packing.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

/* cmocka needs the headers above. */
#include <cmocka.h>

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define WITH_FIXTURE(name) cmocka_unit_test_setup_teardown(name, fixture_open, fixture_close)

/* An odd number, whatever the machine has. */
enum { FIXTURE_THREADS = 3 };

static struct {
    device *dev;
    dtype type; /* of activations */
    uint64_t n_draws;
    void **blocks;
    size_t n_blocks;
} fixture;

static inline int fixture_open(void **state)
{
    (void)state;
    error err;
    memset(&fixture, 0, sizeof fixture);
    fixture.dev = device_open(DEVICE_CPU, &err);
    fixture.dev->info.n_threads = FIXTURE_THREADS;
    return 0;
}

static inline int fixture_close(void **state)
{
    (void)state;
    for (size_t i = 0; i < fixture.n_blocks; i++)
        free(fixture.blocks[i]);
    free(fixture.blocks);
    device_close(fixture.dev);
    return 0;
}

static inline void succeed(bool has_succeeded, const error *err)
{
    if (!has_succeeded)
        fail_msg("%s", err->message);
}

static inline void in_each_type(void (*body)(void))
{
    for (fixture.type = DTYPE_BF16; fixture.type <= DTYPE_F32; fixture.type++)
        body();
}

/* Plans one operation and runs it. Returns the kernel that ran. */
static inline const kernel *run_op(op_id op, const void *args)
{
    error err;
    op_profile profile;
    dispatcher *ops = dispatcher_create(fixture.dev, fixture.type);
    dispatcher_begin_planning(ops);
    dispatcher_run(ops, op, args);
    succeed(dispatcher_end_planning(ops, &err) && dispatcher_allocate(ops, &err), &err);
    dispatcher_begin_profiling(ops);
    dispatcher_run(ops, op, args);
    succeed(dispatcher_end_profiling(ops, &profile, &err), &err);
    assert_int_equal(profile.n_times, 1);
    const kernel *ran = profile.times[0].kernel;
    dispatcher_free(ops);
    return ran;
}

/* ---- Memory. Poison is a NaN in every format. ---- */

static inline void *poisoned(size_t n_bytes)
{
    fixture.blocks = xrealloc(fixture.blocks, fixture.n_blocks + 1, sizeof *fixture.blocks);
    return fixture.blocks[fixture.n_blocks++] = memset(xmalloc(n_bytes), 0xFF, n_bytes);
}

static inline void *copy_of(const void *bytes, size_t n_bytes)
{
    return memcpy(poisoned(n_bytes), bytes, n_bytes);
}

static inline double *zero_doubles(int64_t count)
{
    return memset(poisoned(count * sizeof(double)), 0, count * sizeof(double));
}

static inline void *blank(int64_t count)
{
    return poisoned(count * dtype_bytes(fixture.type));
}

static inline double get(const void *tensor, int64_t index)
{
    return fixture.type == DTYPE_F32 ? ((const float *)tensor)[index]
                                     : bf16_to_float(((const bf16 *)tensor)[index]);
}

static inline void set(void *tensor, int64_t index, double value)
{
    if (fixture.type == DTYPE_F32)
        ((float *)tensor)[index] = (float)value;
    else
        ((bf16 *)tensor)[index] = bf16_from_float((float)value);
}

static inline double *doubles_of(const void *tensor, int64_t first, int64_t count)
{
    double *values = zero_doubles(count);
    for (int64_t i = 0; i < count; i++)
        values[i] = get(tensor, first + i);
    return values;
}

/* ---- Random values ---- */

static inline int32_t random_below(int32_t bound)
{
    return (int32_t)(random_bits(1, fixture.n_draws++) % bound);
}

static inline float random_between(float low, float high)
{
    return fill_value(2, (int64_t)fixture.n_draws++, low, high);
}

static inline void shuffle_ids(int32_t *ids, int32_t count)
{
    for (int32_t i = 0; i < count; i++) {
        int32_t other = random_below(i + 1);
        ids[i] = other < i ? ids[other] : i;
        ids[other] = i;
    }
}

static inline float *random_floats(int64_t count, float low, float high)
{
    float *values = poisoned(count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = random_between(low, high);
    return values;
}

static inline void *random_tensor(int64_t count)
{
    void *tensor = blank(count);
    for (int64_t i = 0; i < count; i++)
        set(tensor, i, random_between(-1, 1));
    return tensor;
}

/* Its products are about as large as its inputs. */
static inline matrix random_matrix(weight_format format, int32_t n_out, int32_t n_in)
{
    int64_t count = (int64_t)n_out * n_in;
    float bound = 2.0F / sqrtf((float)n_in), range = format == FORMAT_FP8_BLOCK ? 448 : bound;
    void *data = poisoned(n_out * (size_t)format_row_bytes(format, n_in));
    run_op(OP_FILL, &(fill_args){data, count, format, fixture.n_draws++, -range, range, n_in});
    matrix m = {format, n_out, n_in, data, NULL};
    if (format == FORMAT_FP8_BLOCK)
        m.scales = random_floats((int64_t)CEIL_DIV(n_out, FP8_BLOCK) * CEIL_DIV(n_in, FP8_BLOCK),
                                 bound / 4480, bound / 224);
    return m;
}

/* ---- Batches ---- */

enum { RIG_SLOTS = 4 };

typedef struct {
    int32_t position, n_tokens, slot;
} fixture_seq;

/* Slot i owns pages[i * pages_per_slot] onwards. */
typedef struct {
    int32_t *pages;
    int32_t pages_per_slot, n_pages;
} page_table;

static inline page_table shuffled_pages(int32_t max_length)
{
    page_table table = {.pages_per_slot = CEIL_DIV(max_length, PAGE_TOKENS)};
    table.n_pages = RIG_SLOTS * table.pages_per_slot;
    table.pages = poisoned(table.n_pages * sizeof *table.pages);
    shuffle_ids(table.pages, table.n_pages);
    return table;
}

static inline batch_view make_batch(const page_table *table, const fixture_seq *list, int32_t n_seqs)
{
    batch_view batch = {.n_seqs = n_seqs, .pages = table ? table->pages : NULL};
    batch_seq *seqs = poisoned(n_seqs * sizeof *seqs);
    for (int32_t i = 0; i < n_seqs; i++) {
        seqs[i] = (batch_seq){batch.n_tokens, list[i].n_tokens, list[i].position, list[i].slot};
        batch.n_tokens += list[i].n_tokens;
        batch.max_length = MAX(batch.max_length, list[i].position + list[i].n_tokens);
    }
    batch_token *rows = poisoned(batch.n_tokens * sizeof *rows);
    for (int32_t i = 0; i < n_seqs; i++)
        for (int32_t j = 0; j < list[i].n_tokens; j++)
            rows[seqs[i].first_row + j] =
                (batch_token){i, list[i].position + j, list[i].slot,
                              table ? MAX(list[i].slot, 0) * table->pages_per_slot : 0};
    batch.seqs = seqs;
    batch.token_info = rows;
    return batch;
}

#define BATCH(table, ...)                                                                                    \
    make_batch(table, (fixture_seq[]){__VA_ARGS__},                                                          \
               sizeof((fixture_seq[]){__VA_ARGS__}) / sizeof(fixture_seq))

/* Poisoned, with gaps between rows and between pages. */
static inline paged_view blank_pages(const page_table *table, int32_t width, int32_t pool)
{
    paged_view view = {.row_bytes = width * dtype_bytes(fixture.type) + 8,
                       .rows_per_page = PAGE_TOKENS / pool};
    view.page_bytes = (int64_t)view.rows_per_page * view.row_bytes + 40;
    view.base = poisoned(table->n_pages * view.page_bytes);
    return view;
}

static inline slot_view blank_slots(int64_t n_bytes)
{
    int64_t slot_bytes = ROUND_UP(n_bytes, 8) + 24;
    return (slot_view){poisoned(RIG_SLOTS * slot_bytes), slot_bytes};
}

/* paged_row(), written again. */
static inline void *cached_row(paged_view view, const page_table *table, int32_t slot, int64_t index)
{
    int64_t page = table->pages[(int64_t)slot * table->pages_per_slot + index / view.rows_per_page];
    return view.base + page * view.page_bytes + index % view.rows_per_page * view.row_bytes;
}

/* ---- Definitions ---- */

static inline double exact_sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static inline double exact_weight(const matrix *m, int64_t out, int64_t in)
{
    int64_t at = out * m->n_in + in;
    if (m->format == FORMAT_FP8_BLOCK)
        return (double)fp8_to_float(((const uint8_t *)m->data)[at]) *
               m->scales[out / FP8_BLOCK * CEIL_DIV(m->n_in, FP8_BLOCK) + in / FP8_BLOCK];
    return m->format == FORMAT_F32 ? ((const float *)m->data)[at]
                                   : bf16_to_float(((const bf16 *)m->data)[at]);
}

static inline double exact_product(const matrix *m, int64_t out, const double *x)
{
    float *dequantised =
        format_is_quantised(m->format) ? xcalloc((size_t)m->n_in, sizeof *dequantised) : NULL;
    if (dequantised)
        dequantise_matrix_row(dequantised, m, (int32_t)out);
    double sum = 0;
    for (int64_t in = 0; in < m->n_in; in++)
        sum += (dequantised ? dequantised[in] : exact_weight(m, out, in)) * x[in];
    free(dequantised);
    return sum;
}

/* A null weight is all ones. */
static inline void exact_rms_norm(double *x, const float *weight, int64_t width, double eps)
{
    double sum = 0;
    for (int64_t i = 0; i < width; i++)
        sum += x[i] * x[i];
    for (int64_t i = 0; i < width; i++)
        x[i] *= (weight ? weight[i] : 1) / sqrt(sum / (double)width + eps);
}

static inline void expect_within(double actual, double expected, double tolerance)
{
    if (!(fabs(actual - expected) <= tolerance))
        fail_msg("%.9g is not within %.3g of %.9g", actual, tolerance, expected);
}

/* For values of about 1, after F32 arithmetic. */
static inline void expect_float(double actual, double expected)
{
    expect_within(actual, expected, 2e-5 * (1 + fabs(expected)));
}

/* The same, and one rounding to the activation type. */
static inline void expect_values(const void *tensor, int64_t first, const double *expected, int64_t count)
{
    double rounding = fixture.type == DTYPE_BF16 ? 0x1p-8 : 0;
    for (int64_t i = 0; i < count; i++)
        expect_within(get(tensor, first + i), expected[i], 2e-5 + (2e-5 + rounding) * fabs(expected[i]));
}

static inline void expect_poison(const void *bytes, int64_t n_bytes)
{
    for (int64_t i = 0; i < n_bytes; i++)
        assert_int_equal(((const uint8_t *)bytes)[i], 0xFF);
}
