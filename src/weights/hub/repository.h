/* One model's repository: where it is on the hub and in the cache, and what the hub says that it holds.
 *
 *     CACHE/models--ORG--NAME/blobs/DIGEST           a file's content, whole and verified
 *                            /snapshots/COMMIT/FILE  a link to its blob
 *                            /refs/REVISION          the commit that a branch or tag named
 *     CACHE/.locks/models--ORG--NAME/DIGEST.lock     held by whoever downloads that blob */
#pragma once

#include "base/http_client.h"
#include "base/json.h"

enum { COMMIT_DIGITS = 40, SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

/* Its name and digest are safe to put in a path. */
typedef struct {
    const char *name;
    const char *digest; /* SHA-256 of a large file, or git's SHA-1 of a small one */
    int64_t size;
} hub_file;

typedef struct {
    const char *id, *revision;
    buffer endpoint, token;
    bool is_offline;
    buffer folder, locks;

    char commit[COMMIT_DIGITS + 1];
    buffer snapshot;      /* the commit's folder */
    json_object *listing; /* the hub's entries for the commit's files, by name; null if not listed */
} repository;

/* Reads the environment. Borrows its arguments, of which `cache` may be null. Close it in either case. */
bool repository_open(repository *r, const char *id, const char *revision, const char *cache, error *err);
void repository_close(repository *r);

/* Whether the text is so many lower-case hexadecimal digits. */
bool is_hex(span text, size_t n_digits);
/* Fails if the text is no commit's hash. */
bool repository_set_commit(repository *r, span commit, error *err);

/* ---- On the hub (listing.c) ---- */

/* Sets the commit and the listing. */
bool repository_list(repository *r, error *err);
/* Borrows from the listing. Fails if that lacks the file, or describes it badly. */
bool repository_describe(const repository *r, const char *name, hub_file *file, error *err);
/* Sends a request for a file's content, with its address and the token filled in. Only 2xx succeeds. */
bool repository_get(const repository *r, const hub_file *file, http_request request, int *status, error *err);

/* ---- In the cache (cache.c) ---- */

/* Sets the commit to the one that the revision last named. */
bool cache_read_revision(repository *r, error *err);
bool cache_write_revision(const repository *r, error *err);

/* Makes each folder that a slash ends. */
bool make_folders(buffer *path, error *err);
bool cache_make_folders(const repository *r, error *err);
/* The size of the file at the path that the format gives, following links; -1 if there is none. */
int64_t file_size(const char *format, ...) PRINTF_LIKE(1, 2);
/* Waits for the blob's lock, and returns a descriptor that holds it until it is closed, or -1. */
int cache_lock(const repository *r, const hub_file *file, error *err);
/* Puts the file, whose blob is there, in the snapshot. */
bool cache_link(const repository *r, const hub_file *file, error *err);
