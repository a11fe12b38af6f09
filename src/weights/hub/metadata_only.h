/* A stand-in for a snapshot, which has the headers of the weights' files but not their tensors. It tells a
 * model's shapes and formats without downloading it. */
#pragma once

#include "weights/hub/repository.h"

/* Makes a temporary folder with links to what the snapshot has, and with `absent` as sparse files of the
 * right sizes that hold only their headers. Once *folder is set, the caller removes and frees it. */
bool metadata_only_snapshot(const repository *r, const hub_file *absent, size_t n_absent, char **folder,
                            error *err);
void metadata_only_remove(const char *folder);
