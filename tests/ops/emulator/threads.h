/* Runs a kernel's threads on the CPU. A kernel that breaks a rule ends the process, with the reason. */
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#ifdef GLIM_AMD
constexpr int LANES = 64;
#else
constexpr int LANES = 32;
#endif

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x_ = 1, unsigned y_ = 1, unsigned z_ = 1) : x(x_), y(y_), z(z_)
    {
    }
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

/* In device.cc: runs the grid now, or adds it to the graph that is being captured. */
void emulate_launch(dim3 grid, int n_threads, size_t shared_bytes, int cluster_blocks,
                    const std::function<void()> &kernel);

namespace emulator
{

void run_grid(dim3 grid, int n_threads, size_t shared_bytes, int cluster_blocks,
              const std::function<void()> &kernel);

/* The rest is for the running thread. */

void note_awaited_inputs();
void *dynamic_shared();
void *in_block(const void *own_shared, int rank);

/* Returns how many threads voted. */
int block_barrier(bool vote);
void cluster_barrier();
/* For a thread that has looked for something so many times. */
void let_others_run(int n_tries);

void start_copy(void *to, const void *from_or_null);
void commit_copies();
void await_copies(int n_pending);

inline int lane()
{
    return (int)threadIdx.x % LANES;
}

struct alignas(16) lane_bytes {
    unsigned char bytes[32];
};

/* The running lane's place in the next exchange. */
lane_bytes *offer();
/* Waits for the warp. The result lasts until the next exchange; a lane that has returned offers poison. */
const lane_bytes *exchange();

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
lane_values<T> share(const T &value)
{
    static_assert(sizeof value <= sizeof(lane_bytes));
    memcpy(offer(), &value, sizeof value);
    return {exchange()};
}

} // namespace emulator
