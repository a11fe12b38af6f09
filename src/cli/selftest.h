/* The self-test at start-up. */
#pragma once

#include "base/error.h"
#include "cli/options.h"

/* On a GPU of an architecture that glim has never run on, runs the small cases, and fails if one does. */
bool selftest_at_startup(const glim_options *options, error *err);

/* Runs every case on the GPU, and prints a table of its kernels. */
bool selftest_all_kernels(const settings *s, error *err);

/* Tests the links between the ranks that the settings ask for, and a small model on them. */
bool selftest_layout(const settings *s, error *err);
