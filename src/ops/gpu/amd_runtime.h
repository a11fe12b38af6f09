/* The part of AMD's HIP runtime that glim uses. The library is opened on first use, so no build needs its
 * headers; a test holds these declarations against them. Handles are pointers, and enums are ints. */
#pragma once

#include <stddef.h>

/* clang-format off */
#define FOR_EACH_HIP_FUNCTION(X) \
    X(const char *, hipGetErrorString, int) \
    X(int, hipGetDeviceCount, int *) \
    X(int, hipDeviceGetName, char *, int, int) \
    X(int, hipDeviceGetAttribute, int *, int, int) \
    X(int, hipMemGetInfo, size_t *, size_t *) \
    X(int, hipMalloc, void **, size_t) \
    X(int, hipFree, void *) \
    X(int, hipHostMalloc, void **, size_t, unsigned) \
    X(int, hipHostFree, void *) \
    X(int, hipHostRegister, void *, size_t, unsigned) \
    X(int, hipHostUnregister, void *) \
    X(int, hipHostGetDevicePointer, void **, void *, unsigned) \
    X(int, hipMemcpyAsync, void *, const void *, size_t, int, void *) \
    X(int, hipMemsetAsync, void *, int, size_t, void *) \
    X(int, hipStreamCreateWithFlags, void **, unsigned) \
    X(int, hipStreamDestroy, void *) \
    X(int, hipStreamSynchronize, void *) \
    X(int, hipStreamWaitEvent, void *, void *, unsigned) \
    X(int, hipStreamBeginCapture, void *, int) \
    X(int, hipStreamEndCapture, void *, void **) \
    X(int, hipEventCreate, void **) \
    X(int, hipEventDestroy, void *) \
    X(int, hipEventRecord, void *, void *) \
    X(int, hipEventSynchronize, void *) \
    X(int, hipEventElapsedTime, float *, void *, void *) \
    X(int, hipGraphInstantiate, void **, void *, void **, char *, size_t) \
    X(int, hipGraphDestroy, void *) \
    X(int, hipGraphLaunch, void *, void *) \
    X(int, hipGraphExecDestroy, void *) \
    X(int, hipModuleLoadData, void **, const void *) \
    X(int, hipModuleGetFunction, void **, void *, const char *) \
    X(int, hipModuleLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      void *, void **, void **)

#define FOR_EACH_HIP_CONSTANT(X) \
    X(hipSuccess, 0) \
    X(hipMemcpyHostToDevice, 1) \
    X(hipMemcpyDeviceToHost, 2) \
    X(hipMemcpyDeviceToDevice, 3) \
    X(hipStreamCaptureModeThreadLocal, 1) \
    X(hipDeviceAttributeComputeCapabilityMajor, 23) \
    X(hipDeviceAttributeComputeCapabilityMinor, 61) \
    X(hipDeviceAttributeMultiprocessorCount, 63) \
    X(hipStreamNonBlocking, 1) \
    X(hipHostRegisterMapped, 2) \
    X(hipHostMallocDefault, 0)
/* clang-format on */
