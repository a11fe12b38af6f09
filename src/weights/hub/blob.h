/* Downloads one file. It grows as a partial file, which a later attempt or a later run can resume, and takes
 * the blob's name only once its bytes on the disk match the digest. */
#pragma once

#include "weights/hub/repository.h"

/* Shared by the threads of one download. */
typedef struct {
    _Atomic int64_t n_bytes; /* on the disk, over all its files; it falls when a file starts again */
    atomic_bool should_stop;
} download_progress;

/* How many of the file's bytes the cache has, in the blob or in a partial file. */
int64_t blob_bytes_held(const repository *r, const hub_file *file);

/* Puts the file in the snapshot, downloading its blob unless the cache has that. */
bool blob_fetch(const repository *r, const hub_file *file, download_progress *progress, error *err);
