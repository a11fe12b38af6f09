/* Stands for the GPU back end in a build without nvcc. */
#include "ops/kernel.h"

const kernel *const gpu_kernels[] = {NULL};
