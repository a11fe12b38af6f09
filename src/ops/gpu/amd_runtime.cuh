/* What runtime.cu needs of AMD's runtime: CUDA's names for HIP's functions, finding the GPU, and launching.
 * nvidia_runtime.cuh has the contracts.
 *
 * Clang registers each file's kernels before main(), with functions of the runtime. Those are defined here
 * instead, and only make a list, so that the program starts without the library. */
#pragma once

#include "base/shared_library.h"
#include "ops/gpu/amd_runtime.h"
#include "ops/gpu/simt.cuh"

#include <stdio.h>

namespace
{

#define DEFINE_CONSTANT(name, value) constexpr int name = value;
FOR_EACH_HIP_CONSTANT(DEFINE_CONSTANT)
#define DEFINE_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
FOR_EACH_HIP_FUNCTION(DEFINE_POINTER)

using cudaError_t = int;
using cudaStream_t = void *;
using cudaEvent_t = void *;
using cudaGraph_t = void *;
using cudaGraphExec_t = void *;

#define SAME_IN_HIP(name) auto &cuda##name = hip##name;
/* clang-format off */
SAME_IN_HIP(Success) SAME_IN_HIP(GetErrorString) SAME_IN_HIP(MemGetInfo) SAME_IN_HIP(Malloc) SAME_IN_HIP(Free)
SAME_IN_HIP(MemcpyAsync) SAME_IN_HIP(MemsetAsync) SAME_IN_HIP(MemcpyHostToDevice) SAME_IN_HIP(MemcpyDeviceToHost)
SAME_IN_HIP(MemcpyDeviceToDevice) SAME_IN_HIP(StreamCreateWithFlags) SAME_IN_HIP(StreamNonBlocking)
SAME_IN_HIP(StreamDestroy) SAME_IN_HIP(StreamSynchronize) SAME_IN_HIP(StreamBeginCapture) SAME_IN_HIP(StreamEndCapture)
SAME_IN_HIP(StreamCaptureModeThreadLocal) SAME_IN_HIP(EventCreate) SAME_IN_HIP(EventDestroy) SAME_IN_HIP(EventRecord)
SAME_IN_HIP(EventSynchronize) SAME_IN_HIP(EventElapsedTime) SAME_IN_HIP(GraphDestroy) SAME_IN_HIP(GraphLaunch)
SAME_IN_HIP(GraphExecDestroy) SAME_IN_HIP(HostRegister) SAME_IN_HIP(HostRegisterMapped) SAME_IN_HIP(HostUnregister)
SAME_IN_HIP(HostGetDevicePointer) SAME_IN_HIP(StreamWaitEvent)
    /* clang-format on */

    auto &cudaFreeHost = hipHostFree;

int cudaMallocHost(void **memory, size_t n_bytes)
{
    return hipHostMalloc(memory, n_bytes, hipHostMallocDefault);
}

int cudaGraphInstantiate(void **executable, void *graph)
{
    return hipGraphInstantiate(executable, graph, nullptr, nullptr, 0);
}

/* Not every release of HIP has this call, and omitting it only moves its cost to the first replay. */
int cudaGraphUpload(void *, void *)
{
    return hipSuccess;
}

constexpr device_kind VENDOR_KIND = DEVICE_ROCM;

struct registered_file {
    const void *bundle; /* of code objects, one for each architecture */
    void *module;
};

struct registered_kernel {
    const void *stub;
    const char *name;
    registered_file *file;
    void *function;
};

registered_kernel *kernels;
int n_kernels;

registered_kernel *find_kernel(const void *stub)
{
    registered_kernel *k = kernels;
    while (k < kernels + n_kernels && k->stub != stub)
        k++;
    INVARIANT(k < kernels + n_kernels);
    return k;
}

const char *kernel_name(const void *function)
{
    return find_kernel(function)->name;
}

bool open_hip(error *err)
{
#define ENTRY(result, name, ...) {#name, &name},
    static const library_function functions[] = {FOR_EACH_HIP_FUNCTION(ENTRY){}};
#undef ENTRY
    static shared_library library = {.name = "AMD's HIP runtime",
                                     .files = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"},
                                     .functions = functions,
                                     .is_loaded = false};
    return shared_library_load(&library, err);
}

struct vendor_state {
};

bool find_gpu(device_info *info, vendor_state *, error *err)
{
    if (!open_hip(err))
        return false;
    int count = 0, major = 0, minor = 0, status = hipGetDeviceCount(&count);
    if (status != hipSuccess || count == 0)
        return fail(err, "HIP finds no GPU: %s", hipGetErrorString(status));
    size_t n_free = 0;
    const int statuses[] = {hipDeviceGetName(info->name, sizeof info->name, 0),
                            hipDeviceGetAttribute(&major, hipDeviceAttributeComputeCapabilityMajor, 0),
                            hipDeviceGetAttribute(&minor, hipDeviceAttributeComputeCapabilityMinor, 0),
                            hipDeviceGetAttribute(&info->n_sms, hipDeviceAttributeMultiprocessorCount, 0),
                            hipMemGetInfo(&n_free, &info->total_bytes)};
    for (int each : statuses)
        if (each != hipSuccess)
            return fail(err, "HIP cannot describe its GPU: %s", hipGetErrorString(each));
    /* The runtime does not report the last digit, and gfx942 is the only gfx94x that was released. */
    info->arch = 100 * major + 10 * minor + (major == 9 && minor == 4 ? 2 : 0);
    return true;
}

bool load_kernels(const device_info *info, error *err)
{
    for (registered_kernel *k = kernels; k < kernels + n_kernels; k++) {
        int status = k->file->module ? hipSuccess : hipModuleLoadData(&k->file->module, k->file->bundle);
        if (status == hipSuccess)
            status = hipModuleGetFunction(&k->function, k->file->module, k->name);
        if (status != hipSuccess)
            return fail(err,
                        "cannot use %s (gfx%d): this build has kernels for " GLIM_GPU_ARCHITECTURES " (%s)",
                        info->name, info->arch, hipGetErrorString(status));
    }
    return true;
}

int launch_on_stream(vendor_state *, const void *function, const launch_shape &shape, void **arguments,
                     const op_context *context)
{
    return hipModuleLaunchKernel(find_kernel(function)->function, shape.grid.x, shape.grid.y, shape.grid.z,
                                 shape.n_threads, 1, 1, shape.shared_bytes, context->stream, arguments,
                                 nullptr);
}

void release_vendor_state(vendor_state *)
{
}

} // namespace

extern "C" {

void *__hipRegisterFatBinary(const void *wrapper)
{
    struct bundle_wrapper {
        uint32_t magic, version;
        const void *bundle;
    };
    auto *file = static_cast<registered_file *>(xcalloc(1, sizeof(registered_file)));
    file->bundle = static_cast<const bundle_wrapper *>(wrapper)->bundle;
    return file;
}

int __hipRegisterFunction(void *file, const void *stub, const char *, const char *name, ...)
{
    kernels = static_cast<registered_kernel *>(xrealloc(kernels, n_kernels + 1, sizeof *kernels));
    kernels[n_kernels++] = {stub, name, static_cast<registered_file *>(file), nullptr};
    return 0;
}

void __hipUnregisterFatBinary(void *)
{
}

/* The stubs that Clang makes for kernels refer to these two, and are never called. */
int __hipPopCallConfiguration(void *, void *, void *, void *)
{
    die("a kernel was called on the host");
}

int hipLaunchKernel(const void *, dim3, dim3, void **, size_t, void *)
{
    die("a kernel was called on the host");
}
}
