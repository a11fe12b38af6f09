/* Runs the cases of twin.h, for the self-test and for the test suite. One thread at a time runs them. */
#pragma once

#include "ops/twin.h"

typedef struct {
    const char *name;
    twin_size size;
    void (*body)(twin *t);
} twin_case;

/* Every case that was linked into the program. */
const twin_case *twin_cases(int32_t *count);

typedef struct {
    device *cpu, *gpu;
    /* Whether to run the kernel, or else to skip the case. Null runs all. */
    bool (*wants)(void *user, const kernel *k);
    void *user;
    /* Called when a case has passed, while its tensors last. May be null. */
    void (*epilogue)(twin *t, twin_size size);
} twin_bench;

typedef enum { CASE_PASSED, CASE_SKIPPED, CASE_FAILED, CASE_LOST_THE_GPU } case_verdict;

typedef struct {
    case_verdict verdict;
    const kernel *kernel; /* the last that ran, or null */
    int32_t n_variants;   /* the kernels that TWIN_EACH offered, or 1 */
    double worst_error;   /* relative, among the tensors that were compared */
    char details[1024];   /* each tensor's error, or why the case did not pass */
} case_result;

/* Variant 0 always exists. If the GPU stops answering, this says so and ends the process. */
case_result run_twin_case(const twin_bench *bench, const twin_case *c, int32_t variant);
