/* The file in which a blob grows until it is whole: blobs/DIGEST.glim-RANDOM.incomplete.
 *
 * The cache's locks may not exclude other hosts, as on Lustre and GPFS, so nothing here relies on them. Each
 * download writes under a name of its own. It resumes an abandoned file by renaming it, which only one
 * process can do, and a writer that has lost its name in this way stops. */
#pragma once

#include "weights/hub/repository.h"

typedef struct {
    buffer path;
    int descriptor; /* -1 while closed */
    int64_t length;
} partial_file;

/* The size of the blob's largest partial file that is not too large, or 0. */
int64_t partial_largest_size(const repository *r, const hub_file *file);

/* Returns once none of the blob's partial files is growing, or once *should_stop is set. */
void partial_wait_for_writers(const repository *r, const hub_file *file, const atomic_bool *should_stop);

/* These close any file that `p` had open. The first takes over the largest partial file, if there is one. */
bool partial_resume(partial_file *p, const repository *r, const hub_file *file, error *err);
bool partial_create(partial_file *p, const repository *r, const hub_file *file, error *err);

/* False once another process has taken the file over, or removed it. */
bool partial_is_ours(const partial_file *p);
bool partial_append(partial_file *p, span bytes, error *err);

/* Flushes the file, and reads it back to compare it with the digest. */
bool partial_verify(const partial_file *p, const hub_file *file, bool *matches, error *err);

/* Keeps the file for a later run, unless it is empty or `discards` is set. */
void partial_close(partial_file *p, bool discards);
/* Removes every partial file of a blob that is now whole. */
void partial_remove_all(const repository *r, const hub_file *file);
