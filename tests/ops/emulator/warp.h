/* ops/gpu/hopper/warp.cuh, which has the contracts, for the emulator. */
#pragma once

#include "ops/emulator/simt.h"

inline void prefetch_range(const void *start, uint32_t n_bytes)
{
    INVARIANT((uintptr_t)start % 16 == 0 && n_bytes % 16 == 0);
}

inline uint32_t multiply_bf16x2(uint32_t a, uint32_t b)
{
    return pack_bf16(low_bf16(a) * low_bf16(b), high_bf16(a) * high_bf16(b));
}

inline void cluster_barrier()
{
    emulator::cluster_barrier();
}

template <typename T>
T *in_block(T *own_shared, int rank)
{
    return static_cast<T *>(emulator::in_block(own_shared, rank));
}

/* A mailbox holds how many bytes it still expects. */
inline void open_mailbox(uint64_t *mailbox, uint32_t n_bytes)
{
    *mailbox = n_bytes;
}

inline void send_to_block(int rank, float4 *to, float4 value, uint64_t *mailbox)
{
    uint64_t &n_expected = *in_block(mailbox, rank);
    INVARIANT(n_expected >= sizeof value && n_expected <= UINT32_MAX); /* open, and not yet full */
    *in_block(to, rank) = value;
    n_expected -= sizeof value;
}

inline void await_mailbox(uint64_t *mailbox)
{
    cluster_barrier();
    INVARIANT(*mailbox == 0);
}
