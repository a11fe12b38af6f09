/* All that a portable kernel knows about the machine. Tests compile the same kernels against
 * tests/ops/emulator, which runs them on the CPU. GLIM_AMD is defined for AMD's GPUs, real or emulated.
 *
 * Launches overlap by programmatic dependent launch (PDL): a kernel may start while earlier ones still run.
 * So every thread calls pdl_wait() before it writes anything, reads what this step computed, or returns.
 * Weights and the batch's description can be read before that. So can anything that was written before the
 * latest matrix operation (linear, mlp, experts) began, since each has a kernel that releases the next launch
 * only after its own wait. One thread's release counts for its whole block, so none of that kernel's may
 * release before it has waited. Kernels that are short and bound by latency call pdl_launch_dependents()
 * first of all, so that the next matrix starts streaming its weights. No launch overlaps a copy or a memset,
 * but NCCL's collectives are kernels like any other. KDA's commit is the one kernel that writes before its
 * wait, and kda_decode.cu says why it may. */
#pragma once

#include "ops/kernel.h"

#ifdef GLIM_EMULATED
#include "ops/emulator/simt.h"
#elif defined(GLIM_AMD)
#include "ops/gpu/amd.cuh"
#else
#include "ops/gpu/nvidia.cuh"
#endif

/* The most that a portable kernel may use, static and dynamic together. */
constexpr size_t PORTABLE_SHARED_BYTES = 64 << 10;

/* Chooses between the small-M and large-M code. In deterministic mode the tokens' role decides, whatever
 * their number. */
inline bool is_large_m(bool by_count, const op_context *context)
{
    return context->role == NO_ROLE ? by_count : context->role == ROLE_PREFILL;
}

struct launch_shape {
    dim3 grid;
    int n_threads;
    size_t shared_bytes = 0;
    int cluster_blocks = 1; /* along x; more needs the capability has_clusters */
};

/* In runtime.cu. A failure is reported by the device's next wait. */
void launch_kernel(const void *function, const launch_shape &shape, const void *params,
                   const op_context *context);

/* Kernels take one struct, by value. */
template <typename Params>
void launch(void (*function)(Params), const launch_shape &shape, const Params &params,
            const op_context *context)
{
#ifdef GLIM_EMULATED
    emulate_launch(shape.grid, shape.n_threads, shape.shared_bytes, shape.cluster_blocks,
                   [=] { function(params); });
    (void)context;
#else
    launch_kernel(reinterpret_cast<const void *>(function), shape, &params, context);
#endif
}
