/* Prompt lookup's index, against a search of every position. */
#include "base/error.h"
#include "engine/scheduler/prompt_lookup.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

static int32_t below(uint64_t *key, int32_t bound)
{
    *key = random_bits(*key, 0);
    return (int32_t)(*key % (uint64_t)bound);
}

/* Random tokens, among which are copies of earlier runs. */
static void write_text(int32_t *tokens, int32_t first, int32_t end, uint64_t key)
{
    for (int32_t i = first, distance = 0; i < end; i++) {
        if (below(&key, 12) == 0)
            distance = i > 0 && below(&key, 2) ? 1 + below(&key, i) : 0;
        tokens[i] = distance > 0 ? tokens[i - distance] : below(&key, 5000);
    }
}

static int32_t match_at(const int32_t *tokens, int32_t n_tokens, int32_t position, int32_t limit)
{
    int32_t length = 0;
    while (length < MIN(position, limit) && tokens[position - 1 - length] == tokens[n_tokens - 1 - length])
        length++;
    return length;
}

/* Whether the drafts are what copying from that position, token by token, would write. */
static bool continues_from(const int32_t *tokens, int32_t n_tokens, int32_t position, const int32_t *drafts,
                           int32_t n_skipped)
{
    int32_t copied[1 + MAX_DRAFTS];
    for (int32_t i = 0; i < n_skipped + MAX_DRAFTS; i++)
        copied[i] = position + i < n_tokens ? tokens[position + i] : copied[position + i - n_tokens];
    return memcmp(copied + n_skipped, drafts, MAX_DRAFTS * sizeof *drafts) == 0;
}

typedef struct {
    int32_t n_searches, n_found;
    int32_t n_hidden; /* matches behind more positions of other n-grams than a search looks at */
} tally;

static void check_search(prompt_lookup *lookup, lookup_options options, const int32_t *tokens,
                         int32_t n_tokens, tally *seen)
{
    int32_t drafts[MAX_DRAFTS], n_skipped = n_tokens % 2, longest = 0;
    int32_t length = prompt_lookup_find(lookup, tokens, n_tokens, n_skipped, drafts);
    bool has_source = false;
    for (int32_t position = 1; position < n_tokens; position++) {
        int32_t here = match_at(tokens, n_tokens, position, MAX(length, options.max_match));
        longest = MAX(longest, here);
        has_source |=
            length > 0 && here >= length && continues_from(tokens, n_tokens, position, drafts, n_skipped);
    }
    assert_true(length == 0 || length >= options.min_match);
    assert_int_equal(has_source, length > 0);
    seen->n_searches++;
    seen->n_found += length > 0;
    seen->n_hidden += (length == 0 && longest >= options.min_match) ||
                      (length < options.max_match && longest >= options.max_match);
}

static void test_every_match_is_real_and_hardly_any_is_missed(void **state)
{
    (void)state;
    enum { LENGTH = 1400 }; /* the output then has three segments */
    tally seen = {0};
    for (uint64_t seed = 0; seed < 20; seed++) {
        uint64_t key = seed;
        lookup_options options = {.max_drafts = MAX_DRAFTS, .min_match = 1 + below(&key, 5)};
        options.max_match = options.min_match + (seed % 3 == 0 ? 0 : below(&key, 40));
        int32_t tokens[2][LENGTH], n_prompt = seed == 0 ? 1 : 1 + below(&key, 300);
        write_text(tokens[0], 0, LENGTH, key);
        memcpy(tokens[1], tokens[0], sizeof tokens[0]);
        write_text(tokens[1], n_prompt, LENGTH, key + 1);

        /* The second sample shares the prompt's index, and outlives the first. */
        prompt_lookup *samples[2] = {prompt_lookup_create(options, tokens[0], n_prompt, NULL)};
        samples[1] = prompt_lookup_create(options, tokens[1], n_prompt, samples[0]);
        for (int32_t i = 0; i < 2; i++) {
            for (int32_t n_tokens = n_prompt; n_tokens <= LENGTH; n_tokens += below(&key, 16))
                check_search(samples[i], options, tokens[i], n_tokens, &seen);
            prompt_lookup_free(samples[i]);
        }
    }
    print_message("%d searches, %d matches, %d hidden\n", seen.n_searches, seen.n_found, seen.n_hidden);
    assert_in_range(seen.n_found, seen.n_searches / 5, seen.n_searches * 4 / 5);
    assert_true(seen.n_hidden <= seen.n_found / 200);
}

/* The prompt ends as it began, and the last two of those tokens also occur all through it. */
static void test_a_long_match_is_found_behind_a_million_tokens_of_short_ones(void **state)
{
    (void)state;
    enum { LENGTH = 1 << 20, MATCH = 8 };
    int32_t *tokens = xmalloc(LENGTH * sizeof *tokens), drafts[2];
    for (int32_t i = 0; i < LENGTH; i++)
        tokens[i] = i % 4 < 2 ? i : i % 4;
    memcpy(tokens + LENGTH - MATCH, tokens, MATCH * sizeof *tokens);
    lookup_options options = {.max_drafts = 2, .min_match = 2, .max_match = MATCH};
    prompt_lookup *lookup = prompt_lookup_create(options, tokens, LENGTH, NULL);
    assert_int_equal(prompt_lookup_find(lookup, tokens, LENGTH, 0, drafts), MATCH);
    assert_int_equal(drafts[0], MATCH);
    assert_int_equal(drafts[1], MATCH + 1);
    prompt_lookup_free(lookup);
    free(tokens);
}

/* Code has many lines that start alike, so the latest occurrence of a few tokens is often the wrong one. */
static void test_a_copy_keeps_to_its_source(void **state)
{
    (void)state;
    enum { RUN = 100, N_PROMPT = 2 * RUN, SHARED_FROM = 20, SHARED_UNTIL = 80 };
    int32_t tokens[3 * RUN], draft;
    for (int32_t i = 0; i < RUN; i++) {
        tokens[i] = tokens[N_PROMPT + i] = i;
        tokens[RUN + i] = i >= SHARED_FROM && i < SHARED_UNTIL ? i : RUN + i;
    }
    lookup_options options = {.max_drafts = 1, .min_match = 3, .max_match = 3};
    prompt_lookup *lookup = prompt_lookup_create(options, tokens, N_PROMPT, NULL);
    for (int32_t n_tokens = N_PROMPT + 3; n_tokens < 3 * RUN; n_tokens++) {
        assert_true(prompt_lookup_find(lookup, tokens, n_tokens, 0, &draft) > 0);
        assert_int_equal(draft, tokens[n_tokens]);
    }
    prompt_lookup_free(lookup);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_match_is_real_and_hardly_any_is_missed),
        cmocka_unit_test(test_a_long_match_is_found_behind_a_million_tokens_of_short_ones),
        cmocka_unit_test(test_a_copy_keeps_to_its_source),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
