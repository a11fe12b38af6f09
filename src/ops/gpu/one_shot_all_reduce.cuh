/* The one-shot all-reduce (ops/lamport.h), for the kernels of `sum_mix`. Exactly one thread of a grid has
 * each index. A phase may be read before pdl_wait(), as the streams may. */
#pragma once

#include "ops/gpu/math.cuh"
#include "ops/lamport.h"

DEVICE lamport_vector post_term(const lamport_view &ranks, int index, uint8_t phase, uint4 own)
{
    lamport_vector term;
    memcpy(&term, &own, sizeof own);
    return lamport_send(&ranks, index, phase, term);
}

/* Waits for the other ranks' terms. A thread must have posted all of its own terms before it waits for any.
 */
DEVICE uint4 sum_over_ranks(const lamport_view &ranks, int index, uint8_t phase, lamport_vector posted)
{
    constexpr int LOOKS_BETWEEN_CHECKS = 4096;
    lamport_vector terms[MAX_LAMPORT_RANKS];
    for (unsigned n_looks = 1; !lamport_poll(&ranks, index, phase, posted, terms); n_looks++)
        if (n_looks % LOOKS_BETWEEN_CHECKS == 0 && lamport_is_aborted(&ranks))
            break;
    lamport_clear(&ranks, index, phase);
    *lamport_phase(&ranks, index) = phase ^ 1;
    float sum[8] = {};
    FOR_EACH_SENDER
    {
        uint4 term;
        memcpy(&term, &terms[sender], sizeof term);
        if (sender < ranks.n_ranks)
            add_bf16x8(sum, 1, term);
    }
    return pack_bf16x8(sum);
}

/* Replaces the pending output by its sum over the ranks, in a launch of its own, for any batch that fits the
 * buffers. A kernel of `mix` must follow. The other ranks may be running a fused kernel meanwhile. */
void launch_one_shot_all_reduce(const sum_mix_args &args, const op_context *context);
