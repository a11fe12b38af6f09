/* A row of logits as each of sample.cu's launches sees it, and what passes from one launch to the next. */
#pragma once

#include "ops/gpu/portable/histogram.cuh"
#include "ops/random.h"
#include "ops/sampling.h"

namespace
{

constexpr int THREADS = HISTOGRAM_THREADS, MAX_VOCAB = 1 << 22, MAX_LISTED = 8192;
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

enum row_view { RAW_VIEW, ADJUSTED_VIEW, N_VIEWS };

struct survey {
    rank best;
    float least;   /* of those that are not dropped */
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
    survey *surveys;   /* [N_VIEWS, n_tokens, n_chunks] */
    row_scratch *rows; /* [N_VIEWS, n_tokens] */
};

/* One view of a block's row: what is asked of it, and what the surveys found. The token comes from the
 * last view, and log-probabilities from the first. */
struct sample_row {
    const float *logits;
    survey *surveys;
    row_scratch *scratch;
    sample_request request;
    adjustments changes;
    int vocab_size, n_top;
    bool is_raw, is_last, is_random, has_top_k, has_top_p;

    rank best;
    float greatest, exp_sum, bins_per_logit;
    float least_kept = -INFINITY;

    DEVICE sample_row(const sample_job &job, row_view view)
        : logits(job.args.logits + (int64_t)blockIdx.y * job.args.vocab_size),
          surveys(job.surveys + ((int64_t)view * job.args.n_tokens + blockIdx.y) * job.n_chunks),
          scratch(&job.rows[view * job.args.n_tokens + blockIdx.y]), request(job.args.requests[blockIdx.y]),
          changes(view == RAW_VIEW ? adjustments{} : adjustments_of(&job.args, &request)),
          vocab_size(job.args.vocab_size),
          n_top(view == RAW_VIEW ? min(request.n_top, vocab_size) : NO_LOGPROBS), is_raw(view == RAW_VIEW),
          is_last(!is_raw || !is_adjusted(&request)),
          is_random(is_last && request.token == SAMPLE_TOKEN && request.temperature > 0.0F),
          has_top_k(is_random && request.top_k > 0 && request.top_k < vocab_size),
          has_top_p(is_random && request.top_p < 1.0F)
    {
    }

    /* Every warp does this for itself. Returns whether the view has a token to choose: raw logits must all
     * be finite, and adjusted ones not all dropped. */
    DEVICE bool read_surveys(const sample_job &job)
    {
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
        if (is_raw)
            return !isnan(exp_sum);
        least_kept = least_kept_logit(&request, greatest);
        return greatest != DROPPED_LOGIT;
    }

    DEVICE float logit_of(int id) const
    {
        return is_raw ? logits[id] : adjusted_logit(&changes, id, logits[id]);
    }

    /* Before the surveys are read, every logit passes. */
    DEVICE bool keeps(float logit) const
    {
        return is_raw || logit >= least_kept;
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

    DEVICE bin_total total_of(float logit) const
    {
        return {has_top_p ? (uint64_t)(UNIT_MASS * expf((logit - greatest) / request.temperature)) : 0, 1};
    }

    /* `totals` may hold fewer tokens than top_k, once some are dropped. */
    DEVICE bin_goal top_k_of(const histogram &totals) const
    {
        return {false, min((uint32_t)request.top_k, totals.get(N_BINS - 1).count)};
    }

    DEVICE bin_goal nucleus_of(uint64_t mass) const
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

/* Cheap upper bounds on sample_row::score(). The noise is -log(-log(1 - d)) for a uniform d, and so is at
 * most -log(d), which it approaches for the small d that win. */
struct score_bounds {
    uint64_t key;
    float greatest, inverse_temperature;

    DEVICE explicit score_bounds(const sample_row &row)
        : key(noise_key(row.request.seed, row.request.position)), greatest(row.greatest),
          inverse_temperature(fminf(1.0F / row.request.temperature, 0x1p127F))
    {
    }

    DEVICE float of(float logit, int id) const
    {
        float bits = (float)(uint32_t)(random_bits(key, (uint64_t)id) >> 32);
        return (logit - greatest) * inverse_temperature + (32.0F - __log2f(bits + 0.5F)) * (float)M_LN2;
    }

    /* The margin is far more than the rounding of either. */
    static DEVICE bool may_reach(float bound, float score)
    {
        return bound + 1e-3F * (1.0F + fabsf(bound)) >= score;
    }
};

} // namespace
