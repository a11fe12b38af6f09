/* The per-sequence work of `feed` and `accept`, the two ends of a verify step. They only move integers, so
 * every back end shares this code. */
#pragma once

#include "ops/sampling.h"

HOST_DEVICE void feed_sequence(const feed_args *a, int32_t index)
{
    batch_seq seq = a->batch.seqs[index];
    for (int32_t i = 1; i < seq.n_tokens; i++)
        if (a->tokens[seq.first_row + i] == TOKEN_FROM_SLOT)
            a->tokens[seq.first_row + i] = a->drafts[(i - 1) * a->n_slots + seq.slot];
}

HOST_DEVICE void move_draft_steps_back(const accept_args *a, int32_t index, int32_t n_rejected)
{
    a->steps.last_rows[index] -= n_rejected;
    for (int32_t at = index; at < a->steps.n_steps * a->steps.n_seqs; at += a->steps.n_seqs) {
        if (a->steps.token_info[at].slot == NO_SLOT)
            return;
        a->steps.seqs[at].position -= n_rejected;
        a->steps.token_info[at].position -= n_rejected;
        a->steps.requests[at].position -= n_rejected;
    }
}

HOST_DEVICE void accept_sequence(const accept_args *a, int32_t index)
{
    batch_seq seq = a->seqs[index];
    if (seq.slot == NO_SLOT)
        return;
    int32_t last = seq.first_row, end = seq.first_row + seq.n_tokens;
    while (last + 1 < end && !a->results[last].is_broken && a->results[last].token == a->tokens[last + 1])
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
    move_draft_steps_back(a, index, end - 1 - last);
}
