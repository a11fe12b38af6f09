/* Each GPU thread is a fiber, which runs until it must wait for others. Clusters run one at a time, so a
 * block cannot wait for one outside its own.
 *
 * The schedule is as adversarial as the hardware is allowed to be. Clusters, warps and lanes run in a
 * shuffled order, and a warp runs as far ahead as barriers let it. Shared memory starts as poison. An
 * asynchronous copy poisons its destination at once, and lands only when it is awaited. Overlap between
 * launches is not emulated. */
#include "ops/emulator/threads.h"

#include "base/common.h"
#include "base/error.h"
#include "ops/emulator/fiber.h"

#include <algorithm>
#include <link.h>
#include <numeric>
#include <random>
#include <span>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator
{
namespace
{

#ifdef GLIM_AMD
constexpr int MAX_CLUSTER_BLOCKS = 1;
constexpr size_t MAX_SHARED_BYTES = 64 << 10;
#else
constexpr int MAX_CLUSTER_BLOCKS = 16;
constexpr size_t MAX_SHARED_BYTES = 227 << 10;
#endif
constexpr int MAX_THREADS = 1024, MAX_GRID_SIDE = 65535, MAX_TRIES = 10000;
constexpr size_t SHARED_GUARD_BYTES = 4096;
constexpr unsigned char POISON = 0xFF;

enum class thread_state { ready, at_warp_barrier, at_block_barrier, at_cluster_barrier, returned };

struct pending_copy {
    void *to;
    const void *from;
    int n_bytes, group;
};

struct gpu_thread {
    fiber context;
    int index;
    thread_state state;
    bool has_awaited_inputs;
    int n_copy_groups;
    std::vector<pending_copy> copies;
};

struct gpu_warp {
    int n_running, n_waiting;
    /* A lane can be one exchange ahead of another that is still reading the last. */
    int side;
    lane_bytes offers[2][LANES];
};

struct gpu_block {
    dim3 index;
    int n_running, n_waiting, n_votes, last_tally;
    gpu_thread threads[MAX_THREADS];
    gpu_warp warps[MAX_THREADS / LANES];
    gpu_thread *ready[MAX_THREADS]; /* the last runs first */
    int n_ready;
    std::vector<unsigned char> dynamic_shared;
    std::vector<unsigned char> static_shared; /* kept here while another block of the cluster runs */
};

gpu_block blocks[MAX_CLUSTER_BLOCKS];
std::span<gpu_block> cluster;
gpu_block *block;
gpu_thread *thread;
const grid_launch *running_launch;
fiber host;
std::minstd_rand dice;

void require(bool condition, const char *fault)
{
    if (!condition)
        die("block (%u, %u, %u), thread %u: %s", blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x, fault);
}

/* Every kernel's static __shared__ variables: this library's thread-local storage. */
std::span<unsigned char> find_static_shared()
{
    static thread_local volatile unsigned char marker;
    marker = 0;
    std::span<unsigned char> found;
    auto visit = [](dl_phdr_info *library, size_t, void *result) {
        auto *start = static_cast<unsigned char *>(library->dlpi_tls_data);
        for (const auto &segment : std::span(library->dlpi_phdr, library->dlpi_phnum))
            if (segment.p_type == PT_TLS && start && (uintptr_t)&marker - (uintptr_t)start < segment.p_memsz)
                *static_cast<std::span<unsigned char> *>(result) = {start, segment.p_memsz};
        return 0;
    };
    dl_iterate_phdr(visit, &found);
    INVARIANT(!found.empty());
    return found;
}

/* ---- Taking turns ---- */

UNCHECKED void wake_warp(gpu_block &b, int warp, thread_state waiting)
{
    /* An odd step visits every lane. */
    unsigned roll = dice(), step = roll / LANES | 1;
    for (unsigned i = 0; i < LANES; i++) {
        unsigned index = warp * LANES + (roll + i * step) % LANES;
        if (index < blockDim.x && b.threads[index].state == waiting) {
            b.threads[index].state = thread_state::ready;
            b.ready[b.n_ready++] = &b.threads[index];
        }
    }
}

void wake_block(gpu_block &b, thread_state waiting)
{
    int order[MAX_THREADS / LANES], n_warps = CEIL_DIV((int)blockDim.x, LANES);
    std::iota(order, order + n_warps, 0);
    std::shuffle(order, order + n_warps, dice);
    for (int i = 0; i < n_warps; i++)
        wake_warp(b, order[i], waiting);
}

UNCHECKED void run_next(fiber *from)
{
    fiber *to = &host;
    if (block->n_ready > 0) {
        thread = block->ready[--block->n_ready];
        threadIdx.x = thread->index;
        to = &thread->context;
    }
    if (to != from)
        fiber_switch(from, to);
}

UNCHECKED gpu_warp &own_warp()
{
    return block->warps[thread->index / LANES];
}

UNCHECKED void release_warp(gpu_warp &warp, int index)
{
    if (warp.n_running < LANES)
        for (int lane = 0; lane < LANES; lane++)
            if (index * LANES + lane >= (int)blockDim.x ||
                block->threads[index * LANES + lane].state == thread_state::returned)
                memset(&warp.offers[warp.side][lane], POISON, sizeof(lane_bytes));
    warp.n_waiting = 0;
    warp.side ^= 1;
    wake_warp(*block, index, thread_state::at_warp_barrier);
}

/* Barriers do not wait for threads that have returned, so returning can open one too. */
UNCHECKED void stop(thread_state state)
{
    thread->state = state;
    gpu_warp &warp = own_warp();
    if (warp.n_waiting > 0 && warp.n_waiting == warp.n_running)
        release_warp(warp, thread->index / LANES);
    if (block->n_waiting > 0 && block->n_waiting == block->n_running) {
        block->last_tally = block->n_votes;
        block->n_waiting = block->n_votes = 0;
        wake_block(*block, thread_state::at_block_barrier);
    }
    run_next(&thread->context);
}

void thread_main()
{
    for (;;) {
        thread->has_awaited_inputs = false;
        thread->n_copy_groups = 0;
        thread->copies.clear();
        running_launch->run(running_launch->closure);
        require(thread->has_awaited_inputs, "it returned without await_inputs()");
        own_warp().n_running--;
        block->n_running--;
        stop(thread_state::returned);
    }
}

/* ---- Blocks and clusters ---- */

void start_block(gpu_block &b, dim3 index, size_t shared_bytes)
{
    int n_threads = (int)blockDim.x;
    b.index = index;
    b.n_running = n_threads;
    b.dynamic_shared.assign(shared_bytes + SHARED_GUARD_BYTES, POISON);
    b.static_shared.clear();
    for (int i = 0; i < n_threads; i++) {
        if (!b.threads[i].context.stack)
            fiber_create(&b.threads[i].context, thread_main);
        b.threads[i].index = i;
        b.threads[i].state = thread_state::returned;
        b.warps[i / LANES].n_running = i % LANES + 1;
    }
    wake_block(b, thread_state::returned);
}

bool is_poison(std::span<const unsigned char> bytes)
{
    return bytes[0] == POISON && memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
}

/* Until each of its threads has returned or reached the cluster's barrier. */
void run_block(gpu_block &b)
{
    static const std::span<unsigned char> static_shared = find_static_shared();
    block = &b;
    blockIdx = b.index;
    if (b.static_shared.empty())
        memset(static_shared.data(), POISON, static_shared.size());
    else
        memcpy(static_shared.data(), b.static_shared.data(), static_shared.size());

    run_next(&host);

    for (const gpu_thread &stopped : std::span(b.threads, blockDim.x)) {
        threadIdx.x = stopped.index;
        require(stopped.state != thread_state::at_warp_barrier, "deadlock: its warp never joins it");
    }
    require(b.n_waiting == 0, "deadlock: part of the block never reaches __syncthreads()");
    require(is_poison(std::span(b.dynamic_shared).last(SHARED_GUARD_BYTES)),
            "the block wrote beyond its dynamic shared memory");
    /* Of static shared memory, only what the block wrote can be told from other kernels'. */
    size_t n_left = MAX_SHARED_BYTES - (b.dynamic_shared.size() - SHARED_GUARD_BYTES);
    require(n_left == MAX_SHARED_BYTES || n_left >= static_shared.size() || is_poison(static_shared) ||
                n_left >= static_shared.size() - std::ranges::count(static_shared, POISON),
            "the block's static and dynamic shared memory together exceed the hardware's");
    if (b.n_running > 0)
        b.static_shared.assign(static_shared.begin(), static_shared.end());
    else
        memset(b.dynamic_shared.data(), POISON, b.dynamic_shared.size());
}

void run_cluster(dim3 first, size_t shared_bytes)
{
    std::vector<gpu_block *> running;
    for (gpu_block &b : cluster) {
        start_block(b, dim3(first.x + running.size(), first.y, first.z), shared_bytes);
        running.push_back(&b);
    }
    while (!running.empty()) {
        std::shuffle(running.begin(), running.end(), dice);
        for (gpu_block *b : running)
            run_block(*b);
        std::erase_if(running, [](gpu_block *b) { return b->n_running == 0; });
        for (gpu_block *b : running)
            wake_block(*b, thread_state::at_cluster_barrier);
    }
}

bool is_within(int64_t count, int64_t most)
{
    return count >= 1 && count <= most;
}

} // namespace

void run_grid(const grid_launch &launch)
{
    auto [grid, n_threads, shared_bytes, cluster_blocks, run, closure] = launch;
    if (!is_within(grid.x, INT32_MAX) || !is_within(grid.y, MAX_GRID_SIDE) ||
        !is_within(grid.z, MAX_GRID_SIDE) || !is_within(n_threads, MAX_THREADS) ||
        !is_within(cluster_blocks, MAX_CLUSTER_BLOCKS) || grid.x % cluster_blocks != 0 ||
        shared_bytes > MAX_SHARED_BYTES)
        die("no GPU launches a grid of (%u, %u, %u) in clusters of %d, with %d threads and %zu shared bytes",
            grid.x, grid.y, grid.z, cluster_blocks, n_threads, shared_bytes);
    gridDim = grid;
    blockDim = dim3(n_threads);
    threadIdx = dim3(0, 0, 0);
    cluster = std::span(blocks, cluster_blocks);
    running_launch = &launch;

    std::vector<dim3> firsts;
    for (unsigned z = 0; z < grid.z; z++)
        for (unsigned y = 0; y < grid.y; y++)
            for (unsigned x = 0; x < grid.x; x += cluster_blocks)
                firsts.emplace_back(x, y, z);
    std::shuffle(firsts.begin(), firsts.end(), dice);
    for (dim3 first : firsts)
        run_cluster(first, shared_bytes);
}

/* ---- What a thread can ask for ---- */

void note_awaited_inputs()
{
    thread->has_awaited_inputs = true;
}

void *dynamic_shared()
{
    return block->dynamic_shared.data();
}

void *in_block(const void *own_shared, int rank)
{
    size_t offset = (uintptr_t)own_shared - (uintptr_t)dynamic_shared();
    require(offset <= block->dynamic_shared.size() - SHARED_GUARD_BYTES,
            "in_block() was given an address outside dynamic shared memory");
    require((size_t)rank < cluster.size() && cluster[rank].n_running > 0,
            "in_block() names a block that is not running");
    return &cluster[rank].dynamic_shared[offset];
}

int block_barrier(bool vote)
{
    block->n_votes += vote;
    block->n_waiting++;
    stop(thread_state::at_block_barrier);
    return block->last_tally;
}

void cluster_barrier()
{
    stop(thread_state::at_cluster_barrier);
}

void let_others_run(int n_tries)
{
    require(n_tries < MAX_TRIES, "deadlock: what it waits for never comes");
    std::copy_backward(block->ready, block->ready + block->n_ready, block->ready + block->n_ready + 1);
    block->ready[0] = thread;
    block->n_ready++;
    run_next(&thread->context);
}

UNCHECKED const lane_bytes *exchange(const lane_bytes &offer)
{
    lane_bytes *offers = own_warp().offers[own_warp().side];
    offers[thread->index % LANES] = offer;
    own_warp().n_waiting++;
    stop(thread_state::at_warp_barrier);
    return offers;
}

void start_copy(void *to, const void *from, int n_bytes)
{
    require(((uintptr_t)to | (n_bytes > 0 ? (uintptr_t)from : 0)) % 16 == 0,
            "cp_async() needs 16-byte alignment");
    memset(to, POISON, 16);
    thread->copies.push_back({to, from, n_bytes, thread->n_copy_groups});
}

void cp_async_commit()
{
    thread->n_copy_groups++;
}

void cp_async_wait(int n_pending)
{
    std::erase_if(thread->copies, [&](const pending_copy &copy) {
        bool lands = copy.group < thread->n_copy_groups - n_pending;
        if (lands)
            memset(copy.to, 0, 16);
        if (lands && copy.n_bytes > 0)
            memcpy(copy.to, copy.from, copy.n_bytes);
        return lands;
    });
}

} // namespace emulator
