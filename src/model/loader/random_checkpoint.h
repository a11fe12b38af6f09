/* Writes a small checkpoint of random BF16 weights, for `glim selftest`. Unlike dummy weights, these go
 * through the loader, so every parallel layout gets slices of the same model. */
#pragma once

#include "base/buffer.h"

/* The same config gives the same files on every host. The folder must exist. */
bool random_checkpoint_write(const char *folder, span config_json, error *err);
/* Removes those files, and the folder. */
void random_checkpoint_remove(const char *folder);
