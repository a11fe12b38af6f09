/* Samples tokens, with exact top-k and top-p and no sort. One row is bound by latency, many by bandwidth.
 *
 * Settings live on the device, so there are always four launches, and a row skips what it has no use for.
 * In the first three, a block takes a chunk of a row:
 *   survey   finds the row's range and softmax denominator, which is all that greedy rows need;
 *   count    makes a histogram of counts and masses over even steps down from the greatest logit;
 *   sift     scores the tokens of bins that are surely kept, and lists those of bins where a cut falls;
 *   decide   with one block, finds each cut within its bin by radix selection, and scores the rest.
 * If the list overflows, as it does when most logits are equal, `decide` reads the whole row instead. */
#include "ops/gpu/portable/tally.cuh"
#include "ops/gpu/scratch.cuh"
#include "ops/random.h"

namespace
{

constexpr int THREADS = TALLY_THREADS, PER_THREAD = 16, CHUNK_TOKENS = THREADS * PER_THREAD;
constexpr int MAX_VOCAB = 1 << 22, MAX_ROWS = 65535, MAX_LISTED = 8192;
constexpr float UNIT_MASS = 0x1p40F; /* of the best token; MAX_VOCAB of them fit 64 bits */
constexpr float MAX_BINNED_RANGE = 32.0F;

/* ---- Ranks: a value and an id in one integer, greater for a greater value and then for a lower id ---- */

using rank = unsigned long long;

DEVICE rank rank_of(float value, int id)
{
    return (rank)ordered_key(value) << 32 | (uint32_t)~id;
}

DEVICE int id_of(rank r)
{
    return (int)~(uint32_t)r;
}

DEVICE float value_of(rank r)
{
    uint32_t key = (uint32_t)(r >> 32);
    return __uint_as_float(key >> 31 ? key ^ 0x80000000U : ~key);
}

DEVICE rank warp_best(rank own)
{
    uint32_t high = warp_max((uint32_t)(own >> 32));
    return (rank)high << 32 | warp_max(own >> 32 == high ? (uint32_t)own : 0);
}

DEVICE rank block_best(rank own)
{
    __shared__ rank of_warps[THREADS / LANES];
    int lane = (int)threadIdx.x % LANES;
    own = warp_best(own);
    __syncthreads();
    if (lane == 0)
        of_warps[threadIdx.x / LANES] = own;
    __syncthreads();
    return warp_best(lane < THREADS / LANES ? of_warps[lane] : 0);
}

/* ---- What passes from launch to launch ---- */

struct survey {
    rank best;
    float least;
    float exp_sum; /* of logit - best; NaN if a logit is not finite */
};

struct row_scratch {
    histogram bins;
    rank best_score;
    uint32_t n_listed;
    rank listed[MAX_LISTED];
};

struct sample_job {
    sample_args args;
    int32_t n_chunks;
    survey *surveys; /* [n_rows, n_chunks] */
    row_scratch *rows;
};

/* A block's row: what is asked of it, which is part of the batch's description, and what the surveys
 * found. */
struct sample_row {
    const float *logits;
    row_scratch *scratch;
    sample_request request;
    int vocab_size, n_top;
    bool is_random, has_top_k, has_top_p;

    rank best;
    float greatest, exp_sum, bins_per_logit;

    DEVICE explicit sample_row(const sample_job &job)
        : logits(job.args.logits + (int64_t)blockIdx.y * job.args.vocab_size), scratch(&job.rows[blockIdx.y]),
          request(job.args.requests[blockIdx.y]), vocab_size(job.args.vocab_size),
          n_top(min(request.n_top, vocab_size)),
          is_random(request.token == SAMPLE_TOKEN && request.temperature > 0.0F),
          has_top_k(is_random && request.top_k > 0 && request.top_k < vocab_size),
          has_top_p(is_random && request.top_p < 1.0F)
    {
    }

    /* Every warp does this for itself. Returns whether all logits are finite. */
    DEVICE bool read_surveys(const sample_job &job)
    {
        const survey *surveys = job.surveys + (int64_t)blockIdx.y * job.n_chunks;
        int lane = (int)threadIdx.x % LANES;
        float least = INFINITY;
        best = 0;
        for (int i = lane; i < job.n_chunks; i += LANES) {
            best = max(best, surveys[i].best);
            least = fminf(least, surveys[i].least);
        }
        best = warp_best(best);
        greatest = value_of(best);
        exp_sum = 0.0F;
        for (int i = lane; i < job.n_chunks; i += LANES)
            exp_sum += surveys[i].exp_sum * expf(value_of(surveys[i].best) - greatest);
        exp_sum = lanes_sum(exp_sum);
        float range = greatest + lanes_max(-least);
        bins_per_logit = N_BINS / fminf(fmaxf(range, 0x1p-40F), MAX_BINNED_RANGE);
        return !isnan(exp_sum);
    }

    DEVICE bool has_cuts() const
    {
        return has_top_k || has_top_p || n_top > 0;
    }

    /* Never less for a lesser logit. */
    DEVICE int bin_of(float logit) const
    {
        return (int)fminf((greatest - logit) * bins_per_logit, N_BINS - 1);
    }

    DEVICE tally tally_of(float logit) const
    {
        return {has_top_p ? (uint64_t)(UNIT_MASS * expf((logit - greatest) / request.temperature)) : 0, 1};
    }

    DEVICE tally_goal nucleus_of(uint64_t mass) const
    {
        return {true, max((uint64_t)ceil((double)request.top_p * (double)mass), (uint64_t)1)};
    }

    DEVICE rank score(float logit, int id) const
    {
        float noise = gumbel_noise(noise_key(request.seed, request.position), id);
        return rank_of((logit - greatest) / request.temperature + noise, id);
    }

    DEVICE float logprob(float logit) const
    {
        return logit - greatest - logf(exp_sum);
    }
};

/* The bins where a row's cuts can fall. The nucleus has a range, because its mass is a share of what
 * top-k keeps, which is known so far only to within a bin. */
struct cut_bins {
    int alternatives = -1, top_k = N_BINS, first_nucleus = N_BINS, last_nucleus = -1;

    /* By the whole block. It leaves the row's running totals in `totals`, if the row has cuts. */
    DEVICE cut_bins(const sample_row &row, histogram &totals)
    {
        if (!row.has_cuts())
            return;
        totals.accumulate(row.scratch->bins);
        if (row.n_top > 0)
            alternatives = totals.find({false, (uint64_t)row.n_top});
        if (row.has_top_k)
            top_k = totals.find({false, (uint64_t)row.request.top_k});
        if (row.has_top_p) {
            first_nucleus = totals.find(row.nucleus_of(totals.before(top_k).mass));
            last_nucleus = totals.find(row.nucleus_of(totals.get(min(top_k, N_BINS - 1)).mass));
        }
    }

    DEVICE bool surely_keeps(int bin) const
    {
        return bin < min(top_k, first_nucleus);
    }

    DEVICE bool lists(int bin) const
    {
        return bin <= alternatives || bin == top_k || (bin >= first_nucleus && bin <= last_nucleus);
    }
};

/* ---- The launches over chunks ---- */

/* A thread's part of its block's chunk, with all loads in flight at once. */
struct chunk_logits {
    float values[PER_THREAD];
    int first_id, vocab_size;

    DEVICE chunk_logits(const float *logits, int n_logits)
        : first_id((int)(blockIdx.x * CHUNK_TOKENS + threadIdx.x)), vocab_size(n_logits)
    {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            values[i] = logits[min(first_id + i * THREADS, vocab_size - 1)];
    }

    template <typename Visit>
    DEVICE void for_each(Visit visit) const
    {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            if (first_id + i * THREADS < vocab_size)
                visit(values[i], first_id + i * THREADS);
    }
};

__global__ void __launch_bounds__(THREADS) survey_chunks(sample_job job)
{
    __shared__ float partials[THREADS / LANES];
    release_next();
    sample_row row(job);
    await_inputs();
    chunk_logits chunk(row.logits, row.vocab_size);

    rank best = 0;
    float least = INFINITY, exp_sum = 0.0F;
    chunk.for_each([&](float logit, int id) {
        best = max(best, rank_of(logit, id));
        least = fminf(least, logit);
    });
    best = block_best(best);
    least = -value_of(block_best(rank_of(-least, 0)));
    chunk.for_each(
        [&](float logit, int) { exp_sum += isfinite(logit) ? __expf(logit - value_of(best)) : NAN; });
    exp_sum = block_sum(exp_sum, partials);
    if (threadIdx.x == 0)
        job.surveys[(int64_t)blockIdx.y * job.n_chunks + blockIdx.x] = {best, least, exp_sum};

    if (blockIdx.x == 0) {
        row.scratch->bins.clear();
        if (threadIdx.x == 0)
            row.scratch->best_score = row.scratch->n_listed = 0;
    }
}

__global__ void __launch_bounds__(THREADS) count_chunks(sample_job job)
{
    __shared__ histogram bins;
    release_next();
    sample_row row(job);
    await_inputs();
    if (!row.has_cuts())
        return;
    chunk_logits chunk(row.logits, row.vocab_size);
    if (!row.read_surveys(job))
        return;

    bins.clear();
    __syncthreads();
    chunk.for_each([&](float logit, int) { bins.add(row.bin_of(logit), row.tally_of(logit)); });
    __syncthreads();
    for (int bin = (int)threadIdx.x; bin < N_BINS; bin += THREADS)
        if (bins.count[bin] > 0)
            row.scratch->bins.add(bin, bins.get(bin));
}

__global__ void __launch_bounds__(THREADS) sift_chunks(sample_job job)
{
    __shared__ histogram totals;
    __shared__ uint32_t n_listed, first_listed;
    release_next();
    sample_row row(job);
    await_inputs();
    if (!row.is_random && !row.has_cuts())
        return;
    chunk_logits chunk(row.logits, row.vocab_size);
    if (!row.read_surveys(job))
        return;
    if (threadIdx.x == 0)
        n_listed = 0;
    cut_bins cuts(row, totals);

    rank best_score = 0;
    uint32_t n_own = 0;
    chunk.for_each([&](float logit, int id) {
        if (row.is_random && cuts.surely_keeps(row.bin_of(logit)))
            best_score = max(best_score, row.score(logit, id));
        n_own += cuts.lists(row.bin_of(logit));
    });
    best_score = block_best(best_score);
    if (threadIdx.x == 0)
        atomicMax(&row.scratch->best_score, best_score);
    if (!row.has_cuts())
        return;

    /* The list's order varies from run to run, but nothing depends on it. */
    uint32_t place = n_own > 0 ? atomicAdd(&n_listed, n_own) : 0;
    __syncthreads();
    if (threadIdx.x == 0)
        first_listed = atomicAdd(&row.scratch->n_listed, n_listed);
    __syncthreads();
    place += first_listed;
    chunk.for_each([&](float logit, int id) {
        if (cuts.lists(row.bin_of(logit)) && place < MAX_LISTED)
            row.scratch->listed[place++] = rank_of(logit, id);
    });
}

/* ---- The decision, by one block ---- */

/* Visits the rank of every listed token, and perhaps of others. */
template <typename Visit>
DEVICE void for_each_listed(const sample_row &row, Visit visit)
{
    int n_listed = (int)row.scratch->n_listed;
    bool has_overflowed = n_listed > MAX_LISTED;
    int n_visited = has_overflowed ? row.vocab_size : n_listed;
#pragma unroll 4
    for (int i = (int)threadIdx.x; i < n_visited; i += THREADS)
        visit(has_overflowed ? rank_of(row.logits[i], i) : row.scratch->listed[i]);
}

struct cut {
    rank last; /* the worst that is kept */
    tally kept;
};

/* The fewest best tokens that meet the goal. Each round spreads the ranks that are still in question over
 * the bins of a histogram, and keeps to the bin in which the goal is met. */
__device__ cut find_cut(const sample_row &row, const histogram &totals, tally_goal goal)
{
    __shared__ histogram digits;
    int bin = totals.find(goal);
    tally above = totals.before(bin);
    rank high = ~0ULL, low = 0;
    auto is_in_question = [&](rank r) { return r >= low && r <= high && row.bin_of(value_of(r)) == bin; };
    for (;;) {
        rank best = 0, worst = ~0ULL;
        for_each_listed(row, [&](rank r) {
            best = is_in_question(r) ? max(best, r) : best;
            worst = is_in_question(r) ? min(worst, r) : worst;
        });
        high = block_best(best);
        low = ~block_best(~worst);
        if (high <= low)
            return {high, above + row.tally_of(value_of(high))};

        int shift = max(0, __clzll(N_BINS - 1) - __clzll(high - low));
        digits.clear();
        __syncthreads();
        for_each_listed(row, [&](rank r) {
            if (is_in_question(r))
                digits.add((int)((high - r) >> shift), row.tally_of(value_of(r)));
        });
        __syncthreads();
        digits.accumulate(digits);
        int digit = digits.find(goal, above);
        above = above + digits.before(digit);
        high -= (rank)digit << shift;
        low = high - min(high - low, (1ULL << shift) - 1);
    }
}

DEVICE int draw_token(const sample_row &row, const histogram &totals)
{
    rank best_score = row.scratch->best_score;
    if (!row.has_top_k && !row.has_top_p)
        return id_of(best_score);

    cut kept = {0, totals.get(N_BINS - 1)};
    if (row.has_top_k)
        kept = find_cut(row, totals, {false, (uint64_t)row.request.top_k});
    if (row.has_top_p)
        kept = find_cut(row, totals, row.nucleus_of(kept.kept.mass));
    for_each_listed(row, [&](rank r) {
        if (r >= kept.last)
            best_score = max(best_score, row.score(value_of(r), id_of(r)));
    });
    return id_of(block_best(best_score));
}

DEVICE void write_alternatives(const sample_row &row, const histogram &totals, sample_result *result)
{
    __shared__ rank found[MAX_TOP_LOGPROBS];
    __shared__ int n_found;
    if (threadIdx.x == 0)
        n_found = 0;
    rank last = find_cut(row, totals, {false, (uint64_t)row.n_top}).last;
    for_each_listed(row, [&](rank r) {
        if (r >= last)
            found[atomicAdd(&n_found, 1)] = r;
    });
    __syncthreads();
    if ((int)threadIdx.x < row.n_top) {
        rank own = found[threadIdx.x];
        int place = 0;
        for (int i = 0; i < row.n_top; i++)
            place += found[i] > own;
        result->top_ids[place] = id_of(own);
        result->top_logprobs[place] = row.logprob(value_of(own));
    }
}

__global__ void __launch_bounds__(THREADS) decide_rows(sample_job job)
{
    __shared__ histogram totals;
    sample_row row(job);
    await_inputs();
    sample_result *result = &job.args.results[blockIdx.y];
    bool is_finite = row.read_surveys(job);
    int token = row.request.token == SAMPLE_TOKEN ? id_of(row.best) : row.request.token;
    if (is_finite && row.has_cuts())
        totals.accumulate(row.scratch->bins);
    if (is_finite && row.is_random)
        token = draw_token(row, totals);
    if (is_finite && row.n_top > 0)
        write_alternatives(row, totals, result);

    if (threadIdx.x == 0) {
        result->token = token;
        result->is_broken = !is_finite;
        if (is_finite && row.n_top != NO_LOGPROBS)
            result->logprob = row.logprob(row.logits[token]);
        if (row.request.slot != NO_SLOT)
            job.args.slot_tokens[row.request.slot] = token;
    }
}

/* ---- The host ---- */

sample_job plan(const void *untyped, scratch_carver &scratch)
{
    sample_job job = {*static_cast<const sample_args *>(untyped)};
    job.n_chunks = CEIL_DIV(job.args.vocab_size, CHUNK_TOKENS);
    job.surveys = scratch.take<survey>((size_t)job.args.n_rows * job.n_chunks);
    job.rows = scratch.take<row_scratch>(job.args.n_rows);
    return job;
}

const char *unfit(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const sample_args *>(untyped);
    if (args.n_rows > MAX_ROWS)
        return "it needs at most 65,535 rows";
    return args.vocab_size <= MAX_VOCAB ? nullptr : "it needs a vocabulary of at most 4,194,304";
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    plan(args, scratch);
    return scratch.n_bytes;
}

void run(const void *args, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    sample_job job = plan(args, scratch);
    launch_shape chunks = {dim3(job.n_chunks, job.args.n_rows), THREADS};
    launch(survey_chunks, chunks, job, context);
    launch(count_chunks, chunks, job, context);
    launch(sift_chunks, chunks, job, context);
    launch(decide_rows, {dim3(1, job.args.n_rows), THREADS}, job, context);
}

} // namespace

extern const kernel portable_sample = {OP_SAMPLE, "portable/sample", 0, unfit, scratch_bytes, run};
