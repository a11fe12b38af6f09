/* What an implementation of an operation declares about itself, and what it is given to run. */
#pragma once

#include "ops/device.h"
#include "ops/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { N_OP_COUNTERS = 4096 };

/* Roles implement deterministic (batch-invariant) mode. With a role, all of an operation's tokens are prefill
 * or all are decode, and no bit of a token's results may depend on the other tokens, on their number, or on
 * the bound on their lengths. A prefill chunk then starts on a multiple of PREFILL_CHUNK_ALIGNMENT, and ends
 * on one or at the end of its prompt. */
typedef enum { NO_ROLE, ROLE_PREFILL, ROLE_DECODE } token_role;
enum { PREFILL_CHUNK_ALIGNMENT = 16 };

typedef struct {
    const device_info *device;
    void *stream; /* device_stream() */
    dtype activations;
    void *scratch;     /* 256-byte aligned; holds nothing from one operation to the next */
    int32_t *counters; /* [N_OP_COUNTERS], zero between operations: a kernel resets those it uses */
    token_role role;
} op_context;

/* The unsupported_reason of a kernel that is not batch-invariant. */
static inline const char *require_nondeterministic(const op_context *context)
{
    return context->role == NO_ROLE ? NULL : "it is not deterministic";
}

/* One implementation of an operation. `args` is the operation's struct. unsupported_reason() and
 * scratch_bytes() may look only at counts and formats, since planning calls them before any memory exists. */
typedef struct {
    op_id op;
    const char *name; /* "tier/variant", such as "hopper/wgmma" */
    int32_t priority; /* of the kernels that support the arguments, the highest is chosen */
    /* Returns why it cannot or should not take these arguments, or null. A null function supports all. */
    const char *(*unsupported_reason)(const void *args, const op_context *context);
    /* Enough for these arguments, and for any with fewer tokens or sequences. A null function needs none. */
    size_t (*scratch_bytes)(const void *args, const op_context *context);
    /* On a GPU it neither allocates nor waits, so that a graph can capture it. */
    void (*run)(const void *args, const op_context *context);
} kernel;

/* Each back end's kernels, as a null-terminated list. */
extern const kernel *const cpu_kernels[];
extern const kernel *const gpu_kernels[];

#ifdef __cplusplus
}
#endif
