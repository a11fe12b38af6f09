/* Measures the GPU's peak bandwidth and GEMM rates, from which benchmarks compute their floors (the
 * roofline). */
#pragma once

#include "ops/device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    double read_bytes_per_second;
    /* Of cuBLASLt on random 8192 x 8192 matrices. FP8 has the checkpoints' block scales. */
    double bf16_flops_per_second, fp8_flops_per_second;
} gpu_limits;

/* Takes about a second and, while it runs, 4 GiB of the device's memory. Fails on a CPU, and where
 * cuBLASLt cannot be loaded. */
bool gpu_measure_limits(device *d, gpu_limits *limits, error *err);

#ifdef __cplusplus
}
#endif
