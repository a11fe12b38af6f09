/* What the files behind case.h share. */
#pragma once

#include "ops/selftest/runner.h"

#include <setjmp.h>

enum { POISON = 0xFF, GUARD_BYTES = 4096, MAX_ARGS_BYTES = 1024 };

typedef enum { HOLDS_BF16, HOLDS_F32, HOLDS_FP8, HOLDS_INTS, HOLDS_POINTERS } contents;

/* Both sides are laid out as [skipped bytes][values], with guards on either side of the values. */
typedef struct tensor {
    struct tensor *next;
    uint8_t *host, *gpu;
    size_t skipped_bytes, n_bytes;
    contents holds;
    bool is_sent;
} tensor;

typedef struct {
    int32_t slot, first_page, n_pages;
} reserved_seq;

/* The greatest error among a case's comparisons with this label. */
typedef struct noted_error {
    struct noted_error *next;
    char label[64];
    double norm_error;
} noted_error;

struct selftest_context {
    const selftest_runner *bench;
    const char *name;
    int32_t variant;
    case_result result;
    jmp_buf end;

    device *cpu, *gpu;
    bool has_cpu_side;
    uint64_t key, n_draws;
    tensor *tensors;
    noted_error *errors;
    void **memory; /* from case_alloc() */
    int32_t n_memory;

    int32_t first_page, first_slot; /* the lowest numbers that exist */
    int32_t n_pages, n_slots, n_reserved;
    reserved_seq *reserved;
    int32_t *pages;

    /* The latest run. */
    const kernel *kernel;
    op_context context;
    _Alignas(16) uint8_t gpu_args[MAX_ARGS_BYTES];
    double n_bytes, n_flops;
};

/* ---- cases.c ---- */

/* Adds to the result's details. */
void case_note(selftest_context *t, const char *format, ...) PRINTF_LIKE(2, 3);
/* Ends the case as neither passed nor failed. */
void skip_case(selftest_context *t, const char *reason);
/* Ends the case if the GPU has failed, and the process if it does not answer. */
void await_gpu(selftest_context *t);

/* ---- tensors.c ---- */

/* Zeroed host memory that lasts until the case ends. */
void *case_alloc(selftest_context *t, size_t count, size_t item_bytes);
void free_case_memory(selftest_context *t);

uint64_t draw(selftest_context *t);
void fill_host(void *out, weight_format format, int64_t count, uint64_t seed, float low, float high);

contents contents_of(weight_format format);
tensor *blank_tensor(selftest_context *t, contents holds, size_t skipped_bytes, size_t n_bytes);
/* Poisoned, and never sent from the CPU's side. */
tensor *gpu_tensor(selftest_context *t, size_t n_bytes);
tensor *random_tensor(selftest_context *t, weight_format format, size_t skipped_bytes, int64_t count,
                      float low, float high);
/* The tensor that a pointer on the CPU's side leads into, or null. */
tensor *find_tensor(const selftest_context *t, const void *pointer);

/* ---- run.c ---- */

const kernel *find_gpu_kernel(selftest_context *t, op_id op, const char *name);
