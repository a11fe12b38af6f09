/* What a GPU can do. Kernels ask for these features and limits, and never for an architecture's number. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { WIDE_CLUSTER_BLOCKS = 16 };

/* All are zero on a CPU and on AMD's GPUs, which run only the portable kernels. */
typedef struct {
    int32_t block_shared_bytes; /* the most shared memory that one block may use */
    int32_t sm_shared_bytes;
    /* How many clusters of WIDE_CLUSTER_BLOCKS can be resident at once, with two blocks on each SM. That
     * depends on how the SMs are grouped, which differs between cards of one architecture. */
    int32_t n_wide_clusters;
    bool has_mma_sync; /* with cp.async and ldmatrix */
    bool has_fp8;      /* conversions from E4M3, and FP8 MMAs */
    bool has_pdl;      /* programmatic dependent launch */
    bool has_clusters; /* of up to 8 blocks, with distributed shared memory */
    bool has_tma;
    bool has_wgmma;
} gpu_capabilities;

/* A model of GPU. */
typedef struct {
    const char *name;         /* "rtx-pro-6000" */
    const char *architecture; /* "sm_120" or "gfx942" */
    int32_t arch, n_sms;
    double memory_gib;            /* as the driver reports it, which is less than the maker's round figure */
    double gb_per_second, tflops; /* the rated bandwidth, and dense BF16 with FP32 accumulation */
    bool is_amd, is_integrated;
    gpu_capabilities capabilities;
} gpu_card;

/* These return null with an error that lists the known names. The first ignores case and punctuation, and the
 * second returns a common card of the architecture. */
const gpu_card *gpu_card_find(const char *name, error *err);
const gpu_card *gpu_architecture_find(span name, error *err);

/* The card that a GPU's own figures describe, or null if there is none, as for a MIG slice. */
const gpu_card *gpu_card_identify(int32_t arch, int32_t n_sms, size_t total_bytes);

/* The instructions of NVIDIA's code for that architecture, such as 89. The limits are left at zero. */
gpu_capabilities gpu_instructions_of(int32_t arch);

/* Names something that `wanted` has and `present` lacks, or returns null. */
const char *gpu_capabilities_lack(const gpu_capabilities *present, const gpu_capabilities *wanted);

#ifdef __cplusplus
}
#endif
