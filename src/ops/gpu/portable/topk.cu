/* The indexer's top-k: it finds each token's best keys exactly, and lists their positions in rising order.
 *
 * Bound by latency. A block narrows down the range of scores that holds the k-th best, 11 bits at a time, by
 * counting in shared memory, so no distribution of scores can overflow anything. Each warp then counts what
 * it will list, learns where that goes, and writes it.
 *
 * When rows are few, a long one is cut into slices. A block shortlists the best of each, in order, and the
 * last to finish picks from the shortlists in the same way. */
#include "ops/gpu/portable/indexer.cuh"

namespace portable
{
namespace
{

constexpr int THREADS = 512, WARPS = THREADS / LANES;
constexpr int STEP_KEYS = 4 * LANES; /* that a warp reads at once */
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS, THREAD_BINS = BINS / THREADS;
constexpr int MAX_SLICES = 16, MIN_SLICE_KEYS = 8192;
constexpr uint32_t NO_SORT_KEY = 0; /* below the ordered_key() of any score */

struct list_params {
    select_pass pass;
    int32_t max_slices;    /* of a row */
    int32_t *n_shortlists; /* [n_tokens]: how many are finished */
};

/* The threshold so far. Keys whose sort keys are above [low, low + span] are selected, and so are the first
 * n_wanted of those within it. */
struct cut {
    uint32_t low, span;
    int n_wanted, n_within;

    DEVICE bool is_within(uint32_t sort_key) const
    {
        return sort_key - low <= span && sort_key != NO_SORT_KEY;
    }

    DEVICE bool is_above(uint32_t sort_key) const
    {
        return sort_key > low + span;
    }
};

struct list_memory {
    int bins[BINS];
    int warp_counts[WARPS], n_above[WARPS], n_within[WARPS];
    cut narrowed;
    bool is_last;
};

/* A warp's part of some scores, which start on 16 bytes. */
struct stretch {
    const float *scores;
    int begin, end;

    DEVICE stretch(const float *all, int count) : scores(all)
    {
        int share = CEIL_DIV(count, WARPS * STEP_KEYS) * STEP_KEYS;
        begin = (int)threadIdx.x / LANES * share;
        end = min(begin + share, count);
    }

    /* Calls visit(an index, its sort key and the next three) in every lane, for each step in order. */
    template <typename Visit>
    DEVICE void for_each_step(Visit visit) const
    {
        constexpr int IN_FLIGHT = 4;
        int own = 4 * ((int)threadIdx.x % LANES);
        for (int start = begin; start < end; start += IN_FLIGHT * STEP_KEYS) {
            uint4 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                loaded[i] =
                    load_16_bytes_if(start + i * STEP_KEYS + own < end, scores + start + i * STEP_KEYS + own);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++) {
                int first = start + i * STEP_KEYS + own;
                uint32_t sort_keys[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    sort_keys[j] = first + j < end ? ordered_key(__uint_as_float(sort_keys[j])) : NO_SORT_KEY;
                if (first - own < end)
                    visit(first, sort_keys);
            }
        }
    }
};

DEVICE int warp_total(int count)
{
    return shuffle(lanes_running_sum(count), LANES - 1);
}

/* The sum of what the warps before this one have stored. */
DEVICE int of_earlier_warps(const int (&counts)[WARPS])
{
    int lane = (int)threadIdx.x % LANES;
    return warp_total(lane < (int)threadIdx.x / LANES ? counts[lane] : 0);
}

/* Threads take the bins from the best down, and leave them empty. The one that reaches n_wanted reports. */
DEVICE cut narrow(const cut &range, int shift, list_memory &shared)
{
    int top = BINS - 1 - THREAD_BINS * (int)threadIdx.x, counts[THREAD_BINS], own = 0;
#pragma unroll
    for (int i = 0; i < THREAD_BINS; i++) {
        own += counts[i] = shared.bins[top - i];
        shared.bins[top - i] = 0;
    }
    int through = lanes_running_sum(own);
    if (threadIdx.x % LANES == LANES - 1)
        shared.warp_counts[threadIdx.x / LANES] = through;
    __syncthreads();
    int n_wanted = range.n_wanted - (of_earlier_warps(shared.warp_counts) + through - own);
#pragma unroll
    for (int i = 0; i < THREAD_BINS; i++) {
        if (n_wanted > 0 && n_wanted <= counts[i])
            shared.narrowed = {range.low + ((uint32_t)(top - i) << shift), (1U << shift) - 1, n_wanted,
                               counts[i]};
        n_wanted -= counts[i];
    }
    __syncthreads();
    return shared.narrowed;
}

DEVICE cut find_cut(const stretch &own, int n_best, list_memory &shared)
{
    cut range = {0, ~0U, n_best, 0};
#pragma unroll 1
    for (int n_bits = 32; n_bits > 0 && range.n_within != range.n_wanted; n_bits -= DIGIT_BITS) {
        int shift = max(n_bits - DIGIT_BITS, 0);
        own.for_each_step([&](int, const uint32_t(&sort_keys)[4]) {
#pragma unroll
            for (uint32_t sort_key : sort_keys)
                if (range.is_within(sort_key))
                    atomicAdd(&shared.bins[(sort_key - range.low) >> shift], 1);
        });
        __syncthreads();
        range = narrow(range, shift, shared);
    }
    return range;
}

/* By the whole block, with the bins empty: calls emit(place, index) for the n_best of `count` scores, where
 * places rise as the indices do. */
template <typename Emit>
DEVICE void pick(const float *scores, int count, int n_best, list_memory &shared, Emit emit)
{
    stretch own(scores, count);
    cut range = find_cut(own, n_best, shared);

    int n_above = 0, n_within = 0;
    own.for_each_step([&](int, const uint32_t(&sort_keys)[4]) {
#pragma unroll
        for (uint32_t sort_key : sort_keys) {
            n_above += range.is_above(sort_key);
            n_within += range.is_within(sort_key);
        }
    });
    n_above = warp_total(n_above);
    n_within = warp_total(n_within);
    if (threadIdx.x % LANES == 0) {
        shared.n_above[threadIdx.x / LANES] = n_above;
        shared.n_within[threadIdx.x / LANES] = n_within;
    }
    __syncthreads();

    n_above = of_earlier_warps(shared.n_above);
    n_within = of_earlier_warps(shared.n_within);
    own.for_each_step([&](int first, const uint32_t(&sort_keys)[4]) {
        int both = 0; /* the two counts, summed as one */
#pragma unroll
        for (uint32_t sort_key : sort_keys)
            both += range.is_above(sort_key) << 16 | range.is_within(sort_key);
        if (ballot(both != 0) == 0)
            return;
        int through = lanes_running_sum(both);
        int above = n_above + ((through - both) >> 16), within = n_within + ((through - both) & 0xFFFF);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (range.is_above(sort_keys[i]) || (range.is_within(sort_keys[i]) && within < range.n_wanted))
                emit(above + min(within, range.n_wanted), first + i);
            above += range.is_above(sort_keys[i]);
            within += range.is_within(sort_keys[i]);
        }
        n_above = shuffle(above, LANES - 1);
        n_within = shuffle(within, LANES - 1);
    });
}

/* Shortlisting pays only for slices that are several times as long as their lists. */
HOST_DEVICE int count_slices(int n_keys, int n_best, int most)
{
    return MAX(MIN(n_keys / MAX(MIN_SLICE_KEYS, 4 * n_best), most), 1);
}

/* Whether this block is the last of n_blocks to arrive, in which case it sees all that they wrote. */
DEVICE bool arrives_last(int32_t *counter, int n_blocks, list_memory &shared)
{
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        shared.is_last = atomicAdd(counter, 1) == n_blocks - 1;
        if (shared.is_last)
            *counter = 0;
    }
    __syncthreads();
    __threadfence();
    return shared.is_last;
}

/* Lists the positions that are always selected: those of the unfinished pool, and all of a short context. */
DEVICE void list_the_rest(const select_pass &pass, int index, int32_t *positions)
{
    int length = pass.length(index), n_pooled = min(length >> pass.pool_shift, pass.n_best)
                                                << pass.pool_shift;
    int count = n_pooled + (length & (pass.args.pool - 1));
    for (int i = (pass.keys_to_score(index) > 0 ? n_pooled : 0) + (int)threadIdx.x; i < count; i += THREADS)
        positions[i] = length - count + i;
    if (threadIdx.x == 0)
        pass.args.counts[pass.first_row + index] = count;
}

__global__ void __launch_bounds__(THREADS) list_rows(list_params p)
{
    pdl_launch_dependents();
    const select_pass &pass = p.pass;
    list_memory &shared = *shared_memory<list_memory>();
    int index = (int)blockIdx.x / p.max_slices, slice = (int)blockIdx.x % p.max_slices;
    int count = pass.keys_to_score(index), n_slices = count_slices(count, pass.n_best, p.max_slices);
    int32_t *positions = pass.args.positions + (int64_t)(pass.first_row + index) * pass.args.max_selected;
    for (int bin = (int)threadIdx.x; bin < BINS; bin += THREADS)
        shared.bins[bin] = 0;
    __syncthreads();
    pdl_wait();
    if (slice == 0)
        list_the_rest(pass, index, positions);
    if (count == 0 || slice >= n_slices)
        return;

    const float *scores = pass.row_scores(index);
    int32_t *keys = nullptr;
    if (n_slices > 1) {
        int row_start = index * ROUND_UP(p.max_slices * pass.n_best, 4), start = slice * pass.n_best;
        int share = count / n_slices / 4 * 4, begin = slice * share;
        float *shortlisted = pass.shortlisted_scores + row_start;
        keys = pass.shortlisted_keys + row_start;
        pick(scores + begin, slice == n_slices - 1 ? count - begin : share, pass.n_best, shared,
             [&](int place, int i) {
                 shortlisted[start + place] = scores[begin + i];
                 keys[start + place] = begin + i;
             });
        if (!arrives_last(&p.n_shortlists[index], n_slices, shared))
            return;
        scores = shortlisted;
        count = n_slices * pass.n_best;
    }
    pick(scores, count, pass.n_best, shared, [&](int place, int i) {
        int first = (keys ? keys[i] : i) << pass.pool_shift;
#pragma unroll 1
        for (int token = 0; token < pass.args.pool; token++)
            positions[(place << pass.pool_shift) + token] = first + token;
    });
}

} // namespace

void list_best(const select_pass &pass, const op_context *context)
{
    static_assert(MAX_SHORTLISTS <= N_OP_COUNTERS);
    int max_slices =
        count_slices(pass.max_keys, pass.n_best, MIN(MAX_SLICES, MAX_SHORTLISTS / pass.n_tokens));
    launch(list_rows, {dim3(pass.n_tokens * max_slices), THREADS, sizeof(list_memory)},
           list_params{pass, max_slices, context->counters}, context);
}

} // namespace portable
