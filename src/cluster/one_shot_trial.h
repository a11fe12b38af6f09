/* Runs the one-shot all-reduce at start-up, with the kernels that the model's residual will get. */
#pragma once

#include "cluster/one_shot.h"

typedef enum {
    TRIAL_PASSED,
    TRIAL_HAS_NO_KERNEL,
    TRIAL_GAVE_WRONG_SUMS,
    TRIAL_TIMED_OUT,
} trial_verdict;

/* The worst verdict of any rank, and the slowest rank's times. */
typedef struct {
    trial_verdict verdict;
    all_reduce_times times[N_ONE_SHOT_SIZES]; /* only after a pass, and if asked for */
} trial_result;

/* It leaves the buffers in any state, and no rank still uses them when it returns true. */
bool one_shot_trial_run(trial_result *result, const one_shot_setup *setup, lamport_view view, bool is_timed,
                        error *err);
