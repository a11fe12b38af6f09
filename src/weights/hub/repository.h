/* One model's repository: where it is on the hub and in the cache, and what the hub says that it holds.
 *
 *     CACHE/models--ORG--NAME/blobs/DIGEST           a file's content, whole and verified
 *                            /snapshots/COMMIT/FILE  a link to its blob
 *                            /refs/REVISION          the commit that a branch or tag named
 *     CACHE/.locks/models--ORG--NAME/DIGEST.lock     held by whoever downloads that blob */
#pragma once

#include "base/http_client.h"
#include "base/json.h"

#include <stdatomic.h>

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
    /* The wait that the hub asked for when listing last failed, or -1 if that was not a rate limit. */
    int64_t retry_after_s;
} repository;

/* Reads the environment. Borrows its arguments, of which `cache` may be null. Close it in either case. */
bool repository_open(repository *r, const char *id, const char *revision, const char *cache, error *err);
void repository_close(repository *r);

/* Whether the text consists of exactly n_digits lower-case hexadecimal digits. */
bool hub_is_hex(span text, size_t n_digits);
/* Fails if the text is not a commit hash. */
bool repository_set_commit(repository *r, span commit, error *err);

/* ---- On the hub (listing.c) ---- */

/* Sets the commit and the listing. If the hub limits its rate, this fails and sets retry_after_s. With
 * `waits` it first waits that long, and then as often as the hub asks. */
bool repository_list(repository *r, bool waits, error *err);
/* Borrows from the listing. Fails if that lacks the file, or describes it badly. */
bool repository_describe(const repository *r, const char *name, hub_file *file, error *err);
/* Sends a request for a file's content, with its address and the token filled in. Only a 2xx reply succeeds.
 * It waits out the hub's rate limit, unless another thread sets *should_stop. */
bool repository_get(const repository *r, const hub_file *file, http_request request,
                    const atomic_bool *should_stop, int *status, error *err);

/* ---- In the cache (cache.c) ---- */

/* Sets the commit to the one that the revision last named. */
bool hub_cache_read_revision(repository *r, error *err);
bool hub_cache_write_revision(const repository *r, error *err);

bool hub_cache_make_folders(const repository *r, error *err);
/* The size of the file at the path that the format gives, following links; -1 if there is none. */
int64_t hub_file_size(const char *format, ...) PRINTF_LIKE(1, 2);
/* Waits for the blob's lock, which *lock then holds until it is closed. On a file system without locks, this
 * succeeds and leaves *lock at -1: the lock only saves a second download of the same blob. */
bool hub_cache_lock(const repository *r, const hub_file *file, int *lock, error *err);
/* Appends a path among the blobs that no other process, on any host, will choose. */
void hub_cache_name_temporary(buffer *path, const repository *r, const char *stem);
/* Links the file's name in the snapshot to its blob, which must be whole. */
bool hub_cache_link(const repository *r, const hub_file *file, error *err);
