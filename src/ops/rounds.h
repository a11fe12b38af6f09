/* One sequence's part of `feed` and of `accept`, which only move integers, on every back end. */
#pragma once

#include "ops/ops.h"

HOST_DEVICE void feed_sequence(const feed_args *a, int32_t index)
{
    batch_seq seq = a->batch.seqs[index];
    for (int32_t i = 1; i < seq.n_rows; i++)
        a->tokens[seq.first_row + i] = a->drafts[(i - 1) * a->n_slots + seq.slot];
}

HOST_DEVICE void move_draft_steps_back(const accept_args *a, int32_t index, int32_t n_rejected)
{
    a->steps.last_rows[index] -= n_rejected;
    for (int32_t at = index; at < a->steps.n_steps * a->n_seqs; at += a->n_seqs) {
        if (a->steps.rows[at].slot == NO_SLOT)
            return;
        a->steps.seqs[at].position -= n_rejected;
        a->steps.rows[at].position -= n_rejected;
        a->steps.requests[at].position -= n_rejected;
    }
}

HOST_DEVICE void accept_sequence(const accept_args *a, int32_t index)
{
    batch_seq seq = a->seqs[index];
    if (seq.slot == NO_SLOT)
        return;
    int32_t last = seq.first_row, end = seq.first_row + seq.n_rows;
    while (last + 1 < end && !a->results[last].is_broken && a->results[last].token == a->tokens[last + 1])
        last++;
    for (int32_t row = seq.first_row; row <= last; row++)
        a->next_tokens[row] = a->results[row].token;
    for (int32_t row = last + 1; row < end; row++)
        a->rows[row].slot = NO_SLOT;
    a->slot_tokens[seq.slot] = a->results[last].token;
    a->seqs[index].n_rows = last + 1 - seq.first_row;
    move_draft_steps_back(a, index, end - 1 - last);
}
