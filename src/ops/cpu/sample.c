/* The CPU reference of `sample`: logits processors, top-k and top-p, sampling, and log-probabilities. */
#include "ops/cpu/tasks.h"
#include "ops/cpu/topk.h"
#include "ops/random.h"
#include "ops/sampling.h"

/* One row of logits, each finite or DROPPED_LOGIT. */
typedef struct {
    const float *logits;
    int32_t count;
    int32_t likeliest;
    ranked *room; /* [count] */
} distribution;

static void find_likeliest(distribution *d)
{
    d->likeliest = 0;
    for (int32_t token = 1; token < d->count; token++)
        if (d->logits[token] > d->logits[d->likeliest])
            d->likeliest = token;
}

/* It is relative to the greatest logit, so that no temperature makes it overflow. */
static float tempered(const distribution *d, int32_t token, float temperature)
{
    return (d->logits[token] - d->logits[d->likeliest]) / temperature;
}

static topk_heap likeliest_tokens(const distribution *d, int32_t count)
{
    topk_heap best = {d->room, .capacity = MIN(count, d->count)};
    for (int32_t token = 0; token < d->count; token++)
        topk_offer(&best, d->logits[token], token);
    topk_sort_best_first(&best);
    return best;
}

/* Lists in d->room the tokens that top-k and top-p leave, and returns their number. */
static int32_t list_candidates(const distribution *d, const sample_request *request)
{
    int32_t top_k = request->top_k > 0 ? request->top_k : d->count;
    if (top_k >= d->count && request->top_p >= 1) {
        for (int32_t token = 0; token < d->count; token++)
            d->room[token].index = token;
        return d->count;
    }
    topk_heap best = likeliest_tokens(d, top_k);
    if (request->top_p >= 1)
        return best.count;

    double total = 0, mass = 0;
    for (int32_t i = 0; i < best.count; i++)
        total += expf(tempered(d, best.entries[i].index, request->temperature));
    int32_t n_kept = 0;
    do
        mass += expf(tempered(d, best.entries[n_kept++].index, request->temperature));
    while (n_kept < best.count && mass < request->top_p * total);
    return n_kept;
}

static int32_t draw_token(const distribution *d, const sample_request *request)
{
    int32_t n_candidates = list_candidates(d, request);
    uint64_t key = noise_key(request->seed, request->position);
    ranked winner;
    topk_heap race = {&winner, .capacity = 1};
    for (int32_t i = 0; i < n_candidates; i++) {
        int32_t token = d->room[i].index;
        topk_offer(&race, tempered(d, token, request->temperature) + gumbel_noise(key, token), token);
    }
    return race.count > 0 ? winner.index : d->likeliest;
}

/* Writes to `logits` what the request's mask, biases, penalties and min_p make of the raw ones. */
static distribution adjust(distribution d, const sample_args *a, const sample_request *request, float *logits)
{
    adjustments changes = adjustments_of(a, request);
    for (int32_t token = 0; token < d.count; token++)
        logits[token] = adjusted_logit(&changes, token, d.logits[token]);
    d.logits = logits;
    find_likeliest(&d);
    float least = least_kept_logit(request, logits[d.likeliest]);
    for (int32_t token = 0; token < d.count; token++)
        logits[token] = logits[token] < least ? DROPPED_LOGIT : logits[token];
    return d;
}

static void write_logprobs(sample_result *result, const distribution *d, const sample_request *request,
                           const logit_bias *biases)
{
    double total = 0;
    for (int32_t token = 0; token < d->count; token++)
        total += expf(tempered(d, token, 1.0F));
    float log_total = (float)log(total);

    result->logprob = tempered(d, result->token, 1.0F) - log_total;
    topk_heap best = likeliest_tokens(d, request->n_top);
    for (int32_t i = 0; i < best.count; i++) {
        result->top_ids[i] = best.entries[i].index;
        result->top_logprobs[i] = tempered(d, best.entries[i].index, 1.0F) - log_total;
    }
    for (int32_t i = 0; i < request->n_scored; i++) {
        result->top_ids[i] = biases[request->first_scored + i].id;
        result->top_logprobs[i] = tempered(d, result->top_ids[i], 1.0F) - log_total;
    }
}

static void sample_row(const void *args, task *t)
{
    const sample_args *a = args;
    const sample_request *request = &a->requests[t->index];
    sample_result *result = &a->results[t->index];
    distribution d = {a->logits + t->index * a->vocab_size, a->vocab_size,
                      .room = task_take(t, a->vocab_size, sizeof(ranked))};

    find_likeliest(&d);
    bool is_broken = false;
    for (int32_t token = 0; token < d.count; token++)
        is_broken |= !isfinite(d.logits[token]);

    distribution choices = d;
    if (!is_broken && is_adjusted(request)) {
        choices = adjust(d, a, request, task_floats(t, d.count));
        is_broken = choices.logits[choices.likeliest] == DROPPED_LOGIT;
    }

    result->is_broken = is_broken;
    if (request->token != SAMPLE_TOKEN)
        result->token = request->token;
    else if (is_broken)
        result->token = d.likeliest;
    else
        result->token = request->temperature == 0 ? choices.likeliest : draw_token(&choices, request);

    record_token(a, request, result->token);
    if (request->n_top != NO_LOGPROBS && !is_broken)
        write_logprobs(result, &d, request, a->biases);
}

static task_list sample_tasks(const sample_args *a)
{
    int64_t vocab_size = a->vocab_size;
    return (task_list){sample_row, a->n_tokens, .work = a->n_tokens * vocab_size * SCALAR_WORK,
                       .room_floats = 3 * vocab_size};
}

KERNEL_OF_TASKS(SAMPLE, sample);

static void run_record(const void *args, const op_context *context)
{
    (void)context;
    const record_args *a = args;
    for (int32_t row = 0; row < a->all.n_tokens; row++)
        record_row(a, row);
}

const kernel cpu_record = {.op = OP_RECORD, .name = "cpu/reference", .run = run_record};
