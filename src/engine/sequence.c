#include "engine/sequence.h"

#include "base/error.h"

#include <stdlib.h>

void sequence_init(sequence *seq, const int32_t *prompt, int32_t n_prompt, int32_t max_tokens)
{
    *seq = (sequence){
        .n_prompt = n_prompt,
        .max_length = n_prompt + max_tokens,
        .sampling = {.n_top = NO_LOGPROBS, .top_p = 1},
        .prompt_n_top = NO_LOGPROBS,
        .masked_from = NEVER_MASKED,
        .n_known = n_prompt,
        .slot = NO_SLOT,
        .turn_snapshot = NO_SLOT,
    };
    seq->tokens = xcalloc((size_t)seq->max_length, sizeof *seq->tokens);
    seq->pages = xcalloc((size_t)pages_for(sequence_max_rows(seq)), sizeof *seq->pages);
    memcpy(seq->tokens, prompt, (size_t)n_prompt * sizeof *prompt);
}

void sequence_destroy(sequence *seq)
{
    free(seq->tokens);
    free(seq->pages);
    free(seq->keys);
    free(seq->biases);
}

void sequence_enable_caching(sequence *seq, span salt, int32_t lookahead)
{
    seq->keys = xcalloc((size_t)pages_for(seq->max_length), sizeof *seq->keys);
    seq->salt_key = prefix_key_of_salt(salt);
    seq->lookahead = lookahead;
    sequence_keys(seq, sequence_known_pages(seq));
}

const prefix_key *sequence_keys(sequence *seq, int32_t n_pages)
{
    INVARIANT(n_pages <= sequence_known_pages(seq));
    for (; seq->n_keys < n_pages; seq->n_keys++) {
        const prefix_key *before = seq->n_keys > 0 ? &seq->keys[seq->n_keys - 1] : &seq->salt_key;
        const int32_t *tokens = seq->tokens + (size_t)seq->n_keys * PAGE_TOKENS;
        seq->keys[seq->n_keys] = prefix_key_extend(before, tokens, PAGE_TOKENS + seq->lookahead);
    }
    return seq->keys;
}
