/* Prompt lookup, which vLLM calls the ngram method: where a sequence's last tokens have occurred before, in
 * its prompt or its output, the tokens that followed them there are its drafts.
 *
 * The index is a set of hash chains, as in an LZ77 compressor. A search follows a bounded number of links,
 * and no table is ever rebuilt, so no call on the engine's thread takes longer for a longer prompt. */
#pragma once

#include "model/config/config.h"

/* The most memory that the index takes for each token of the prompt and of the output, and besides those. */
enum { LOOKUP_PROMPT_TOKEN_BYTES = 16, LOOKUP_OUTPUT_TOKEN_BYTES = 64, LOOKUP_FIXED_BYTES = 5 << 10 };

typedef struct prompt_lookup prompt_lookup;

/* This indexes the prompt, so call it on the submitting thread. `same_prompt` is null, or the index of
 * another sequence with this prompt, with which it then shares that part. */
prompt_lookup *prompt_lookup_create(lookup_options options, const int32_t *prompt, int32_t n_prompt,
                                    const prompt_lookup *same_prompt);
/* Accepts null. */
void prompt_lookup_free(prompt_lookup *lookup);

/* Finds an earlier occurrence of at least min_match of the last tokens, and returns how many tokens match, or
 * 0. It prefers the longest match, then the one that it found last time, and then the latest. With a match,
 * it writes max_drafts tokens to `drafts`: those that follow the match, less the first n_skipped.
 *
 * `tokens` starts with the prompt, and may only have grown since the last call. */
int32_t prompt_lookup_find(prompt_lookup *lookup, const int32_t *tokens, int32_t n_tokens, int32_t n_skipped,
                           int32_t *drafts);
int32_t prompt_lookup_max_drafts(const prompt_lookup *lookup);
