/* What a back end provides behind device.h. Only back ends and src/ops itself include this. */
#pragma once

#include "ops/kernel.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each function keeps the contract of its namesake in device.h, and is never asked to free null.
 * A back end defines `struct device_event` and `struct device_graph` as it likes, or casts. */
typedef struct {
    const kernel *const *kernels; /* cpu_kernels or gpu_kernels */
    void (*close)(device *d);     /* frees `d` too */
    size_t (*free_bytes)(device *d);
    void *(*alloc)(device *d, size_t n_bytes, error *err);
    void (*free)(device *d, void *memory);
    void *(*alloc_host)(device *d, size_t n_bytes, error *err);
    void (*free_host)(device *d, void *memory);
    void (*upload)(device *d, void *to, const void *from_host, size_t n_bytes);
    void (*download)(device *d, void *to_host, const void *from, size_t n_bytes);
    void (*copy)(device *d, void *to, const void *from, size_t n_bytes);
    void (*set_bytes)(device *d, void *to, uint8_t value, size_t n_bytes);
    bool (*wait)(device *d, error *err);
    device_event *(*event_create)(device *d);
    void (*event_free)(device *d, device_event *event);
    void (*event_record)(device *d, device_event *event);
    bool (*event_wait)(device *d, device_event *event, error *err);
    double (*event_seconds)(device *d, device_event *start, device_event *end);
    /* Null in a back end that needs no pinned memory. */
    bool (*pin)(device *d, void *memory, size_t n_bytes, error *err);
    void (*unpin)(device *d, void *memory);
    /* Null in a back end with one stream. */
    void (*upload_on_side_stream)(device *d, void *to, const void *from_host, size_t n_bytes);
    void (*join)(device *d);
    /* Null in a back end that cannot share memory. */
    void *(*alloc_shared)(device *d, size_t n_bytes, memory_handle *handle, error *err);
    void *(*map_shared)(device *d, size_t n_bytes, const memory_handle *handle, error *err);
    void (*unshare)(device *d, void *memory, size_t n_bytes, const memory_handle *own);
    bool (*has_nvlink)(device *d, int32_t other_gpu); /* may be null */
    /* Null in a back end without graphs. */
    void (*graph_begin)(device *d);
    device_graph *(*graph_end)(device *d, error *err);
    void (*graph_launch)(device *d, device_graph *graph);
    void (*graph_free)(device *d, device_graph *graph);
    /* Null if device_open() gives a sibling. */
    device *(*open_sibling)(device *d);
    /* These may be null. */
    void *(*fork)(device *d);
    bool (*read_uuid)(device *d, device_uuid *uuid);
} device_backend;

/* A back end that has more state makes this the first member of its own struct. */
struct device {
    const device_backend *backend;
    device_info info;
    void *stream;
};

device *cpu_device_open(void);

/* Defined by whichever GPU back end is linked; DEVICE_AUTO in a build that has none. */
extern const device_kind gpu_kind;

/* On failure the error says why. `*saw_gpu` tells whether the back end found a GPU at all, in which case the
 * error names it. device_open() probes separately for GPUs that the back end cannot see, such as another
 * vendor's or one whose driver is too old. */
device *gpu_device_open(bool *saw_gpu, error *err);

#ifdef __cplusplus
}
#endif
