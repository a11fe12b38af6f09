#include "ops/random.h"
#include "ops/twin.h"

enum { REAL_VOCAB = 154880 };

static const sample_request GREEDY = {.token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};

typedef enum { BELL, CLUMPED, FEW_VALUES, EQUAL, VAST, N_SHAPES } logit_shape;

static float random_logit(twin *t, logit_shape shape)
{
    switch (shape) {
    case BELL:
        return twin_uniform(t, -4, 4) + twin_uniform(t, -4, 4) + twin_uniform(t, -4, 4);
    case CLUMPED: /* distinct values that share a bin */
        return twin_below(t, 1000) == 0 ? -30 : twin_uniform(t, 1.0F, 1.002F);
    case FEW_VALUES:
        return (float)twin_below(t, 3) * (twin_below(t, 2) ? 0.5F : -0.5F);
    case EQUAL:
        return -2;
    default: /* most lie beyond the binned range */
        return twin_uniform(t, -300, 20);
    }
}

/* Every row gets the request, with a seed, a position and a slot of its own; the last has no slot. */
static sample_args new_args(twin *t, int32_t n_rows, int32_t vocab_size, logit_shape shape,
                            sample_request like)
{
    float *logits = twin_blank(t, FORMAT_F32, (int64_t)n_rows * vocab_size);
    for (int64_t i = 0; i < (int64_t)n_rows * vocab_size; i++)
        logits[i] = random_logit(t, shape);
    sample_request *requests = (sample_request *)twin_blank_ints(t, n_rows * (int64_t)sizeof like / 4);
    for (int32_t row = 0; row < n_rows; row++) {
        requests[row] = like;
        requests[row].seed = (uint64_t)twin_below(t, INT32_MAX) << 31;
        requests[row].position = twin_below(t, 100000);
        requests[row].slot = n_rows - 2 - row;
    }
    sample_result *results = (sample_result *)twin_blank_ints(t, n_rows * (int64_t)sizeof *results / 4);
    return (sample_args){n_rows, vocab_size, logits, requests, results, twin_blank_ints(t, n_rows)};
}

static bool is_same_logprob(float a, float b)
{
    return float_to_bits(a) == float_to_bits(b) || fabsf(a - b) <= 1e-5F * (1 + fabsf(b));
}

static void check_sample(twin *t, sample_args args)
{
    twin_set_work(t, 4.0 * args.n_rows * args.vocab_size, 0);
    twin_run(t, OP_SAMPLE, "portable/sample", &args, sizeof args);
    const sample_result *fetched = twin_fetch(t, args.results);
    for (int32_t row = 0; fetched && row < args.n_rows; row++) {
        const sample_result *gpu = &fetched[row], *cpu = &args.results[row];
        twin_expect(t, gpu->token == cpu->token, "row %d chose %d, not %d", row, gpu->token, cpu->token);
        twin_expect(t, gpu->is_broken == cpu->is_broken, "row %d has is_broken %d", row, gpu->is_broken);
        twin_expect(t, is_same_logprob(gpu->logprob, cpu->logprob), "row %d has logprob %g, not %g", row,
                    gpu->logprob, cpu->logprob);
        for (int i = 0; i < MAX_TOP_LOGPROBS; i++)
            twin_expect(t,
                        gpu->top_ids[i] == cpu->top_ids[i] &&
                            is_same_logprob(gpu->top_logprobs[i], cpu->top_logprobs[i]),
                        "row %d lists %d at %g, not %d at %g", row, gpu->top_ids[i], gpu->top_logprobs[i],
                        cpu->top_ids[i], cpu->top_logprobs[i]);
    }
    twin_expect_equal(t, "slot_tokens", args.slot_tokens);
    if (args.token_counts)
        twin_expect_equal(t, "token_counts", args.token_counts);
}

/* Gives each row a random few of: a mask, biases, penalties and min_p. */
static void add_adjustments(twin *t, sample_args *args)
{
    enum { MAX_BIASES = 300 };
    const int32_t one_allowed_in[] = {1, 2, 50, INT32_MAX};
    const float bias_values[] = {-INFINITY, -100, -3, 0.5F, 4, 9}, min_ps[] = {1e-30F, 0.02F, 0.4F, 1};
    int64_t n_rows = args->n_rows, vocab_size = args->vocab_size, n_words = CEIL_DIV(vocab_size, 32);
    uint32_t *masks = (uint32_t *)twin_blank_ints(t, n_rows * n_words);
    logit_bias *biases = (logit_bias *)twin_blank_ints(t, n_rows * MAX_BIASES * 2);
    token_count *counts = (token_count *)twin_blank_ints(t, CEIL_DIV(n_rows * vocab_size, 2));
    for (int64_t i = 0; i < n_rows * vocab_size; i++)
        counts[i] = (twin_below(t, 3) ? 0 : twin_below(t, 4)) | (twin_below(t, 5) ? 0 : IN_PROMPT);

    for (int32_t row = 0; row < n_rows; row++) {
        sample_request *request = (sample_request *)&args->requests[row];
        if (twin_below(t, 2)) {
            request->mask = (int32_t)n_rows - row;
            int32_t sparsity = one_allowed_in[twin_below(t, COUNT_OF(one_allowed_in))];
            int32_t surely_allowed = twin_below(t, args->vocab_size);
            for (int32_t id = 0; id < vocab_size; id++)
                if (id != surely_allowed && twin_below(t, sparsity) != 0)
                    masks[(request->mask - 1) * n_words + id / 32] &= ~(1U << id % 32);
        }
        request->first_bias = row * MAX_BIASES;
        for (int32_t id = twin_below(t, 2) ? 0 : args->vocab_size;
             id < vocab_size && request->n_biases < MAX_BIASES;
             id += 1 + twin_below(t, 1 + args->vocab_size / 100))
            biases[request->first_bias + request->n_biases++] =
                (logit_bias){id, bias_values[twin_below(t, COUNT_OF(bias_values))]};
        request->min_p = twin_below(t, 3) ? 0 : min_ps[twin_below(t, COUNT_OF(min_ps))];
        if (request->slot != NO_SLOT && twin_below(t, 2)) {
            request->repetition_penalty = twin_below(t, 2) ? twin_uniform(t, 0.5F, 2) : 0;
            request->frequency_penalty = twin_below(t, 2) ? twin_uniform(t, -2, 2) : 0;
            request->presence_penalty = twin_below(t, 2) ? twin_uniform(t, -2, 2) : 0;
        }
    }
    args->masks = masks;
    args->biases = biases;
    args->token_counts = counts;
}

static void check_random_settings(twin *t, int32_t n_rows, int32_t vocab_size, bool are_adjusted)
{
    const float temperatures[] = {0, 1e-30F, 0.6F, 1, 50}, top_ps[] = {1, 1, 1e-9F, 0.31F, 0.951F};
    const int32_t top_ks[] = {0, 0, 1, 7, 900, INT32_MAX}, n_tops[] = {NO_LOGPROBS, 0, 1, MAX_TOP_LOGPROBS};
    for (logit_shape shape = 0; shape < N_SHAPES; shape++) {
        sample_args args = new_args(t, n_rows, vocab_size, shape, GREEDY);
        for (int32_t row = 0; row < n_rows; row++) {
            sample_request *request = (sample_request *)&args.requests[row];
            request->token = twin_below(t, 8) == 0 ? twin_below(t, vocab_size) : SAMPLE_TOKEN;
            request->temperature = temperatures[twin_below(t, COUNT_OF(temperatures))];
            request->top_p = top_ps[twin_below(t, COUNT_OF(top_ps))];
            request->top_k = top_ks[twin_below(t, COUNT_OF(top_ks))];
            request->n_top = n_tops[twin_below(t, COUNT_OF(n_tops))];
        }
        if (are_adjusted)
            add_adjustments(t, &args);
        check_sample(t, args);
    }
}

TWIN_CASE(sample_fewer_tokens_than_alternatives, TWIN_SMALL)
{
    check_random_settings(t, 8, 11, false);
    check_random_settings(t, 16, 11, true);
}

TWIN_CASE(sample_any_settings, TWIN_SMALL)
{
    check_random_settings(t, 12, 9001, false);
}

TWIN_CASE(sample_any_settings_real_vocabulary, TWIN_LARGE)
{
    check_random_settings(t, 16, REAL_VOCAB, false);
}

TWIN_CASE(sample_adjusted, TWIN_SMALL)
{
    check_random_settings(t, 16, 12001, true);
}

TWIN_CASE(sample_adjusted_real_vocabulary, TWIN_LARGE)
{
    check_random_settings(t, 32, REAL_VOCAB, true);
}

/* ---- A draw seldom shows a cut that is off by one, so these put the cut beside the likely winner. ---- */

static int32_t uncut_winner(const float *logits, int32_t vocab_size, const sample_request *request)
{
    uint64_t key = noise_key(request->seed, request->position);
    int32_t winner = 0;
    float best = -INFINITY;
    for (int32_t id = 0; id < vocab_size; id++) {
        float score = logits[id] / request->temperature + gumbel_noise(key, id);
        winner = score > best ? id : winner;
        best = fmaxf(best, score);
    }
    return winner;
}

typedef struct {
    int32_t count;
    double mass;
} standing;

/* Of the tokens that come before `token`. */
static standing standing_of(const float *logits, int32_t vocab_size, int32_t token, double temperature)
{
    standing ahead = {0};
    for (int32_t id = 0; id < vocab_size; id++) {
        if (logits[id] > logits[token] || (logits[id] == logits[token] && id < token)) {
            ahead.count++;
            ahead.mass += exp(logits[id] / temperature);
        }
    }
    return ahead;
}

typedef enum { BY_TOP_K, BY_TOP_P, BY_TOP_P_OF_TOP_K, N_CUTS } cut_kind;

/* Makes the winner the last token to be kept, or the first to be dropped. Returns it. */
static int32_t cut_at_winner(twin *t, const float *logits, int32_t vocab_size, sample_request *request,
                             cut_kind kind, bool is_kept)
{
    double temperature = request->temperature;
    int32_t winner = uncut_winner(logits, vocab_size, request);
    standing ahead = standing_of(logits, vocab_size, winner, temperature);
    if (kind == BY_TOP_K) {
        request->top_k = ahead.count + is_kept;
        return winner;
    }
    double total = 0;
    for (int32_t id = 0; id < vocab_size; id++)
        total += exp(logits[id] / temperature);
    for (int attempt = 0; kind == BY_TOP_P_OF_TOP_K && !request->top_k && attempt < 100; attempt++) {
        standing within = standing_of(logits, vocab_size, twin_below(t, vocab_size), temperature);
        if (within.count > ahead.count) {
            request->top_k = within.count;
            total = within.mass;
        }
    }
    request->top_p =
        (float)((ahead.mass + (is_kept ? 0.5 : -0.5) * exp(logits[winner] / temperature)) / total);
    return winner;
}

static void check_cuts(twin *t, int32_t vocab_size)
{
    enum { N_ROWS = 2 * N_CUTS };
    for (logit_shape shape = 0; shape < N_SHAPES; shape++) {
        sample_args args = new_args(t, N_ROWS, vocab_size, shape, GREEDY);
        int32_t winners[N_ROWS];
        for (int32_t row = 0; row < N_ROWS; row++) {
            sample_request *request = (sample_request *)&args.requests[row];
            request->temperature = shape == VAST ? 200 : 3;
            winners[row] = cut_at_winner(t, args.logits + (int64_t)row * vocab_size, vocab_size, request,
                                         row / 2, row % 2);
        }
        check_sample(t, args);
        for (int32_t row = 0; row < N_ROWS; row++)
            twin_expect(t, (args.results[row].token == winners[row]) == row % 2,
                        "row %d of shape %d is cut in the wrong place on both sides", row, shape);
    }
}

TWIN_CASE(sample_cuts_exactly, TWIN_SMALL)
{
    check_cuts(t, 9500);
}

TWIN_CASE(sample_cuts_exactly_real_vocabulary, TWIN_LARGE)
{
    check_cuts(t, REAL_VOCAB);
}

TWIN_CASE(sample_reports_broken_rows, TWIN_SMALL)
{
    enum { VOCAB = 5000 };
    sample_request request = {.token = SAMPLE_TOKEN, .n_top = 3, .top_k = 9, .top_p = 0.9F, .temperature = 1};
    sample_args args = new_args(t, 5, VOCAB, BELL, request);
    float *logits = (float *)args.logits;
    for (int32_t id = 0; id < VOCAB; id++)
        logits[id] = NAN;
    logits[VOCAB + 4999] = NAN;
    logits[2 * VOCAB + 17] = INFINITY;
    logits[3 * VOCAB + 4100] = -INFINITY;
    check_sample(t, args);
    twin_expect(t, args.results[3].is_broken && !args.results[4].is_broken, "the wrong rows are broken");
}

TWIN_CASE(sample_reports_an_empty_mask, TWIN_SMALL)
{
    sample_request request = {
        .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 0.9F, .temperature = 1, .mask = 1};
    sample_args args = new_args(t, 1, 64, BELL, request);
    args.masks = memset(twin_blank_ints(t, 2), 0, 2 * sizeof *args.masks);
    check_sample(t, args);
    twin_expect(t, args.results[0].is_broken, "a token was chosen");
}

/* ---- Speed ---- */

static const sample_request NUCLEUS = {
    .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 0.95F, .temperature = 1};

TWIN_CASE(sample_greedy_1, TWIN_LARGE)
{
    check_sample(t, new_args(t, 1, REAL_VOCAB, BELL, GREEDY));
}

TWIN_CASE(sample_top_p_1, TWIN_LARGE)
{
    check_sample(t, new_args(t, 1, REAL_VOCAB, BELL, NUCLEUS));
}

TWIN_CASE(sample_greedy_128, TWIN_TIMED)
{
    check_sample(t, new_args(t, 128, REAL_VOCAB, BELL, GREEDY));
}

TWIN_CASE(sample_top_p_128, TWIN_TIMED)
{
    check_sample(t, new_args(t, 128, REAL_VOCAB, BELL, NUCLEUS));
}

TWIN_CASE(sample_top_p_adjusted_128, TWIN_TIMED)
{
    sample_args args = new_args(t, 128, REAL_VOCAB, BELL, NUCLEUS);
    add_adjustments(t, &args);
    check_sample(t, args);
}
