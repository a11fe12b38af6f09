/* What start-up is doing, for the health check. Any thread may call these. */
#pragma once

#include "base/error.h"

/* `stage` is a string constant, such as "loading weights". A stage that moves no bytes gives zeros. */
void progress_set(const char *stage, double done_bytes, double total_bytes);

/* Sets the message to the latest stage, as in "loading weights, 42% of 82.4 GB". */
void progress_describe(error *description);
