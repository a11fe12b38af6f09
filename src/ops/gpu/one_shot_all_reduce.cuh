/* One thread's part of the one-shot all-reduce (ops/lamport.h), for the kernels that read a sublayer's
 * output. */
#pragma once

#include "ops/gpu/math.cuh"
#include "ops/lamport.h"

/* Exactly one thread of the grid has each index. `turn` may be read before pdl_wait(), as the streams may. */
DEVICE uint4 sum_over_ranks(const lamport_view &ranks, int index, uint8_t turn, uint4 own)
{
    constexpr int LOOKS_BETWEEN_CHECKS = 4096;
    lamport_vector sent, terms[MAX_LAMPORT_RANKS];
    memcpy(&sent, &own, sizeof own);
    sent = lamport_send(&ranks, index, turn, sent);
    for (unsigned n_looks = 1; !lamport_poll(&ranks, index, turn, sent, terms); n_looks++)
        if (n_looks % LOOKS_BETWEEN_CHECKS == 0 && lamport_is_aborted(&ranks))
            break;
    lamport_clear(&ranks, index, turn);
    *lamport_phase(&ranks, index) = turn ^ 1;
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
