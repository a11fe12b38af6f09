#include "weights/hub/download.h"

#include "base/common.h"
#include "base/log.h"
#include "base/progress.h"
#include "weights/hub/blob.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { MAX_THREADS = 8, BAR_COLUMNS = 30 };
static const long REDRAW_NS = 200000000;
static const double LOG_INTERVAL_S = 30;

typedef struct {
    const repository *repository;
    const hub_file *files;
    size_t n_files;
    int64_t total_bytes, missing_bytes;
    double start_time, log_time;

    atomic_size_t next_file;
    download_progress progress;
    error *failure; /* written by the thread that sets should_stop */
} download;

/* ---- Progress ---- */

typedef struct {
    char text[16];
} amount;

static amount amount_of(double n_bytes)
{
    static const char prefixes[] = "kMGTP";
    size_t i = 0;
    for (n_bytes /= 1000; n_bytes >= 1000 && prefixes[i + 1]; n_bytes /= 1000)
        i++;
    amount a;
    snprintf(a.text, sizeof a.text, "%.1f %cB", n_bytes, prefixes[i]);
    return a;
}

/* A terminal gets a bar, and a log gets a line now and then. */
static void show_progress(download *d)
{
    double now = monotonic_seconds(), held = (double)d->progress.n_bytes, total = (double)d->total_bytes;
    double share = total > 0 ? held / total : 1;
    double speed = MAX(held - (double)(d->total_bytes - d->missing_bytes), 0) / (now - d->start_time);
    progress_set("downloading the checkpoint", held, total);
    char text[80];
    snprintf(text, sizeof text, "%d%%, %s of %s, %s/s", (int)(100 * share), amount_of(held).text,
             amount_of(total).text, amount_of(speed).text);
    if (isatty(STDERR_FILENO)) {
        char bar[BAR_COLUMNS + 1] = "";
        for (int i = 0; i < BAR_COLUMNS; i++)
            bar[i] = i + 1 <= share * BAR_COLUMNS ? '#' : '-';
        fprintf(stderr, "\r[%s] %s\x1b[K", bar, text);
    } else if (now - d->log_time >= LOG_INTERVAL_S) {
        log_info("downloaded %s", text);
        d->log_time = now;
    }
}

static void join_showing_progress(download *d, pthread_t thread)
{
    struct timespec until;
    do {
        clock_gettime(CLOCK_REALTIME, &until);
        until.tv_sec += (until.tv_nsec + REDRAW_NS) / 1000000000;
        until.tv_nsec = (until.tv_nsec + REDRAW_NS) % 1000000000;
        show_progress(d);
    } while (pthread_timedjoin_np(thread, NULL, &until) == ETIMEDOUT);
}

/* ---- Downloading ---- */

static void *work(void *user)
{
    download *d = user;
    for (size_t i; !d->progress.should_stop && (i = d->next_file++) < d->n_files;) {
        error err;
        if (!blob_fetch(d->repository, &d->files[i], &d->progress, &err) &&
            !atomic_exchange(&d->progress.should_stop, true))
            fail(d->failure, "%s: %s", d->files[i].name, err.message);
    }
    return NULL;
}

static int64_t count_missing_bytes(const repository *r, const hub_file *files, size_t n_files)
{
    int64_t n_bytes = 0;
    for (size_t i = 0; i < n_files; i++)
        n_bytes += files[i].size - blob_bytes_held(r, &files[i]);
    return n_bytes;
}

bool hub_check_room(const repository *r, const hub_file *files, size_t n_files, error *err)
{
    if (!hub_cache_make_folders(r, err))
        return false;
    const char *folder = r->folder.data;
    double missing_bytes = (double)count_missing_bytes(r, files, n_files);
    struct statvfs disk;
    if (statvfs(folder, &disk) != 0)
        return fail(err, "%s: %s", folder, strerror(errno));
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    /* Some network file systems report no blocks at all. */
    if (disk.f_blocks == 0 || free_bytes >= missing_bytes)
        return true;
    return fail(err, "the download needs %s, but the disk of %s has %s free; HF_HOME moves the cache",
                amount_of(missing_bytes).text, folder, amount_of(free_bytes).text);
}

bool hub_download_files(const repository *r, const hub_file *files, size_t n_files, error *err)
{
    if (n_files == 0)
        return true;
    download d = {.repository = r, .files = files, .n_files = n_files, .failure = err};
    for (size_t i = 0; i < n_files; i++)
        d.total_bytes += files[i].size;
    d.missing_bytes = count_missing_bytes(r, files, n_files);
    if (!hub_check_room(r, files, n_files, err))
        return false;
    log_info("downloading %s of %s, in %zu file%s", amount_of((double)d.missing_bytes).text, r->id, n_files,
             n_files == 1 ? "" : "s");

    d.start_time = d.log_time = monotonic_seconds();
    pthread_t threads[MAX_THREADS];
    size_t n_threads = 0;
    while (n_threads < MIN(n_files, MAX_THREADS) && pthread_create(&threads[n_threads], NULL, work, &d) == 0)
        n_threads++;
    if (n_threads == 0)
        return fail(err, "cannot start a thread");
    for (size_t i = 0; i < n_threads; i++)
        join_showing_progress(&d, threads[i]);
    if (isatty(STDERR_FILENO)) {
        show_progress(&d);
        fputc('\n', stderr);
    }
    return !d.progress.should_stop;
}
