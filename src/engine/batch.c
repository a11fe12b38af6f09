#include "engine/batch.h"

#include "base/error.h"

enum { ARRAY_ALIGNMENT = 16 };

static void *next_array(uint8_t *block, size_t *n_bytes, int32_t count, size_t item_bytes)
{
    size_t start = ROUND_UP(*n_bytes, ARRAY_ALIGNMENT);
    *n_bytes = start + (size_t)count * item_bytes;
    return block ? block + start : NULL;
}

static void lay_out_drafts(batch *b, void *block)
{
    int32_t n_steps = b->drafts.n_steps = b->counts.max_drafts;
    int32_t n_rows = n_steps > 0 ? b->counts.n_rows : 0, n_seqs = n_steps > 0 ? b->counts.n_seqs : 0;
    b->next_tokens = next_array(block, &b->n_bytes, n_rows, sizeof *b->next_tokens);
    b->all_rows = next_array(block, &b->n_bytes, n_rows, sizeof *b->all_rows);
    b->draft_tokens = next_array(block, &b->n_bytes, n_seqs, sizeof *b->draft_tokens);
    b->drafts.last_rows = next_array(block, &b->n_bytes, n_seqs, sizeof *b->drafts.last_rows);
    b->drafts.seqs = next_array(block, &b->n_bytes, n_steps * n_seqs, sizeof *b->drafts.seqs);
    b->drafts.rows = next_array(block, &b->n_bytes, n_steps * n_seqs, sizeof *b->drafts.rows);
    b->drafts.requests = next_array(block, &b->n_bytes, n_steps * n_seqs, sizeof *b->drafts.requests);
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
    lay_out_drafts(&b, block);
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

batch_view batch_draft_view(const batch *b, int32_t draft)
{
    int32_t n_seqs = b->counts.n_seqs;
    batch_view view = {n_seqs, n_seqs, n_seqs, b->counts.max_length, .pages = b->pages};
    if (b->drafts.seqs) {
        view.seqs = b->drafts.seqs + (int64_t)draft * n_seqs;
        view.rows = b->drafts.rows + (int64_t)draft * n_seqs;
    }
    return view;
}

recurrence_pause batch_pause_of(const batch *b)
{
    return (recurrence_pause){
        .n_seqs = b->counts.n_pauses,
        .first_row = b->counts.first_resumed_row,
        .n_rows = b->counts.n_resumed_rows,
        .before = b->paused_seqs,
        .after = b->resumed_seqs,
        .copies = b->pause_copies,
    };
}

/* The rows that an item needs pages for. */
static int32_t reach_of(const step_item *item)
{
    return item->position + item->n_rows + MAX(item->n_drafts - 1, 0);
}

batch_counts batch_count(const step *planned, int32_t n_padding, int32_t max_drafts)
{
    int32_t run = MAX(planned->round_rows, 1);
    batch_counts counts = {
        .n_rows = planned->n_rows + n_padding * run,
        .n_seqs = planned->n_items + n_padding,
        .n_generating = (planned->n_generating + n_padding) * run,
        .max_length = 1,
        .n_outputs = planned->n_outputs + n_padding * run,
        .max_drafts = max_drafts,
    };
    int32_t end_row = 0;
    for (int32_t i = 0; i < planned->n_items; i++) {
        const step_item *item = &planned->items[i];
        int32_t length = item->position + item->n_rows;
        counts.max_length = MAX(counts.max_length, reach_of(item));
        counts.n_pages += pages_for(reach_of(item));
        end_row += item->n_rows;
        if (item->inner_snapshot == NO_SLOT)
            continue;
        if (counts.n_pauses++ == 0)
            counts.first_resumed_row = end_row - (length - item->inner_position);
        counts.n_resumed_rows = end_row - counts.first_resumed_row;
    }
    return counts;
}

static const sample_request IGNORED_CHOICE = {
    .slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};

/* What the logits of the row before `position` are for. */
static sample_request request_for(const step_item *item, int32_t position, int32_t mask)
{
    const sequence *seq = item->seq;
    if (position < seq->n_prompt || item->is_replay)
        return (sample_request){.position = position,
                                .slot = NO_SLOT,
                                .token = seq->tokens[position],
                                .n_top = seq->prompt_n_top,
                                .top_p = 1};
    sample_request request = seq->sampling;
    request.position = position;
    request.slot = seq->slot;
    request.token = SAMPLE_TOKEN;
    request.mask = mask;
    request.first_bias = seq->slot * MAX_SEQUENCE_BIASES;
    if (position < seq->min_length) {
        request.first_bias += request.n_biases;
        request.n_biases = seq->n_early_biases;
    }
    return request;
}

static int32_t token_at(const sequence *seq, int32_t position)
{
    return position < seq->n_known ? seq->tokens[position] : TOKEN_FROM_SLOT;
}

/* `done` counts what has been written so far. */
static void write_row(const batch *b, batch_counts *done, batch_row place, int32_t token, int32_t next_token)
{
    int32_t row = done->n_rows++;
    b->rows[row] = place;
    b->tokens[row] = token;
    if (b->counts.max_drafts > 0) {
        b->next_tokens[row] = next_token;
        b->all_rows[row] = row;
    }
}

/* For the latest row. */
static void write_output(const batch *b, batch_counts *done, sample_request request)
{
    b->output_rows[done->n_outputs] = done->n_rows - 1;
    b->requests[done->n_outputs++] = request;
}

static void write_padding_rows(const batch *b, batch_counts *done, int32_t n_rows)
{
    for (int32_t i = 0; i < n_rows; i++) {
        write_row(b, done, (batch_row){.seq = done->n_seqs, .slot = NO_SLOT}, 0, 0);
        write_output(b, done, IGNORED_CHOICE);
    }
}

/* A draft is drawn with the noise that will choose the token it guesses. `item` is null for padding. */
static void write_draft_steps(const batch *b, const batch_counts *done, const step_item *item)
{
    int32_t index = done->n_seqs;
    if (b->counts.max_drafts == 0)
        return;
    b->draft_tokens[index] = TOKEN_FROM_SLOT;
    b->drafts.last_rows[index] = done->n_rows - 1;
    for (int32_t i = 0, at = index; i < b->counts.max_drafts; i++, at += b->counts.n_seqs) {
        bool is_made = item && i < item->n_drafts;
        int32_t position = is_made ? item->position + item->n_rows - 1 + i : 0;
        int32_t slot = is_made ? item->slot : NO_SLOT;
        b->drafts.seqs[at] = (batch_seq){index, 1, position, slot};
        b->drafts.rows[at] = (batch_row){index, position, slot, item ? done->n_pages : 0};
        b->drafts.requests[at] = is_made ? request_for(item, position + 2, 0) : IGNORED_CHOICE;
        b->drafts.requests[at].n_top = NO_LOGPROBS;
    }
}

static void write_item(const batch *b, batch_counts *done, const step_item *item, int32_t round_rows)
{
    const sequence *seq = item->seq;
    int32_t end = item->position + item->n_rows, n_pages = pages_for(reach_of(item));
    b->seqs[done->n_seqs] = (batch_seq){done->n_rows, item->n_rows, item->position, seq->slot};
    for (int32_t position = item->position; position < end; position++) {
        write_row(b, done, (batch_row){done->n_seqs, position, seq->slot, done->n_pages},
                  token_at(seq, position), token_at(seq, position + 1));
        if (position < end - item->n_outputs)
            continue;
        int32_t n_earlier = round_rows > 0 ? position - item->position : 0;
        sample_request request = request_for(item, position + 1, item->mask > 0 ? item->mask + n_earlier : 0);
        if (n_earlier > 0)
            request.slot = NO_SLOT;
        write_output(b, done, request);
    }
    write_draft_steps(b, done, item);
    write_padding_rows(b, done, round_rows - item->n_rows);
    memcpy(b->pages + done->n_pages, seq->pages, (size_t)n_pages * sizeof *b->pages);
    done->n_pages += n_pages;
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

static void write_padding_sequence(const batch *b, batch_counts *done, int32_t n_rows)
{
    b->seqs[done->n_seqs] = (batch_seq){.first_row = done->n_rows, .n_rows = 1, .slot = NO_SLOT};
    write_padding_rows(b, done, n_rows);
    write_draft_steps(b, done, NULL);
    done->n_seqs++;
}

batch batch_write(void *block, const step *planned, batch_counts counts)
{
    int32_t n_padding = counts.n_seqs - planned->n_items;
    INVARIANT(n_padding == 0 || planned->n_generating == planned->n_items);
    batch b = batch_at(block, counts);
    memcpy(block, &b.counts, sizeof b.counts);
    batch_counts done = {0};
    for (int32_t i = 0; i < planned->n_items; i++)
        write_item(&b, &done, &planned->items[i], planned->round_rows);
    for (int32_t i = 0; i < n_padding; i++)
        write_padding_sequence(&b, &done, MAX(planned->round_rows, 1));
    if (b.counts.n_pauses > 0)
        write_pauses(&b, planned);
    return b;
}
