#include "engine/scheduler/step_cost.h"

#include "base/common.h"

#include <math.h>

/* Each step keeps this share of its weight when the next is recorded, so the fit follows about a hundred. */
static const double DECAY = 0.99;
/* The fit is improved by coordinate descent from the previous one. Stopping after so many sweeps also keeps
 * the rates from drifting while steps are too alike to tell the terms apart. */
enum { N_SWEEPS = 32 };

static double context_pairs(int32_t position, int32_t n_tokens)
{
    return n_tokens * (position + n_tokens / 2.0);
}

void step_work_add_prefill(step_work *work, int32_t position, int32_t n_tokens)
{
    work->amounts[COST_PREFILL_TOKEN] += n_tokens;
    work->amounts[COST_PREFILL_CONTEXT] += context_pairs(position, n_tokens);
}

void step_work_add_decode(step_work *work, int32_t position, int32_t n_tokens)
{
    work->amounts[COST_DECODE_TOKEN] += n_tokens;
    work->amounts[COST_DECODE_CONTEXT] += context_pairs(position, n_tokens);
}

/* Gives one rate the best value that it can have while the others stay as they are. */
static void improve_rate(step_cost *cost, int term)
{
    double unexplained = cost->moments[term];
    for (int other = 0; other < N_COST_TERMS; other++)
        if (other != term)
            unexplained -= cost->products[term][other] * cost->rates[other];
    /* A term that no recent step has had keeps its rate. */
    if (cost->products[term][term] > 1e-3)
        cost->rates[term] = MAX(unexplained / cost->products[term][term], 0);
}

void step_cost_record(step_cost *cost, step_work work, double seconds)
{
    work.amounts[COST_FIXED] = 1;
    cost->most_prefill_tokens = MAX(cost->most_prefill_tokens, (int32_t)work.amounts[COST_PREFILL_TOKEN]);
    cost->has_timed_images |= work.amounts[COST_IMAGE_TOKEN] > 0;
    for (int i = 0; i < N_COST_TERMS; i++) {
        cost->moments[i] = DECAY * cost->moments[i] + work.amounts[i] * seconds;
        for (int j = 0; j < N_COST_TERMS; j++)
            cost->products[i][j] = DECAY * cost->products[i][j] + work.amounts[i] * work.amounts[j];
    }
    for (int sweep = 0; sweep < N_SWEEPS; sweep++)
        for (int term = 0; term < N_COST_TERMS; term++)
            improve_rate(cost, term);
}

double step_cost_seconds(const step_cost *cost, const step_work *work)
{
    double seconds = 0;
    for (int term = 0; term < COST_FIXED; term++)
        seconds += cost->rates[term] * work->amounts[term];
    return seconds;
}

double step_cost_image_seconds(const step_cost *cost, int32_t n_tokens)
{
    return cost->has_timed_images ? cost->rates[COST_IMAGE_TOKEN] * n_tokens : INFINITY;
}

int32_t step_cost_fit_chunk(const step_cost *cost, int32_t position, int32_t max_tokens, double seconds)
{
    int32_t low = 0, high = max_tokens;
    while (low < high) {
        int32_t middle = high - (high - low) / 2;
        step_work work = {0};
        step_work_add_prefill(&work, position, middle);
        if (step_cost_seconds(cost, &work) <= seconds)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}
