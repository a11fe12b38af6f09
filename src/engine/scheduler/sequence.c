#include "engine/scheduler/sequence.h"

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
        .n_tokens = n_prompt,
        .call_start_id = GLIM_NO_TOKEN,
        .prefill_limit = INT32_MAX,
        .slot = NO_SLOT,
        .output_snapshot = NO_SLOT,
    };
    /* These arrays and the keys are not cleared, so that only the part that is used becomes resident. */
    seq->tokens = xmalloc((size_t)seq->max_length * sizeof *seq->tokens);
    seq->pages = xmalloc((size_t)pages_for(sequence_max_inputs(seq)) * sizeof *seq->pages);
    memcpy(seq->tokens, prompt, (size_t)n_prompt * sizeof *prompt);
}

void sequence_destroy(sequence *seq)
{
    free(seq->tokens);
    free(seq->pages);
    free(seq->keys);
    buffer_free(&seq->salt);
    free(seq->biases);
    prompt_lookup_free(seq->drafts.lookup);
    for (int32_t i = 0; i < seq->n_images; i++)
        vision_image_release(seq->images[i].picture);
    free(seq->images);
    sequence_leave_group(seq);
}

void sequence_leave_group(sequence *seq)
{
    if (seq->group && --seq->group->n_members == 0)
        free(seq->group);
    seq->group = NULL;
}

void sequence_join_group(sequence *seq, sequence_group **group)
{
    if (!*group)
        *group = xcalloc(1, sizeof **group);
    seq->group = *group;
    seq->group->n_members++;
}

void sequence_set_images(sequence *seq, const glim_placed_picture *images, int32_t n_images)
{
    seq->images = n_images > 0 ? xcalloc((size_t)n_images, sizeof *images) : NULL;
    seq->n_images = n_images;
    for (int32_t i = 0; i < n_images; i++)
        seq->images[i] = (glim_placed_picture){vision_image_retain(images[i].picture), images[i].position};
}

int32_t sequence_image_from(const sequence *seq, int32_t position)
{
    int32_t low = 0, high = seq->n_images;
    while (low < high) {
        int32_t middle = (low + high) / 2;
        if (seq->images[middle].position + image_grid_tokens(seq->images[middle].picture->grid) <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int32_t sequence_new_image_tokens(const sequence *seq, int32_t first, int32_t end)
{
    int32_t n_tokens = 0;
    for (int32_t i = sequence_image_from(seq, first); i < seq->n_images && seq->images[i].position < end; i++)
        if (seq->images[i].position >= first)
            n_tokens += image_grid_tokens(seq->images[i].picture->grid);
    return n_tokens;
}

static block_hash with_images(const sequence *seq, block_hash before, int32_t page)
{
    for (int32_t i = sequence_image_from(seq, page * PAGE_TOKENS);
         i < seq->n_images && seq->images[i].position < (page + 1) * PAGE_TOKENS; i++)
        before = block_hash_add_image(&before, &seq->images[i].picture->digest, seq->images[i].position);
    return before;
}

void sequence_enable_caching(sequence *seq, span salt, span tenant, int32_t lookahead,
                             const sequence *same_prompt)
{
    seq->keys = xmalloc((size_t)pages_for(seq->max_length) * sizeof *seq->keys);
    if (salt.length > 0)
        buffer_append(&seq->salt, salt.data, salt.length);
    block_hash of_salt = block_hash_of_salt(salt);
    seq->salt_key = block_hash_add_tenant(&of_salt, tenant);
    seq->lookahead = lookahead;
    if (same_prompt) {
        seq->n_keys = same_prompt->n_keys;
        memcpy(seq->keys, same_prompt->keys, (size_t)same_prompt->n_keys * sizeof *seq->keys);
    }
    sequence_keys(seq, sequence_known_pages(seq));
}

void sequence_disable_caching(sequence *seq)
{
    free(seq->keys);
    seq->keys = NULL;
    seq->n_keys = 0;
    seq->n_published = 0;
}

const block_hash *sequence_keys(sequence *seq, int32_t n_pages)
{
    INVARIANT(n_pages <= sequence_known_pages(seq));
    for (; seq->n_keys < n_pages; seq->n_keys++) {
        block_hash before =
            with_images(seq, seq->n_keys > 0 ? seq->keys[seq->n_keys - 1] : seq->salt_key, seq->n_keys);
        const int32_t *tokens = seq->tokens + (size_t)seq->n_keys * PAGE_TOKENS;
        seq->keys[seq->n_keys] = block_hash_extend(&before, tokens, PAGE_TOKENS + seq->lookahead);
    }
    return seq->keys;
}

page_contents *sequence_describe_page(const sequence *seq, int32_t page)
{
    int32_t start = page * PAGE_TOKENS, n_tokens = PAGE_TOKENS + seq->lookahead;
    size_t token_bytes = (size_t)n_tokens * sizeof *seq->tokens;
    page_contents *contents = xmalloc(sizeof *contents + token_bytes);
    *contents = (page_contents){.has_parent = page > 0, .n_tokens = n_tokens};
    memcpy(contents->tokens, seq->tokens + start, token_bytes);
    if (page > 0)
        contents->parent = seq->keys[page - 1];
    else if (seq->salt.length > 0)
        buffer_append(&contents->salt, seq->salt.data, seq->salt.length);
    for (int32_t i = sequence_image_from(seq, start);
         i < seq->n_images && seq->images[i].position < start + PAGE_TOKENS; i++) {
        page_image image = {.digest = seq->images[i].picture->digest,
                            .offset = seq->images[i].position - start};
        buffer_append(&contents->images, &image, sizeof image);
    }
    return contents;
}
