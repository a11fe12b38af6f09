/* Sampling and random numbers on the CPU. */
#include "ops/cpu_fixture.h"
#include "ops/sampling.h"

enum { VOCAB_SIZE = 7, N_DRAWS = 20000 };
static const double SHARES[VOCAB_SIZE] = {0.05, 0.3, 0.02, 0.2, 0.2, 0.13, 0.1};

static const sample_request PLAIN = {
    .slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1, .temperature = 1};

static float *logits_of_shares(int32_t n_tokens)
{
    float *logits = poisoned(sizeof(float) * n_tokens * VOCAB_SIZE);
    for (int32_t i = 0; i < n_tokens * VOCAB_SIZE; i++)
        logits[i] = (float)log(SHARES[i % VOCAB_SIZE]) + 30;
    return logits;
}

static sample_result *sample(const float *logits, const sample_request *requests, int32_t n_tokens,
                             int32_t *slots)
{
    sample_result *results = poisoned(n_tokens * sizeof *results);
    run_op(OP_SAMPLE, &(sample_args){n_tokens, VOCAB_SIZE, logits, requests, results, .slot_tokens = slots});
    return results;
}

/* Draws along a line of positions and along a line of seeds. `kept` marks the tokens that may appear. */
static void expect_distribution(float temperature, float min_p, int32_t top_k, float top_p, const char *kept)
{
    sample_request *requests = poisoned(N_DRAWS * sizeof *requests);
    for (int32_t i = 0; i < N_DRAWS; i++) {
        requests[i] = PLAIN;
        requests[i].seed = i % 2 ? i : 0;
        requests[i].position = i % 2 ? 0 : i;
        requests[i].temperature = temperature;
        requests[i].min_p = min_p;
        requests[i].top_k = top_k;
        requests[i].top_p = top_p;
    }
    sample_result *results = sample(logits_of_shares(N_DRAWS), requests, N_DRAWS, NULL);

    double counts[VOCAB_SIZE] = {0}, weights[VOCAB_SIZE], total = 0;
    for (int32_t i = 0; i < N_DRAWS; i++)
        counts[results[i].token]++;
    for (int32_t token = 0; token < VOCAB_SIZE; token++) {
        weights[token] = kept[token] == 'x' ? pow(SHARES[token], 1 / temperature) : 0;
        total += weights[token];
    }
    for (int32_t token = 0; token < VOCAB_SIZE; token++) {
        double p = weights[token] / total;
        expect_within(counts[token], N_DRAWS * p, 4 * sqrt(N_DRAWS * p * (1 - p)));
    }
}

TEST(draws_follow_the_tempered_distribution)
{
    expect_distribution(1, 0, 0, 1, "xxxxxxx");
    expect_distribution(0.5F, 0, 0, 1, "xxxxxxx");
    expect_distribution(2, 0, 100, 1, "xxxxxxx");
}

TEST(top_k_cuts_before_top_p_and_ties_keep_the_lowest_id)
{
    expect_distribution(1, 0, 2, 1, ".x.x...");
    expect_distribution(1, 0, 0, 0.75F, ".x.xxx.");
    expect_distribution(1, 0, 4, 0.75F, ".x.xx..");
    expect_distribution(0.5F, 0, 0, 0.75F, ".x.xx..");
    expect_distribution(1, 0, 0, 1e-9F, ".x.....");
}

TEST(min_p_cuts_after_the_temperature_and_before_top_p)
{
    expect_distribution(1, 0.4F, 0, 1, ".x.xxx.");
    expect_distribution(0.5F, 0.4F, 0, 1, ".x.xx..");
    expect_distribution(1, 0.6F, 0, 0.7F, ".x.x...");
    expect_distribution(1, 1, 5, 1, ".x.....");
}

/* Greedy, and from the whole sequence rather than from counts. */
static int32_t naive_choice(const float *logits, const sample_request *r, uint32_t mask, const float *biases,
                            const int32_t *tokens, int32_t n_prompt, int32_t n_tokens)
{
    int32_t best = -1;
    double best_logit = -INFINITY;
    for (int32_t id = 0; id < VOCAB_SIZE; id++) {
        int32_t n_anywhere = 0, n_in_output = 0;
        for (int32_t i = 0; i < n_tokens; i++) {
            n_anywhere += tokens[i] == id;
            n_in_output += tokens[i] == id && i >= n_prompt;
        }
        double logit = (double)logits[id] + biases[id];
        if (n_anywhere > 0)
            logit = logit > 0 ? logit / r->repetition_penalty : logit * r->repetition_penalty;
        logit -= (double)r->frequency_penalty * n_in_output + (n_in_output > 0 ? r->presence_penalty : 0);
        if (mask >> id & 1 && logit > best_logit) {
            best = id;
            best_logit = logit;
        }
    }
    return best;
}

TEST(masks_biases_and_penalties_follow_their_definition_along_a_sequence)
{
    enum { N_PROMPT = 3, N_RESUMED = 5, LENGTH = 16 };
    for (int trial = 0; trial < 200; trial++) {
        int32_t tokens[LENGTH], slot_tokens[2];
        for (int32_t i = 0; i < N_RESUMED; i++)
            tokens[i] = random_below(VOCAB_SIZE);
        token_count counts[2][VOCAB_SIZE] = {0};
        count_tokens(counts[1], VOCAB_SIZE, tokens, N_PROMPT, N_RESUMED);

        sample_request request = {.slot = 1, .token = SAMPLE_TOKEN, .top_p = 1, .mask = 2, .first_bias = 1};
        request.repetition_penalty = random_between(0.5F, 2);
        request.frequency_penalty = random_between(-1, 2);
        request.presence_penalty = random_between(-2, 2);
        logit_bias listed[1 + VOCAB_SIZE] = {{0, INFINITY}};
        float biases[VOCAB_SIZE] = {0};
        for (int32_t id = 0; id < VOCAB_SIZE; id++)
            if (random_below(2))
                listed[1 + request.n_biases++] = (logit_bias){id, biases[id] = random_between(-3, 3)};

        for (int32_t n = N_RESUMED; n < LENGTH; n++) {
            float logits[VOCAB_SIZE];
            double total = 0;
            for (int32_t id = 0; id < VOCAB_SIZE; id++) {
                logits[id] = random_between(-4, 4);
                total += exp((double)logits[id]);
            }
            uint32_t masks[] = {0, 1 + random_below((1 << VOCAB_SIZE) - 1)};
            sample_result result;
            run_op(OP_SAMPLE, &(sample_args){1, VOCAB_SIZE, logits, &request, &result, slot_tokens, masks,
                                             listed, .token_counts = counts[0]});
            tokens[n] = naive_choice(logits, &request, masks[1], biases, tokens, N_PROMPT, n);
            assert_int_equal(result.token, tokens[n]);
            expect_within(result.logprob, logits[tokens[n]] - log(total), 1e-5);
        }
    }
}

TEST(infinite_biases_ban_and_force_but_yield_to_the_mask)
{
    static const logit_bias biases[] = {{1, -INFINITY}, {2, INFINITY}};
    static const uint32_t masks[] = {1 << 1 | 1 << 5, 1 << 1, 0};
    static const int32_t chosen[] = {2, 5, 1};
    sample_request requests[] = {PLAIN, PLAIN, PLAIN, PLAIN};
    for (int32_t row = 0; row < 4; row++) {
        requests[row].mask = row;
        requests[row].n_biases = COUNT_OF(biases);
    }
    sample_result results[4];
    run_op(OP_SAMPLE, &(sample_args){4, VOCAB_SIZE, logits_of_shares(4), requests, results, .masks = masks,
                                     .biases = biases});
    for (int32_t row = 0; row < 3; row++)
        assert_true(results[row].token == chosen[row] && !results[row].is_broken);
    assert_true(results[3].is_broken);
}

TEST(a_vanishing_temperature_takes_the_likeliest_token)
{
    sample_request requests[] = {PLAIN, PLAIN};
    requests[0].temperature = 0;
    requests[0].slot = 2;
    requests[1].temperature = 1e-44F;
    float *logits = logits_of_shares(2);
    logits[5] = logits[1];
    int32_t slots[] = {-7, -7, -7};
    sample_result *results = sample(logits, requests, 2, slots);
    assert_true(results[0].token == 1 && results[1].token == 1);
    assert_true(slots[0] == -7 && slots[1] == -7 && slots[2] == 1);
}

TEST(log_probabilities_are_of_the_raw_logits)
{
    static const int32_t best_first[] = {1, 3, 4, 5};
    sample_request request = PLAIN;
    request.token = 2;
    request.n_top = COUNT_OF(best_first);
    request.temperature = 0.3F;
    request.top_k = 1;
    sample_result *result = sample(logits_of_shares(1), &request, 1, NULL);
    assert_true(result->token == 2 && !result->is_broken);
    expect_float(result->logprob, log(SHARES[2]));
    for (int32_t i = 0; i < request.n_top; i++) {
        assert_int_equal(result->top_ids[i], best_first[i]);
        expect_float(result->top_logprobs[i], log(SHARES[best_first[i]]));
    }
}

TEST(a_broken_row_is_flagged_and_spares_its_neighbours)
{
    sample_request requests[] = {PLAIN, PLAIN, PLAIN, PLAIN};
    float *logits = logits_of_shares(4);
    logits[0] = NAN;
    logits[VOCAB_SIZE + 6] = INFINITY;
    logits[2 * VOCAB_SIZE + 3] = -INFINITY;
    sample_result *results = sample(logits, requests, 4, NULL);
    for (int i = 0; i < 4; i++) {
        assert_int_equal(results[i].is_broken, i < 3);
        assert_in_range(results[i].token, 0, VOCAB_SIZE - 1);
    }
}

TEST(noise_is_finite_at_both_ends)
{
    expect_within(gumbel_from_bits(0), 22.9, 0.1);
    expect_within(gumbel_from_bits(UINT32_MAX), -2.85, 0.05);
}

TEST(fill_is_uniform_and_the_same_in_every_format)
{
    enum { COUNT = 50001, N_BINS = 10 };
    float *values = poisoned(COUNT * sizeof(float)), *others = poisoned(COUNT * sizeof(float));
    bf16 *halves = poisoned(COUNT * sizeof(bf16));
    uint8_t *codes = poisoned(COUNT);
    run_op(OP_FILL, &(fill_args){values, COUNT, FORMAT_F32, 5, -3, 7, 0});
    run_op(OP_FILL, &(fill_args){halves, COUNT, FORMAT_BF16, 5, -3, 7, 0});
    run_op(OP_FILL, &(fill_args){codes, COUNT, FORMAT_FP8_BLOCK, 5, -3, 7, 0});
    run_op(OP_FILL, &(fill_args){others, COUNT, FORMAT_F32, 6, -3, 7, 0});

    double bins[N_BINS] = {0}, covariance = 0;
    for (int32_t i = 0; i < COUNT; i++) {
        assert_true(values[i] >= -3 && values[i] < 7);
        assert_true(halves[i] == bf16_from_float(values[i]) && codes[i] == fp8_from_float(values[i]));
        bins[(int)(values[i] + 3.0)]++;
        covariance += (values[i] - 2.0) * (others[i] - 2.0) / COUNT;
    }
    for (int i = 0; i < N_BINS; i++)
        expect_within(bins[i], (double)COUNT / N_BINS, 270);
    expect_within(covariance, 0, 0.15);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(draws_follow_the_tempered_distribution),
        WITH_FIXTURE(top_k_cuts_before_top_p_and_ties_keep_the_lowest_id),
        WITH_FIXTURE(min_p_cuts_after_the_temperature_and_before_top_p),
        WITH_FIXTURE(masks_biases_and_penalties_follow_their_definition_along_a_sequence),
        WITH_FIXTURE(infinite_biases_ban_and_force_but_yield_to_the_mask),
        WITH_FIXTURE(a_vanishing_temperature_takes_the_likeliest_token),
        WITH_FIXTURE(log_probabilities_are_of_the_raw_logits),
        WITH_FIXTURE(a_broken_row_is_flagged_and_spares_its_neighbours),
        WITH_FIXTURE(noise_is_finite_at_both_ends),
        WITH_FIXTURE(fill_is_uniform_and_the_same_in_every_format),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
