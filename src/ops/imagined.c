/* device_imagine(): a back end that has kernels and a description, and nothing else. */
#include "base/buffer.h"
#include "ops/backend.h"

#include <stdio.h>
#include <stdlib.h>

/* Each with the multiprocessors of a common card, on which only the size of some scratch depends. */
static const struct {
    const char *name;
    device_kind kind;
    int32_t arch, n_cores;
} architectures[] = {
    {"sm_80", DEVICE_CUDA, 80, 108},   {"sm_86", DEVICE_CUDA, 86, 84},    {"sm_89", DEVICE_CUDA, 89, 142},
    {"sm_90", DEVICE_CUDA, 90, 132},   {"sm_100", DEVICE_CUDA, 100, 148}, {"sm_103", DEVICE_CUDA, 103, 160},
    {"sm_120", DEVICE_CUDA, 120, 188}, {"sm_121", DEVICE_CUDA, 121, 48},  {"gfx942", DEVICE_ROCM, 942, 304},
    {"gfx950", DEVICE_ROCM, 950, 256},
};

static void close_imagined(device *d)
{
    free(d);
}

static size_t all_is_free(device *d)
{
    return d->info.total_bytes;
}

static bool nothing_to_wait_for(device *d, error *err)
{
    (void)d, (void)err;
    return true;
}

static const device_backend imagined_backend = {
    .kernels = gpu_kernels, .close = close_imagined, .free_bytes = all_is_free, .wait = nothing_to_wait_for};

device *device_imagine(const char *arch, size_t total_bytes, error *err)
{
    if (gpu_kind == DEVICE_AUTO) {
        fail(err, "this build of glim has no GPU kernels, since it was made without nvcc");
        return NULL;
    }
    buffer known = {0};
    device *d = NULL;
    for (size_t i = 0; i < COUNT_OF(architectures); i++) {
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", architectures[i].name);
        if (strcmp(arch, architectures[i].name) != 0)
            continue;
        d = xcalloc(1, sizeof *d);
        d->backend = &imagined_backend;
        d->info = (device_info){architectures[i].kind, .arch = architectures[i].arch,
                                .n_cores = architectures[i].n_cores, .total_bytes = total_bytes,
                                .is_integrated = architectures[i].arch == 121};
        snprintf(d->info.name, sizeof d->info.name, "%s", arch);
    }
    if (!d)
        fail(err, "unknown GPU architecture '%.200s'; there are %s", arch, known.data);
    buffer_free(&known);
    return d;
}
