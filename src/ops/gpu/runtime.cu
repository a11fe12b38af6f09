/* The GPU back end: every runtime call that device.h and launch() need, under CUDA's names. It uses the first
 * visible GPU, which is also every thread's default, so any thread can take over the device. */
#include "ops/backend.h"

#ifdef GLIM_AMD
#include "ops/gpu/amd_runtime.cuh"
#else
#include "ops/gpu/nvidia_runtime.cuh"
#endif

#include <stdlib.h>

namespace
{

struct gpu_device {
    device base;
    vendor_state vendor;
    cudaStream_t side_stream;
    cudaEvent_t crossing; /* This orders one stream after the other. */
    const void *last_launched;
    bool has_failed;
    error failure;
};

gpu_device *own(device *d)
{
    return reinterpret_cast<gpu_device *>(d);
}

cudaStream_t stream_of(const device *d)
{
    return static_cast<cudaStream_t>(d->stream);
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

/* A kernel's fault shows only at a wait, so the error can name only the last kernel that was queued. */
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

bool pin(device *, void *memory, size_t n_bytes, error *err)
{
    cudaError_t status = cudaHostRegister(memory, n_bytes, cudaHostRegisterMapped);
    void *on_device = nullptr;
    if (status != cudaSuccess)
        return fail(err, "cannot pin %.1f GB of host memory: %s", (double)n_bytes / 1e9,
                    cudaGetErrorString(status));
    if (cudaHostGetDevicePointer(&on_device, memory, 0) == cudaSuccess && on_device == memory)
        return true;
    cudaHostUnregister(memory);
    return fail(err, "this GPU cannot read host memory at the host's own addresses");
}

void unpin(device *d, void *memory)
{
    check(d, cudaHostUnregister(memory), "unpin memory");
}

#ifndef GLIM_AMD /* AMD's GPUs would not see each other's writes to such memory while a kernel runs. */
static_assert(sizeof(memory_handle) == sizeof(cudaIpcMemHandle_t));

void *alloc_shared(device *d, size_t n_bytes, memory_handle *handle, error *err)
{
    void *memory = alloc(d, n_bytes, err);
    cudaError_t status =
        memory ? cudaIpcGetMemHandle(reinterpret_cast<cudaIpcMemHandle_t *>(handle), memory) : cudaSuccess;
    if (status == cudaSuccess)
        return memory;
    release(d, memory);
    fail(err, "cannot share a GPU's memory: %s", cudaGetErrorString(status));
    return nullptr;
}

void *map_shared(device *, size_t, const memory_handle *handle, error *err)
{
    void *memory = nullptr;
    cudaError_t status = cudaIpcOpenMemHandle(&memory, *reinterpret_cast<const cudaIpcMemHandle_t *>(handle),
                                              cudaIpcMemLazyEnablePeerAccess);
    if (status == cudaSuccess)
        return memory;
    fail(err, "cannot map another GPU's memory: %s", cudaGetErrorString(status));
    return nullptr;
}

void unshare(device *d, void *memory, size_t, const memory_handle *own)
{
    check(d, own ? cudaFree(memory) : cudaIpcCloseMemHandle(memory), "release shared memory");
}

/* Between GPUs, NVLink carries native atomic operations, and PCIe does not. */
bool has_nvlink(device *, int32_t other_gpu)
{
    int has_atomics = 0;
    if (cudaDeviceGetP2PAttribute(&has_atomics, cudaDevP2PAttrNativeAtomicSupported, 0, other_gpu) !=
        cudaSuccess)
        (void)cudaGetLastError(); /* or the next launch would report it */
    return has_atomics != 0;
}

bool read_uuid(device *d, device_uuid *uuid)
{
    cudaDeviceProp properties = {};
    static_assert(sizeof *uuid == sizeof properties.uuid);
    bool ok = check(d, cudaGetDeviceProperties(&properties, 0), "report its UUID");
    memcpy(uuid, &properties.uuid, sizeof *uuid);
    return ok;
}
#endif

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

void follow(device *d, cudaStream_t later, cudaStream_t earlier)
{
    check(d, cudaEventRecord(own(d)->crossing, earlier), "record an event");
    check(d, cudaStreamWaitEvent(later, own(d)->crossing, 0), "follow an event");
}

void *fork_side_stream(device *d)
{
    follow(d, own(d)->side_stream, stream_of(d));
    return own(d)->side_stream;
}

void upload_on_side_stream(device *d, void *to, const void *from_host, size_t n_bytes)
{
    fork_side_stream(d);
    check(d, cudaMemcpyAsync(to, from_host, n_bytes, cudaMemcpyHostToDevice, own(d)->side_stream), "upload");
}

void join(device *d)
{
    follow(d, stream_of(d), own(d)->side_stream);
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

/* ---- Opening and closing ---- */

/* A GEMM fills every SM. With the highest priority, a collective gets the first that become free. */
cudaError_t create_side_stream(cudaStream_t *stream)
{
#ifdef GLIM_AMD
    return cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
#else
    int lowest = 0, highest = 0;
    cudaError_t status = cudaDeviceGetStreamPriorityRange(&lowest, &highest);
    return status == cudaSuccess ? cudaStreamCreateWithPriority(stream, cudaStreamNonBlocking, highest)
                                 : status;
#endif
}

void close(device *d)
{
    cudaStream_t streams[] = {stream_of(d), own(d)->side_stream};
    for (cudaStream_t stream : streams) {
        if (stream) {
            cudaStreamSynchronize(stream);
            cudaStreamDestroy(stream);
        }
    }
    if (own(d)->crossing)
        cudaEventDestroy(own(d)->crossing);
    release_vendor_state(&own(d)->vendor);
    free(d);
}

const device_backend gpu_backend = {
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
    .pin = pin,
    .unpin = unpin,
    .upload_on_side_stream = upload_on_side_stream,
    .join = join,
#ifndef GLIM_AMD
    .alloc_shared = alloc_shared,
    .map_shared = map_shared,
    .unshare = unshare,
    .has_nvlink = has_nvlink,
#endif
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_free = graph_free,
    .fork = fork_side_stream,
#ifndef GLIM_AMD
    .read_uuid = read_uuid,
#endif
};

} // namespace

const device_kind gpu_kind = VENDOR_KIND;

device *gpu_device_open(bool *saw_gpu, error *err)
{
    auto *gpu = static_cast<gpu_device *>(xcalloc(1, sizeof(gpu_device)));
    device *d = &gpu->base;
    d->backend = &gpu_backend;
    d->info.kind = VENDOR_KIND;
    *saw_gpu = find_gpu(&d->info, &gpu->vendor, err);
    if (*saw_gpu && load_kernels(&d->info, err)) {
        cudaStream_t stream = nullptr;
        check(d, cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
        d->stream = stream;
        check(d, create_side_stream(&gpu->side_stream), "create a stream");
        check(d, cudaEventCreate(&gpu->crossing), "create an event");
        if (is_healthy(d, err))
            return d;
    }
    close(d);
    return nullptr;
}

void launch_kernel(const void *function, const launch_shape &shape, const void *params,
                   const op_context *context)
{
    /* The context points at the description inside its device, which leads back to the device. */
    auto *d = reinterpret_cast<device *>((uintptr_t)context->device - offsetof(device, info));
    INVARIANT(d->backend == &gpu_backend);
    void *arguments[] = {const_cast<void *>(params)};
    cudaError_t status = launch_on_stream(&own(d)->vendor, function, shape, arguments, context);
    if (status != cudaSuccess)
        check(d, status, "launch ", kernel_name(function));
    own(d)->last_launched = function;
}
