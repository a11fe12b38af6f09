/* Loading goes one window of consecutive chunks at a time, and threads read the chunks of a window in
 * parallel. For a GPU, one window is read into pinned memory while the previous one uploads, and the GPU
 * repacks the quantised rows. For host memory, windows are read in place. */
#include "model/loader/loading.h"

#include "base/log.h"
#include "base/progress.h"
#include "model/loader/load_chunks.h"
#include "weights/packing.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW_BYTES = 128 << 20, SECONDS_BETWEEN_LINES = 15, BAR_COLUMNS = 40 };

typedef struct {
    double total_bytes, reported_at;
    bool has_bar;
} progress;

/* A terminal gets a progress bar, and a log gets an occasional line. A quick load shows neither. */
static void report_progress(progress *p, size_t n_bytes)
{
    progress_set("loading weights", (double)n_bytes, p->total_bytes);
    bool is_terminal = isatty(STDERR_FILENO);
    if (monotonic_seconds() - p->reported_at < (is_terminal ? 0.2 : SECONDS_BETWEEN_LINES))
        return;
    p->reported_at = monotonic_seconds();
    p->has_bar = is_terminal;
    char bar[BAR_COLUMNS + 1] = "";
    memset(bar, '#', (size_t)(BAR_COLUMNS * (double)n_bytes / p->total_bytes));
    if (is_terminal)
        fprintf(stderr, "\rloading weights [%-*s] %.0f of %.0f GB", BAR_COLUMNS, bar, (double)n_bytes / 1e9,
                p->total_bytes / 1e9);
    else
        log_info("loading weights: %.0f of %.0f GB", (double)n_bytes / 1e9, p->total_bytes / 1e9);
}

static size_t chunk_end(const load_chunk *chunk)
{
    return chunk->at + chunk->n_bytes;
}

/* ---- Repacking ---- */

static reorder_args rows_of(const load_chunk *chunk, void *rows)
{
    return (reorder_args){chunk->n_rows, chunk->tensor->n_in, chunk->tensor->format, rows};
}

/* If the GPU cannot repack a chunk, the thread that read it does, while it is still in the processor's cache.
 */
static bool is_repacked_by_gpu(const load_chunk *chunk, const dispatcher *gpu)
{
    reorder_args rows = rows_of(chunk, NULL);
    return gpu && load_chunk_needs_repacking(chunk) && dispatcher_fits(gpu, OP_REORDER, &rows);
}

/* Adjacent chunks of one tensor share a kernel launch. */
static void queue_repacking(const load_chunk *chunk, const load_chunk *end, dispatcher *gpu, uint8_t *memory)
{
    for (; chunk < end; chunk++) {
        if (!is_repacked_by_gpu(chunk, gpu))
            continue;
        reorder_args rows = rows_of(chunk, memory + chunk->at);
        while (chunk + 1 < end && chunk[1].tensor == chunk->tensor && chunk[1].kind == chunk->kind &&
               chunk[1].at == chunk_end(chunk))
            rows.n_rows += (++chunk)->n_rows;
        op_reorder(gpu, &rows);
    }
}

/* ---- Windows ---- */

/* The first chunk goes to `out`, and the others keep their distances from it. */
static bool read_window(const load_chunk *chunks, size_t count, const mla_config *mla, const dispatcher *gpu,
                        uint8_t *out, error *err)
{
    bool ok = true;
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < count; i++) {
        const load_chunk *chunk = &chunks[i];
        uint8_t *bytes = out + (chunk->at - chunks[0].at);
        error cause;
        if (!load_chunk_read(chunk, mla, bytes, &cause)) {
#pragma omp critical
            ok = fail(err, "%s", cause.message);
        } else if (load_chunk_needs_repacking(chunk) && !is_repacked_by_gpu(chunk, gpu)) {
            repack_rows(bytes, chunk->tensor->format, chunk->n_rows, chunk->tensor->n_in);
        }
    }
    return ok;
}

typedef struct {
    uint8_t *bytes;         /* pinned; null on the CPU */
    device_event *uploaded; /* completes once `bytes` may be written again */
} staging;

static bool load_windows(const load_chunk_list *chunks, const mla_config *mla, dispatcher *gpu,
                         uint8_t *memory, const staging stages[2], size_t window_bytes,
                         const checkpoint *uncached, progress *shown, error *err)
{
    device *dev = gpu ? dispatcher_device(gpu) : NULL;
    const load_chunk *first = chunks->items, *end = first + chunks->count;
    for (size_t window = 0; first < end; window++) {
        const staging *stage = &stages[window % 2];
        size_t count = 1;
        while (first + count < end && chunk_end(first + count) - first->at <= window_bytes)
            count++;

        if (stage->bytes && window >= 2 && !device_event_wait(dev, stage->uploaded, err))
            return false;
        if (!read_window(first, count, mla, gpu, stage->bytes ? stage->bytes : memory + first->at, err))
            return false;
        if (uncached)
            checkpoint_drop_page_cache(uncached, false);
        size_t reached = chunk_end(first + count - 1);
        if (stage->bytes) {
            device_upload(dev, memory + first->at, stage->bytes, reached - first->at);
            device_event_record(dev, stage->uploaded);
            queue_repacking(first, first + count, gpu, memory);
        }
        first += count;
        report_progress(shown, reached);
    }
    return true;
}

bool load_tensors(const tensor_list *list, const mla_config *mla, dispatcher *gpu, uint8_t *memory,
                  const checkpoint *uncached, error *err)
{
    load_chunk_list chunks = {0};
    for (size_t i = 0; i < list->count; i++)
        load_chunks_add_tensor(&chunks, &list->items[i], mla);
    INVARIANT(chunks.count > 0);

    /* Small models get several windows too, so that tests on them exercise the double buffering. */
    size_t window_bytes = MIN(WINDOW_BYTES, chunk_end(&chunks.items[chunks.count - 1]) / 8);
    for (size_t i = 0; i < chunks.count; i++)
        window_bytes = MAX(window_bytes, chunks.items[i].n_bytes);

    device *dev = gpu ? dispatcher_device(gpu) : NULL;
    staging stages[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && dev && i < COUNT_OF(stages); i++) {
        stages[i].bytes = device_alloc_host(dev, window_bytes, err);
        ok = stages[i].bytes != NULL;
        stages[i].uploaded = ok ? device_event_create(dev) : NULL;
    }
    progress shown = {(double)chunk_end(&chunks.items[chunks.count - 1]), monotonic_seconds(), false};
    ok = ok && load_windows(&chunks, mla, gpu, memory, stages, window_bytes, uncached, &shown, err);
    if (shown.has_bar)
        fputs("\r\033[K", stderr);

    error later; /* even after a failure, uploads must end before their source is freed */
    ok = (!dev || device_wait(dev, ok ? err : &later)) && ok;
    for (size_t i = 0; i < COUNT_OF(stages) && stages[i].bytes; i++) {
        device_event_free(dev, stages[i].uploaded);
        device_free_host(dev, stages[i].bytes);
    }
    free(chunks.items);
    return ok;
}
