/* Chooses a back end, and passes each call of device.h to it. */
#include "ops/backend.h"
#include "ops/gpu_probe.h"

#include <errno.h>
#include <sys/mman.h>

device *device_open(device_kind kind, error *err)
{
    if (kind == DEVICE_CPU)
        return cpu_device_open();

    if (kind != DEVICE_AUTO && gpu_kind != DEVICE_AUTO && kind != gpu_kind) {
        fail(err, "this build of glim is for %s GPUs; `%s` builds the other",
             gpu_kind == DEVICE_ROCM ? "AMD's" : "NVIDIA's", gpu_kind == DEVICE_ROCM ? "make" : "make rocm");
        return NULL;
    }
    bool saw_gpu = false;
    device *gpu = gpu_device_open(&saw_gpu, err);
    if (gpu)
        return gpu;

    gpu_sighting sighting;
    if (!saw_gpu && gpu_probe(&sighting)) {
        saw_gpu = true;
        error_prefix(err, "cannot use %s", sighting.name);
    }
    if (kind != DEVICE_AUTO)
        return NULL;
    if (!saw_gpu)
        return cpu_device_open();

    error cause = *err;
    fail(err, "%s; pass --device cpu to run without the GPU", cause.message);
    return NULL;
}

device *device_open_spare_cpu(void)
{
    device *d = cpu_device_open();
    d->info.n_cores = MAX(d->info.n_cores - 2, 1);
    return d;
}

void device_close(device *d)
{
    if (d)
        d->backend->close(d);
}

const device_info *device_describe(const device *d)
{
    return &d->info;
}

void *device_stream(const device *d)
{
    return d->stream;
}

size_t device_free_bytes(device *d)
{
    return d->backend->free_bytes(d);
}

void *device_alloc(device *d, size_t n_bytes, error *err)
{
    return d->backend->alloc(d, MAX(n_bytes, 1), err);
}

void device_free(device *d, void *memory)
{
    if (memory)
        d->backend->free(d, memory);
}

void *device_alloc_host(device *d, size_t n_bytes, error *err)
{
    return d->backend->alloc_host(d, MAX(n_bytes, 1), err);
}

void device_free_host(device *d, void *memory)
{
    if (memory)
        d->backend->free_host(d, memory);
}

void *device_alloc_host_in_bulk(device *d, size_t n_bytes, error *err)
{
    enum { PAGE_BYTES = 4096 };
    uint8_t *memory = mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        fail(err, "cannot allocate %.1f GB of host memory: %s", (double)n_bytes / 1e9, strerror(errno));
        return NULL;
    }
    madvise(memory, n_bytes, MADV_HUGEPAGE);
    /* Pinning would have one thread clear every page. */
#pragma omp parallel for
    for (size_t at = 0; at < n_bytes; at += PAGE_BYTES)
        memory[at] = 0;
    if (!d->backend->pin || d->backend->pin(d, memory, n_bytes, err))
        return memory;
    munmap(memory, n_bytes);
    return NULL;
}

void device_free_host_in_bulk(device *d, void *memory, size_t n_bytes)
{
    if (memory && d->backend->unpin)
        d->backend->unpin(d, memory);
    if (memory)
        munmap(memory, n_bytes);
}

void *device_alloc_shared(device *d, size_t n_bytes, memory_handle *handle, error *err)
{
    if (d->backend->alloc_shared)
        return d->backend->alloc_shared(d, n_bytes, handle, err);
    fail(err, "glim cannot share the memory of %s", d->info.name);
    return NULL;
}

void *device_map_shared(device *d, size_t n_bytes, const memory_handle *handle, error *err)
{
    return d->backend->map_shared(d, n_bytes, handle, err);
}

void device_unshare(device *d, void *memory, size_t n_bytes, const memory_handle *own)
{
    if (memory)
        d->backend->unshare(d, memory, n_bytes, own);
}

void device_upload_aside(device *d, void *to, const void *from_host, size_t n_bytes)
{
    (d->backend->upload_aside ? d->backend->upload_aside : d->backend->upload)(d, to, from_host, n_bytes);
}

void device_join(device *d)
{
    if (d->backend->join)
        d->backend->join(d);
}

void device_upload(device *d, void *to, const void *from_host, size_t n_bytes)
{
    if (n_bytes > 0)
        d->backend->upload(d, to, from_host, n_bytes);
}

void device_download(device *d, void *to_host, const void *from, size_t n_bytes)
{
    if (n_bytes > 0)
        d->backend->download(d, to_host, from, n_bytes);
}

void device_copy(device *d, void *to, const void *from, size_t n_bytes)
{
    if (n_bytes > 0)
        d->backend->copy(d, to, from, n_bytes);
}

void device_set_bytes(device *d, void *to, uint8_t value, size_t n_bytes)
{
    if (n_bytes > 0)
        d->backend->set_bytes(d, to, value, n_bytes);
}

bool device_wait(device *d, error *err)
{
    return d->backend->wait(d, err);
}

device_event *device_event_create(device *d)
{
    return d->backend->event_create(d);
}

void device_event_free(device *d, device_event *event)
{
    if (event)
        d->backend->event_free(d, event);
}

void device_event_record(device *d, device_event *event)
{
    d->backend->event_record(d, event);
}

bool device_event_wait(device *d, device_event *event, error *err)
{
    return d->backend->event_wait(d, event, err);
}

double device_event_seconds(device *d, device_event *start, device_event *end)
{
    return d->backend->event_seconds(d, start, end);
}

void device_graph_begin(device *d)
{
    INVARIANT(d->backend->graph_begin);
    d->backend->graph_begin(d);
}

device_graph *device_graph_end(device *d, error *err)
{
    return d->backend->graph_end(d, err);
}

void device_graph_launch(device *d, device_graph *graph)
{
    d->backend->graph_launch(d, graph);
}

void device_graph_free(device *d, device_graph *graph)
{
    if (graph)
        d->backend->graph_free(d, graph);
}
