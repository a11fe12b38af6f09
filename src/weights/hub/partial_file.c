#include "weights/hub/partial_file.h"

#include "base/common.h"
#include "base/log.h"
#include "base/text_encoding.h"

/* The newer interface would link all of libcrypto into the program. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SUFFIX ".incomplete"
#define OWN_MARK ".glim-"

/* A file that has not grown for QUIET_S seconds counts as abandoned. */
enum { QUIET_S = 2, READ_BYTES = 1 << 20 };

static bool fail_on_disk(const char *path, error *err)
{
    return fail(err, "%s: %s", path, strerror(errno));
}

/* ---- Finding partial files ---- */

/* An array of the paths of glim's partial files for a blob, and of DIGEST.incomplete, which huggingface_hub
 * left behind until it too gave each download a name of its own. */
static json_object *list_partial_files(const repository *r, const hub_file *file)
{
    json_object *paths = json_object_new_array();
    buffer path = {0};
    buffer_printf(&path, "%s/blobs/", r->folder.data);
    size_t folder_length = path.length, digits = strlen(file->digest);
    DIR *entries = opendir(path.data);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        if (strncmp(entry->d_name, file->digest, digits) != 0)
            continue;
        const char *rest = entry->d_name + digits;
        if (strcmp(rest, SUFFIX) != 0 && strncmp(rest, OWN_MARK, strlen(OWN_MARK)) != 0)
            continue;
        buffer_truncate(&path, folder_length);
        buffer_append_text(&path, entry->d_name);
        json_object_array_add(paths, json_object_new_string(path.data));
    }
    if (entries)
        closedir(entries);
    buffer_free(&path);
    return paths;
}

static const char *path_at(const json_object *paths, size_t index)
{
    return json_span(json_object_array_get_idx(paths, index)).data;
}

/* Null if all are empty or too large. */
static const char *find_largest(const json_object *paths, const hub_file *file, int64_t *largest)
{
    const char *found = NULL;
    *largest = 0;
    for (size_t i = 0; i < json_count(paths); i++) {
        int64_t size = hub_file_size("%s", path_at(paths, i));
        if (size > *largest && size <= file->size) {
            *largest = size;
            found = path_at(paths, i);
        }
    }
    return found;
}

int64_t partial_largest_size(const repository *r, const hub_file *file)
{
    int64_t largest = 0;
    json_object *paths = list_partial_files(r, file);
    find_largest(paths, file, &largest);
    json_object_put(paths);
    return largest;
}

static int64_t total_size(const repository *r, const hub_file *file)
{
    int64_t total = 0;
    json_object *paths = list_partial_files(r, file);
    for (size_t i = 0; i < json_count(paths); i++) {
        int64_t size = hub_file_size("%s", path_at(paths, i));
        total += MAX(size, 0);
    }
    json_object_put(paths);
    return total;
}

void partial_wait_for_writers(const repository *r, const hub_file *file, const atomic_bool *should_stop)
{
    int64_t before = 0;
    for (int n_looks = 0; !*should_stop; n_looks++) {
        int64_t now = total_size(r, file);
        if (now == before || now == 0)
            return;
        if (n_looks == 1)
            log_info("waiting for another download of %s", file->name);
        before = now;
        sleep(QUIET_S);
    }
}

void partial_remove_all(const repository *r, const hub_file *file)
{
    json_object *paths = list_partial_files(r, file);
    for (size_t i = 0; i < json_count(paths); i++)
        unlink(path_at(paths, i));
    json_object_put(paths);
}

/* ---- Writing one ---- */

static void choose_name(partial_file *p, const repository *r, const hub_file *file)
{
    partial_close(p, false);
    hub_cache_name_temporary(&p->path, r, file->digest);
}

static bool open_named(partial_file *p, int flags, error *err)
{
    p->descriptor = open(p->path.data, O_RDWR | O_NOFOLLOW | O_CLOEXEC | flags, 0666);
    p->length = p->descriptor >= 0 ? lseek(p->descriptor, 0, SEEK_END) : 0;
    return (p->descriptor >= 0 && p->length >= 0) || fail_on_disk(p->path.data, err);
}

bool partial_create(partial_file *p, const repository *r, const hub_file *file, error *err)
{
    choose_name(p, r, file);
    return open_named(p, O_CREAT | O_EXCL, err);
}

/* Another program's file is copied, since its writer may only be stalled, and would not notice a renaming. */
static bool copy_from(partial_file *p, const char *path, int64_t n_bytes, error *err)
{
    int source = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (source < 0)
        return true;
    char *bytes = xmalloc(READ_BYTES);
    bool ok = true;
    for (ssize_t n_read;
         ok && (n_read = read(source, bytes, (size_t)MIN(READ_BYTES, n_bytes - p->length))) > 0;)
        ok = partial_append(p, (span){bytes, (size_t)n_read}, err);
    free(bytes);
    close(source);
    if (ok)
        unlink(path);
    return ok;
}

bool partial_resume(partial_file *p, const repository *r, const hub_file *file, error *err)
{
    choose_name(p, r, file);
    int64_t size = 0;
    json_object *paths = list_partial_files(r, file);
    const char *largest = find_largest(paths, file, &size);
    bool is_glims = largest && strstr(strrchr(largest, '/'), OWN_MARK);
    /* If the file has gone meanwhile, or is another user's, the download starts afresh. */
    bool is_resumed = is_glims && rename(largest, p->path.data) == 0 && open_named(p, 0, err);
    bool ok = is_resumed ||
              (partial_create(p, r, file, err) && (!largest || is_glims || copy_from(p, largest, size, err)));
    json_object_put(paths);
    return ok;
}

bool partial_is_ours(const partial_file *p)
{
    return access(p->path.data, F_OK) == 0;
}

/* Each byte is written at its own offset, so a writer that has yet to notice a takeover only repeats the
 * bytes of the new owner. */
bool partial_append(partial_file *p, span bytes, error *err)
{
    while (bytes.length > 0) {
        ssize_t n_written = pwrite(p->descriptor, bytes.data, bytes.length, p->length);
        if (n_written < 0)
            return fail_on_disk(p->path.data, err);
        p->length += n_written;
        bytes = (span){bytes.data + n_written, bytes.length - (size_t)n_written};
    }
    return true;
}

void partial_close(partial_file *p, bool discards)
{
    if (p->descriptor >= 0) {
        if (discards || p->length == 0)
            unlink(p->path.data);
        close(p->descriptor);
    }
    buffer_free(&p->path);
    *p = (partial_file){.descriptor = -1};
}

/* ---- Verifying ---- */

bool partial_verify(const partial_file *p, const hub_file *file, bool *matches, error *err)
{
    if (fsync(p->descriptor) != 0)
        return fail_on_disk(p->path.data, err);
    bool is_sha256 = strlen(file->digest) == SHA256_DIGITS;
    SHA256_CTX sha256;
    SHA256_Init(&sha256);
    SHA_CTX sha1;
    SHA1_Init(&sha1);
    char header[32]; /* git hashes this, with its NUL, before a file's content */
    SHA1_Update(&sha1, header,
                (size_t)snprintf(header, sizeof header, "blob %lld", (long long)file->size) + 1);

    char *bytes = xmalloc(READ_BYTES);
    ssize_t n_read = 0;
    for (int64_t offset = 0; (n_read = pread(p->descriptor, bytes, READ_BYTES, offset)) > 0;
         offset += n_read) {
        if (is_sha256)
            SHA256_Update(&sha256, bytes, (size_t)n_read);
        else
            SHA1_Update(&sha1, bytes, (size_t)n_read);
    }
    bool ok = n_read == 0 || fail_on_disk(p->path.data, err);
    free(bytes);

    unsigned char digest[SHA256_DIGEST_LENGTH] = {0};
    if (is_sha256)
        SHA256_Final(digest, &sha256);
    else
        SHA1_Final(digest, &sha1);
    char digits[SHA256_DIGITS + 1];
    hex_encode(digits, digest, sizeof digest);
    *matches = strncmp(digits, file->digest, strlen(file->digest)) == 0;
    return ok;
}
