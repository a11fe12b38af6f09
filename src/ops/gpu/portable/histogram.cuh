/* Histograms of tokens' counts and masses, in shared memory, with which a block finds where a running
 * total reaches a goal. Masses are integers, so that the order of additions cannot show. */
#pragma once

#include "ops/gpu/math.cuh"

constexpr int HISTOGRAM_THREADS = 256, N_BINS = 1024;

struct bin_total {
    uint64_t mass;
    uint32_t count;
};

DEVICE bin_total operator+(bin_total a, bin_total b)
{
    return {a.mass + b.mass, a.count + b.count};
}

/* A number of tokens, or an amount of probability mass, to reach. It is at least 1. */
struct bin_goal {
    bool is_mass;
    uint64_t amount;

    DEVICE bool is_met_by(bin_total total) const
    {
        return (is_mass ? total.mass : total.count) >= amount;
    }
};

/* A copy is also kept in global memory, to sum the histograms of several blocks. */
struct histogram {
    /* In halves, since shared memory has no 64-bit atomic addition. */
    uint32_t mass_low[N_BINS], mass_high[N_BINS], count[N_BINS];

    DEVICE bin_total get(int bin) const
    {
        return {(uint64_t)mass_high[bin] << 32 | mass_low[bin], count[bin]};
    }

    DEVICE void set(int bin, bin_total value)
    {
        mass_low[bin] = (uint32_t)value.mass;
        mass_high[bin] = (uint32_t)(value.mass >> 32);
        count[bin] = value.count;
    }

    DEVICE void add(int bin, bin_total value)
    {
        atomicAdd(&count[bin], value.count);
        uint32_t low = (uint32_t)value.mass, high = (uint32_t)(value.mass >> 32);
        high += low != 0 && atomicAdd(&mass_low[bin], low) > ~low;
        if (high != 0)
            atomicAdd(&mass_high[bin], high);
    }

    /* The whole block calls it, and a barrier must follow. */
    DEVICE void clear()
    {
        for (int bin = (int)threadIdx.x; bin < N_BINS; bin += HISTOGRAM_THREADS)
            set(bin, {});
    }

    /* The whole block calls it: bin b becomes the total of bins 0 to b of `bins`, which may be this one. */
    DEVICE void accumulate(const histogram &bins)
    {
        constexpr int PER_THREAD = N_BINS / HISTOGRAM_THREADS;
        __shared__ bin_total warp_totals[HISTOGRAM_THREADS / LANES];
        int first = PER_THREAD * (int)threadIdx.x;
        int lane = (int)threadIdx.x % LANES, warp = (int)threadIdx.x / LANES;
        bin_total own[PER_THREAD], total = {};
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            own[i] = total = total + bins.get(first + i);

        bin_total before = {};
#pragma unroll
        for (int mask = 1; mask < LANES; mask *= 2) {
            bin_total other = {shuffle_xor(total.mass, mask), shuffle_xor(total.count, mask)};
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

    /* The remaining functions need accumulate() to have been called. */

    DEVICE bin_total before(int bin) const
    {
        return bin > 0 ? get(bin - 1) : bin_total{};
    }

    /* The first bin whose total, on top of `start`, meets the goal; or else the last. */
    DEVICE int find(bin_goal goal, bin_total start = {}) const
    {
        int bin = 0;
        for (int step = N_BINS / 2; step > 0; step /= 2)
            bin += goal.is_met_by(start + get(bin + step - 1)) ? 0 : step;
        return bin;
    }
};
