/* The GPUs that glim knows by name. An architecture's capabilities are from the tables of NVIDIA's CUDA
 * Programming Guide, and a card's rates are its maker's. */
#include "ops/gpu_capabilities.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#define INSTRUCTIONS(arch)                                                                                   \
    .has_mma_sync = true, .has_fp8 = (arch) >= 89, .has_pdl = (arch) >= 90, .has_clusters = (arch) >= 90,    \
    .has_tma = (arch) >= 90, .has_wgmma = (arch) == 90

#define SM_SHARED_KIB(arch) ((arch) == 80 ? 164 : (arch) >= 90 && (arch) < 120 ? 228 : 100)

/* The driver keeps 1 KiB of an SM's shared memory for each block. */
#define NVIDIA(number)                                                                                       \
    .architecture = "sm_" #number, .arch = (number),                                                         \
    .capabilities = {.block_shared_bytes = (SM_SHARED_KIB(number) - 1) << 10,                                \
                     .sm_shared_bytes = SM_SHARED_KIB(number) << 10,                                         \
                     .n_wide_clusters = (number) >= 90 && (number) < 120 ? 8 : 0,                            \
                     INSTRUCTIONS(number)}
#define AMD(number) .architecture = "gfx" #number, .arch = (number), .is_amd = true

/* The cards of one architecture are adjacent, and the first stands for it. */
/* clang-format off */
static const gpu_card cards[] = {
    /*                                   SMs    GiB   GB/s  TFLOP/s */
    {"a100",         NVIDIA(80),  .n_sms = 108,  79.1, 2039,  312},
    {"a100-40gb",    NVIDIA(80),  .n_sms = 108,  39.4, 1555,  312},
    {"rtx-a6000",    NVIDIA(86),  .n_sms =  84,  47.4,  768,  155},
    {"rtx-3090",     NVIDIA(86),  .n_sms =  82,  23.5,  936,   71},
    {"l40s",         NVIDIA(89),  .n_sms = 142,  44.4,  864,  362},
    {"rtx-6000-ada", NVIDIA(89),  .n_sms = 142,  47.4,  960,  364},
    {"rtx-4090",     NVIDIA(89),  .n_sms = 128,  23.5, 1008,  165},
    {"h100",         NVIDIA(90),  .n_sms = 132,  79.1, 3350,  989},
    {"h100-pcie",    NVIDIA(90),  .n_sms = 114,  79.1, 2000,  756},
    {"h100-nvl",     NVIDIA(90),  .n_sms = 132,  93.0, 3900,  835},
    {"h200",         NVIDIA(90),  .n_sms = 132, 139.8, 4800,  989},
    {"h20",          NVIDIA(90),  .n_sms =  78,  95.0, 4000,  148},
    {"h20-3e",       NVIDIA(90),  .n_sms =  78, 139.8, 4800,  148},
    {"b200",         NVIDIA(100), .n_sms = 148, 178.3, 8000, 2250},
    {"b300",         NVIDIA(103), .n_sms = 160, 267.6, 8000, 2250},
    {"rtx-pro-6000", NVIDIA(120), .n_sms = 188,  94.9, 1792,  504},
    {"rtx-5090",     NVIDIA(120), .n_sms = 170,  31.3, 1792,  210},
    /* NVIDIA rates the GB10 only in sparse FP4, which is eight times this on its other Blackwell GPUs. */
    {"gb10",         NVIDIA(121), .n_sms =  48, 121.6,  273,  125, .is_integrated = true},
    {"mi300x",       AMD(942),    .n_sms = 304, 191.9, 5300, 1307},
    {"mi325x",       AMD(942),    .n_sms = 304, 255.9, 6000, 1307},
    {"mi355x",       AMD(950),    .n_sms = 256, 287.9, 8000, 2517},
};
/* clang-format on */

/* Compares only letters and digits, so that "RTX PRO 6000" and "rtx5090" are found. */
static bool is_same_name(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, " -_");
        b += strspn(b, " -_");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return *a == *b;
    }
}

const gpu_card *gpu_card_find(const char *name, error *err)
{
    for (size_t i = 0; i < COUNT_OF(cards); i++)
        if (is_same_name(name, cards[i].name) || (cards[i].is_integrated && is_same_name(name, "dgx-spark")))
            return &cards[i];
    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(cards); i++)
        buffer_printf(&known, "%s%s", i > 0 ? ", " : "", cards[i].name);
    fail(err, "unknown GPU '%.100s'; there are %s. Describe another with --arch and --gpu-memory", name,
         known.data);
    buffer_free(&known);
    return NULL;
}

const gpu_card *gpu_architecture_find(span name, error *err)
{
    for (size_t i = 0; i < COUNT_OF(cards); i++)
        if (span_equal(name, span_of(cards[i].architecture)))
            return &cards[i];
    buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(cards); i++)
        if (i == 0 || cards[i].arch != cards[i - 1].arch)
            buffer_printf(&known, "%s%s", i > 0 ? ", " : "", cards[i].architecture);
    fail(err, "unknown GPU architecture '%.*s'; there are %s", (int)MIN(name.length, 200), name.data,
         known.data);
    buffer_free(&known);
    return NULL;
}

const gpu_card *gpu_card_identify(int32_t arch, int32_t n_sms, size_t total_bytes)
{
    /* The reported memory varies a little with the driver's version. */
    for (const gpu_card *c = cards; c < cards + COUNT_OF(cards); c++)
        if (c->arch == arch && c->n_sms == n_sms &&
            fabs((double)total_bytes / 0x1p30 / c->memory_gib - 1) < 0.02)
            return c;
    return NULL;
}

gpu_capabilities gpu_instructions_of(int32_t arch)
{
    return (gpu_capabilities){INSTRUCTIONS(arch)};
}

const char *gpu_capabilities_lack(const gpu_capabilities *present, const gpu_capabilities *wanted)
{
    const struct {
        const char *name;
        bool is_lacking;
    } checks[] = {
        {"mma.sync", wanted->has_mma_sync && !present->has_mma_sync},
        {"FP8", wanted->has_fp8 && !present->has_fp8},
        {"dependent launch", wanted->has_pdl && !present->has_pdl},
        {"clusters", wanted->has_clusters && !present->has_clusters},
        {"TMA", wanted->has_tma && !present->has_tma},
        {"wgmma", wanted->has_wgmma && !present->has_wgmma},
        {"shared memory", wanted->block_shared_bytes > present->block_shared_bytes},
    };
    for (size_t i = 0; i < COUNT_OF(checks); i++)
        if (checks[i].is_lacking)
            return checks[i].name;
    return NULL;
}
