#include "weights/hub/blob.h"

#include "base/common.h"
#include "base/http_client.h"

/* The newer interface would link all of libcrypto into the program. */
#define OPENSSL_SUPPRESS_DEPRECATED
#include <errno.h>
#include <fcntl.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PARTIAL_PATH "%s/blobs/%s.incomplete"
#define BLOB_PATH "%s/blobs/%s"

enum { PATIENCE_S = 60, MAX_FRUITLESS_ATTEMPTS = 5, FIRST_PAUSE_US = 200000, READ_BYTES = 1 << 20 };

typedef struct {
    const repository *repository;
    const hub_file *file;
    download_progress *progress;
    buffer path;
    int descriptor;
    int64_t length; /* that is written and hashed */
    SHA_CTX sha1;
    SHA256_CTX sha256;
    bool has_old_bytes;  /* from an earlier run, which may be wrong */
    bool is_reply_new;   /* none of its body has come yet */
    bool is_beyond_help; /* another attempt would fail in the same way */
} partial;

static bool is_whole(const repository *r, const hub_file *file)
{
    return file_size(BLOB_PATH, r->folder.data, file->digest) == file->size;
}

int64_t blob_bytes_held(const repository *r, const hub_file *file)
{
    int64_t size = is_whole(r, file) ? file->size : file_size(PARTIAL_PATH, r->folder.data, file->digest);
    return size >= 0 && size <= file->size ? size : 0;
}

/* ---- The digest ---- */

static bool uses_sha256(const partial *p)
{
    return strlen(p->file->digest) == SHA256_DIGITS;
}

static void begin_digest(partial *p)
{
    char header[32]; /* git hashes this before a file's content, with its NUL */
    int length = snprintf(header, sizeof header, "blob %lld", (long long)p->file->size);
    SHA1_Init(&p->sha1);
    SHA1_Update(&p->sha1, header, (size_t)length + 1);
    SHA256_Init(&p->sha256);
}

static void absorb(partial *p, span bytes)
{
    if (uses_sha256(p))
        SHA256_Update(&p->sha256, bytes.data, bytes.length);
    else
        SHA1_Update(&p->sha1, bytes.data, bytes.length);
    p->length += (int64_t)bytes.length;
    p->progress->n_bytes += (int64_t)bytes.length;
}

static bool digest_matches(partial *p)
{
    unsigned char bytes[SHA256_DIGEST_LENGTH] = {0};
    if (uses_sha256(p))
        SHA256_Final(bytes, &p->sha256);
    else
        SHA1_Final(bytes, &p->sha1);
    char digits[SHA256_DIGITS + 1];
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    return strncmp(digits, p->file->digest, strlen(p->file->digest)) == 0;
}

/* ---- The partial file ---- */

static bool fail_on_disk(partial *p, error *err)
{
    p->is_beyond_help = true;
    return fail(err, "%s: %s", p->path.data, strerror(errno));
}

static bool start_over(partial *p, error *err)
{
    p->progress->n_bytes -= p->length;
    p->length = 0;
    p->has_old_bytes = false;
    begin_digest(p);
    return ftruncate(p->descriptor, 0) == 0 || fail_on_disk(p, err);
}

static bool open_partial(partial *p, error *err)
{
    buffer_printf(&p->path, PARTIAL_PATH, p->repository->folder.data, p->file->digest);
    p->descriptor = open(p->path.data, O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (p->descriptor < 0)
        return fail_on_disk(p, err);
    if (blob_bytes_held(p->repository, p->file) == 0)
        return start_over(p, err);

    begin_digest(p);
    p->has_old_bytes = true;
    char *bytes = xmalloc(READ_BYTES);
    ssize_t n_read;
    while ((n_read = read(p->descriptor, bytes, READ_BYTES)) > 0)
        absorb(p, (span){bytes, (size_t)n_read});
    bool ok = n_read == 0 || fail_on_disk(p, err);
    free(bytes);
    return ok;
}

static bool on_bytes(void *user, int status, span bytes, error *err)
{
    partial *p = user;
    /* A server may answer a request for a range with the whole file. */
    if (p->is_reply_new && status != HTTP_STATUS_PARTIAL_CONTENT && !start_over(p, err))
        return false;
    p->is_reply_new = false;
    if (p->progress->should_stop)
        return fail(err, "another file failed");
    if ((int64_t)bytes.length > p->file->size - p->length) {
        p->is_beyond_help = true;
        return start_over(p, err) &&
               fail(err, "the hub sent more than the %lld bytes that it listed", (long long)p->file->size);
    }
    while (bytes.length > 0) {
        ssize_t n_written = write(p->descriptor, bytes.data, bytes.length);
        if (n_written < 0)
            return fail_on_disk(p, err);
        absorb(p, (span){bytes.data, (size_t)n_written});
        bytes = (span){bytes.data + n_written, bytes.length - (size_t)n_written};
    }
    return true;
}

/* ---- Fetching ---- */

static bool request_rest(partial *p, error *err)
{
    http_request request = {.first_byte = p->length, .patience_s = PATIENCE_S, .sink = on_bytes, .user = p};
    int status = 0;
    p->is_reply_new = true;
    bool ok = repository_get(p->repository, p->file, request, &status, err);
    if (status / 100 == 4 && status != 408 && status != 429)
        p->is_beyond_help = true;
    return ok && (p->length == p->file->size || fail(err, "the hub sent %lld of %lld bytes",
                                                     (long long)p->length, (long long)p->file->size));
}

/* Keeps trying for as long as attempts get further. */
static bool complete(partial *p, error *err)
{
    int64_t furthest = p->length;
    for (int n_fruitless = 0; p->length < p->file->size && !request_rest(p, err);) {
        n_fruitless = p->length > furthest ? 0 : n_fruitless + 1;
        furthest = MAX(furthest, p->length);
        if (p->is_beyond_help || p->progress->should_stop || n_fruitless == MAX_FRUITLESS_ATTEMPTS)
            return false;
        if (n_fruitless > 0)
            usleep(FIRST_PAUSE_US << (n_fruitless - 1));
    }
    return true;
}

static bool complete_and_verify(partial *p, error *err)
{
    for (;;) {
        if (!complete(p, err))
            return false;
        if (digest_matches(p))
            return true;
        bool blames_old_bytes = p->has_old_bytes;
        if (!start_over(p, err))
            return false;
        if (!blames_old_bytes)
            return fail(err, "what the hub sent does not match its digest, %s", p->file->digest);
    }
}

static bool download(const repository *r, const hub_file *file, download_progress *progress, error *err)
{
    partial p = {.repository = r, .file = file, .progress = progress};
    buffer blob = {0};
    buffer_printf(&blob, BLOB_PATH, r->folder.data, file->digest);
    bool ok = open_partial(&p, err) && complete_and_verify(&p, err) &&
              ((fsync(p.descriptor) == 0 && rename(p.path.data, blob.data) == 0) || fail_on_disk(&p, err));
    if (p.descriptor >= 0) {
        if (!ok && file_size("%s", p.path.data) == 0)
            unlink(p.path.data);
        close(p.descriptor);
    }
    buffer_free(&blob);
    buffer_free(&p.path);
    return ok;
}

bool blob_fetch(const repository *r, const hub_file *file, download_progress *progress, error *err)
{
    int lock = cache_lock(r, file, err);
    if (lock < 0)
        return false;
    bool is_there = is_whole(r, file);
    if (is_there)
        progress->n_bytes += file->size;
    bool ok = (is_there || download(r, file, progress, err)) && cache_link(r, file, err);
    close(lock);
    return ok;
}
