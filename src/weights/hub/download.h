/* Downloads several files in parallel, and shows their progress on standard error. */
#pragma once

#include "weights/hub/repository.h"

/* Fails unless the disk has room for what the cache lacks of these files. */
bool hub_check_room(const repository *r, const hub_file *files, size_t n_files, error *err);

/* Starts only if the disk has room for them all. After a failure, what has arrived stays for the next run. */
bool hub_download_files(const repository *r, const hub_file *files, size_t n_files, error *err);
