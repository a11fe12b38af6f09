#include "engine/batch.h"

#include "base/error.h"

enum { ARRAY_ALIGNMENT = 16 };

static void *next_array(uint8_t *block, size_t *n_bytes, int32_t count, size_t item_bytes)
{
    size_t start = ROUND_UP(*n_bytes, ARRAY_ALIGNMENT);
    *n_bytes = start + (size_t)count * item_bytes;
    return block ? block + start : NULL;
}

batch batch_at(void *block, batch_counts counts)
{
    batch b = {.counts = counts, .n_bytes = sizeof counts};
    b.requests = next_array(block, &b.n_bytes, counts.n_outputs, sizeof *b.requests);
    b.output_rows = next_array(block, &b.n_bytes, counts.n_outputs, sizeof *b.output_rows);
    b.seqs = next_array(block, &b.n_bytes, counts.n_seqs, sizeof *b.seqs);
    b.rows = next_array(block, &b.n_bytes, counts.n_rows, sizeof *b.rows);
    b.tokens = next_array(block, &b.n_bytes, counts.n_rows, sizeof *b.tokens);
    b.paused_seqs = next_array(block, &b.n_bytes, counts.n_pauses > 0 ? counts.n_seqs : 0, sizeof *b.seqs);
    b.resumed_seqs = next_array(block, &b.n_bytes, counts.n_pauses, sizeof *b.seqs);
    b.pause_copies = next_array(block, &b.n_bytes, counts.n_pauses, sizeof *b.pause_copies);
    b.pages = next_array(block, &b.n_bytes, counts.n_pages, sizeof *b.pages);
    return b;
}

size_t batch_bytes(batch_counts counts)
{
    return batch_at(NULL, counts).n_bytes;
}

batch_view batch_view_of(const batch *b)
{
    return (batch_view){
        .n_rows = b->counts.n_rows,
        .n_seqs = b->counts.n_seqs,
        .n_generating = b->counts.n_generating,
        .max_length = b->counts.max_length,
        .seqs = b->seqs,
        .rows = b->rows,
        .pages = b->pages,
    };
}

recurrence_pause batch_pause_of(const batch *b, const batch *on_host)
{
    return (recurrence_pause){
        .n_seqs = b->counts.n_pauses,
        .first_row = b->counts.first_resumed_row,
        .n_rows = b->counts.n_resumed_rows,
        .before = b->paused_seqs,
        .after = b->resumed_seqs,
        .copies = on_host->pause_copies,
    };
}

static batch_counts count_step(const step *planned, int32_t n_padding)
{
    batch_counts counts = {
        .n_rows = planned->n_rows + n_padding,
        .n_seqs = planned->n_items + n_padding,
        .n_generating = planned->n_generating + n_padding,
        .max_length = 1,
        .n_outputs = planned->n_outputs + n_padding,
    };
    int32_t end_row = 0;
    for (int32_t i = 0; i < planned->n_items; i++) {
        const step_item *item = &planned->items[i];
        int32_t length = item->position + item->n_rows;
        counts.max_length = MAX(counts.max_length, length);
        counts.n_pages += pages_for(length);
        end_row += item->n_rows;
        if (item->inner_snapshot == NO_SLOT)
            continue;
        if (counts.n_pauses++ == 0)
            counts.first_resumed_row = end_row - (length - item->inner_position);
        counts.n_resumed_rows = end_row - counts.first_resumed_row;
    }
    return counts;
}

/* What the logits of the row before `position` are for. */
static sample_request request_for(const step_item *item, int32_t position)
{
    const sequence *seq = item->seq;
    if (position < seq->n_prompt)
        return (sample_request){.position = position,
                                .slot = NO_SLOT,
                                .token = seq->tokens[position],
                                .n_top = seq->prompt_n_top,
                                .top_p = 1};
    sample_request request = seq->sampling;
    request.position = position;
    request.slot = seq->slot;
    request.token = SAMPLE_TOKEN;
    request.mask = item->mask;
    request.first_bias = seq->slot * MAX_SEQUENCE_BIASES;
    if (position < seq->min_length) {
        request.first_bias += request.n_biases;
        request.n_biases = seq->n_early_biases;
    }
    return request;
}

/* `done` counts what has been written so far. */
static void write_item(const batch *b, batch_counts *done, const step_item *item)
{
    const sequence *seq = item->seq;
    int32_t end = item->position + item->n_rows;
    b->seqs[done->n_seqs] = (batch_seq){done->n_rows, item->n_rows, item->position, seq->slot};
    for (int32_t position = item->position; position < end; position++) {
        int32_t row = done->n_rows++;
        b->rows[row] = (batch_row){done->n_seqs, position, seq->slot, done->n_pages};
        b->tokens[row] = position < seq->n_known ? seq->tokens[position] : TOKEN_FROM_SLOT;
        if (position >= end - item->n_outputs) {
            b->output_rows[done->n_outputs] = row;
            b->requests[done->n_outputs++] = request_for(item, position + 1);
        }
    }
    memcpy(b->pages + done->n_pages, seq->pages, (size_t)pages_for(end) * sizeof *b->pages);
    done->n_pages += pages_for(end);
    done->n_seqs++;
}

static void write_pauses(const batch *b, const step *planned)
{
    memcpy(b->paused_seqs, b->seqs, (size_t)b->counts.n_seqs * sizeof *b->seqs);
    for (int32_t i = 0, n_pauses = 0; i < planned->n_items; i++) {
        const step_item *item = &planned->items[i];
        if (item->inner_snapshot == NO_SLOT)
            continue;
        int32_t n_before = b->paused_seqs[i].n_rows = item->inner_position - item->position;
        b->resumed_seqs[n_pauses] = (batch_seq){b->seqs[i].first_row + n_before - b->counts.first_resumed_row,
                                                item->n_rows - n_before, item->inner_position, item->slot};
        b->pause_copies[n_pauses++] = (state_copy){.to = item->inner_snapshot, .from = item->slot};
    }
}

static void write_padding(const batch *b, int32_t row)
{
    b->seqs[row] = (batch_seq){.first_row = row, .n_rows = 1, .slot = NO_SLOT};
    b->rows[row] = (batch_row){.seq = row, .slot = NO_SLOT};
    b->tokens[row] = 0;
    b->output_rows[row] = row;
    b->requests[row] =
        (sample_request){.slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};
}

batch batch_write(void *block, const step *planned, int32_t n_padding)
{
    INVARIANT(n_padding == 0 || planned->n_generating == planned->n_items);
    batch b = batch_at(block, count_step(planned, n_padding));
    memcpy(block, &b.counts, sizeof b.counts);
    batch_counts done = {0};
    for (int32_t i = 0; i < planned->n_items; i++)
        write_item(&b, &done, &planned->items[i]);
    for (int32_t row = done.n_rows; row < b.counts.n_rows; row++)
        write_padding(&b, row);
    if (b.counts.n_pauses > 0)
        write_pauses(&b, planned);
    return b;
}
