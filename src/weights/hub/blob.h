/* Downloads one file. It grows as blobs/DIGEST.incomplete, where a later attempt or a later run resumes it,
 * and takes the blob's name only once it matches the digest and is on the disk. */
#pragma once

#include "weights/hub/repository.h"

#include <stdatomic.h>

/* Shared by the threads of one download. */
typedef struct {
    _Atomic int64_t n_bytes; /* on the disk, of all its files; falls when a file starts over */
    atomic_bool should_stop;
} download_progress;

/* How much of the file's content the cache has, whole or in part. */
int64_t blob_bytes_held(const repository *r, const hub_file *file);

/* Puts the file in the snapshot, fetching its blob unless the cache has that. */
bool blob_fetch(const repository *r, const hub_file *file, download_progress *progress, error *err);
