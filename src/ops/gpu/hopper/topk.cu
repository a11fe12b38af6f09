/* The indexer's top-k: it finds each token's best keys exactly, and lists their positions in rising order.
 *
 * Bound by latency. A block narrows down the range of sort keys that holds the k-th best, 11 bits at a time,
 * by counting in shared memory; it stops once the whole range is wanted, usually after two rounds. Only
 * counts are kept, so no distribution can overflow anything. Each warp then counts what it will list, learns
 * where that goes, and writes it. A warp reads the same stretch of the row every time, from L1 while that
 * lasts. When rows are few, a long one is spread over a cluster, whose blocks read each other's counts; its
 * other blocks leave at once when the row is short. */
#include "ops/gpu/hopper/indexer.cuh"

namespace
{

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * LANES;
constexpr int MAX_BLOCKS = 8;        /* in a cluster */
constexpr int SPREAD_KEYS = 8192;    /* up to here, a cluster's barriers cost more than it saves */
constexpr int STEP_KEYS = 4 * LANES; /* a warp reads at once */
constexpr int DIGIT_BITS = 11;
constexpr int ROUNDS = CEIL_DIV(32, DIGIT_BITS);
constexpr int BINS = 1 << DIGIT_BITS;
constexpr int GROUP_BINS = BINS / LANES;
static_assert(BINS == 4 * THREADS && GROUP_BINS == 2 * LANES);

struct list_params {
    select_pass pass;
    int32_t n_blocks; /* for each token */
};

/* The threshold so far. Keys whose sort keys are above [low, low + span] are selected, and so are the first
 * n_wanted of those within it. */
struct cut {
    uint32_t low, span;
    int n_wanted;
    int n_within;

    DEVICE bool is_within(uint32_t sort_key) const
    {
        return sort_key - low <= span;
    }

    DEVICE bool is_above(uint32_t sort_key) const
    {
        return sort_key > low + span;
    }
};

struct key_counts {
    int n_above, n_within;
};

struct histogram {
    alignas(16) int bins[BINS + LANES]; /* To avoid a branch, lanes count keys that are out of range in the
                                           last bins. */
    int groups[LANES];                  /* sums of GROUP_BINS bins */
};

struct list_memory {
    histogram rounds[ROUNDS]; /* Each round has its own, since other blocks may still be reading the previous
                                 one. */
    cut narrowed;
    key_counts tallies[MAX_BLOCKS * WARPS];
    int chosen[WARPS][STEP_KEYS];
};

/* The blocks that work on one token's logits. */
template <bool IS_CLUSTER>
struct row_cluster {
    int rank, size;

    DEVICE void barrier() const
    {
        if constexpr (IS_CLUSTER)
            cluster_barrier();
        else
            __syncthreads();
    }

    template <typename T>
    DEVICE T *in_member(T *own, int member) const
    {
        if constexpr (IS_CLUSTER)
            return in_block(own, member);
        else
            return own;
    }

    DEVICE int sum(int *own) const
    {
        int total = 0;
#pragma unroll
        for (int member = 0; member < (IS_CLUSTER ? MAX_BLOCKS : 1); member++)
            total += member < size ? *in_member(own, member) : 0;
        return total;
    }
};

/* A warp's part of one token's logits. */
struct stretch {
    const uint32_t *sort_keys;
    int begin, end;

    /* Calls visit(first key, its sort key and the next three) in every lane, for each step in order. */
    template <typename Visit>
    DEVICE void for_each_step(Visit visit) const
    {
        constexpr int IN_FLIGHT = 4;
        int lane_key = 4 * ((int)threadIdx.x % LANES);
        for (int start = begin; start < end; start += IN_FLIGHT * STEP_KEYS) {
            uint4 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int key = start + i * STEP_KEYS + lane_key;
                loaded[i] = key < end ? *reinterpret_cast<const uint4 *>(sort_keys + key)
                                      : make_uint4(NO_SORT_KEY, NO_SORT_KEY, NO_SORT_KEY, NO_SORT_KEY);
            }
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                const uint32_t four[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
                if (start + i * STEP_KEYS < end)
                    visit(start + i * STEP_KEYS + lane_key, four);
            }
        }
    }
};

/* ---- Finding the cut ---- */

DEVICE void count_digits(const stretch &own, const cut &range, int shift, histogram &counts)
{
    uint32_t discarded = BINS + threadIdx.x % LANES;
    own.for_each_step([&](int, const uint32_t(&sort_keys)[4]) {
#pragma unroll
        for (uint32_t sort_key : sort_keys)
            atomicAdd(&counts.bins[range.is_within(sort_key) ? (sort_key - range.low) >> shift : discarded],
                      1);
    });
    __syncthreads();

    constexpr int GROUP_THREADS = GROUP_BINS / 4;
    uint4 four = reinterpret_cast<const uint4 *>(counts.bins)[threadIdx.x];
    int sum = (int)(four.x + four.y + four.z + four.w);
#pragma unroll
    for (int mask = GROUP_THREADS / 2; mask > 0; mask /= 2)
        sum += shuffle_xor(sum, mask);
    if (threadIdx.x % GROUP_THREADS == 0)
        counts.groups[threadIdx.x / GROUP_THREADS] = sum;
}

/* Lanes hold counts, the best first. Returns the lane in which the last wanted key falls, and takes the
 * counts before it off n_wanted. */
DEVICE int find_lane(int count, int &n_wanted)
{
    int through = lanes_running_sum(count);
    int found = __ffs((int)ballot(through >= n_wanted)) - 1;
    n_wanted -= shuffle(through - count, found);
    return found;
}

/* One warp finds the group of bins, and then the bin, that holds the cut. */
template <typename Cluster>
DEVICE cut narrow(const Cluster &blocks, const cut &range, int shift, histogram &counts)
{
    int lane = (int)threadIdx.x % LANES;
    int n_wanted = range.n_wanted;
    int group = LANES - 1 - find_lane(blocks.sum(&counts.groups[LANES - 1 - lane]), n_wanted);

    int top_bin = (group + 1) * GROUP_BINS - 1;
    int upper = blocks.sum(&counts.bins[top_bin - 2 * lane]);
    int lower = blocks.sum(&counts.bins[top_bin - 2 * lane - 1]);
    int found = find_lane(upper + lower, n_wanted);
    upper = shuffle(upper, found);
    lower = shuffle(lower, found);

    bool is_lower = n_wanted > upper;
    auto bin = (uint32_t)(top_bin - 2 * found - is_lower);
    return {range.low + (bin << shift), (1U << shift) - 1, is_lower ? n_wanted - upper : n_wanted,
            is_lower ? lower : upper};
}

template <typename Cluster>
DEVICE cut find_cut(const Cluster &blocks, const stretch &own, int n_best, list_memory &memory)
{
    cut range = {0, ~0U, n_best, 0};
#pragma unroll 1
    for (int round = 0; round < ROUNDS && range.n_within != range.n_wanted; round++) {
        int shift = max(32 - (round + 1) * DIGIT_BITS, 0);
        count_digits(own, range, shift, memory.rounds[round]);
        blocks.barrier();
        if (threadIdx.x < LANES) {
            cut narrowed = narrow(blocks, range, shift, memory.rounds[round]);
            if (threadIdx.x == 0)
                memory.narrowed = narrowed;
        }
        __syncthreads();
        range = memory.narrowed;
    }
    return range;
}

/* ---- Listing ---- */

DEVICE key_counts tally_of(const cut &range, const uint32_t (&sort_keys)[4], key_counts counted = {})
{
#pragma unroll
    for (uint32_t sort_key : sort_keys) {
        counted.n_above += range.is_above(sort_key);
        counted.n_within += range.is_within(sort_key);
    }
    return counted;
}

DEVICE key_counts warp_total(key_counts own)
{
#pragma unroll
    for (int mask = LANES / 2; mask > 0; mask /= 2) {
        own.n_above += shuffle_xor(own.n_above, mask);
        own.n_within += shuffle_xor(own.n_within, mask);
    }
    return own;
}

/* The counts of all stretches before this warp's. Afterwards no block touches another's shared memory. */
template <typename Cluster>
DEVICE key_counts counts_before(const Cluster &blocks, const stretch &own, const cut &range,
                                list_memory &memory)
{
    int lane = (int)threadIdx.x % LANES;
    int warp = blocks.rank * WARPS + (int)threadIdx.x / LANES;
    key_counts counted = {};
    own.for_each_step(
        [&](int, const uint32_t(&sort_keys)[4]) { counted = tally_of(range, sort_keys, counted); });
    counted = warp_total(counted);
    if (lane < blocks.size)
        *blocks.in_member(&memory.tallies[warp], lane) = counted;
    blocks.barrier();

    key_counts before = {};
#pragma unroll 1
    for (int other = lane; other < warp; other += LANES) {
        before.n_above += memory.tallies[other].n_above;
        before.n_within += memory.tallies[other].n_within;
    }
    return warp_total(before);
}

/* A step's keys are gathered in `chosen` first, so that their positions are written side by side. */
DEVICE void list_stretch(const stretch &own, const cut &range, key_counts before, int pool_shift, int *chosen,
                         int32_t *positions)
{
    int lane = (int)threadIdx.x % LANES;
    int n_listed = before.n_above + min(before.n_within, range.n_wanted);
    int n_wanted = max(range.n_wanted - before.n_within, 0);
    own.for_each_step([&](int first_key, const uint32_t(&sort_keys)[4]) {
        key_counts counted = tally_of(range, sort_keys);
        int both = counted.n_above << 16 | counted.n_within; /* This lets one scan sum both counts. */
        if (ballot(both != 0) == 0)
            return;
        int through = lanes_running_sum(both);
        int n_within = (through - both) & 0xFFFF;
        int place = ((through - both) >> 16) + min(n_within, n_wanted);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            bool is_within = range.is_within(sort_keys[i]);
            if (range.is_above(sort_keys[i]) || (is_within && n_within < n_wanted))
                chosen[place++] = first_key + i;
            n_within += is_within;
        }
        int n_chosen = shuffle(place, LANES - 1);
        n_wanted = max(n_wanted - shuffle(n_within, LANES - 1), 0);
        warp_barrier();

        int32_t *out = positions + (n_listed << pool_shift);
#pragma unroll 1
        for (int i = lane; i < n_chosen << pool_shift; i += LANES)
            out[i] = chosen[i >> pool_shift] << pool_shift | (i & ((1 << pool_shift) - 1));
        n_listed += n_chosen;
        warp_barrier();
    });
}

template <typename Cluster>
DEVICE void list_row(const Cluster &blocks, const select_pass &pass, int index, int n_keys,
                     int32_t *positions)
{
    list_memory &memory = *shared_memory<list_memory>();
    for (histogram &counts : memory.rounds)
        reinterpret_cast<uint4 *>(counts.bins)[threadIdx.x] = make_uint4(0, 0, 0, 0);
    int warp = (int)threadIdx.x / LANES;
    int share = CEIL_DIV(n_keys, blocks.size * WARPS * STEP_KEYS) * STEP_KEYS;
    int begin = (blocks.rank * WARPS + warp) * share;
    stretch own = {pass.row_sort_keys(index), begin, min(begin + share, n_keys)};
    __syncthreads();
    pdl_wait();

    cut range = find_cut(blocks, own, pass.n_best, memory);
    key_counts before = counts_before(blocks, own, range, memory);
    list_stretch(own, range, before, pass.pool_shift, memory.chosen[warp], positions);
}

__global__ void __launch_bounds__(THREADS, 2) list_rows(list_params p)
{
    pdl_launch_dependents();
    const select_pass &pass = p.pass;
    int index = (int)blockIdx.x / p.n_blocks;
    int rank = (int)blockIdx.x % p.n_blocks;
    batch_token row = pass.row(index);
    int n_keys = pass.keys_to_score(row);
    int32_t *positions = pass.args.positions + (int64_t)(pass.first_row + index) * pass.args.max_selected;

    if (p.n_blocks > 1 && n_keys > SPREAD_KEYS)
        list_row(row_cluster<true>{rank, p.n_blocks}, pass, index, n_keys, positions);
    else if (rank == 0 && n_keys > 0)
        list_row(row_cluster<false>{0, 1}, pass, index, n_keys, positions);
    else
        pdl_wait();
    if (rank > 0)
        return;

    /* Lists the positions that are always selected: those of the unfinished pool, and all of a short context.
     */
    int length = row.slot == NO_SLOT ? 0 : row.position + 1;
    int n_pooled = min(length >> pass.pool_shift, pass.n_best) << pass.pool_shift;
    int count = n_pooled + (length & (pass.args.pool - 1));
#pragma unroll 1
    for (int i = (n_keys > 0 ? n_pooled : 0) + (int)threadIdx.x; i < count; i += THREADS)
        positions[i] = length - count + i;
    if (threadIdx.x == 0)
        pass.args.counts[pass.first_row + index] = count;
}

} // namespace

void list_best(const select_pass &pass, const op_context *context)
{
    int n_blocks = pass.max_keys > SPREAD_KEYS && capabilities_of(context).has_clusters ? MAX_BLOCKS : 1;
    while (n_blocks > 1 && pass.n_tokens * n_blocks > 2 * context->device->n_sms)
        n_blocks /= 2;
    launch(list_rows, {dim3(pass.n_tokens * n_blocks), THREADS, sizeof(list_memory), n_blocks},
           list_params{pass, n_blocks}, context);
}
