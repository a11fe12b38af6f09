/* Stands for the GPU back end in a build without nvcc. */
#include "ops/backend.h"
#include "ops/gpu/limits.h"

const kernel *const gpu_kernels[] = {NULL};

device *gpu_device_open(bool *saw_gpu, error *err)
{
    *saw_gpu = false;
    fail(err, "this build of glim has no GPU back end, since it was made without nvcc");
    return NULL;
}

bool gpu_measure_limits(device *d, gpu_limits *limits, error *err)
{
    (void)limits;
    return fail(err, "%s is not a GPU", device_describe(d)->name);
}
