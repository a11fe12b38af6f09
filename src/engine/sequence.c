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
    /* Neither these nor the keys are cleared, so that only the part that is used becomes resident. */
    seq->tokens = xmalloc((size_t)seq->max_length * sizeof *seq->tokens);
    seq->pages = xmalloc((size_t)pages_for(sequence_max_rows(seq)) * sizeof *seq->pages);
    memcpy(seq->tokens, prompt, (size_t)n_prompt * sizeof *prompt);
}

void sequence_destroy(sequence *seq)
{
    free(seq->tokens);
    free(seq->pages);
    free(seq->keys);
    free(seq->biases);
    for (int32_t i = 0; i < seq->n_pictures; i++)
        picture_release(seq->pictures[i].picture);
    free(seq->pictures);
}

void sequence_set_pictures(sequence *seq, const glim_placed_picture *pictures, int32_t n_pictures)
{
    seq->pictures = n_pictures > 0 ? xcalloc((size_t)n_pictures, sizeof *pictures) : NULL;
    seq->n_pictures = n_pictures;
    for (int32_t i = 0; i < n_pictures; i++)
        seq->pictures[i] = (glim_placed_picture){picture_retain(pictures[i].picture), pictures[i].position};
}

int32_t sequence_picture_from(const sequence *seq, int32_t position)
{
    int32_t low = 0, high = seq->n_pictures;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (seq->pictures[middle].position + grid_tokens(seq->pictures[middle].picture->grid) <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static prefix_key with_pictures(const sequence *seq, prefix_key before, int32_t page)
{
    for (int32_t i = sequence_picture_from(seq, page * PAGE_TOKENS);
         i < seq->n_pictures && seq->pictures[i].position < (page + 1) * PAGE_TOKENS; i++)
        before =
            prefix_key_add_picture(&before, &seq->pictures[i].picture->digest, seq->pictures[i].position);
    return before;
}

void sequence_enable_caching(sequence *seq, span salt, int32_t lookahead)
{
    seq->keys = xmalloc((size_t)pages_for(seq->max_length) * sizeof *seq->keys);
    seq->salt_key = prefix_key_of_salt(salt);
    seq->lookahead = lookahead;
    sequence_keys(seq, sequence_known_pages(seq));
}

const prefix_key *sequence_keys(sequence *seq, int32_t n_pages)
{
    INVARIANT(n_pages <= sequence_known_pages(seq));
    for (; seq->n_keys < n_pages; seq->n_keys++) {
        prefix_key before =
            with_pictures(seq, seq->n_keys > 0 ? seq->keys[seq->n_keys - 1] : seq->salt_key, seq->n_keys);
        const int32_t *tokens = seq->tokens + (size_t)seq->n_keys * PAGE_TOKENS;
        seq->keys[seq->n_keys] = prefix_key_extend(&before, tokens, PAGE_TOKENS + seq->lookahead);
    }
    return seq->keys;
}
