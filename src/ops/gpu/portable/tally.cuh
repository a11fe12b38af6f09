/* Histograms of tokens' counts and masses, in shared memory, with which a block finds where a running
 * total reaches a goal. Masses are integers, so that the order of additions cannot show. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int TALLY_THREADS = 256, N_BINS = 1024;

struct tally {
    uint64_t mass;
    uint32_t count;
};

DEVICE tally operator+(tally a, tally b)
{
    return {a.mass + b.mass, a.count + b.count};
}

/* So many tokens, or so much mass; at least 1. */
struct tally_goal {
    bool is_mass;
    uint64_t amount;

    DEVICE bool is_met_by(tally total) const
    {
        return (is_mass ? total.mass : total.count) >= amount;
    }
};

/* Also kept in global memory, to sum those of several blocks. */
struct histogram {
    /* In halves, since shared memory has no 64-bit atomic addition. */
    uint32_t mass_low[N_BINS], mass_high[N_BINS], count[N_BINS];

    DEVICE tally get(int bin) const
    {
        return {(uint64_t)mass_high[bin] << 32 | mass_low[bin], count[bin]};
    }

    DEVICE void set(int bin, tally value)
    {
        mass_low[bin] = (uint32_t)value.mass;
        mass_high[bin] = (uint32_t)(value.mass >> 32);
        count[bin] = value.count;
    }

    DEVICE void add(int bin, tally value)
    {
        atomicAdd(&count[bin], value.count);
        uint32_t low = (uint32_t)value.mass, high = (uint32_t)(value.mass >> 32);
        high += low != 0 && atomicAdd(&mass_low[bin], low) > ~low;
        if (high != 0)
            atomicAdd(&mass_high[bin], high);
    }

    /* By the whole block. A barrier must follow. */
    DEVICE void clear()
    {
        for (int bin = (int)threadIdx.x; bin < N_BINS; bin += TALLY_THREADS)
            set(bin, {});
    }

    /* By the whole block: bin b becomes the total of bins 0 to b of `bins`, which may be this one. */
    DEVICE void accumulate(const histogram &bins)
    {
        constexpr int PER_THREAD = N_BINS / TALLY_THREADS;
        __shared__ tally warp_totals[TALLY_THREADS / LANES];
        int first = PER_THREAD * (int)threadIdx.x;
        int lane = (int)threadIdx.x % LANES, warp = (int)threadIdx.x / LANES;
        tally own[PER_THREAD], total = {};
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            own[i] = total = total + bins.get(first + i);

        tally before = {};
#pragma unroll
        for (int mask = 1; mask < LANES; mask *= 2) {
            tally other = {shuffle_xor(total.mass, mask), shuffle_xor(total.count, mask)};
            before = lane & mask ? before + other : before;
            total = total + other;
        }
        if (lane == 0)
            warp_totals[warp] = total;
        __syncthreads();
        for (int i = 0; i < warp; i++)
            before = before + warp_totals[i];
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            set(first + i, before + own[i]);
        __syncthreads();
    }

    /* The rest is for running totals. */

    DEVICE tally before(int bin) const
    {
        return bin > 0 ? get(bin - 1) : tally{};
    }

    /* The first bin whose total, on top of `start`, meets the goal; or else the last. */
    DEVICE int find(tally_goal goal, tally start = {}) const
    {
        int bin = 0;
        for (int step = N_BINS / 2; step > 0; step /= 2)
            bin += goal.is_met_by(start + get(bin + step - 1)) ? 0 : step;
        return bin;
    }
};
