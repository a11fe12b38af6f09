/* The cache's folders, links and locks. Other processes share them, so each entry is made under a temporary
 * name and then renamed. */
#include "base/common.h"
#include "base/log.h"
#include "weights/hub/repository.h"

#include "base/folders.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

int64_t hub_file_size(const char *format, ...)
{
    char path[PATH_MAX];
    va_list args;
    va_start(args, format);
    int length = vsnprintf(path, sizeof path, format, args);
    va_end(args);
    struct stat status;
    return length < PATH_MAX && stat(path, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : -1;
}

bool hub_cache_make_folders(const repository *r, error *err)
{
    const char *const folders[][2] = {
        {r->folder.data, "/blobs/"}, {r->snapshot.data, "/"}, {r->locks.data, "/"}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(folders); i++) {
        buffer path = {0};
        buffer_printf(&path, "%s%s", folders[i][0], folders[i][1]);
        ok = make_folders(path.data, 0777, err);
        buffer_free(&path);
    }
    return ok;
}

/* Readers of the cache ignore files among the blobs that no snapshot links to. */
void hub_cache_name_temporary(buffer *path, const repository *r, const char *stem)
{
    unsigned long long random = 0;
    os_random_bytes(&random, sizeof random);
    buffer_printf(path, "%s/blobs/%s.glim-%016llx.incomplete", r->folder.data, stem, random);
}

/* ---- Revisions ---- */

static bool read_reference(const repository *r, buffer *commit, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/refs/%s", r->folder.data, r->revision);
    bool ok = buffer_read_file(commit, path.data, 2 * COMMIT_DIGITS, err);
    buffer_truncate(commit, strcspn(buffer_span(commit).data, "\n"));
    buffer_free(&path);
    return ok;
}

bool hub_cache_read_revision(repository *r, error *err)
{
    if (hub_is_hex(span_of(r->revision), COMMIT_DIGITS))
        return repository_set_commit(r, span_of(r->revision), err);
    buffer commit = {0};
    bool ok = read_reference(r, &commit, err) && repository_set_commit(r, buffer_span(&commit), err);
    buffer_free(&commit);
    return ok;
}

static bool write_reference(const repository *r, error *err)
{
    buffer path = {0}, temporary = {0};
    buffer_printf(&path, "%s/refs/%s", r->folder.data, r->revision);
    hub_cache_name_temporary(&temporary, r, "entry");
    bool ok = make_folders(path.data, 0777, err);
    if (ok) {
        int file = open(temporary.data, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        ok = (file >= 0 && write(file, r->commit, COMMIT_DIGITS) == COMMIT_DIGITS && fsync(file) == 0 &&
              rename(temporary.data, path.data) == 0) ||
             fail(err, "cannot write %s: %s", path.data, strerror(errno));
        if (file >= 0)
            close(file);
    }
    buffer_free(&path);
    buffer_free(&temporary);
    return ok;
}

bool hub_cache_write_revision(const repository *r, error *err)
{
    /* An up-to-date cache is left alone, so that it may be read-only. */
    buffer known = {0};
    bool is_known = strcmp(r->revision, r->commit) == 0 ||
                    (read_reference(r, &known, err) && span_equal(buffer_span(&known), span_of(r->commit)));
    buffer_free(&known);
    return is_known || write_reference(r, err);
}

/* ---- Files ---- */

static bool is_same_file(int descriptor, const char *path)
{
    struct stat held, named;
    return fstat(descriptor, &held) == 0 && stat(path, &named) == 0 && held.st_ino == named.st_ino;
}

static bool lock_descriptor(int lock, const char *name)
{
    if (flock(lock, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return false;
    log_info("waiting for another download of %s", name);
    return flock(lock, LOCK_EX) == 0;
}

static bool take_lock(const char *path, const char *name, int *lock, error *err)
{
    for (;;) {
        *lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (*lock < 0)
            return fail(err, "cannot lock %s: %s", path, strerror(errno));
        bool is_held = lock_descriptor(*lock, name);
        /* huggingface_hub deletes a lock's file as it releases it, and the lock must then be taken again. */
        if (is_held && is_same_file(*lock, path))
            return true;
        close(*lock);
        *lock = -1;
        if (!is_held)
            return true;
    }
}

bool hub_cache_lock(const repository *r, const hub_file *file, int *lock, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/%s.lock", r->locks.data, file->digest);
    bool ok = take_lock(path.data, file->name, lock, err);
    buffer_free(&path);
    return ok;
}

bool hub_cache_link(const repository *r, const hub_file *file, error *err)
{
    buffer target = {0}, path = {0}, temporary = {0};
    for (const char *slash = file->name; (slash = strchr(slash, '/')); slash++)
        buffer_append_text(&target, "../");
    buffer_printf(&target, "../../blobs/%s", file->digest);
    buffer_printf(&path, "%s/%s", r->snapshot.data, file->name);
    hub_cache_name_temporary(&temporary, r, "entry");
    bool ok = make_folders(path.data, 0777, err) &&
              ((symlink(target.data, temporary.data) == 0 && rename(temporary.data, path.data) == 0) ||
               fail(err, "cannot link %s: %s", path.data, strerror(errno)));
    buffer_free(&target);
    buffer_free(&path);
    buffer_free(&temporary);
    return ok;
}
