/* Threads read pieces side by side, and a run of pieces makes a window. On a GPU one window is read into
 * pinned memory while the one before it uploads, and the GPU reorders quantised rows. On the CPU, windows are
 * read in place. */
#include "model/loading.h"

#include "base/log.h"
#include "model/pieces.h"
#include "weights/packing.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WINDOW_BYTES = 128 << 20, SECONDS_BETWEEN_LINES = 15, BAR_COLUMNS = 40 };

typedef struct {
    double total_bytes, reported_at;
    bool has_bar;
} progress;

/* A bar on a terminal, and otherwise a line now and then. Quick loads show neither. */
static void report_progress(progress *p, size_t n_bytes)
{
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

static size_t piece_end(const piece *p)
{
    return p->at + p->n_bytes;
}

/* ---- Reordering ---- */

static reorder_args rows_of(const piece *p, void *rows)
{
    return (reorder_args){p->n_rows, p->tensor->n_in, p->tensor->format, rows};
}

/* The thread that reads any other piece reorders it while it is in the cache. */
static bool is_reordered_by_gpu(const piece *p, const dispatcher *gpu)
{
    reorder_args rows = rows_of(p, NULL);
    return gpu && piece_needs_reordering(p) && dispatcher_fits(gpu, OP_REORDER, &rows);
}

/* One launch takes all the pieces of a tensor that touch. */
static void queue_reordering(const piece *p, const piece *end, dispatcher *gpu, uint8_t *memory)
{
    for (; p < end; p++) {
        if (!is_reordered_by_gpu(p, gpu))
            continue;
        reorder_args rows = rows_of(p, memory + p->at);
        while (p + 1 < end && p[1].tensor == p->tensor && p[1].kind == p->kind && p[1].at == piece_end(p))
            rows.n_rows += (++p)->n_rows;
        op_reorder(gpu, &rows);
    }
}

/* ---- Windows ---- */

/* `out` stands for the place of the first piece. */
static bool read_window(const piece *pieces, size_t count, const mla_config *mla, const dispatcher *gpu,
                        uint8_t *out, error *err)
{
    bool ok = true;
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < count; i++) {
        const piece *p = &pieces[i];
        uint8_t *bytes = out + (p->at - pieces[0].at);
        error cause;
        if (!read_piece(p, mla, bytes, &cause)) {
#pragma omp critical
            ok = fail(err, "%s", cause.message);
        } else if (piece_needs_reordering(p) && !is_reordered_by_gpu(p, gpu)) {
            reorder_rows(bytes, p->tensor->format, p->n_rows, p->tensor->n_in);
        }
    }
    return ok;
}

typedef struct {
    uint8_t *bytes;         /* pinned; null on the CPU */
    device_event *uploaded; /* passes once `bytes` may be written again */
} staging;

static bool load_windows(const piece_list *pieces, const mla_config *mla, dispatcher *gpu, uint8_t *memory,
                         const staging stages[2], size_t window_bytes, progress *shown, error *err)
{
    device *dev = gpu ? dispatcher_device(gpu) : NULL;
    const piece *first = pieces->items, *end = first + pieces->count;
    for (size_t window = 0; first < end; window++) {
        const staging *stage = &stages[window % 2];
        size_t count = 1;
        while (first + count < end && piece_end(first + count) - first->at <= window_bytes)
            count++;

        if (stage->bytes && window >= 2 && !device_event_wait(dev, stage->uploaded, err))
            return false;
        if (!read_window(first, count, mla, gpu, stage->bytes ? stage->bytes : memory + first->at, err))
            return false;
        size_t reached = piece_end(first + count - 1);
        if (stage->bytes) {
            device_upload(dev, memory + first->at, stage->bytes, reached - first->at);
            device_event_record(dev, stage->uploaded);
            queue_reordering(first, first + count, gpu, memory);
        }
        first += count;
        report_progress(shown, reached);
    }
    return true;
}

bool load_tensors(const tensor_list *list, const mla_config *mla, dispatcher *gpu, uint8_t *memory,
                  error *err)
{
    piece_list pieces = {0};
    for (size_t i = 0; i < list->count; i++)
        cut_tensor(&pieces, &list->items[i], mla);
    INVARIANT(pieces.count > 0);

    /* Small models take several windows too, so that they exercise what large ones depend on. */
    size_t window_bytes = MIN(WINDOW_BYTES, piece_end(&pieces.items[pieces.count - 1]) / 8);
    for (size_t i = 0; i < pieces.count; i++)
        window_bytes = MAX(window_bytes, pieces.items[i].n_bytes);

    device *dev = gpu ? dispatcher_device(gpu) : NULL;
    staging stages[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && dev && i < COUNT_OF(stages); i++) {
        stages[i].bytes = device_alloc_host(dev, window_bytes, err);
        ok = stages[i].bytes != NULL;
        stages[i].uploaded = ok ? device_event_create(dev) : NULL;
    }
    progress shown = {(double)piece_end(&pieces.items[pieces.count - 1]), monotonic_seconds(), false};
    ok = ok && load_windows(&pieces, mla, gpu, memory, stages, window_bytes, &shown, err);
    if (shown.has_bar)
        fputs("\r\033[K", stderr);

    error later; /* even after a failure, uploads must end before their source is freed */
    ok = (!dev || device_wait(dev, ok ? err : &later)) && ok;
    for (size_t i = 0; i < COUNT_OF(stages) && stages[i].bytes; i++) {
        device_event_free(dev, stages[i].uploaded);
        device_free_host(dev, stages[i].bytes);
    }
    free(pieces.items);
    return ok;
}
