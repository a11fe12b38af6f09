/* A CPU or a GPU: its memory, one ordered stream of work, events and graphs.
 * One thread at a time uses a device. On the CPU, work is done before a call returns. */
#pragma once

#include "base/common.h"
#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA, DEVICE_ROCM } device_kind;

typedef struct {
    device_kind kind;
    char name[256];
    int32_t arch;    /* 90 for sm_90, 942 for gfx942; 0 for a CPU */
    int32_t n_cores; /* multiprocessors, or threads */
    size_t total_bytes;
    bool is_integrated; /* a GPU whose memory is the host's */
    bool is_emulated;   /* by the tests, on the CPU */
} device_info;

typedef struct device device;
typedef struct device_event device_event;
typedef struct device_graph device_graph;

/* DEVICE_AUTO takes the CPU only when the machine shows no GPU; one that this build cannot use is an
 * error that names it. */
device *device_open(device_kind kind, error *err);
/* A GPU that is not there, such as "sm_121" or "gfx942", with this build's kernels. It serves to choose
 * kernels and to plan memory, and must be given no work. */
device *device_imagine(const char *arch, size_t total_bytes, error *err);
/* The CPU, less the threads that drive another device and serve HTTP. */
device *device_open_spare_cpu(void);
void device_close(device *d);
const device_info *device_describe(const device *d);
void *device_stream(const device *d);
size_t device_free_bytes(device *d);

/* 256-byte aligned and not cleared. Null, with an error, when it does not fit. */
void *device_alloc(device *d, size_t n_bytes, error *err);
void device_free(device *d, void *memory);
/* Host memory that copies can use without waiting. */
void *device_alloc_host(device *d, size_t n_bytes, error *err);
void device_free_host(device *d, void *memory);
/* The same for gigabytes, in huge pages. Kernels can use either kind, at the host's own addresses. */
void *device_alloc_host_in_bulk(device *d, size_t n_bytes, error *err);
void device_free_host_in_bulk(device *d, void *memory, size_t n_bytes);

/* Names memory to other processes of this host. */
typedef struct {
    char bytes[64];
} memory_handle;

/* As device_alloc(), but to be freed by device_unshare(). Null, with an error, where memory cannot be shared.
 */
void *device_alloc_shared(device *d, size_t n_bytes, memory_handle *handle, error *err);
/* Another process's, which this device can then read and write. */
void *device_map_shared(device *d, size_t n_bytes, const memory_handle *handle, error *err);
/* `own` is null for memory that was mapped. */
void device_unshare(device *d, void *memory, size_t n_bytes, const memory_handle *own);

/* Queued in the stream. Memory from device_alloc_host() must stay as it is until the copy has run;
 * other host memory is finished with when the call returns. */
void device_upload(device *d, void *to, const void *from_host, size_t n_bytes);
void device_download(device *d, void *to_host, const void *from, size_t n_bytes);
void device_copy(device *d, void *to, const void *from, size_t n_bytes);
void device_set_bytes(device *d, void *to, uint8_t value, size_t n_bytes);
/* An upload that follows all earlier work, and runs beside later work until device_join(). Not in a graph. */
void device_upload_aside(device *d, void *to, const void *from_host, size_t n_bytes);
void device_join(device *d);

/* Waits for all queued work. The first failure of any call or kernel is kept, and reported by every
 * later wait. */
bool device_wait(device *d, error *err);

device_event *device_event_create(device *d);
void device_event_free(device *d, device_event *event);
void device_event_record(device *d, device_event *event);
bool device_event_wait(device *d, device_event *event, error *err);
/* Between two events that have both passed. */
double device_event_seconds(device *d, device_event *start, device_event *end);

/* GPUs only. Work queued between begin and end is recorded, not run. */
void device_graph_begin(device *d);
device_graph *device_graph_end(device *d, error *err);
void device_graph_launch(device *d, device_graph *graph);
void device_graph_free(device *d, device_graph *graph);

#ifdef __cplusplus
}
#endif
