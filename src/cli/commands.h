/* The subcommands. Each runs to its end, and on failure returns false with the cause. */
#pragma once

#include "cli/options.h"

bool run_serve(const settings *s, error *err);
bool run_chat(const settings *s, error *err);
bool run_plan(const settings *s, error *err);
bool run_check(const settings *s, error *err);
bool run_bench(const settings *s, error *err);
bool run_kernels(const settings *s, error *err);
bool run_selftest(const settings *s, error *err);
bool run_manual(const settings *s, error *err);

extern const command command_table[];
extern const size_t command_count;
