/* What a kernel asks of the GPU. Each returns why the GPU falls short, or null. cmake/cuda.cmake compiles
 * each file for every architecture that can meet its kernels' requirements. */
#pragma once

#include "ops/kernel.h"

inline const gpu_capabilities &capabilities_of(const op_context *context)
{
    return context->device->capabilities;
}

inline const char *require_mma_sync(const op_context *context)
{
    return capabilities_of(context).has_mma_sync ? nullptr : "it needs an NVIDIA GPU";
}

inline const char *require_fp8(const op_context *context)
{
    return capabilities_of(context).has_fp8 ? nullptr : "it needs NVIDIA's FP8 instructions";
}

inline const char *require_clusters(const op_context *context)
{
    return capabilities_of(context).has_clusters ? nullptr : "it needs clusters of blocks";
}

inline const char *require_tma(const op_context *context)
{
    return capabilities_of(context).has_tma ? nullptr : "it needs TMA";
}

inline const char *require_wgmma(const op_context *context)
{
    return capabilities_of(context).has_wgmma ? nullptr : "it needs wgmma, which only Hopper has";
}

inline const char *require_shared_bytes(size_t n_bytes, const op_context *context)
{
    return n_bytes <= (size_t)capabilities_of(context).block_shared_bytes ? nullptr
                                                                          : "it needs more shared memory";
}
