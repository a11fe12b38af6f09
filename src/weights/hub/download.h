/* Downloads several files side by side, and shows their progress on standard error. */
#pragma once

#include "weights/hub/repository.h"

/* Starts only if the disk has room for them all. After a failure, what has arrived stays for the next run. */
bool download_files(const repository *r, const hub_file *files, size_t n_files, error *err);
