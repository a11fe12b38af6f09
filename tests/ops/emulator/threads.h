/* Runs a kernel's threads on the CPU. A kernel that breaks a rule ends the process, with the reason. */
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef GLIM_AMD
constexpr int LANES = 64;
#else
constexpr int LANES = 32;
#endif

/* For the emulator's busiest code, where it touches no memory but its own. */
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_)
    {
    }
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator
{

/* Not a std::function, whose header would take most kernels longer to compile than they do themselves. */
struct grid_launch {
    dim3 grid;
    int n_threads;
    size_t shared_bytes;
    int cluster_blocks;
    void (*run)(const void *closure);
    const void *closure;
};

constexpr size_t CLOSURE_ALIGNMENT = 64;

/* In device.cc: runs the grid now, or adds it, with a copy of its closure, to the graph that is being
 * captured. */
void queue_grid(grid_launch launch, size_t closure_bytes);
void run_grid(const grid_launch &launch);

/* The rest is for the running thread. */

void note_awaited_inputs();
void *dynamic_shared();
void *in_block(const void *own_shared, int rank);

/* Returns how many threads voted. */
int block_barrier(bool vote);
void cluster_barrier();
/* For a thread that has looked for something so many times. */
void let_others_run(int n_tries);

void start_copy(void *to, const void *from, int n_bytes);
void cp_async_commit();
void cp_async_wait(int n_pending);

inline int lane()
{
    return (int)threadIdx.x % LANES;
}

struct alignas(16) lane_bytes {
    uint32_t words[8];
};

/* Shows the bytes to the warp, and waits for it. The result lasts until the next exchange; a lane that has
 * returned offers poison. */
const lane_bytes *exchange(const lane_bytes &offer);

template <typename T>
struct lane_values {
    const lane_bytes *lanes;

    const T &operator[](int from) const
    {
        return *reinterpret_cast<const T *>(&lanes[from]);
    }
};

/* Shows a value to the warp, and returns every lane's. */
template <typename T>
UNCHECKED lane_values<T> share(const T &value)
{
    static_assert(sizeof value <= sizeof(lane_bytes));
    lane_bytes offer = {};
    memcpy(&offer, &value, sizeof value);
    return {exchange(offer)};
}

} // namespace emulator

template <typename Closure>
void emulate_launch(dim3 grid, int n_threads, size_t shared_bytes, int cluster_blocks, const Closure &kernel)
{
    static_assert(std::is_trivially_copyable_v<Closure> && alignof(Closure) <= emulator::CLOSURE_ALIGNMENT);
    auto run = [](const void *closure) { (*static_cast<const Closure *>(closure))(); };
    emulator::queue_grid({grid, n_threads, shared_bytes, cluster_blocks, run, &kernel}, sizeof kernel);
}
