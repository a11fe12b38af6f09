/* A thread's part in a sum over ranks (inbox.h), for the kernels that read a block's output. */
#pragma once

#include "ops/gpu/math.cuh"
#include "ops/inbox.h"

/* One thread of the grid has each index. `turn` may be read before the wait, as the streams may. */
DEVICE uint4 sum_over_ranks(const inbox_view &ranks, int index, uint8_t turn, uint4 own)
{
    constexpr int LOOKS_BETWEEN_CHECKS = 4096;
    inbox_vector sent, terms[MAX_INBOXES];
    memcpy(&sent, &own, sizeof own);
    sent = inbox_post(&ranks, index, turn, sent);
    for (unsigned n_looks = 1; !inbox_look(&ranks, index, turn, sent, terms); n_looks++)
        if (n_looks % LOOKS_BETWEEN_CHECKS == 0 && inbox_is_abandoned(&ranks))
            break;
    inbox_empty(&ranks, index, turn);
    *inbox_turn(&ranks, index) = turn ^ 1;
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
