/* ops/gpu/hopper/warp.cuh, which has the contracts, for the emulator. */
#pragma once

#include "ops/emulator/simt.h"

inline void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
    struct operands {
        uint32_t a[4], b[2];
    };
    auto lanes = emulator::share(operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    int row = emulator::lane() / 4, first_column = emulator::lane() % 4 * 2;
    for (int i = 0; i < 4; i++) {
        int column = first_column + i % 2;
        for (int pair = 0; pair < 8; pair++) {
            uint32_t x = lanes[4 * row + pair % 4].a[i / 2 + 2 * (pair / 4)];
            uint32_t y = lanes[4 * column + pair % 4].b[pair / 4];
            c[i] += low_bf16(x) * low_bf16(y) + high_bf16(x) * high_bf16(y);
        }
    }
}

inline void load_matrices(uint32_t (&m)[4], const void *row)
{
    auto rows = emulator::share(*static_cast<const uint4 *>(row));
    int lane = emulator::lane();
    for (int i = 0; i < 4; i++)
        m[i] = reinterpret_cast<const uint32_t *>(&rows[8 * i + lane / 4])[lane % 4];
}

inline void load_matrices_transposed(uint32_t (&m)[4], const void *row)
{
    auto rows = emulator::share(*static_cast<const uint4 *>(row));
    int lane = emulator::lane();
    for (int i = 0; i < 4; i++) {
        auto at = [&](int r) -> uint32_t {
            return reinterpret_cast<const bf16 *>(&rows[8 * i + r])[lane / 4];
        };
        m[i] = at(lane % 4 * 2) | at(lane % 4 * 2 + 1) << 16;
    }
}

inline void copy_async(void *to_shared, const void *from, bool is_present = true)
{
    emulator::start_copy(to_shared, is_present ? from : nullptr);
}

inline void commit_copies()
{
    emulator::commit_copies();
}

template <int PENDING>
void await_copies()
{
    emulator::await_copies(PENDING);
}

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
