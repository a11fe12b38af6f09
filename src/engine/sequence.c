#include "engine/sequence.h"

#include <stdlib.h>

void sequence_init(sequence *seq, const int32_t *prompt, int32_t n_prompt, int32_t max_tokens)
{
    *seq = (sequence){
        .n_prompt = n_prompt,
        .max_length = n_prompt + max_tokens,
        .sampling = {.n_top = NO_LOGPROBS, .top_p = 1},
        .prompt_n_top = NO_LOGPROBS,
        .n_known = n_prompt,
        .slot = NO_SLOT,
    };
    seq->tokens = xcalloc((size_t)seq->max_length, sizeof *seq->tokens);
    seq->pages = xcalloc((size_t)pages_for(sequence_max_rows(seq)), sizeof *seq->pages);
    memcpy(seq->tokens, prompt, (size_t)n_prompt * sizeof *prompt);
}

void sequence_destroy(sequence *seq)
{
    free(seq->tokens);
    free(seq->pages);
}
