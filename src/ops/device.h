/* A CPU or a GPU: its memory, one ordered stream of work, events and graphs.
 * One thread at a time uses a device. On the CPU, work is done before a call returns. */
#pragma once

#include "base/common.h"
#include "base/error.h"
#include "ops/gpu_capabilities.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA, DEVICE_ROCM } device_kind;

typedef struct {
    device_kind kind;
    char name[256];
    int32_t arch;      /* 90 for sm_90, 942 for gfx942; 0 for a CPU */
    int32_t n_sms;     /* a GPU's streaming multiprocessors */
    int32_t n_threads; /* the CPU's threads that run operations */
    size_t total_bytes;
    bool is_integrated; /* a GPU that shares the host's memory */
    bool is_emulated;   /* a GPU that the tests emulate on the CPU */
    gpu_capabilities capabilities;
} device_info;

typedef struct device device;
typedef struct device_event device_event;
typedef struct device_graph device_graph;

/* DEVICE_AUTO takes the CPU only when the machine shows no GPU; one that this build cannot use is an
 * error that names it. */
device *device_open(device_kind kind, error *err);
/* Describes a GPU that is not present, with this build's kernels. It serves to choose kernels and to plan
 * memory, and must be given no work. A build without GPU kernels gives it the CPU's. */
device *device_open_dry_run(const gpu_card *card, const char *name, size_t total_bytes);
bool device_has_gpu_kernels(void);
/* Lowers a GPU's capabilities to those of another architecture, so that it runs the kernels and tile sizes
 * which that one would. `target` is ARCH or ARCH:SMS, such as "sm_120" or "sm_90:78". */
bool device_emulate_arch(device *d, const char *target, error *err);
/* The CPU as a helper to a GPU. It leaves two cores free, to drive the GPU and to serve HTTP. */
device *device_open_spare_cpu(void);
/* The same device once more, with a stream of its own, for another thread. Each may use the other's memory
 * and events. */
device *device_open_sibling(device *d, error *err);
void device_close(device *d);
const device_info *device_describe(const device *d);
void *device_stream(const device *d);
size_t device_free_bytes(device *d);

/* 256-byte aligned and not cleared. Null, with an error, when it does not fit. */
void *device_alloc(device *d, size_t n_bytes, error *err);
void device_free(device *d, void *memory);
/* Pinned host memory, for asynchronous copies. */
void *device_alloc_host(device *d, size_t n_bytes, error *err);
void device_free_host(device *d, void *memory);
/* The same for gigabytes, in huge pages that are interleaved over the NUMA nodes on which this process may
 * run. Kernels can use either kind, at the host's own addresses. */
void *device_alloc_host_huge(device *d, size_t n_bytes, error *err);
void device_free_host_huge(device *d, void *memory, size_t n_bytes);

/* An IPC handle, by which another process on this host can map device memory. */
typedef struct {
    char bytes[64];
} memory_handle;

/* As device_alloc(), but to be freed by device_unshare(). Null, with an error, where memory cannot be shared.
 */
void *device_alloc_shared(device *d, size_t n_bytes, memory_handle *handle, error *err);
/* Maps another process's shared memory, which this device can then read and write. */
void *device_map_shared(device *d, size_t n_bytes, const memory_handle *handle, error *err);
/* `own` is the handle of memory that this process allocated, or null for memory that it mapped. */
void device_unshare(device *d, void *memory, size_t n_bytes, const memory_handle *own);
/* Whether NVLink connects this GPU with another visible one. It is true on a back end that has no such links
 * to tell apart. */
bool device_has_nvlink(device *d, int32_t other_gpu);

/* A GPU's UUID, which is the same in every process and differs between hosts. */
typedef struct {
    char bytes[16];
} device_uuid;

/* Returns false on a back end that has none. */
bool device_read_uuid(device *d, device_uuid *uuid);

/* These are queued in the stream. Pinned memory must stay unchanged until the copy has run. Other host memory
 * may be reused as soon as the call returns. */
void device_upload(device *d, void *to, const void *from_host, size_t n_bytes);
void device_download(device *d, void *to_host, const void *from, size_t n_bytes);
void device_copy(device *d, void *to, const void *from, size_t n_bytes);
void device_set_bytes(device *d, void *to, uint8_t value, size_t n_bytes);
/* Returns a second stream, whose next work starts after all earlier work and overlaps later work until
 * device_join_side_stream(). A device that has only one stream returns that. */
void *device_fork_side_stream(device *d);
/* Forks, and uploads in the side stream. It cannot be captured in a graph. */
void device_upload_on_side_stream(device *d, void *to, const void *from_host, size_t n_bytes);
void device_join_side_stream(device *d);

/* Waits for all queued work. The first failure of any call or kernel is kept, and reported by every
 * later wait. */
bool device_wait(device *d, error *err);

device_event *device_event_create(device *d);
void device_event_free(device *d, device_event *event);
void device_event_record(device *d, device_event *event);
bool device_event_wait(device *d, device_event *event, error *err);
/* The time between two events, which must both have completed. */
double device_event_seconds(device *d, device_event *start, device_event *end);

/* CUDA graphs, on GPUs only. Work that is queued between begin and end is captured and does not run. */
void device_graph_begin(device *d);
device_graph *device_graph_end(device *d, error *err);
void device_graph_launch(device *d, device_graph *graph);
void device_graph_free(device *d, device_graph *graph);

#ifdef __cplusplus
}
#endif
