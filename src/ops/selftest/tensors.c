/* A case's memory and random inputs. */
#include "ops/random_rows.h"
#include "ops/selftest/internal.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { PARALLEL_COUNT = 1 << 18 };

void *case_alloc(selftest_context *t, size_t count, size_t item_bytes)
{
    t->memory = (void **)xrealloc((void *)t->memory, (size_t)t->n_memory + 1, sizeof *t->memory);
    return t->memory[t->n_memory++] = xcalloc(count, item_bytes);
}

static size_t allocated_bytes(const tensor *x)
{
    return GUARD_BYTES + x->skipped_bytes + x->n_bytes + GUARD_BYTES;
}

void free_case_memory(selftest_context *t)
{
    for (const tensor *x = t->tensors; x; x = x->next) {
        munmap(x->host - GUARD_BYTES, allocated_bytes(x));
        device_free(t->gpu, x->gpu - GUARD_BYTES);
    }
    for (int32_t i = 0; i < t->n_memory; i++)
        free(t->memory[i]);
    free((void *)t->memory);
}

/* ---- Random numbers ---- */

uint64_t draw(selftest_context *t)
{
    return random_bits(t->key, t->n_draws++);
}

int32_t selftest_below(selftest_context *t, int32_t bound)
{
    return (int32_t)(draw(t) % (uint64_t)bound);
}

float selftest_uniform(selftest_context *t, float low, float high)
{
    return fill_value(draw(t), 0, low, high);
}

void selftest_distinct(selftest_context *t, int32_t *out, int32_t count, int32_t bound)
{
    INVARIANT(count <= bound);
    int32_t *deck = xcalloc((size_t)bound, sizeof *deck);
    for (int32_t i = 0; i < bound; i++)
        deck[i] = i;
    for (int32_t i = 0; i < count; i++) {
        int32_t pick = i + selftest_below(t, bound - i);
        out[i] = deck[pick];
        deck[pick] = deck[i];
    }
    free(deck);
}

void fill_host(void *out, weight_format format, int64_t count, uint64_t seed, float low, float high)
{
#pragma omp parallel for if (count >= PARALLEL_COUNT)
    for (int64_t i = 0; i < count; i++) {
        float value = low + (high - low) * 0x1p-24F * (float)(int32_t)(random_bits(seed, (uint64_t)i) >> 40);
        if (format == FORMAT_F32)
            ((float *)out)[i] = value;
        else if (format == FORMAT_BF16)
            ((bf16 *)out)[i] = bf16_from_float(value);
        else
            ((uint8_t *)out)[i] = fp8_from_float(value);
    }
}

/* ---- Tensors ---- */

contents contents_of(weight_format format)
{
    return format == FORMAT_F32 ? HOLDS_F32 : format == FORMAT_BF16 ? HOLDS_BF16 : HOLDS_FP8;
}

/* The host's pages cost nothing until they are touched, which skipped bytes never are. */
static tensor *new_tensor(selftest_context *t, contents holds, size_t skipped_bytes, size_t n_bytes)
{
    tensor *x = case_alloc(t, 1, sizeof *x);
    *x = (tensor){.next = t->tensors, .skipped_bytes = skipped_bytes, .n_bytes = n_bytes, .holds = holds};
    error err;
    uint8_t *gpu = device_alloc(t->gpu, allocated_bytes(x), &err);
    selftest_expect(t, gpu, "%s", err.message);
    uint8_t *host = mmap(NULL, allocated_bytes(x), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    INVARIANT(host != MAP_FAILED);
    madvise(host, allocated_bytes(x), MADV_HUGEPAGE);
    x->host = host + GUARD_BYTES;
    x->gpu = gpu + GUARD_BYTES;
    t->tensors = x;

    memset(host + skipped_bytes, POISON, GUARD_BYTES);
    memset(x->host + skipped_bytes + n_bytes, POISON, GUARD_BYTES);
    device_set_bytes(t->gpu, gpu + skipped_bytes, POISON, GUARD_BYTES + n_bytes + GUARD_BYTES);
    return x;
}

tensor *blank_tensor(selftest_context *t, contents holds, size_t skipped_bytes, size_t n_bytes)
{
    tensor *x = new_tensor(t, holds, skipped_bytes, n_bytes);
#pragma omp parallel for if (n_bytes > 4 * (size_t)PARALLEL_COUNT)
    for (size_t start = 0; start < n_bytes; start += PARALLEL_COUNT)
        memset(x->host + skipped_bytes + start, POISON, MIN(n_bytes - start, (size_t)PARALLEL_COUNT));
    return x;
}

tensor *gpu_tensor(selftest_context *t, size_t n_bytes)
{
    tensor *x = new_tensor(t, HOLDS_INTS, 0, n_bytes);
    x->is_sent = true;
    return x;
}

tensor *random_tensor(selftest_context *t, weight_format format, size_t skipped_bytes, int64_t count,
                      float low, float high)
{
    tensor *x = new_tensor(t, contents_of(format), skipped_bytes, (size_t)count * format_value_bytes(format));
    if (t->has_cpu_side) {
        fill_host(x->host + skipped_bytes, format, count, draw(t), low, high);
        return x;
    }
    fill_args args = {x->gpu + skipped_bytes, count, format, draw(t), low, high};
    if (count > 0)
        find_gpu_kernel(t, OP_FILL, "portable/fill")->run(&args, &t->context);
    x->is_sent = true;
    return x;
}

tensor *find_tensor(const selftest_context *t, const void *pointer)
{
    tensor *x = t->tensors;
    while (x && (uintptr_t)pointer - (uintptr_t)x->host > x->skipped_bytes + x->n_bytes)
        x = x->next;
    return x;
}

void *selftest_random(selftest_context *t, weight_format format, int64_t count, float low, float high)
{
    return random_tensor(t, format, 0, count, low, high)->host;
}

void *selftest_blank(selftest_context *t, weight_format format, int64_t count)
{
    return blank_tensor(t, contents_of(format), 0, (size_t)count * format_value_bytes(format))->host;
}

int32_t *selftest_blank_ints(selftest_context *t, int64_t count)
{
    return (int32_t *)blank_tensor(t, HOLDS_INTS, 0, (size_t)count * sizeof(int32_t))->host;
}

/* ---- Weights ---- */

static int64_t count_scales(const matrix *m)
{
    return format_scale_count(m->format, m->n_out, m->n_in);
}

static const void *random_rows(selftest_context *t, weight_format format, int64_t n_rows, int32_t n_in,
                               float bound)
{
    tensor *x = new_tensor(t, HOLDS_INTS, 0, (size_t)(n_rows * format_row_bytes(format, n_in)));
    fill_args args = {
        t->has_cpu_side ? x->host : x->gpu, n_rows * n_in, format, draw(t), -bound, bound, n_in};
    row_layout layout = row_layout_of(format, n_in);
    x->is_sent = !t->has_cpu_side;
    if (x->is_sent)
        find_gpu_kernel(t, OP_FILL, "portable/fill_rows")->run(&args, &t->context);
    int64_t n_words = x->is_sent ? 0 : random_word_count(&args);
#pragma omp parallel for if (n_words > PARALLEL_COUNT)
    for (int64_t i = 0; i < n_words; i++)
        store_random_word(&args, &layout, i);
    return x->host;
}

/* The matrices lie back to back, as do their scales. Returns the first. */
static matrix random_matrices(selftest_context *t, weight_format format, int32_t n_matrices, int32_t n_out,
                              int32_t n_in)
{
    const float fp8_max = 448;
    matrix m = {.format = format, .n_out = n_out, .n_in = n_in};
    int64_t count = (int64_t)n_matrices * n_out * n_in;
    float bound = sqrtf(3.0F / (float)n_in);
    float largest = format == FORMAT_FP8_BLOCK ? fp8_max : bound;
    m.data = format >= FORMAT_F16 ? random_rows(t, format, count / n_in, n_in, bound)
                                  : selftest_random(t, format, count, -largest, largest);
    if (count_scales(&m) == 0)
        return m;
    float usual = format == FORMAT_NVFP4 ? random_nvfp4_scale(bound) : bound / fp8_max;
    float *scales = selftest_blank(t, FORMAT_F32, n_matrices * count_scales(&m));
    for (int64_t i = 0; i < n_matrices * count_scales(&m); i++)
        scales[i] = usual * exp2f(selftest_uniform(t, -4.5F, 1.5F));
    m.scales = scales;
    return m;
}

matrix selftest_matrix(selftest_context *t, weight_format format, int32_t n_out, int32_t n_in)
{
    return random_matrices(t, format, 1, n_out, n_in);
}

expert_matrices selftest_experts(selftest_context *t, weight_format format, int32_t n_experts, int32_t n_out,
                                 int32_t n_in)
{
    matrix arena = random_matrices(t, format, n_experts, n_out, n_in);
    int64_t place_bytes = n_out * format_row_bytes(format, n_in);
    int32_t *places = case_alloc(t, (size_t)n_experts, sizeof *places);
    selftest_distinct(t, places, n_experts, n_experts);
    expert_pointers *table =
        (expert_pointers *)blank_tensor(t, HOLDS_POINTERS, 0, (size_t)n_experts * sizeof *table)->host;
    for (int32_t i = 0; i < n_experts; i++) {
        table[i].data = (const uint8_t *)arena.data + places[i] * place_bytes;
        table[i].scales = arena.scales ? arena.scales + places[i] * count_scales(&arena) : NULL;
    }
    return (expert_matrices){arena, table};
}

rope_view selftest_rope(selftest_context *t, int32_t width, bool interleaved)
{
    if (width == 0)
        return (rope_view){0};
    float *frequencies = selftest_blank(t, FORMAT_F32, width / 2);
    for (int32_t i = 0; i < width / 2; i++)
        frequencies[i] = powf(10000.0F, -2.0F * (float)i / (float)width);
    return (rope_view){frequencies, width, interleaved};
}
