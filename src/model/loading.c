/* Threads read pieces side by side, and a run of pieces makes a window. On a GPU one window is read into
 * pinned memory while the one before it uploads; on the CPU, windows are read in place. */
#include "model/loading.h"

#include "base/log.h"
#include "model/pieces.h"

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

/* `out` stands for the place of the first piece. */
static bool read_window(const piece *pieces, size_t count, const mla_config *mla, uint8_t *out, error *err)
{
    bool ok = true;
#pragma omp parallel for schedule(dynamic)
    for (size_t i = 0; i < count; i++) {
        error cause;
        if (!read_piece(&pieces[i], mla, out + (pieces[i].at - pieces[0].at), &cause)) {
#pragma omp critical
            ok = fail(err, "%s", cause.message);
        }
    }
    return ok;
}

/* ---- Windows ---- */

typedef struct {
    uint8_t *bytes;         /* pinned; null on the CPU */
    device_event *uploaded; /* passes once `bytes` may be written again */
} staging;

static size_t piece_end(const piece *p)
{
    return p->at + p->n_bytes;
}

static bool load_windows(const piece_list *pieces, const mla_config *mla, device *dev, uint8_t *memory,
                         const staging stages[2], size_t window_bytes, progress *shown, error *err)
{
    const piece *first = pieces->items, *end = first + pieces->count;
    for (size_t window = 0; first < end; window++) {
        const staging *stage = &stages[window % 2];
        size_t count = 1;
        while (first + count < end && piece_end(first + count) - first->at <= window_bytes)
            count++;

        if (stage->bytes && window >= 2 && !device_event_wait(dev, stage->uploaded, err))
            return false;
        if (!read_window(first, count, mla, stage->bytes ? stage->bytes : memory + first->at, err))
            return false;
        size_t reached = piece_end(first + count - 1);
        if (stage->bytes) {
            device_upload(dev, memory + first->at, stage->bytes, reached - first->at);
            device_event_record(dev, stage->uploaded);
        }
        first += count;
        report_progress(shown, reached);
    }
    return true;
}

bool load_tensors(const tensor_list *list, const mla_config *mla, device *dev, uint8_t *memory, error *err)
{
    piece_list pieces = {0};
    for (size_t i = 0; i < list->count; i++)
        cut_tensor(&pieces, &list->items[i], mla);
    INVARIANT(pieces.count > 0);

    /* Small models take several windows too, so that they exercise what large ones depend on. */
    size_t window_bytes = MIN(WINDOW_BYTES, piece_end(&pieces.items[pieces.count - 1]) / 8);
    for (size_t i = 0; i < pieces.count; i++)
        window_bytes = MAX(window_bytes, pieces.items[i].n_bytes);

    staging stages[2] = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(stages) && device_describe(dev)->kind != DEVICE_CPU; i++) {
        stages[i].bytes = device_alloc_host(dev, window_bytes, err);
        ok = stages[i].bytes != NULL;
        stages[i].uploaded = ok ? device_event_create(dev) : NULL;
    }
    progress shown = {(double)piece_end(&pieces.items[pieces.count - 1]), monotonic_seconds(), false};
    ok = ok && load_windows(&pieces, mla, dev, memory, stages, window_bytes, &shown, err);
    if (shown.has_bar)
        fputs("\r\033[K", stderr);

    error later; /* even after a failure, uploads must end before their source is freed */
    ok = device_wait(dev, ok ? err : &later) && ok;
    for (size_t i = 0; i < COUNT_OF(stages) && stages[i].bytes; i++) {
        device_event_free(dev, stages[i].uploaded);
        device_free_host(dev, stages[i].bytes);
    }
    free(pieces.items);
    return ok;
}
