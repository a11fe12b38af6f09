#pragma once

#include "base/error.h"

#include <sys/types.h>

/* Makes every missing folder in the path, which is everything up to its last slash. */
bool make_folders(const char *path, mode_t mode, error *err);
