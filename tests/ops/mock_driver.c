/* A libcuda.so.1 that shows one GPU, which no runtime can use. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NO_DEVICE = 100 };

int cuInit(unsigned flags)
{
    (void)flags;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && visible[0] == '\0' ? NO_DEVICE : SUCCESS;
}

int cuDeviceGet(int *handle, int ordinal)
{
    *handle = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int n_bytes, int handle)
{
    snprintf(name, n_bytes, "NVIDIA Mock %d", handle);
    return SUCCESS;
}
