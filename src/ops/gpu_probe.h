/* Finds a GPU without a back end for it, so that serving on the CPU beside one is never an accident. */
#pragma once

#include <stdbool.h>

typedef struct {
    char name[256];
} detected_gpu;

/* Whether NVIDIA's or AMD's compute driver offers this process a GPU. One that CUDA_VISIBLE_DEVICES or,
 * for AMD, HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES hides does not count. */
bool gpu_probe(detected_gpu *detected);

/* The probe for AMD's GPUs, over a folder laid out like the driver's list of nodes. */
bool gpu_probe_amd(const char *nodes_folder, detected_gpu *detected);
