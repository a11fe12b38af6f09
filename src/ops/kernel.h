/* What an implementation of an operation declares about itself, and what it is given to run. */
#pragma once

#include "ops/device.h"
#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { N_OP_COUNTERS = 4096 };

/* With a role, all of an operation's rows have it, and no bit of a row's results may depend on the other
 * rows, on how many there are, or on a bound on their lengths. A piece of a prompt then starts on a multiple
 * of PIECE_ALIGNMENT, and ends on one or with its prompt. */
typedef enum { NO_ROLE, ROLE_PROMPT, ROLE_GENERATED } row_role;
enum { PIECE_ALIGNMENT = 16 };

typedef struct {
    const device_info *device;
    void *stream; /* device_stream() */
    dtype activations;
    void *scratch;     /* 256-byte aligned; holds nothing from one operation to the next */
    int32_t *counters; /* [N_OP_COUNTERS], zero between operations: a kernel resets those it uses */
    row_role role;
} op_context;

/* For the `unfit` of a kernel that cannot keep a role's promise. */
static inline const char *unless_roleless(const op_context *context)
{
    return context->role == NO_ROLE ? NULL : "it is not deterministic";
}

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
