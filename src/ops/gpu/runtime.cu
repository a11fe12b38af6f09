/* The CUDA back end: every runtime call that device.h and launch() need. It uses the first visible GPU,
 * which is also every thread's default, so any thread can take over the device. */
#include "ops/backend.h"
#include "ops/gpu/simt.cuh"

#include <stdio.h>
#include <stdlib.h>

namespace
{

constexpr int PORTABLE_CLUSTER_BLOCKS = 8;

struct cuda_device {
    device base;
    size_t max_shared_bytes;
    const void **prepared; /* kernels whose limits have been raised */
    int n_prepared;
    const void *last_launched;
    bool has_failed;
    error failure;
};

cuda_device *own(device *d)
{
    return reinterpret_cast<cuda_device *>(d);
}

cudaStream_t stream_of(const device *d)
{
    return static_cast<cudaStream_t>(d->stream);
}

const char *kernel_name(const void *function)
{
    const char *name = nullptr;
    return cudaFuncGetName(&name, function) == cudaSuccess ? name : "a kernel";
}

/* Keeps the first failure for the next wait. */
bool check(device *d, cudaError_t status, const char *action, const char *object = "")
{
    if (status != cudaSuccess && !own(d)->has_failed) {
        own(d)->has_failed = true;
        fail(&own(d)->failure, "%s failed to %s%s: %s", d->info.name, action, object,
             cudaGetErrorString(status));
    }
    return status == cudaSuccess;
}

bool is_healthy(device *d, error *err)
{
    if (own(d)->has_failed)
        *err = own(d)->failure;
    return !own(d)->has_failed;
}

/* A kernel's fault shows only at a wait, when the most that is known is the last one queued. */
bool after_wait(device *d, cudaError_t status, error *err)
{
    const void *last = own(d)->last_launched;
    if (status != cudaSuccess)
        check(d, status, "run its work up to ", last ? kernel_name(last) : "a copy or a graph");
    return is_healthy(d, err);
}

bool wait(device *d, error *err)
{
    return after_wait(d, cudaStreamSynchronize(stream_of(d)), err);
}

/* ---- Memory ---- */

size_t free_bytes(device *d)
{
    size_t n_free = 0, n_total = 0;
    check(d, cudaMemGetInfo(&n_free, &n_total), "report its free memory");
    return n_free;
}

void *alloc(device *d, size_t n_bytes, error *err)
{
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, n_bytes);
    if (status == cudaSuccess)
        return memory;
    fail(err, "cannot allocate %.1f MiB on %s, which has %.1f MiB free: %s", (double)n_bytes / (1 << 20),
         d->info.name, (double)free_bytes(d) / (1 << 20), cudaGetErrorString(status));
    return nullptr;
}

void release(device *d, void *memory)
{
    check(d, cudaFree(memory), "free memory");
}

void *alloc_host(device *, size_t n_bytes, error *err)
{
    void *memory = nullptr;
    cudaError_t status = cudaMallocHost(&memory, n_bytes);
    if (status == cudaSuccess)
        return memory;
    fail(err, "cannot pin %.1f MiB of host memory: %s", (double)n_bytes / (1 << 20),
         cudaGetErrorString(status));
    return nullptr;
}

void release_host(device *d, void *memory)
{
    check(d, cudaFreeHost(memory), "free pinned memory");
}

void upload(device *d, void *to, const void *from_host, size_t n_bytes)
{
    check(d, cudaMemcpyAsync(to, from_host, n_bytes, cudaMemcpyHostToDevice, stream_of(d)), "upload");
}

void download(device *d, void *to_host, const void *from, size_t n_bytes)
{
    check(d, cudaMemcpyAsync(to_host, from, n_bytes, cudaMemcpyDeviceToHost, stream_of(d)), "download");
}

void copy(device *d, void *to, const void *from, size_t n_bytes)
{
    check(d, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDeviceToDevice, stream_of(d)), "copy");
}

void set_bytes(device *d, void *to, uint8_t value, size_t n_bytes)
{
    check(d, cudaMemsetAsync(to, value, n_bytes, stream_of(d)), "set memory");
}

/* ---- Events ---- */

cudaEvent_t native(device_event *event)
{
    return reinterpret_cast<cudaEvent_t>(event);
}

device_event *event_create(device *d)
{
    cudaEvent_t event = nullptr;
    check(d, cudaEventCreate(&event), "create an event");
    return reinterpret_cast<device_event *>(event);
}

void event_free(device *d, device_event *event)
{
    check(d, cudaEventDestroy(native(event)), "destroy an event");
}

void event_record(device *d, device_event *event)
{
    check(d, cudaEventRecord(native(event), stream_of(d)), "record an event");
}

bool event_wait(device *d, device_event *event, error *err)
{
    return after_wait(d, cudaEventSynchronize(native(event)), err);
}

double event_seconds(device *d, device_event *start, device_event *end)
{
    float milliseconds = 0;
    check(d, cudaEventElapsedTime(&milliseconds, native(start), native(end)), "time two events");
    return 1e-3 * milliseconds;
}

/* ---- Graphs ---- */

cudaGraphExec_t native(device_graph *graph)
{
    return reinterpret_cast<cudaGraphExec_t>(graph);
}

void graph_begin(device *d)
{
    check(d, cudaStreamBeginCapture(stream_of(d), cudaStreamCaptureModeThreadLocal), "begin a graph");
}

void graph_free(device *d, device_graph *graph)
{
    check(d, cudaGraphExecDestroy(native(graph)), "destroy a graph");
}

device_graph *graph_end(device *d, error *err)
{
    cudaGraph_t captured = nullptr;
    cudaGraphExec_t graph = nullptr;
    if (check(d, cudaStreamEndCapture(stream_of(d), &captured), "capture a graph")) {
        /* Uploading now keeps that cost out of the first replay. */
        if (check(d, cudaGraphInstantiate(&graph, captured), "instantiate a graph"))
            check(d, cudaGraphUpload(graph, stream_of(d)), "upload a graph");
        check(d, cudaGraphDestroy(captured), "destroy a graph");
    }
    if (is_healthy(d, err))
        return reinterpret_cast<device_graph *>(graph);
    if (graph)
        cudaGraphExecDestroy(graph);
    return nullptr;
}

void graph_launch(device *d, device_graph *graph)
{
    own(d)->last_launched = nullptr;
    check(d, cudaGraphLaunch(native(graph), stream_of(d)), "launch a graph");
}

/* ---- Kernels ---- */

/* Lets the kernel use all shared memory and the largest clusters, which launches must otherwise not. */
cudaError_t raise_limits(cuda_device *gpu, const void *function)
{
    for (int i = 0; i < gpu->n_prepared; i++)
        if (gpu->prepared[i] == function)
            return cudaSuccess;
    gpu->prepared = static_cast<const void **>(xrealloc(gpu->prepared, gpu->n_prepared + 1, sizeof function));
    gpu->prepared[gpu->n_prepared++] = function;

    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, function);
    if (status == cudaSuccess)
        status = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      (int)(gpu->max_shared_bytes - attributes.sharedSizeBytes));
    if (status == cudaSuccess && gpu->base.info.arch >= 90)
        status = cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    return status;
}

/* ---- Opening and closing ---- */

void close(device *d)
{
    if (d->stream) {
        cudaStreamSynchronize(stream_of(d));
        cudaStreamDestroy(stream_of(d));
    }
    free(own(d)->prepared);
    free(d);
}

const device_backend cuda_backend = {
    .kernels = gpu_kernels,
    .close = close,
    .free_bytes = free_bytes,
    .alloc = alloc,
    .free = release,
    .alloc_host = alloc_host,
    .free_host = release_host,
    .upload = upload,
    .download = download,
    .copy = copy,
    .set_bytes = set_bytes,
    .wait = wait,
    .event_create = event_create,
    .event_free = event_free,
    .event_record = event_record,
    .event_wait = event_wait,
    .event_seconds = event_seconds,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
};

/* Never launched: whether it loads shows whether this build has code for the GPU. */
__global__ void probe_kernel()
{
}

bool find_gpu(cudaDeviceProp *properties, error *err)
{
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
        return fail(err, "no NVIDIA driver is installed");
    cudaError_t status = cudaGetDeviceProperties(properties, 0);
    if (status == cudaErrorInsufficientDriver)
        return fail(err, "the NVIDIA driver is too old: it runs CUDA %d.%d, and this build needs %d.0",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return status == cudaSuccess || fail(err, "CUDA finds no GPU: %s", cudaGetErrorString(status));
}

bool start(device *d, error *err)
{
    cudaFuncAttributes attributes;
    cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction)
        return fail(err, "cannot use %s (sm_%d): this build has kernels only for Hopper (sm_90)",
                    d->info.name, d->info.arch);
    cudaStream_t stream = nullptr;
    if (check(d, status, "start"))
        check(d, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    d->stream = stream;
    return is_healthy(d, err);
}

} // namespace

device *gpu_device_open(bool *saw_gpu, error *err)
{
    cudaDeviceProp properties;
    *saw_gpu = find_gpu(&properties, err);
    if (!*saw_gpu)
        return nullptr;

    auto *gpu = static_cast<cuda_device *>(xcalloc(1, sizeof(cuda_device)));
    gpu->max_shared_bytes = properties.sharedMemPerBlockOptin;
    device *d = &gpu->base;
    d->backend = &cuda_backend;
    d->info = {.kind = DEVICE_CUDA,
               .arch = 10 * properties.major + properties.minor,
               .n_cores = properties.multiProcessorCount,
               .total_bytes = properties.totalGlobalMem};
    snprintf(d->info.name, sizeof d->info.name, "%s", properties.name);
    if (start(d, err))
        return d;
    close(d);
    return nullptr;
}

void launch_kernel(const void *function, const launch_shape &shape, const void *params,
                   const op_context *context)
{
    /* A context's description is the one inside its device. */
    auto *d = reinterpret_cast<device *>((uintptr_t)context->device - offsetof(device, info));
    INVARIANT(d->backend == &cuda_backend);

    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                 .blockDim = dim3(shape.n_threads),
                                 .dynamicSmemBytes = shape.shared_bytes,
                                 .stream = static_cast<cudaStream_t>(context->stream),
                                 .attrs = attributes};
    if (d->info.arch >= 90) {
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
    cudaError_t status = is_large ? raise_limits(own(d), function) : cudaSuccess;
    void *arguments[] = {const_cast<void *>(params)};
    if (status == cudaSuccess)
        status = cudaLaunchKernelExC(&config, function, arguments);
    if (status != cudaSuccess)
        check(d, status, "launch ", kernel_name(function));
    own(d)->last_launched = function;
}
