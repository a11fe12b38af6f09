/* device_open_dry_run(): a back end that has kernels and a description, and nothing else. */
#include "base/buffer.h"
#include "ops/backend.h"

#include <stdio.h>
#include <stdlib.h>

static void close_dry_run(device *d)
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

#define DRY_RUN_BACKEND(its_kernels)                                                                         \
    {                                                                                                        \
        .kernels = (its_kernels), .close = close_dry_run, .free_bytes = all_is_free,                         \
        .wait = nothing_to_wait_for                                                                          \
    }

static const device_backend with_gpu_kernels = DRY_RUN_BACKEND(gpu_kernels);
static const device_backend with_cpu_kernels = DRY_RUN_BACKEND(cpu_kernels);

bool device_has_gpu_kernels(void)
{
    return gpu_kind != DEVICE_AUTO;
}

device *device_open_dry_run(const gpu_card *card, const char *name, size_t total_bytes)
{
    device *d = xcalloc(1, sizeof *d);
    d->backend = device_has_gpu_kernels() ? &with_gpu_kernels : &with_cpu_kernels;
    d->info = (device_info){card->is_amd ? DEVICE_ROCM : DEVICE_CUDA,
                            .arch = card->arch,
                            .n_sms = card->n_sms,
                            .total_bytes = total_bytes,
                            .is_integrated = card->is_integrated,
                            .capabilities = card->capabilities};
    snprintf(d->info.name, sizeof d->info.name, "%s", name);
    return d;
}
