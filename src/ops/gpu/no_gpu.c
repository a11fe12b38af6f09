/* Stands for the GPU back end in a build without nvcc. */
#include "ops/backend.h"

const kernel *const gpu_kernels[] = {NULL};

const device_kind gpu_kind = DEVICE_AUTO;

device *gpu_device_open(bool *saw_gpu, error *err)
{
    *saw_gpu = false;
    fail(err, "this build of glim has no GPU back end, since it was made without nvcc");
    return NULL;
}
