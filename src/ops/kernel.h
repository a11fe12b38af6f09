/* What an implementation of an operation declares about itself, and what it is given to run. */
#pragma once

#include "ops/device.h"
#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { N_OP_COUNTERS = 4096 };

typedef struct {
    const device_info *device;
    void *stream; /* device_stream() */
    dtype activations;
    void *scratch;     /* 256-byte aligned; holds nothing from one operation to the next */
    int32_t *counters; /* [N_OP_COUNTERS], zero between operations: a kernel resets those it uses */
} op_context;

/* `args` is the operation's struct. `unfit` and `scratch_bytes` look at counts and formats only, since
 * planning calls them before any memory exists. */
typedef struct {
    op_id op;
    const char *name; /* "tier/variant", such as "hopper/wgmma" */
    int32_t priority; /* the highest that fits is chosen */
    /* Why it cannot or should not take these arguments, or null. A null function takes all. */
    const char *(*unfit)(const void *args, const op_context *context);
    /* Enough for these arguments, and for any with fewer rows or sequences. A null function needs none. */
    size_t (*scratch_bytes)(const void *args, const op_context *context);
    /* On a GPU it neither allocates nor waits, so that a graph can capture it. */
    void (*run)(const void *args, const op_context *context);
} kernel;

/* Each back end's kernels, ended by a null. */
extern const kernel *const cpu_kernels[];
extern const kernel *const gpu_kernels[];

#ifdef __cplusplus
}
#endif
