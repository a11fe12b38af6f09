/* Stands for limits.cu in a build without CUDA. */
#include "ops/gpu/limits.h"

bool gpu_measure_limits(device *d, gpu_limits *limits, error *err)
{
    (void)limits;
    return fail(err, "the limits of %s cannot be measured, since that takes CUDA and cuBLASLt",
                device_describe(d)->name);
}
