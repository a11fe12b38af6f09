/* Makes faulty_glim: glim with one more tier of CPU kernels, each with a fault that real servers have had.
 * None runs unless --kernels names it. The linker puts open_with_faults() in cpu_device_open()'s place. */
#include "ops/backend.h"

#include <stdlib.h>
#include <unistd.h>

enum { ROWS_KEPT = PAGE_TOKENS / 4, MAX_KERNELS = 64, FATAL_TOKEN = 7 };

extern const kernel cpu_embed, cpu_select, cpu_store_latent, cpu_store_keys, cpu_attend;

static bool is_padding(const batch_view *batch, int32_t row)
{
    return batch->token_info[row].slot == NO_SLOT;
}

static const int32_t *pages_of(const batch_view *batch, int32_t row)
{
    return batch->pages + batch->token_info[row].first_page;
}

/* Selects as many positions as the indexer would, but always the latest ones, like a sliding window. */
static void select_recent_window(const void *args, const op_context *context)
{
    const select_args *a = args;
    cpu_select.run(args, context);
    for (int64_t row = 0; row < a->batch.n_tokens; row++)
        for (int32_t i = 0; i < a->counts[row]; i++)
            a->positions[row * a->max_selected + i] =
                a->batch.token_info[row].position + 1 - a->counts[row] + i;
}

/* Imitates a KV cache copy that mistakes pages of 64 tokens for pages of 16. */
static void store_start_of_page(const void *args, const op_context *context)
{
    const store_latent_args *a = args;
    cpu_store_latent.run(args, context);
    for (int32_t row = a->batch.n_decode_tokens; row < a->batch.n_tokens; row++) {
        int32_t position = a->batch.token_info[row].position;
        if (!is_padding(&a->batch, row) && position % PAGE_TOKENS >= ROWS_KEPT)
            memset(paged_row(a->cache, pages_of(&a->batch, row), position), 0, a->cache.row_bytes);
    }
}

/* In an FP8 cache the index keys' codes arrive, but their scales stay what the page held before. */
static void store_keys_without_scales(const void *args, const op_context *context)
{
    const store_keys_args *a = args;
    INVARIANT(a->cache.is_fp8);
    float **scales = xcalloc(a->batch.n_tokens, sizeof *scales),
          *stale = xcalloc(a->batch.n_tokens, sizeof *stale);
    for (int32_t row = 0; row < a->batch.n_tokens; row++) {
        if (!is_padding(&a->batch, row)) {
            scales[row] = fp8_key_scale(a->cache, pages_of(&a->batch, row),
                                        a->batch.token_info[row].position / a->pool);
            stale[row] = *scales[row];
        }
    }
    cpu_store_keys.run(args, context);
    for (int32_t row = 0; row < a->batch.n_tokens; row++)
        if (scales[row])
            *scales[row] = stale[row];
    free(scales);
    free(stale);
}

/* This error is too small to change an answer, but shows in the log-probabilities. */
static void attend_with_wrong_scale(const void *args, const op_context *context)
{
    attend_args a = *(const attend_args *)args;
    a.scale *= 0.8F;
    cpu_attend.run(&a, context);
}

static bool is_device_lost;

static bool has_fatal_token(const embed_args *a)
{
    for (int32_t row = a->batch.n_decode_tokens; row < a->batch.n_tokens; row++)
        if (!is_padding(&a->batch, row) && a->tokens[row] == FATAL_TOKEN)
            return true;
    return false;
}

static void hang_on_fatal_token(const void *args, const op_context *context)
{
    cpu_embed.run(args, context);
    while (has_fatal_token(args))
        pause();
}

/* As on a GPU, the failure shows only when the host next waits. */
static void embed_until_fatal_token(const void *args, const op_context *context)
{
    cpu_embed.run(args, context);
    is_device_lost |= has_fatal_token(args);
}

static bool wait_unless_lost(device *d, device_event *event, error *err)
{
    (void)d, (void)event;
    return !is_device_lost || fail(err, "it has fallen off the bus");
}

static const struct {
    const char *name;
    const kernel *sound;
    void (*run)(const void *args, const op_context *context);
} faults[] = {
    {"faulty/recent-window", &cpu_select, select_recent_window},
    {"faulty/lost-rows", &cpu_store_latent, store_start_of_page},
    {"faulty/stale-scales", &cpu_store_keys, store_keys_without_scales},
    {"faulty/softmax-scale", &cpu_attend, attend_with_wrong_scale},
    {"faulty/lost-device", &cpu_embed, embed_until_fatal_token},
    {"faulty/endless-step", &cpu_embed, hang_on_fatal_token},
};

device *open_soundly(void) __asm__("__real_cpu_device_open");
device *open_with_faults(void) __asm__("__wrap_cpu_device_open");

device *open_with_faults(void)
{
    static kernel faulty[COUNT_OF(faults)];
    static const kernel *kernels[MAX_KERNELS];
    static device_backend backend;
    size_t count = 0;
    for (; cpu_kernels[count]; count++)
        kernels[count] = cpu_kernels[count];
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        faulty[i] = *faults[i].sound;
        faulty[i].name = faults[i].name;
        faulty[i].run = faults[i].run;
        faulty[i].priority--;
        kernels[count++] = &faulty[i];
    }
    device *dev = open_soundly();
    backend = *dev->backend;
    backend.kernels = kernels;
    backend.event_wait = wait_unless_lost;
    dev->backend = &backend;
    return dev;
}
