/* A stand-in for a snapshot, which tells a model's shapes and formats without its download. */
#pragma once

#include "weights/hub/repository.h"

/* Makes a temporary folder with links to what the snapshot has, and with `absent` as sparse files of the
 * right sizes that hold only their headers. Once *folder is set, the caller removes and frees it. */
bool outline_snapshot(const repository *r, const hub_file *absent, size_t n_absent, char **folder,
                      error *err);
void outline_remove(const char *folder);
