/* The part of NCCL that glim uses, which RCCL has under the same names. The library is opened on first use,
 * so no build needs its header; a test holds these declarations against it. Handles are pointers, and enums
 * are ints. */
#pragma once

#include "ops/communicator.h"

/* clang-format off */
#define FOR_EACH_NCCL_FUNCTION(X) \
    X(const char *, ncclGetErrorString, int) \
    X(int, ncclGetUniqueId, nccl_id *) \
    X(int, ncclCommInitRank, void **, int, nccl_id, int) \
    X(int, ncclCommAbort, void *) \
    X(int, ncclGroupStart, void) \
    X(int, ncclGroupEnd, void) \
    X(int, ncclAllReduce, const void *, void *, size_t, int, int, void *, void *) \
    X(int, ncclReduceScatter, const void *, void *, size_t, int, int, void *, void *) \
    X(int, ncclAllGather, const void *, void *, size_t, int, void *, void *) \
    X(int, ncclSend, const void *, size_t, int, int, void *, void *) \
    X(int, ncclRecv, void *, size_t, int, int, void *, void *)

#define FOR_EACH_NCCL_CONSTANT(X) \
    X(ncclSuccess, 0) \
    X(ncclSum, 0) \
    X(ncclUint8, 1) \
    X(ncclFloat32, 7) \
    X(ncclBfloat16, 9)
/* clang-format on */
