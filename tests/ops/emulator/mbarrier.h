/* ops/gpu/hopper/mbarrier.cuh, which has the contracts, for the emulator. Copies land at once. */
#pragma once

#include "ops/emulator/simt.h"

struct mbarrier {
    int32_t n_bytes_due;
    uint8_t n_arrivals, n_due, parity, is_unset;

    void init(int count)
    {
        *this = {0, (uint8_t)count, (uint8_t)count, 0, false};
    }

    void arrive_expect_tx(int n_bytes)
    {
        INVARIANT(!is_unset && n_due > 0);
        n_due--;
        land(-n_bytes);
    }

    void arrive()
    {
        arrive_expect_tx(0);
    }

    void land(int n_bytes)
    {
        n_bytes_due -= n_bytes;
        if (n_due == 0 && n_bytes_due == 0)
            n_due = n_arrivals, parity ^= 1;
    }

    void wait_phase(int round)
    {
        INVARIANT(!is_unset);
        for (int n_tries = 0; parity == (round & 1); n_tries++)
            emulator::let_others_run(n_tries);
    }
};

inline void fence_proxy_async()
{
}

inline bool elect_one()
{
    return emulator::lane() == 0;
}

inline void tma_load_bulk(void *to_shared, const void *from, int n_bytes, mbarrier &landed)
{
    INVARIANT(n_bytes > 0 && ((uintptr_t)to_shared | (uintptr_t)from | n_bytes) % 16 == 0);
    memcpy(to_shared, from, n_bytes);
    landed.land(n_bytes);
}
