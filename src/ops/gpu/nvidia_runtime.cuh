/* The part of runtime.cu that only NVIDIA's runtime has: finding the GPU, and launching on it. */
#pragma once

#include "ops/gpu/simt.cuh"

#include <stdio.h>
#include <stdlib.h>

namespace
{

constexpr device_kind VENDOR_KIND = DEVICE_CUDA;
constexpr int PORTABLE_CLUSTER_BLOCKS = 8;
constexpr int RESERVED_SHARED_BYTES = 1024; /* by the driver, for each block */

/* Starts zeroed. */
struct vendor_state {
    size_t max_shared_bytes, sm_shared_bytes; /* the hardware's own, whatever it stands in for */
    const void **prepared;                    /* kernels whose limits have been raised */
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
    info->n_sms = properties.multiProcessorCount;
    info->total_bytes = properties.totalGlobalMem;
    info->is_integrated = properties.integrated;
    state->max_shared_bytes = properties.sharedMemPerBlockOptin;
    state->sm_shared_bytes = properties.sharedMemPerMultiprocessor;
    info->capabilities.block_shared_bytes = (int32_t)state->max_shared_bytes;
    info->capabilities.sm_shared_bytes = (int32_t)state->sm_shared_bytes;
    return true;
}

/* Never launched: whether it loads shows whether this build has code for the GPU. */
__global__ void probe_kernel()
{
}

/* A GPU that does not allow such clusters makes one of these calls fail. */
int count_wide_clusters(const gpu_capabilities &capabilities)
{
    int shared_bytes = capabilities.sm_shared_bytes / 2 - RESERVED_SHARED_BYTES, n_clusters = 0;
    cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {WIDE_CLUSTER_BLOCKS, 1, 1};
    cudaLaunchConfig_t config = {.gridDim = dim3(WIDE_CLUSTER_BLOCKS),
                                 .blockDim = dim3(LANES),
                                 .dynamicSmemBytes = (size_t)shared_bytes,
                                 .attrs = &cluster,
                                 .numAttrs = 1};
    if (cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ==
            cudaSuccess &&
        cudaFuncSetAttribute(probe_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes) ==
            cudaSuccess &&
        cudaOccupancyMaxActiveClusters(&n_clusters, probe_kernel, &config) == cudaSuccess)
        return n_clusters;
    cudaGetLastError();
    return 0;
}

/* Fails if this build has no code for the GPU. A GPU may run the code of an earlier architecture, and then
 * has only that one's instructions. */
bool load_kernels(device_info *info, error *err)
{
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
        return fail(err,
                    "cannot use %s (sm_%d): this build has kernels for " GLIM_GPU_ARCHITECTURES
                    ", and `make GPUS=all` builds the others",
                    info->name, info->arch);
    if (status != cudaSuccess)
        return fail(err, "%s failed to start: %s", info->name, cudaGetErrorString(status));
    gpu_capabilities found = gpu_instructions_of(attributes.binaryVersion);
    found.block_shared_bytes = info->capabilities.block_shared_bytes;
    found.sm_shared_bytes = info->capabilities.sm_shared_bytes;
    found.n_wide_clusters = found.has_clusters ? count_wide_clusters(found) : 0;
    info->capabilities = found;
    return true;
}

/* Lets the kernel use all shared memory and the largest clusters, which launches must otherwise not. */
cudaError_t raise_limits(vendor_state *state, const void *function, bool has_wide_clusters)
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
    if (status == cudaSuccess && has_wide_clusters)
        status = cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    return status;
}

/* A GPU that stands in for one with less shared memory gives each block the same fraction of an SM's as it
 * would have there. No more blocks are then resident than there, and L1 shrinks to about the same size. */
size_t shared_bytes_to_reserve(const vendor_state &state, size_t n_bytes,
                               const gpu_capabilities &capabilities)
{
    const size_t MAX_STATIC_BYTES = 1024;
    if (n_bytes == 0 || (size_t)capabilities.sm_shared_bytes == state.sm_shared_bytes)
        return n_bytes;
    size_t scaled = (n_bytes + RESERVED_SHARED_BYTES) * state.sm_shared_bytes / capabilities.sm_shared_bytes;
    return MIN(scaled - RESERVED_SHARED_BYTES, state.max_shared_bytes - MAX_STATIC_BYTES);
}

cudaError_t launch_on_stream(vendor_state *state, const void *function, const launch_shape &shape,
                             void **arguments, const op_context *context)
{
    const gpu_capabilities &capabilities = context->device->capabilities;
    bool has_wide_clusters = capabilities.n_wide_clusters > 0;
    int max_cluster_blocks = has_wide_clusters           ? WIDE_CLUSTER_BLOCKS
                             : capabilities.has_clusters ? PORTABLE_CLUSTER_BLOCKS
                                                         : 1;
    if (shape.shared_bytes > (size_t)capabilities.block_shared_bytes ||
        shape.cluster_blocks > max_cluster_blocks)
        return cudaErrorLaunchOutOfResources;

    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                 .blockDim = dim3(shape.n_threads),
                                 .dynamicSmemBytes =
                                     shared_bytes_to_reserve(*state, shape.shared_bytes, capabilities),
                                 .stream = static_cast<cudaStream_t>(context->stream),
                                 .attrs = attributes};
    if (capabilities.has_pdl) {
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
    cudaError_t status = is_large ? raise_limits(state, function, has_wide_clusters) : cudaSuccess;
    return status == cudaSuccess ? cudaLaunchKernelExC(&config, function, arguments) : status;
}

void release_vendor_state(vendor_state *state)
{
    free(state->prepared);
}

} // namespace
