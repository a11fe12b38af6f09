/* Hopper's mbarriers, and the one-dimensional TMA copies that signal them. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int MAX_SHARED_BYTES = 227 << 10; /* for a block, on Hopper */

#ifdef GLIM_EMULATED
#include "ops/emulator/mbarrier.h"
#else

struct mbarrier {
    uint64_t state;

    DEVICE void init(int n_arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(n_arrivals));
    }

    DEVICE void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void arrive_expect_tx(int n_bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(n_bytes)
                     : "memory");
    }

    /* Arrives once this thread's cp_async() calls have landed. */
    DEVICE void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    DEVICE bool test_phase(int round)
    {
        uint32_t ended;
        asm volatile("{\n.reg .pred ended;\nmbarrier.test_wait.parity.shared::cta.b64 ended, [%1], "
                     "%2;\nselp.u32 %0, 1, 0, ended;\n}"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(round & 1)
                     : "memory");
        return ended;
    }

    /* Waits for the end of a phase. Phases count from 0, and phase -1 has always ended. */
    DEVICE void wait_phase(int round)
    {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

/* Orders ordinary writes to shared memory before wgmma or TMA uses it. */
DEVICE void fence_proxy_async()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* For lines that are read once. Streaming through L2 at the usual priority costs a seventh of the bandwidth.
 */
DEVICE uint64_t evict_first_policy()
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* Returns true in one lane, which is always the same one. Unlike a test of the lane's number, it tells the
 * compiler that a copy's operands can stay in uniform registers; moving them there takes longer than a short
 * step. */
DEVICE bool elect_one()
{
    uint32_t elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, elected;\n}"
                 : "=r"(elected));
    return elected;
}

/* Copies a range by TMA, with the evict-first policy. Both addresses and the length are multiples of 16. */
DEVICE void tma_load_bulk(void *to_shared, const void *from, int n_bytes, mbarrier &landed)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to_shared)),
                 "l"(from), "r"(n_bytes), "r"(shared_address(&landed)), "l"(evict_first_policy())
                 : "memory");
}

#endif

/* Tells the compiler that the warp's lanes agree. */
template <typename T>
DEVICE T uniform(T value)
{
    return shuffle(value, 0);
}

/* A place in a ring of stages. */
struct ring_cursor {
    int stage = 0, round = 0;

    DEVICE void advance(int n_stages)
    {
        if (++stage == n_stages)
            stage = 0, round++;
    }
};
