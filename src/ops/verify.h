/* The per-sequence work of `feed` and `accept`, the two ends of a verify step, and of `rewind`, which starts
 * the step after one. They only move integers, so every back end shares this code. */
#pragma once

#include "ops/sampling.h"

HOST_DEVICE void feed_sequence(const feed_args *a, int32_t index)
{
    batch_seq seq = a->batch.seqs[index];
    for (int32_t i = 1; i < seq.n_tokens; i++)
        if (a->tokens[seq.first_row + i] == TOKEN_FROM_SLOT)
            a->tokens[seq.first_row + i] = a->drafts[(i - 1) * a->n_slots + seq.slot];
}

HOST_DEVICE void move_draft_steps_back(const draft_steps *steps, int32_t index, int32_t n_rejected)
{
    for (int32_t at = index; at < steps->n_steps * steps->n_seqs; at += steps->n_seqs) {
        if (steps->token_info[at].slot == NO_SLOT)
            return;
        steps->seqs[at].position -= n_rejected;
        steps->token_info[at].position -= n_rejected;
        steps->requests[at].position -= n_rejected;
    }
}

HOST_DEVICE void accept_sequence(const accept_args *a, int32_t index)
{
    batch_seq seq = a->seqs[index];
    if (seq.slot == NO_SLOT)
        return;
    int32_t last = seq.first_row, end = seq.first_row + seq.n_tokens;
    int32_t stop = seq.first_row + a->stop_positions[index] - seq.position;
    while (last + 1 < end && last + 1 != stop && !a->results[last].is_broken &&
           a->results[last].token == a->tokens[last + 1])
        last++;
    for (int32_t row = seq.first_row; row <= last; row++)
        a->next_tokens[row] = a->results[row].token;
    if (has_penalties(&a->requests[seq.first_row]))
        for (int32_t row = seq.first_row; row <= last; row++)
            count_token(a->token_counts + (int64_t)seq.slot * a->vocab_size, a->results[row].token);
    for (int32_t row = last + 1; row < end; row++)
        a->token_info[row].slot = NO_SLOT;
    a->slot_tokens[seq.slot] = a->results[last].token;
    a->seqs[index].n_tokens = last + 1 - seq.first_row;
    a->steps.last_rows[index] -= end - 1 - last;
    move_draft_steps_back(&a->steps, index, end - 1 - last);
}

HOST_DEVICE void rewind_sequence(const rewind_args *a, int32_t index)
{
    if (a->earlier_indices[index] == NO_EARLIER_SEQ)
        return;
    batch_seq seq = a->seqs[index], earlier = a->earlier_seqs[a->earlier_indices[index]];
    int32_t n_rejected = seq.position - (earlier.position + earlier.n_tokens);
    a->seqs[index].position -= n_rejected;
    if (a->second_seqs)
        a->second_seqs[index].position -= n_rejected;
    for (int32_t row = seq.first_row; row < seq.first_row + seq.n_tokens; row++) {
        a->token_info[row].position -= n_rejected;
        a->requests[row].position -= n_rejected;
    }
    move_draft_steps_back(&a->steps, index, n_rejected);
}
