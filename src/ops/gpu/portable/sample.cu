/* Samples tokens, with exact top-k and top-p and no sort. One row is bound by latency, many by bandwidth.
 *
 * Settings live on the device, so there are always four launches, and a row skips what it has no use for.
 * In the first three, a block takes a chunk of a row, or with many rows several chunks:
 *   survey   finds the row's range and softmax denominator, which is all that greedy rows need;
 *   count    makes a histogram of counts and masses over even steps down from the greatest logit;
 *   sift     scores the tokens of bins that are surely kept, and lists those of bins where a cut falls;
 *   decide   with one block, finds each cut within its bin by radix selection, and scores the rest.
 * If the list overflows, as it does when most logits are equal, `decide` reads the whole row instead.
 *
 * Log-probabilities are of the raw logits, so a row with a mask, biases, penalties or min_p has a second
 * view, from which its token is chosen. Each launch goes over both, and adjusts logits as it loads them. */
#include "ops/gpu/portable/sample_row.cuh"
#include "ops/gpu/scratch.cuh"

namespace
{

constexpr int PER_THREAD = 16, CHUNK_TOKENS = THREADS * PER_THREAD, MAX_ROWS = 65535;

/* The bins where a row's cuts can fall. The nucleus has a range, because its mass is a share of what
 * top-k keeps, which is known so far only to within a bin. */
struct cut_bins {
    int alternatives = -1, top_k = N_BINS, first_nucleus = N_BINS, last_nucleus = -1;

    /* The whole block calls it. It leaves the row's running totals in `totals`, if the row has cuts. */
    DEVICE cut_bins(const sample_row &row, histogram &totals)
    {
        if (!row.has_cuts())
            return;
        totals.accumulate(row.scratch->bins);
        if (row.n_top > 0)
            alternatives = totals.find({false, (uint64_t)row.n_top});
        if (row.has_top_k)
            top_k = totals.find(row.top_k_of(totals));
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
    int first_id;
    const sample_row &row;

    DEVICE chunk_logits(const sample_row &of_row, int chunk)
        : first_id(chunk * CHUNK_TOKENS + (int)threadIdx.x), row(of_row)
    {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            values[i] = row.logits[id_within_row(i)];
        if (row.is_raw)
            return;
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            values[i] = adjusted_logit_given(&row.changes, id_within_row(i), values[i], 0);
        adjust_drafts();
    }

    /* Redoes the few logits whose penalties count drafts. A search of the drafts in the loop above would
     * spill registers, and so slow down every row. */
    DEVICE void adjust_drafts()
    {
#pragma unroll 1
        for (int draft = 0; draft < row.changes.n_drafts; draft++) {
            int id = draft_of(&row.changes, draft), offset = id - first_id;
            if (offset < 0 || offset >= CHUNK_TOKENS || offset % THREADS != 0)
                continue;
            float adjusted = row.logit_of(id);
#pragma unroll
            for (int i = 0; i < PER_THREAD; i++)
                values[i] = offset == i * THREADS ? adjusted : values[i];
        }
    }

    DEVICE int id_within_row(int i) const
    {
        return min(first_id + i * THREADS, row.vocab_size - 1);
    }

    template <typename Visit>
    DEVICE void for_each(Visit visit) const
    {
#pragma unroll
        for (int i = 0; i < PER_THREAD; i++)
            if (first_id + i * THREADS < row.vocab_size && row.keeps(values[i]))
                visit(values[i], first_id + i * THREADS);
    }
};

DEVICE void survey_chunk(const sample_job &, sample_row &row)
{
    __shared__ float partials[THREADS / LANES];
    chunk_logits chunk(row, blockIdx.x);
    rank best = 0;
    float least = INFINITY, exp_sum = 0.0F;
    chunk.for_each([&](float logit, int id) {
        best = max(best, rank_of(logit, id));
        least = logit == DROPPED_LOGIT ? least : fminf(least, logit);
    });
    best = block_best(best);
    least = -value_of(block_best(rank_of(-least, 0)));
    chunk.for_each(
        [&](float logit, int) { exp_sum += isfinite(logit) ? __expf(logit - value_of(best)) : NAN; });
    exp_sum = block_sum(exp_sum, partials);
    if (threadIdx.x == 0)
        row.surveys[blockIdx.x] = {best, least, exp_sum};

    if (blockIdx.x == 0) {
        row.scratch->bins.clear();
        if (threadIdx.x == 0)
            row.scratch->best_score = row.scratch->n_listed = 0;
    }
}

DEVICE void count_chunks(const sample_job &job, sample_row &row)
{
    __shared__ histogram bins;
    if (!row.has_cuts() || !row.read_surveys(job))
        return;
    bins.clear();
    __syncthreads();
#pragma unroll 1
    for (int chunk = blockIdx.x; chunk < job.n_chunks; chunk += gridDim.x)
        chunk_logits(row, chunk).for_each([&](float logit, int) {
            bins.add(row.bin_of(logit), row.total_of(logit));
        });
    __syncthreads();
    for (int bin = (int)threadIdx.x; bin < N_BINS; bin += THREADS)
        if (bins.count[bin] > 0)
            row.scratch->bins.add(bin, bins.get(bin));
}

/* What a thread finds among its tokens of a chunk. An exact score takes a division and two slow logarithms,
 * so it first finds only the two greatest bounds on the scores of the tokens that are surely kept. */
struct sifted_tokens {
    float first_bound = -INFINITY, second_bound = -INFINITY;
    int first_id = -1;
    uint32_t is_listed = 0; /* a bit for each of the thread's tokens */

    DEVICE sifted_tokens(const chunk_logits &chunk, const cut_bins &cuts)
    {
        const sample_row &row = chunk.row;
        const score_bounds bounds(row);
        chunk.for_each([&](float logit, int id) {
            int bin = row.bin_of(logit);
            is_listed |= (uint32_t)cuts.lists(bin) << (id - chunk.first_id) / THREADS;
            float bound = row.is_random && cuts.surely_keeps(bin) ? bounds.of(logit, id) : -INFINITY;
            second_bound = fmaxf(second_bound, fminf(first_bound, bound));
            first_id = bound > first_bound ? id : first_id;
            first_bound = fmaxf(first_bound, bound);
        });
    }
};

/* Returns a score whose greatest in the warp is that of the warp's surely kept tokens, or else `best`. */
DEVICE rank score_chunk(const sample_row &row, const cut_bins &cuts, const sifted_tokens &own, int first_id,
                        rank best)
{
    if (own.first_id >= 0)
        best = max(best, row.score(row.logit_of(own.first_id), own.first_id));
    best = warp_best(best);
    if (own.second_bound == -INFINITY || !score_bounds::may_reach(own.second_bound, value_of(best)))
        return best;
#pragma unroll 1
    for (int id = first_id; id < min(first_id + CHUNK_TOKENS, row.vocab_size); id += THREADS)
        if (float logit = row.logit_of(id); row.keeps(logit) && cuts.surely_keeps(row.bin_of(logit)))
            best = max(best, row.score(logit, id));
    return best;
}

/* The list's order varies from run to run, but nothing depends on it. */
DEVICE void list_tokens(const sample_row &row, uint32_t is_listed, int first_id)
{
    uint32_t place = is_listed ? atomicAdd(&row.scratch->n_listed, (uint32_t)__popc(is_listed)) : 0;
#pragma unroll 1
    for (; is_listed && place < MAX_LISTED; is_listed &= is_listed - 1) {
        int id = first_id + (__ffs(is_listed) - 1) * THREADS;
        row.scratch->listed[place++] = rank_of(row.logit_of(id), id);
    }
}

DEVICE void sift_chunks(const sample_job &job, sample_row &row)
{
    __shared__ histogram totals;
    if ((!row.is_random && !row.has_cuts()) || !row.read_surveys(job))
        return;
    cut_bins cuts(row, totals);
    rank best_score = 0;
#pragma unroll 1
    for (int index = blockIdx.x; index < job.n_chunks; index += gridDim.x) {
        chunk_logits chunk(row, index);
        sifted_tokens own(chunk, cuts);
        best_score = score_chunk(row, cuts, own, chunk.first_id, best_score);
        list_tokens(row, own.is_listed, chunk.first_id);
    }
    best_score = block_best(best_score);
    if (threadIdx.x == 0)
        atomicMax(&row.scratch->best_score, best_score);
}

/* The bound keeps the registers that adjusting would like from costing plain rows their occupancy. */
template <void (*STAGE)(const sample_job &, sample_row &), int BLOCKS_PER_SM>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) over_chunks(sample_job job)
{
    pdl_launch_dependents();
    pdl_wait();
    sample_row raw(job, RAW_VIEW);
    STAGE(job, raw);
    if (raw.is_last)
        return;
    __syncthreads();
    sample_row adjusted(job, ADJUSTED_VIEW);
    STAGE(job, adjusted);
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
    for (int i = (int)threadIdx.x; i < n_visited; i += THREADS) {
        rank r = has_overflowed ? rank_of(row.logit_of(i), i) : row.scratch->listed[i];
        if (row.keeps(value_of(r)))
            visit(r);
    }
}

struct cut {
    rank last; /* the worst that is kept */
    bin_total kept;
};

/* The fewest best tokens that meet the goal. Each round spreads the ranks that are still in question over
 * the bins of a histogram, and keeps to the bin in which the goal is met. */
__device__ cut find_cut(const sample_row &row, const histogram &totals, bin_goal goal)
{
    __shared__ histogram digits;
    int bin = totals.find(goal);
    bin_total above = totals.before(bin);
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
            return {high, above + row.total_of(value_of(high))};

        int shift = max(0, __clzll(N_BINS - 1) - __clzll(high - low));
        digits.clear();
        __syncthreads();
        for_each_listed(row, [&](rank r) {
            if (is_in_question(r))
                digits.add((int)((high - r) >> shift), row.total_of(value_of(r)));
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
        kept = find_cut(row, totals, row.top_k_of(totals));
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

/* Writes the view's alternatives, if it has any, and returns its choice. */
DEVICE int decide_view(const sample_row &row, sample_result *result)
{
    __shared__ histogram totals;
    if (row.has_cuts())
        totals.accumulate(row.scratch->bins);
    int token = row.is_random ? draw_token(row, totals) : id_of(row.best);
    if (row.n_top > 0)
        write_alternatives(row, totals, result);
    return token;
}

/* With no bound, the compiler spills to fit a third block on an SM, which only hundreds of rows would use. */
__global__ void __launch_bounds__(THREADS, 2) decide_rows(sample_job job)
{
    pdl_wait();
    sample_result *result = &job.args.results[blockIdx.y];
    sample_row raw(job, RAW_VIEW);
    bool is_sound = raw.read_surveys(job);
    int token = is_sound ? decide_view(raw, result) : id_of(raw.best);
    if (is_sound && !raw.is_last) {
        __syncthreads();
        sample_row adjusted(job, ADJUSTED_VIEW);
        is_sound = adjusted.read_surveys(job);
        token = is_sound ? decide_view(adjusted, result) : token;
    }

    if (is_sound && (int)threadIdx.x < raw.request.n_scored) {
        int id = job.args.biases[raw.request.first_scored + threadIdx.x].id;
        result->top_ids[threadIdx.x] = id;
        result->top_logprobs[threadIdx.x] = raw.logprob(raw.logits[id]);
    }
    if (threadIdx.x == 0) {
        result->token = token = raw.request.token == SAMPLE_TOKEN ? token : raw.request.token;
        result->is_broken = !is_sound;
        if (is_sound && raw.n_top != NO_LOGPROBS)
            result->logprob = raw.logprob(raw.logits[token]);
        record_token(&job.args, &raw.request, token);
    }
}

/* ---- The host ---- */

sample_job plan(const void *untyped, scratch_carver &scratch)
{
    sample_job job = {*static_cast<const sample_args *>(untyped)};
    job.n_chunks = CEIL_DIV(job.args.vocab_size, CHUNK_TOKENS);
    job.surveys = scratch.take<survey>((size_t)N_VIEWS * job.args.n_tokens * job.n_chunks);
    job.rows = scratch.take<row_scratch>((size_t)N_VIEWS * job.args.n_tokens);
    return job;
}

const char *unsupported_reason(const void *untyped, const op_context *)
{
    const auto &args = *static_cast<const sample_args *>(untyped);
    if (args.n_tokens > MAX_ROWS)
        return "it needs at most 65,535 rows";
    return args.vocab_size <= MAX_VOCAB ? nullptr : "it needs a vocabulary of at most 4,194,304";
}

size_t scratch_bytes(const void *args, const op_context *)
{
    scratch_carver scratch;
    plan(args, scratch);
    return scratch.n_bytes;
}

/* These stages have a cost for each block, that of a whole histogram in global memory. */
template <void (*STAGE)(const sample_job &, sample_row &), int BLOCKS_PER_SM>
void launch_in_one_wave(const sample_job &job, const op_context *context)
{
    int row_blocks = MAX(BLOCKS_PER_SM * context->device->n_sms / job.args.n_tokens, 1);
    int block_chunks = CEIL_DIV(job.n_chunks, row_blocks);
    launch(over_chunks<STAGE, BLOCKS_PER_SM>,
           {dim3(CEIL_DIV(job.n_chunks, block_chunks), job.args.n_tokens), THREADS}, job, context);
}

void run(const void *args, const op_context *context)
{
    scratch_carver scratch = {context->scratch};
    sample_job job = plan(args, scratch);
    launch_shape chunks = {dim3(job.n_chunks, job.args.n_tokens), THREADS};
    launch(over_chunks<survey_chunk, 4>, chunks, job, context);
    launch_in_one_wave<count_chunks, 4>(job, context);
    launch_in_one_wave<sift_chunks, 3>(job, context);
    launch(decide_rows, {dim3(1, job.args.n_tokens), THREADS}, job, context);
}

} // namespace

extern const kernel portable_sample = {OP_SAMPLE,          "portable/sample", 0,
                                       unsupported_reason, scratch_bytes,     run};
