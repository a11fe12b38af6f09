#pragma once

#include "cli/options.h"

/* Prints the report of --report. It fails if either of its parts does, and still prints both. */
bool run_report(const settings *s, error *err);
