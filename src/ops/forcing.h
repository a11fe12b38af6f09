/* Narrows a dispatcher's kernels to those that `--kernels` names. */
#pragma once

#include "ops/dispatch.h"

typedef struct {
    candidate *candidates;    /* by operation, and then by falling priority */
    int32_t first[N_OPS + 1]; /* where each operation's start */
    bool is_forced[N_OPS];
} candidate_table;

/* See dispatcher_force(). The device's name is for errors. */
bool force_candidates(candidate_table *table, const char *device_name, const char *choices, error *err);
