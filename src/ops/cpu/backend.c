/* The CPU as a device: host memory, and a stream whose work is done as it is queued. */
#include "ops/backend.h"

#include "base/buffer.h"
#include "base/host_limits.h"
#include "ops/bump_allocator.h"
#include "ops/cpu/vector.h"

#include <errno.h>
#include <fcntl.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define DECLARE_KERNEL(ID, name) extern const kernel cpu_##name;
FOR_EACH_OP(DECLARE_KERNEL)
#define LIST_KERNEL(ID, name) &cpu_##name,
extern const kernel cpu_offloaded_experts;
/* The reference kernels come first, in the order of their operations. */
const kernel *const cpu_kernels[] = {FOR_EACH_OP(LIST_KERNEL)(&cpu_offloaded_experts), NULL};

/* ---- What the machine offers ---- */

static size_t cpu_free_bytes(device *d)
{
    (void)d;
    return host_limits_read().available_memory_bytes;
}

/* ---- Memory ---- */

static void *cpu_alloc(device *d, size_t n_bytes, error *err)
{
    void *memory = NULL;
    if (n_bytes <= d->info.total_bytes && posix_memalign(&memory, BUMP_ALIGNMENT, n_bytes) == 0)
        return memory;
    fail(err, "cannot allocate %zu bytes of host memory, of which %zu are free", n_bytes, cpu_free_bytes(d));
    return NULL;
}

static void cpu_free(device *d, void *memory)
{
    (void)d;
    free(memory);
}

/* Shared memory is an anonymous file, which other processes reach through its owner's descriptor. */
typedef struct {
    pid_t owner;
    int file;
} shared_file;

static void *map_file(int file, size_t n_bytes, error *err)
{
    void *memory = file < 0 ? MAP_FAILED : mmap(NULL, n_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (memory != MAP_FAILED)
        return memory;
    fail(err, "cannot share memory between processes: %s", strerror(errno));
    return NULL;
}

static void *cpu_alloc_shared(device *d, size_t n_bytes, memory_handle *handle, error *err)
{
    (void)d;
    shared_file own = {getpid(), memfd_create("glim", MFD_CLOEXEC)};
    memcpy(handle, &own, sizeof own);
    void *memory =
        map_file(own.file >= 0 && ftruncate(own.file, (off_t)n_bytes) == 0 ? own.file : -1, n_bytes, err);
    if (!memory && own.file >= 0)
        close(own.file);
    return memory;
}

static void *cpu_map_shared(device *d, size_t n_bytes, const memory_handle *handle, error *err)
{
    (void)d;
    shared_file theirs;
    memcpy(&theirs, handle, sizeof theirs);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs.owner, theirs.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    void *memory = map_file(file, n_bytes, err);
    if (file >= 0)
        close(file);
    return memory;
}

static void cpu_unshare(device *d, void *memory, size_t n_bytes, const memory_handle *own)
{
    (void)d;
    shared_file named;
    munmap(memory, n_bytes);
    if (own)
        close(((shared_file *)memcpy(&named, own, sizeof named))->file);
}

static void cpu_copy(device *d, void *to, const void *from, size_t n_bytes)
{
    (void)d;
    memcpy(to, from, n_bytes);
}

static void cpu_set_bytes(device *d, void *to, uint8_t value, size_t n_bytes)
{
    (void)d;
    memset(to, value, n_bytes);
}

/* ---- Time. An event is the moment at which it was recorded. ---- */

static bool cpu_wait(device *d, error *err)
{
    (void)d, (void)err;
    return true;
}

static device_event *cpu_event_create(device *d)
{
    (void)d;
    return xcalloc(1, sizeof(double));
}

static void cpu_event_free(device *d, device_event *event)
{
    cpu_free(d, event);
}

static void cpu_event_record(device *d, device_event *event)
{
    (void)d;
    *(double *)event = monotonic_seconds();
}

static bool cpu_event_wait(device *d, device_event *event, error *err)
{
    (void)event;
    return cpu_wait(d, err);
}

static double cpu_event_seconds(device *d, device_event *start, device_event *end)
{
    (void)d;
    return *(double *)end - *(double *)start;
}

static void cpu_close(device *d)
{
    free(d);
}

static const device_backend cpu_backend = {
    .kernels = cpu_kernels,
    .close = cpu_close,
    .free_bytes = cpu_free_bytes,
    .alloc = cpu_alloc,
    .free = cpu_free,
    .alloc_host = cpu_alloc,
    .free_host = cpu_free,
    .upload = cpu_copy,
    .download = cpu_copy,
    .copy = cpu_copy,
    .set_bytes = cpu_set_bytes,
    .wait = cpu_wait,
    .event_create = cpu_event_create,
    .event_free = cpu_event_free,
    .event_record = cpu_event_record,
    .event_wait = cpu_event_wait,
    .event_seconds = cpu_event_seconds,
    .alloc_shared = cpu_alloc_shared,
    .map_shared = cpu_map_shared,
    .unshare = cpu_unshare,
};

device *cpu_device_open(void)
{
    device *d = xcalloc(1, sizeof *d);
    d->backend = &cpu_backend;
    host_limits limits = host_limits_read();
    d->info = (device_info){.kind = DEVICE_CPU,
                            .n_threads = MIN(omp_get_max_threads(), limits.n_cpus),
                            .total_bytes = limits.memory_bytes};
    snprintf(d->info.name, sizeof d->info.name, "CPU with %s", simd()->name);
    return d;
}
