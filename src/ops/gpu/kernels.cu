#include "ops/kernel.h"

#ifdef GLIM_EMULATED
#define HARDWARE_KERNEL(name)
#else
#define HARDWARE_KERNEL(name) KERNEL(name)
#endif

#define KERNEL(name) extern const kernel name;
#include "ops/gpu/kernels.def"
#undef KERNEL

#define KERNEL(name) &(name),
const kernel *const gpu_kernels[] = {
#include "ops/gpu/kernels.def"
    nullptr};
