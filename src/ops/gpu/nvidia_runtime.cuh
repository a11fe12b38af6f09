/* The part of runtime.cu that only NVIDIA's runtime has: finding the GPU, and launching on it. */
#pragma once

#include "ops/gpu/simt.cuh"

#include <stdio.h>
#include <stdlib.h>

namespace
{

constexpr device_kind VENDOR_KIND = DEVICE_CUDA;
constexpr int PORTABLE_CLUSTER_BLOCKS = 8;

/* Starts zeroed. */
struct vendor_state {
    size_t max_shared_bytes;
    const void **prepared; /* kernels whose limits have been raised */
    int n_prepared;
};

const char *kernel_name(const void *function)
{
    const char *name = nullptr;
    return cudaFuncGetName(&name, function) == cudaSuccess ? name : "a kernel";
}

/* Describes the first visible GPU, or says why there is none. */
bool find_gpu(device_info *info, vendor_state *state, error *err)
{
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return fail(err, "no NVIDIA driver is installed");
    cudaDeviceProp properties;
    cudaError_t status = cudaGetDeviceProperties(&properties, 0);
    if (status == cudaErrorInsufficientDriver)
        return fail(err, "the NVIDIA driver is too old: it runs CUDA %d.%d, and this build needs %d.0",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess)
        return fail(err, "CUDA finds no GPU: %s", cudaGetErrorString(status));
    snprintf(info->name, sizeof info->name, "%s", properties.name);
    info->arch = 10 * properties.major + properties.minor;
    info->n_cores = properties.multiProcessorCount;
    info->total_bytes = properties.totalGlobalMem;
    info->is_integrated = properties.integrated;
    state->max_shared_bytes = properties.sharedMemPerBlockOptin;
    return true;
}

/* Never launched: whether it loads shows whether this build has code for the GPU. */
__global__ void probe_kernel()
{
}

/* Fails if this build has no code for the GPU. */
bool load_kernels(const device_info *info, error *err)
{
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
        return fail(err,
                    "cannot use %s (sm_%d): this build has kernels for " GLIM_GPU_ARCHITECTURES
                    ", and `make GPUS=all` builds the others",
                    info->name, info->arch);
    return status == cudaSuccess ||
           fail(err, "%s failed to start: %s", info->name, cudaGetErrorString(status));
}

/* Lets the kernel use all shared memory and the largest clusters, which launches must otherwise not. */
cudaError_t raise_limits(vendor_state *state, const void *function, int arch)
{
    for (int i = 0; i < state->n_prepared; i++)
        if (state->prepared[i] == function)
            return cudaSuccess;
    state->prepared =
        static_cast<const void **>(xrealloc(state->prepared, state->n_prepared + 1, sizeof function));
    state->prepared[state->n_prepared++] = function;

    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, function);
    if (status == cudaSuccess)
        status = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      (int)(state->max_shared_bytes - attributes.sharedSizeBytes));
    if (status == cudaSuccess && arch == 90)
        status = cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    return status;
}

cudaError_t launch_on_stream(vendor_state *state, const void *function, const launch_shape &shape,
                             void **arguments, const op_context *context)
{
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                 .blockDim = dim3(shape.n_threads),
                                 .dynamicSmemBytes = shape.shared_bytes,
                                 .stream = static_cast<cudaStream_t>(context->stream),
                                 .attrs = attributes};
    if (context->device->arch >= 90) {
        cudaLaunchAttribute &overlap = attributes[config.numAttrs++];
        overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
        overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster_blocks > 1) {
        cudaLaunchAttribute &cluster = attributes[config.numAttrs++];
        cluster.id = cudaLaunchAttributeClusterDimension;
        cluster.val.clusterDim = {(unsigned)shape.cluster_blocks, 1, 1};
    }

    bool is_large = shape.shared_bytes > 0 || shape.cluster_blocks > PORTABLE_CLUSTER_BLOCKS;
    cudaError_t status = is_large ? raise_limits(state, function, context->device->arch) : cudaSuccess;
    return status == cudaSuccess ? cudaLaunchKernelExC(&config, function, arguments) : status;
}

void release_vendor_state(vendor_state *state)
{
    free(state->prepared);
}

} // namespace
