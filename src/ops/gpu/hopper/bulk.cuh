/* Hopper's barriers in shared memory, and the copies of whole ranges that report to them. */
#pragma once

#include "ops/gpu/hopper/warp.cuh"

constexpr int MOST_SHARED_BYTES = 227 << 10;

#ifdef GLIM_EMULATED
#include "ops/emulator/bulk.h"
#else

struct async_barrier {
    uint64_t state;

    DEVICE void init(int n_arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(n_arrivals));
    }

    DEVICE void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void arrive_expecting(int n_bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(n_bytes)
                     : "memory");
    }

    /* Arrives once this thread's copy_async() calls have landed. */
    DEVICE void arrive_after_copies()
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    DEVICE bool has_ended(int round)
    {
        uint32_t ended;
        asm volatile("{\n.reg .pred ended;\nmbarrier.test_wait.parity.shared::cta.b64 ended, [%1], "
                     "%2;\nselp.u32 %0, 1, 0, ended;\n}"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(round & 1)
                     : "memory");
        return ended;
    }

    /* Rounds count from 0. Round -1 has always ended. */
    DEVICE void await_round(int round)
    {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}" ::"r"(shared_address(this)),
                     "r"(round & 1)
                     : "memory");
    }
};

/* Orders ordinary writes to shared memory before the tensor cores' or the copy engine's use of it. */
DEVICE void fence_async_reads()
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

/* True in one lane, always the same. Unlike a test of the lane's number, it tells the compiler that a copy's
 * operands can stay in uniform registers; moving them there takes longer than a short step. */
DEVICE bool is_elected()
{
    uint32_t elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, elected;\n}"
                 : "=r"(elected));
    return elected;
}

/* Both ends and the length are multiples of 16. */
DEVICE void copy_range_once(void *to_shared, const void *from, int n_bytes, async_barrier &landed)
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
