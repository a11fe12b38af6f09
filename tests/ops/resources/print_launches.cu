/* Prints each distinct launch in place of making it: `launch KERNEL THREADS DYNAMIC_SHARED_BYTES CLUSTER`. */
#include "ops/gpu/simt.cuh"

#include <cuda.h>
#include <map>
#include <set>
#include <stdio.h>
#include <tuple>

/* nvcc's code registers the kernels from static constructors, which may run before this file's. */
static std::map<const void *, const char *> &kernel_names()
{
    static std::map<const void *, const char *> names;
    return names;
}

extern "C" void __wrap___cudaRegisterFunction(void **, const char *function, char *, const char *name, int,
                                              uint3 *, uint3 *, dim3 *, dim3 *, int *)
{
    kernel_names()[function] = name;
}

/* glim asks the driver only for cuTensorMapEncodeTiled(), and no launch's shape depends on its result. */
extern "C" cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char *, void **function, unsigned,
                                                               unsigned long long,
                                                               cudaDriverEntryPointQueryResult *)
{
    *function = reinterpret_cast<void *>(+[] { return CUDA_SUCCESS; });
    return cudaSuccess;
}

extern "C" void __wrap__Z13launch_kernelPKvRK12launch_shapeS0_PK10op_context(const void *function,
                                                                             const launch_shape &shape,
                                                                             const void *, const op_context *)
{
    static std::set<std::tuple<const void *, int, size_t, int>> printed;
    if (printed.emplace(function, shape.n_threads, shape.shared_bytes, shape.cluster_blocks).second)
        printf("launch %s %d %zu %d\n", kernel_names().at(function), shape.n_threads, shape.shared_bytes,
               shape.cluster_blocks);
}
