#include "ops/random.h"
#include "ops/selftest/case.h"

enum { REAL_VOCAB = 154880 };

static const sample_request GREEDY = {.token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};

typedef enum { BELL, CLUMPED, FEW_VALUES, EQUAL, VAST, N_SHAPES } logit_shape;

static float random_logit(selftest_context *t, logit_shape shape)
{
    switch (shape) {
    case BELL:
        return selftest_uniform(t, -4, 4) + selftest_uniform(t, -4, 4) + selftest_uniform(t, -4, 4);
    case CLUMPED: /* distinct values that share a bin */
        return selftest_below(t, 1000) == 0 ? -30 : selftest_uniform(t, 1.0F, 1.002F);
    case FEW_VALUES:
        return (float)selftest_below(t, 3) * (selftest_below(t, 2) ? 0.5F : -0.5F);
    case EQUAL:
        return -2;
    default: /* most lie beyond the binned range */
        return selftest_uniform(t, -300, 20);
    }
}

/* Every row gets the request, with a seed, a position and a slot of its own; the last has no slot. */
static sample_args new_args(selftest_context *t, int32_t n_tokens, int32_t vocab_size, logit_shape shape,
                            sample_request like)
{
    float *logits = selftest_blank(t, FORMAT_F32, (int64_t)n_tokens * vocab_size);
    for (int64_t i = 0; i < (int64_t)n_tokens * vocab_size; i++)
        logits[i] = random_logit(t, shape);
    sample_request *requests = (sample_request *)selftest_blank_ints(t, n_tokens * (int64_t)sizeof like / 4);
    for (int32_t row = 0; row < n_tokens; row++) {
        requests[row] = like;
        requests[row].seed = (uint64_t)selftest_below(t, INT32_MAX) << 31;
        requests[row].position = selftest_below(t, 100000);
        requests[row].slot = n_tokens - 2 - row;
    }
    sample_result *results = (sample_result *)selftest_blank_ints(t, n_tokens * (int64_t)sizeof *results / 4);
    return (sample_args){n_tokens, vocab_size, logits, requests, results, selftest_blank_ints(t, n_tokens)};
}

static bool is_same_logprob(float a, float b)
{
    return float_to_bits(a) == float_to_bits(b) || fabsf(a - b) <= 1e-5F * (1 + fabsf(b));
}

static void check_sample(selftest_context *t, sample_args args)
{
    selftest_set_work(t, 4.0 * args.n_tokens * args.vocab_size, 0);
    selftest_run(t, OP_SAMPLE, "portable/sample", &args, sizeof args);
    const sample_result *fetched = selftest_fetch(t, args.results);
    for (int32_t row = 0; fetched && row < args.n_tokens; row++) {
        const sample_result *gpu = &fetched[row], *cpu = &args.results[row];
        selftest_expect(t, gpu->token == cpu->token, "row %d chose %d, not %d", row, gpu->token, cpu->token);
        selftest_expect(t, gpu->is_broken == cpu->is_broken, "row %d has is_broken %d", row, gpu->is_broken);
        selftest_expect(t, is_same_logprob(gpu->logprob, cpu->logprob), "row %d has logprob %g, not %g", row,
                        gpu->logprob, cpu->logprob);
        for (int i = 0; i < MAX_TOP_LOGPROBS; i++)
            selftest_expect(t,
                            gpu->top_ids[i] == cpu->top_ids[i] &&
                                is_same_logprob(gpu->top_logprobs[i], cpu->top_logprobs[i]),
                            "row %d lists %d at %g, not %d at %g", row, gpu->top_ids[i], gpu->top_logprobs[i],
                            cpu->top_ids[i], cpu->top_logprobs[i]);
    }
    selftest_expect_equal(t, "slot_tokens", args.slot_tokens);
    if (args.token_counts)
        selftest_expect_equal(t, "token_counts", args.token_counts);
}

/* A draft shows in the result only if its token had a chance. */
static int32_t likeliest(const sample_args *args, int64_t row)
{
    const float *logits = args->logits + row * args->vocab_size;
    int32_t best = 0;
    for (int32_t id = 1; id < args->vocab_size; id++)
        best = logits[id] > logits[best] ? id : best;
    return best;
}

/* Gives each row a random few of: a mask, biases, penalties and min_p. */
static void add_adjustments(selftest_context *t, sample_args *args)
{
    enum { MAX_BIASES = 300 };
    const int32_t one_allowed_in[] = {1, 2, 50, INT32_MAX};
    const float bias_values[] = {-INFINITY, -100, -3, 0.5F, 4, 9}, min_ps[] = {1e-30F, 0.02F, 0.4F, 1};
    int64_t n_tokens = args->n_tokens, vocab_size = args->vocab_size, n_words = CEIL_DIV(vocab_size, 32);
    uint32_t *masks = (uint32_t *)selftest_blank_ints(t, n_tokens * n_words);
    logit_bias *biases = (logit_bias *)selftest_blank_ints(t, n_tokens * MAX_BIASES * 2);
    token_count *counts = (token_count *)selftest_blank_ints(t, CEIL_DIV(n_tokens * vocab_size, 2));
    for (int64_t i = 0; i < n_tokens * vocab_size; i++)
        counts[i] =
            (selftest_below(t, 3) ? 0 : selftest_below(t, 4)) | (selftest_below(t, 5) ? 0 : IN_PROMPT);
    int32_t *drafts = selftest_blank_ints(t, MAX_DRAFTS * n_tokens);
    for (int64_t i = 0; i < MAX_DRAFTS * n_tokens; i++)
        drafts[i] =
            selftest_below(t, 3) ? selftest_below(t, args->vocab_size) : likeliest(args, i % n_tokens);

    for (int32_t row = 0; row < n_tokens; row++) {
        sample_request *request = (sample_request *)&args->requests[row];
        request->record = selftest_below(t, RECORD_NOTHING + 1);
        if (selftest_below(t, 2)) {
            request->mask = (int32_t)n_tokens - row;
            int32_t sparsity = one_allowed_in[selftest_below(t, COUNT_OF(one_allowed_in))];
            int32_t surely_allowed = selftest_below(t, args->vocab_size);
            for (int32_t id = 0; id < vocab_size; id++)
                if (id != surely_allowed && selftest_below(t, sparsity) != 0)
                    masks[(request->mask - 1) * n_words + id / 32] &= ~(1U << id % 32);
        }
        request->first_bias = row * MAX_BIASES;
        for (int32_t id = selftest_below(t, 2) ? 0 : args->vocab_size;
             id < vocab_size && request->n_biases < MAX_BIASES;
             id += 1 + selftest_below(t, 1 + args->vocab_size / 100))
            biases[request->first_bias + request->n_biases++] =
                (logit_bias){id, bias_values[selftest_below(t, COUNT_OF(bias_values))]};
        if (request->n_top == 0) { /* the ids of its biases serve as the ids to score */
            request->first_scored = request->first_bias;
            request->n_scored = MIN(request->n_biases, MAX_TOP_LOGPROBS);
        }
        request->min_p = selftest_below(t, 3) ? 0 : min_ps[selftest_below(t, COUNT_OF(min_ps))];
        if (request->slot != NO_SLOT && selftest_below(t, 2)) {
            request->first_draft = row;
            request->n_drafts = selftest_below(t, MAX_DRAFTS + 1);
            request->repetition_penalty = selftest_below(t, 2) ? selftest_uniform(t, 0.5F, 2) : 0;
            request->frequency_penalty = selftest_below(t, 2) ? selftest_uniform(t, -2, 2) : 0;
            request->presence_penalty = selftest_below(t, 2) ? selftest_uniform(t, -2, 2) : 0;
        }
    }
    args->masks = masks;
    args->biases = biases;
    args->token_counts = counts;
    args->drafts = drafts;
    args->draft_stride = (int32_t)n_tokens;
}

static void check_random_settings(selftest_context *t, int32_t n_tokens, int32_t vocab_size,
                                  bool are_adjusted)
{
    const float temperatures[] = {0, 1e-30F, 0.6F, 1, 50}, top_ps[] = {1, 1, 1e-9F, 0.31F, 0.951F};
    const int32_t top_ks[] = {0, 0, 1, 7, 900, INT32_MAX}, n_tops[] = {NO_LOGPROBS, 0, 1, MAX_TOP_LOGPROBS};
    for (logit_shape shape = 0; shape < N_SHAPES; shape++) {
        sample_args args = new_args(t, n_tokens, vocab_size, shape, GREEDY);
        for (int32_t row = 0; row < n_tokens; row++) {
            sample_request *request = (sample_request *)&args.requests[row];
            request->token = selftest_below(t, 8) == 0 ? selftest_below(t, vocab_size) : SAMPLE_TOKEN;
            request->temperature = temperatures[selftest_below(t, COUNT_OF(temperatures))];
            request->top_p = top_ps[selftest_below(t, COUNT_OF(top_ps))];
            request->top_k = top_ks[selftest_below(t, COUNT_OF(top_ks))];
            request->n_top = n_tops[selftest_below(t, COUNT_OF(n_tops))];
        }
        if (are_adjusted)
            add_adjustments(t, &args);
        check_sample(t, args);
    }
}

SELFTEST_CASE(sample_fewer_tokens_than_alternatives, SELFTEST_SMALL)
{
    check_random_settings(t, 8, 11, false);
    check_random_settings(t, 16, 11, true);
}

SELFTEST_CASE(sample_any_settings, SELFTEST_SMALL)
{
    check_random_settings(t, 12, 9001, false);
}

/* Only a few tokens can win, and in each chunk one thread has them all, so the order of their scores' bounds
 * is often not that of the scores. With so many rows, a block takes several chunks. */
SELFTEST_CASE(sample_close_rivals_in_many_rows, SELFTEST_SMALL)
{
    enum { N_ROWS = 270, VOCAB = 4400, STRIDE = 256 };
    sample_request request = GREEDY;
    request.temperature = 1;
    request.top_p = 0.999F;
    sample_args args = new_args(t, N_ROWS, VOCAB, EQUAL, request);
    for (int64_t row = 0; row < N_ROWS; row++)
        for (int64_t id = 14 * STRIDE + row % 32; id < VOCAB; id += STRIDE)
            ((float *)args.logits)[row * VOCAB + id] = selftest_uniform(t, 19, 20);
    check_sample(t, args);
}

SELFTEST_CASE(sample_any_settings_real_vocabulary, SELFTEST_LARGE)
{
    check_random_settings(t, 16, REAL_VOCAB, false);
}

SELFTEST_CASE(sample_adjusted, SELFTEST_SMALL)
{
    check_random_settings(t, 16, 12001, true);
}

/* The drafts and the scored ids lie at the ends of the row and of its first chunk, and they alone can win. A
 * draft's penalty decides which does. The last row may choose only one token, which is banned. */
SELFTEST_CASE(sample_penalises_drafts_at_the_ends_of_chunks, SELFTEST_SMALL)
{
    enum { VOCAB = 4098, N_WORDS = CEIL_DIV(VOCAB, 32), N_ENDS = 4, N_ROWS = N_ENDS + 1 };
    static const int32_t ends[N_ENDS] = {0, 4095, 4096, VOCAB - 1};
    sample_request like = {
        .token = SAMPLE_TOKEN, .top_k = 1, .top_p = 1, .temperature = 1, .n_scored = N_ENDS};
    sample_args args = new_args(t, N_ROWS, VOCAB, EQUAL, like);
    sample_request *requests = (sample_request *)args.requests;
    logit_bias *biases = (logit_bias *)selftest_blank_ints(t, 2LL * N_ENDS);
    int32_t *drafts = selftest_blank_ints(t, (int64_t)N_ENDS * MAX_DRAFTS);
    for (int32_t row = 0; row < N_ENDS; row++) {
        biases[row] = (logit_bias){ends[row], -INFINITY};
        for (int32_t i = 0; i < N_ENDS; i++)
            ((float *)args.logits)[row * VOCAB + ends[i]] = 5;
        for (int32_t i = 0; i < MAX_DRAFTS;
             i++) /* The row's own end is drafted three times, and the others four. */
            drafts[row * MAX_DRAFTS + i] = ends[(row + 1 + i) % N_ENDS];
        requests[row].first_draft = row * MAX_DRAFTS;
        requests[row].n_drafts = MAX_DRAFTS;
        requests[row].frequency_penalty = 0.5F;
    }
    uint32_t *mask = memset(selftest_blank_ints(t, N_WORDS), 0, sizeof(uint32_t[N_WORDS]));
    mask[N_WORDS - 1] = ~1U; /* This also sets the bits beyond the vocabulary. */
    requests[N_ENDS].mask = 1;
    requests[N_ENDS].n_biases = N_ENDS;
    args.masks = mask;
    args.biases = biases;
    args.drafts = drafts;
    args.draft_stride = 1;
    args.token_counts =
        memset(selftest_blank_ints(t, N_ENDS * VOCAB / 2), 0, sizeof(token_count[N_ENDS][VOCAB]));
    check_sample(t, args);
    for (int32_t row = 0; row < N_ROWS; row++)
        selftest_expect(t, args.results[row].token == ends[MIN(row, N_ENDS - 1)],
                        "row %d chose %d on both sides", row, args.results[row].token);
}

SELFTEST_CASE(sample_adjusted_real_vocabulary, SELFTEST_LARGE)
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
static int32_t cut_at_winner(selftest_context *t, const float *logits, int32_t vocab_size,
                             sample_request *request, cut_kind kind, bool is_kept)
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
        standing within = standing_of(logits, vocab_size, selftest_below(t, vocab_size), temperature);
        if (within.count > ahead.count) {
            request->top_k = within.count;
            total = within.mass;
        }
    }
    request->top_p =
        (float)((ahead.mass + (is_kept ? 0.5 : -0.5) * exp(logits[winner] / temperature)) / total);
    return winner;
}

static void check_cuts(selftest_context *t, int32_t vocab_size)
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
            selftest_expect(t, (args.results[row].token == winners[row]) == row % 2,
                            "row %d of shape %d is cut in the wrong place on both sides", row, shape);
    }
}

SELFTEST_CASE(sample_cuts_exactly, SELFTEST_SMALL)
{
    check_cuts(t, 9500);
}

SELFTEST_CASE(sample_cuts_exactly_real_vocabulary, SELFTEST_LARGE)
{
    check_cuts(t, REAL_VOCAB);
}

SELFTEST_CASE(sample_reports_broken_rows, SELFTEST_SMALL)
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
    selftest_expect(t, args.results[3].is_broken && !args.results[4].is_broken, "the wrong rows are broken");
}

SELFTEST_CASE(sample_reports_an_empty_mask, SELFTEST_SMALL)
{
    sample_request request = {
        .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 0.9F, .temperature = 1, .mask = 1};
    sample_args args = new_args(t, 1, 64, BELL, request);
    args.masks = memset(selftest_blank_ints(t, 2), 0, 2 * sizeof *args.masks);
    check_sample(t, args);
    selftest_expect(t, args.results[0].is_broken, "a token was chosen");
}

/* ---- Speed ---- */

static const sample_request NUCLEUS = {
    .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 0.95F, .temperature = 1};

SELFTEST_CASE(sample_greedy_1, SELFTEST_LARGE)
{
    check_sample(t, new_args(t, 1, REAL_VOCAB, BELL, GREEDY));
}

SELFTEST_CASE(sample_top_p_1, SELFTEST_LARGE)
{
    check_sample(t, new_args(t, 1, REAL_VOCAB, BELL, NUCLEUS));
}

SELFTEST_CASE(sample_greedy_128, SELFTEST_TIMED)
{
    check_sample(t, new_args(t, 128, REAL_VOCAB, BELL, GREEDY));
}

SELFTEST_CASE(sample_top_p_128, SELFTEST_TIMED)
{
    check_sample(t, new_args(t, 128, REAL_VOCAB, BELL, NUCLEUS));
}

SELFTEST_CASE(sample_top_p_adjusted_128, SELFTEST_TIMED)
{
    sample_args args = new_args(t, 128, REAL_VOCAB, BELL, NUCLEUS);
    add_adjustments(t, &args);
    check_sample(t, args);
}
