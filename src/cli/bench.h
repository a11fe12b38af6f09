#pragma once

#include "cli/options.h"

/* Runs the workloads that the settings name, and prints their results. */
bool bench_chosen_workloads(const settings *s, error *err);
