#include "weights/hub/metadata_only.h"

#include "base/folders.h"
#include "base/http_client.h"
#include "weights/gguf/files.h"
#include "weights/shard.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TIMEOUT_S = 30, N_CONNECTIONS = 8, FIRST_TRY_BYTES = 64 << 10, MAX_HEADER_BYTES = 256 << 20 };

typedef struct {
    const char *path;
    int file;
    int64_t length, next_try;
    bool has_enough;
} header_download;

/* GGUF does not state its header's length, so the parser is tried each time the received part doubles. */
static bool holds_its_header(const header_download *h)
{
    error ignored;
    shard *s = gguf_parse_name(h->path).is_gguf ? shard_open_gguf(h->path, false, &ignored)
                                                : shard_open(h->path, &ignored);
    bool holds = s && s->n_tensors > 0 && s->tensors[0].offset <= h->length;
    shard_close(s);
    return holds;
}

static bool on_bytes(void *user, int status, span bytes, error *err)
{
    (void)status;
    header_download *h = user;
    if (write(h->file, bytes.data, bytes.length) != (ssize_t)bytes.length)
        return fail(err, "cannot write %s", h->path);
    h->length += (int64_t)bytes.length;
    if (h->length < h->next_try)
        return true;
    h->next_try = 2 * h->length;
    h->has_enough = h->length >= MAX_HEADER_BYTES || holds_its_header(h);
    return !h->has_enough || fail(err, "the rest is not needed");
}

static bool fetch_header(const repository *r, const hub_file *file, header_download *h,
                         const atomic_bool *should_stop, error *err)
{
    /* The range only bounds the transfer, which on_bytes() ends much sooner. */
    http_request request = {.last_byte = MIN(file->size, MAX_HEADER_BYTES) - 1,
                            .idle_timeout_s = TIMEOUT_S,
                            .sink = on_bytes,
                            .user = h};
    int status = 0;
    return repository_get(r, file, request, should_stop, &status, err) || h->has_enough;
}

static bool write_header_only_file(const repository *r, const hub_file *file, const char *folder,
                                   const atomic_bool *should_stop, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s", folder, file->name);
    header_download h = {path.data, -1, .next_try = FIRST_TRY_BYTES};
    bool ok = make_folders(path.data, 0777, err);
    if (ok) {
        h.file = open(path.data, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        ok = (h.file >= 0 && ftruncate(h.file, file->size) == 0) ||
             fail(err, "cannot make %s: %s", path.data, strerror(errno));
    }
    ok = ok && fetch_header(r, file, &h, should_stop, err);
    if (h.file >= 0)
        close(h.file);
    buffer_free(&path);
    return ok || error_prefix(err, "%s", file->name);
}

static bool link_if_cached(const repository *r, const char *name, const char *folder, error *err)
{
    hub_file file;
    error ignored;
    if (!repository_describe(r, name, &file, &ignored) ||
        hub_file_size("%s/%s", r->snapshot.data, name) != file.size)
        return true;
    buffer cached = {0}, path = {0};
    buffer_printf(&cached, "%s/%s", r->snapshot.data, name);
    buffer_printf(&path, "%s/%s", folder, name);
    char *target = realpath(cached.data, NULL);
    bool ok =
        make_folders(path.data, 0777, err) && ((target && symlink(target, path.data) == 0) ||
                                               fail(err, "cannot link %s: %s", path.data, strerror(errno)));
    free(target);
    buffer_free(&cached);
    buffer_free(&path);
    return ok;
}

bool metadata_only_snapshot(const repository *r, const hub_file *absent, size_t n_absent, char **folder,
                            error *err)
{
    const char *parent = getenv("TMPDIR");
    buffer path = {0};
    buffer_printf(&path, "%s/glim-XXXXXX", parent && *parent ? parent : P_tmpdir);
    if (!mkdtemp(path.data)) {
        fail(err, "cannot make %s: %s", path.data, strerror(errno));
        buffer_free(&path);
        return false;
    }
    *folder = path.data;
    for (struct lh_entry *e = lh_table_head(json_object_get_object(r->listing)); e; e = lh_entry_next(e))
        if (!link_if_cached(r, lh_entry_k(e), *folder, err))
            return false;
    _Atomic bool has_failed = false;
#pragma omp parallel for num_threads(N_CONNECTIONS) schedule(dynamic)
    for (size_t i = 0; i < n_absent; i++) {
        error cause;
        if (!has_failed && !write_header_only_file(r, &absent[i], *folder, &has_failed, &cause) &&
            !atomic_exchange(&has_failed, true))
            *err = cause;
    }
    /* Ranks are forked later, and OpenMP hangs in a child whose parent had a pool of threads. */
    omp_pause_resource_all(omp_pause_soft);
    return !has_failed;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

void metadata_only_remove(const char *folder)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
