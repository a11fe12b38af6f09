#include "weights/hub/blob.h"

#include "base/common.h"
#include "weights/hub/partial_file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BLOB_PATH "%s/blobs/%s"

enum { TIMEOUT_S = 60, MAX_ATTEMPTS_WITHOUT_PROGRESS = 5, FIRST_PAUSE_US = 200000, MAX_TAKEOVERS = 16 };

typedef struct {
    const repository *repository;
    const hub_file *file;
    download_progress *progress;
    partial_file partial;
    int64_t n_reported;      /* this file's part of progress->n_bytes */
    bool has_resumed_bytes;  /* from an earlier run, which may have left wrong ones */
    bool is_reply_new;       /* none of the reply's body has arrived yet */
    bool is_failure_lasting; /* another attempt would fail in the same way */
    bool was_taken_over;     /* by another process, which took it for abandoned or has finished the blob */
} blob_download;

static bool is_whole(const repository *r, const hub_file *file)
{
    return hub_file_size(BLOB_PATH, r->folder.data, file->digest) == file->size;
}

int64_t blob_bytes_held(const repository *r, const hub_file *file)
{
    return is_whole(r, file) ? file->size : partial_largest_size(r, file);
}

static void report_progress(blob_download *d, int64_t n_bytes)
{
    d->progress->n_bytes += n_bytes - d->n_reported;
    d->n_reported = n_bytes;
}

/* ---- Receiving ---- */

static bool stop_trying(blob_download *d)
{
    d->is_failure_lasting = true;
    return false;
}

static bool check_still_ours(blob_download *d, error *err)
{
    return partial_is_ours(&d->partial) || fail(err, "other processes keep taking the download over") ||
           stop_trying(d);
}

/* The file is replaced and not truncated, because a process that took it over may be writing to it. */
static bool start_again(blob_download *d, error *err)
{
    d->has_resumed_bytes = false;
    if (d->partial.length == 0)
        return true;
    partial_close(&d->partial, true);
    return partial_create(&d->partial, d->repository, d->file, err) || stop_trying(d);
}

static bool on_bytes(void *user, int status, span bytes, error *err)
{
    blob_download *d = user;
    if (d->progress->should_stop)
        return fail(err, "another file failed");
    if (!check_still_ours(d, err))
        return false;
    /* A server may answer a request for a range with the whole file. */
    if (d->is_reply_new && status != HTTP_STATUS_PARTIAL_CONTENT && !start_again(d, err))
        return false;
    d->is_reply_new = false;
    if ((int64_t)bytes.length > d->file->size - d->partial.length) {
        partial_close(&d->partial, true);
        return fail(err, "the hub sent more than the %lld bytes that it listed", (long long)d->file->size) ||
               stop_trying(d);
    }
    bool ok = partial_append(&d->partial, bytes, err) || stop_trying(d);
    report_progress(d, d->partial.length);
    return ok;
}

static bool request_rest(blob_download *d, error *err)
{
    http_request request = {
        .first_byte = d->partial.length, .idle_timeout_s = TIMEOUT_S, .sink = on_bytes, .user = d};
    int status = 0;
    d->is_reply_new = true;
    bool ok = repository_get(d->repository, d->file, request, &d->progress->should_stop, &status, err);
    /* repository_get() has already waited out any rate limit for as long as is reasonable. */
    if (status / 100 == 4 && status != 408)
        d->is_failure_lasting = true;
    return ok && (d->partial.length == d->file->size ||
                  fail(err, "the hub sent %lld of %lld bytes", (long long)d->partial.length,
                       (long long)d->file->size));
}

/* Keeps trying for as long as attempts get further. */
static bool receive_all(blob_download *d, error *err)
{
    int64_t furthest = d->partial.length;
    for (int n_failures = 0; d->partial.length < d->file->size && !request_rest(d, err);) {
        n_failures = d->partial.length > furthest ? 0 : n_failures + 1;
        furthest = MAX(furthest, d->partial.length);
        if (d->is_failure_lasting || d->progress->should_stop || n_failures == MAX_ATTEMPTS_WITHOUT_PROGRESS)
            return false;
        if (n_failures > 0)
            usleep(FIRST_PAUSE_US << (n_failures - 1));
    }
    return true;
}

/* ---- Publishing ---- */

static bool receive_and_verify(blob_download *d, error *err)
{
    for (;;) {
        bool matches = false;
        if (!receive_all(d, err) || !partial_verify(&d->partial, d->file, &matches, err))
            return false;
        if (matches)
            return true;
        bool may_be_old_damage = d->has_resumed_bytes;
        if (!check_still_ours(d, err) || !start_again(d, err))
            return false;
        if (!may_be_old_damage)
            return fail(err, "what the hub sent does not match its digest, %s", d->file->digest);
    }
}

/* A blob that another host has published meanwhile is left in place, since that host may be reading it. */
static bool publish(blob_download *d, error *err)
{
    buffer blob = {0};
    buffer_printf(&blob, BLOB_PATH, d->repository->folder.data, d->file->digest);
    bool ok = is_whole(d->repository, d->file) || rename(d->partial.path.data, blob.data) == 0 ||
              fail(err, "cannot publish %s: %s", blob.data, strerror(errno));
    buffer_free(&blob);
    return ok;
}

/* Only the first turn resumes a file, or two slow hosts could take one from each other for ever. */
static bool take_turn(blob_download *d, bool is_first, error *err)
{
    const repository *r = d->repository;
    d->is_failure_lasting = false;
    d->was_taken_over = false;
    partial_wait_for_writers(r, d->file, &d->progress->should_stop);
    if (is_whole(r, d->file))
        return true;
    if (d->progress->should_stop)
        return fail(err, "another file failed");
    if (!(is_first ? partial_resume : partial_create)(&d->partial, r, d->file, err))
        return false;
    d->has_resumed_bytes = d->partial.length > 0;
    report_progress(d, d->partial.length);
    bool ok = receive_and_verify(d, err) && publish(d, err);
    d->was_taken_over = !ok && d->partial.descriptor >= 0 && !partial_is_ours(&d->partial);
    partial_close(&d->partial, false);
    return ok;
}

static bool download(blob_download *d, error *err)
{
    for (int turn = 0; !take_turn(d, turn == 0, err); turn++)
        if (!d->was_taken_over || turn == MAX_TAKEOVERS)
            return false;
    partial_remove_all(d->repository, d->file);
    return true;
}

bool blob_fetch(const repository *r, const hub_file *file, download_progress *progress, error *err)
{
    int lock = -1;
    if (!hub_cache_lock(r, file, &lock, err))
        return false;
    blob_download d = {.repository = r, .file = file, .progress = progress, .partial = {.descriptor = -1}};
    bool ok = (is_whole(r, file) || download(&d, err)) && hub_cache_link(r, file, err);
    report_progress(&d, ok ? file->size : 0);
    partial_close(&d.partial, false);
    if (lock >= 0)
        close(lock);
    return ok;
}
