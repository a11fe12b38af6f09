/* Runs the cases of case.h, for the self-test and for the kernel tests. One thread at a time runs them. */
#pragma once

#include "ops/selftest/case.h"

typedef struct {
    const char *name;
    selftest_size size;
    void (*body)(selftest_context *t);
} selftest_case;

/* Every case that was linked into the program. */
const selftest_case *selftest_cases(int32_t *count);

typedef struct {
    device *cpu, *gpu;
    /* Whether to run the kernel, or else to skip the case. Null runs all. */
    bool (*wants)(void *user, const kernel *k);
    void *user;
    /* Called when a case has passed, while its tensors last. May be null. */
    void (*epilogue)(selftest_context *t, selftest_size size);
} selftest_runner;

typedef enum { CASE_PASSED, CASE_SKIPPED, CASE_FAILED, CASE_LOST_THE_GPU } case_verdict;

typedef struct {
    case_verdict verdict;
    const kernel *kernel; /* the last that ran, or null */
    int32_t n_variants;   /* the kernels that SELFTEST_EACH offered, or 1 */
    double worst_error;   /* relative, among the tensors that were compared */
    char details[1024];   /* each tensor's error, or why the case did not pass */
} case_result;

/* Variant 0 always exists. If the GPU stops answering, this says so and ends the process. */
case_result selftest_run_case(const selftest_runner *bench, const selftest_case *c, int32_t variant);
