/* Chooses a back end, and passes each call of device.h to it. */
#include "ops/backend.h"
#include "ops/cpu/numa.h"
#include "ops/gpu_probe.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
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

    detected_gpu detected;
    if (!saw_gpu && gpu_probe(&detected)) {
        saw_gpu = true;
        error_prefix(err, "cannot use %s", detected.name);
    }
    if (kind != DEVICE_AUTO)
        return NULL;
    if (!saw_gpu)
        return cpu_device_open();

    error cause = *err;
    fail(err, "%s; pass --device cpu to run without the GPU", cause.message);
    return NULL;
}

bool device_emulate_arch(device *d, const char *target, error *err)
{
    device_info *info = &d->info;
    size_t name_length = strcspn(target, ":");
    const gpu_card *wanted = gpu_architecture_find((span){target, name_length}, err);
    if (!wanted)
        return false;
    if (info->kind != DEVICE_CUDA || wanted->is_amd)
        return fail(err, "only an NVIDIA GPU can stand in for another, and %s cannot for %s", info->name,
                    wanted->architecture);
    const char *lacking = gpu_capabilities_lack(&info->capabilities, &wanted->capabilities);
    if (lacking)
        return fail(err, "%s cannot stand in for %s, for lack of %s", info->name, wanted->architecture,
                    lacking);
    if (target[name_length]) {
        char *end;
        long n_sms = strtol(target + name_length + 1, &end, 10);
        if (*end || n_sms < 1 || n_sms > info->n_sms)
            return fail(err, "the number of SMs in '%.200s' must be from 1 to %d", target, info->n_sms);
        info->n_sms = (int32_t)n_sms;
    }
    int32_t n_wide_clusters = MIN(info->capabilities.n_wide_clusters, 2 * info->n_sms / WIDE_CLUSTER_BLOCKS);
    info->capabilities = wanted->capabilities;
    info->capabilities.n_wide_clusters = MIN(n_wide_clusters, wanted->capabilities.n_wide_clusters);
    info->arch = wanted->arch;
    size_t length = strlen(info->name);
    snprintf(info->name + length, sizeof info->name - length, " as %s", target);
    return true;
}

device *device_open_spare_cpu(void)
{
    device *d = cpu_device_open();
    d->info.n_threads = MAX(d->info.n_threads - 2, 1);
    return d;
}

device *device_open_sibling(device *d, error *err)
{
    if (d->backend->open_sibling)
        return d->backend->open_sibling(d);
    device *sibling = device_open(d->info.kind, err);
    if (sibling)
        sibling->info = d->info; /* which device_emulate_arch() may have changed */
    return sibling;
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

void *device_alloc_host_huge(device *d, size_t n_bytes, error *err)
{
    enum { PAGE_BYTES = 4096 };
    uint8_t *memory = mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        fail(err, "cannot allocate %.1f GB of host memory: %s", (double)n_bytes / 1e9, strerror(errno));
        return NULL;
    }
    madvise(memory, n_bytes, MADV_HUGEPAGE);
    numa_interleave(memory, n_bytes);
    /* All threads fault the pages in, since pinning would clear them on one thread. */
#pragma omp parallel for
    for (size_t at = 0; at < n_bytes; at += PAGE_BYTES)
        memory[at] = 0;
    if (d->backend->pin && !d->backend->pin(d, memory, n_bytes, err)) {
        munmap(memory, n_bytes);
        return NULL;
    }
    numa_record(memory, n_bytes);
    return memory;
}

void device_free_host_huge(device *d, void *memory, size_t n_bytes)
{
    if (!memory)
        return;
    numa_forget(memory);
    if (d->backend->unpin)
        d->backend->unpin(d, memory);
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

bool device_has_nvlink(device *d, int32_t other_gpu)
{
    return !d->backend->has_nvlink || d->backend->has_nvlink(d, other_gpu);
}

bool device_read_uuid(device *d, device_uuid *uuid)
{
    return d->backend->read_uuid && d->backend->read_uuid(d, uuid);
}

void *device_fork_side_stream(device *d)
{
    return d->backend->fork ? d->backend->fork(d) : d->stream;
}

void device_upload_on_side_stream(device *d, void *to, const void *from_host, size_t n_bytes)
{
    (d->backend->upload_on_side_stream ? d->backend->upload_on_side_stream
                                       : d->backend->upload)(d, to, from_host, n_bytes);
}

void device_join_side_stream(device *d)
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
