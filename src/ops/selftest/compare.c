/* Compares a tensor's values on the CPU and on the GPU. */
#include "ops/selftest/internal.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* One value's error may be this many times what the norm allows. */
enum { OUTLIER_FACTOR = 8 };

typedef struct {
    const uint8_t *cpu, *gpu;
    contents holds;
    size_t value_bytes, count;
} sides;

static sides fetch_sides(selftest_context *t, const tensor *x)
{
    INVARIANT(x && x->holds != HOLDS_POINTERS);
    uint8_t *copy = case_alloc(t, x->n_bytes, 1);
    device_download(t->gpu, copy, x->gpu + x->skipped_bytes, x->n_bytes);
    await_gpu(t);
    size_t value_bytes = x->holds == HOLDS_FP8 ? 1 : x->holds == HOLDS_BF16 ? 2 : 4;
    return (sides){x->host + x->skipped_bytes, copy, x->holds, value_bytes, x->n_bytes / value_bytes};
}

const void *selftest_fetch(selftest_context *t, const void *values)
{
    if (!t->has_cpu_side)
        return NULL;
    sides s = fetch_sides(t, find_tensor(t, values));
    return s.gpu + ((const uint8_t *)values - s.cpu);
}

static inline double value_at(const sides *s, const void *side, size_t i)
{
    switch (s->holds) {
    case HOLDS_BF16:
        return bf16_to_float(((const bf16 *)side)[i]);
    case HOLDS_F32:
        return ((const float *)side)[i];
    case HOLDS_FP8:
        return fp8_to_float(((const uint8_t *)side)[i]);
    default:
        return ((const int32_t *)side)[i];
    }
}

static inline bool is_poison(const sides *s, const uint8_t *side, size_t i)
{
    for (size_t byte = 0; byte < s->value_bytes; byte++)
        if (side[i * s->value_bytes + byte] != POISON)
            return false;
    return true;
}

static void reject_value(selftest_context *t, const char *label, const sides *s, size_t i)
{
    selftest_expect(t, false, "%s[%zu] is %.9g%s on the GPU and %.9g%s on the CPU", label, i,
                    value_at(s, s->gpu, i), is_poison(s, s->gpu, i) ? " (poison)" : "",
                    value_at(s, s->cpu, i), is_poison(s, s->cpu, i) ? " (poison)" : "");
}

static void note_error(selftest_context *t, const char *label, double norm_error)
{
    noted_error **at = &t->errors;
    while (*at && strcmp((*at)->label, label) != 0)
        at = &(*at)->next;
    if (!*at) {
        *at = case_alloc(t, 1, sizeof **at);
        snprintf((*at)->label, sizeof(*at)->label, "%s", label);
    }
    (*at)->norm_error = fmax((*at)->norm_error, norm_error);
}

void selftest_expect_close(selftest_context *t, const char *label, const void *values, double tolerance)
{
    if (!t->has_cpu_side)
        return;
    const sides s = fetch_sides(t, find_tensor(t, values));
    double error_squares = 0, squares = 0;
    size_t n_compared = 0, first_broken = s.count;
#pragma omp parallel for if (s.count > 1 << 20) reduction(+ : error_squares, squares, n_compared)             \
    reduction(min : first_broken)
    for (size_t i = 0; i < s.count; i++) {
        double cpu = value_at(&s, s.cpu, i), gpu = value_at(&s, s.gpu, i);
        if (isfinite(cpu) && isfinite(gpu)) {
            error_squares += (gpu - cpu) * (gpu - cpu);
            squares += cpu * cpu;
            n_compared++;
        } else if (!is_poison(&s, s.cpu, i) || !is_poison(&s, s.gpu, i)) {
            first_broken = MIN(first_broken, i);
        }
    }
    if (first_broken < s.count)
        reject_value(t, label, &s, first_broken);
    selftest_expect(t, n_compared > 0, "%s is all poison on both sides", label);

    double rms = sqrt(squares / (double)n_compared), worst_error = 0;
    size_t worst = 0;
    for (size_t i = 0; i < s.count && error_squares > 0; i++) {
        double cpu = value_at(&s, s.cpu, i), difference = fabs(value_at(&s, s.gpu, i) - cpu);
        if (difference > worst_error * (fabs(cpu) + rms)) {
            worst_error = difference / (fabs(cpu) + rms);
            worst = i;
        }
    }
    double norm_error = error_squares > 0 ? sqrt(error_squares / squares) : 0;
    note_error(t, label, norm_error);
    if (norm_error > tolerance || worst_error > OUTLIER_FACTOR * tolerance) {
        case_note(t, " %s %.1e (one value %.1e, tolerance %.1e)", label, norm_error, worst_error, tolerance);
        reject_value(t, label, &s, worst);
    }
}

void selftest_expect_equal(selftest_context *t, const char *label, const void *values)
{
    if (!t->has_cpu_side)
        return;
    const sides s = fetch_sides(t, find_tensor(t, values));
    if (memcmp(s.cpu, s.gpu, s.count * s.value_bytes) == 0)
        return;
    size_t byte = 0;
    while (s.cpu[byte] == s.gpu[byte])
        byte++;
    reject_value(t, label, &s, byte / s.value_bytes);
}

/* ---- FP8 caches ---- */

typedef struct {
    const uint8_t *cpu, *gpu; /* the same place on both sides */
    int64_t n_values, n_differing;
} rounding_stats;

/* Copies to the CPU's side each GPU code that differs from its own only by rounding: a neighbouring code, or
 * one as near zero with the other sign. */
static void adopt_roundings(rounding_stats *stats, void *values, int32_t count, size_t code_bytes)
{
    int32_t sign = 1 << (8 * code_bytes - 1);
    for (uint8_t *at = values; at < (uint8_t *)values + count * code_bytes; at += code_bytes) {
        int32_t cpu = 0, gpu = 0;
        memcpy(&cpu, at, code_bytes);
        memcpy(&gpu, stats->gpu + (at - stats->cpu), code_bytes);
        int32_t distance = abs((cpu & sign ? sign - cpu : cpu) - (gpu & sign ? sign - gpu : gpu));
        if (distance <= 1)
            memcpy(at, &gpu, code_bytes);
        stats->n_differing += distance == 1;
    }
    stats->n_values += count;
}

void selftest_expect_fp8_latents(selftest_context *t, const batch_view *batch, paged_view cache,
                                 int32_t width, int32_t rope_width)
{
    if (!t->has_cpu_side)
        return;
    const uint8_t *page = paged_row(cache, batch->pages, 0);
    rounding_stats stats = {page, selftest_fetch(t, page)};
    int32_t pool = PAGE_TOKENS / cache.rows_per_page;
    for (const batch_token *row = batch->token_info; row < batch->token_info + batch->n_tokens; row++) {
        if (row->slot == NO_SLOT || (row->position + 1) % pool != 0)
            continue;
        uint8_t *codes = paged_row(cache, batch->pages + row->first_page, row->position / pool);
        adopt_roundings(&stats, codes, width, 1);
        if (rope_width > 0)
            adopt_roundings(&stats, codes + fp8_latent_rope_at(width), rope_width, sizeof(bf16));
    }
    case_note(t, " rounded otherwise %d", (int)stats.n_differing);
    selftest_expect(t, stats.n_differing <= CEIL_DIV(stats.n_values, 500),
                    "too many values are rounded otherwise");
    selftest_expect_equal(t, "cache", cache.base);
}

void selftest_expect_fp8_keys(selftest_context *t, const batch_view *batch, paged_view cache, int32_t width)
{
    selftest_expect_fp8_latents(t, batch, cache, width, 0);
}
