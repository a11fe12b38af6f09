/* Finds the files of the draft model that --speculative-config names, in a folder or on the Hub. */
#pragma once

#include "cli/options.h"
#include "weights/hub.h"

/* Leaves the copy's path null if there is no draft model. A download starts only once the draft model's
 * config and headers have been checked. Release the copy with hub_release() in either case. */
bool draft_files_find(hub_copy *files, const settings *s, hub_depth depth, error *err);
