#include "engine/worker/batch.h"

#include "base/error.h"
#include "ops/bump_allocator.h"
#include "ops/sampling.h"

/* ---- The layout ---- */

/* A decode step of one sequence has a dozen small arrays, so they are packed tightly. */
static void *take_array(bump_allocator *memory, int64_t count, size_t item_bytes)
{
    return bump_alloc_aligned(memory, count, item_bytes, 16);
}

static int32_t count_verified_tokens(const batch_counts *counts)
{
    return counts->verify_width > 0 ? counts->n_decode_tokens : 0;
}

static int32_t count_verified_seqs(const batch_counts *counts)
{
    return counts->verify_width > 0 ? counts->n_decode_tokens / counts->verify_width : 0;
}

static void lay_out_prefill(batch *b, bump_allocator *memory)
{
    const batch_counts *c = &b->counts;
    int32_t n_seqs = c->n_seqs - count_verified_seqs(c), n_tokens = c->n_tokens - count_verified_tokens(c);
    b->prefill_seqs = take_array(memory, c->verify_width > 0 ? n_seqs : 0, sizeof(batch_seq));
    b->prefill_token_info = take_array(memory, c->verify_width > 0 ? n_tokens : 0, sizeof(batch_token));
    b->seqs_before_snapshots = take_array(memory, c->n_inner_snapshots > 0 ? n_seqs : 0, sizeof(batch_seq));
    b->seqs_after_snapshots = take_array(memory, c->n_inner_snapshots, sizeof(batch_seq));
    b->snapshot_copies = take_array(memory, c->n_inner_snapshots, sizeof(state_copy));
    b->context_pages = take_array(memory, c->n_context_pages, sizeof(int32_t));
    b->context_page_tables = take_array(memory, c->n_context_pages, sizeof(int32_t));
    b->context_token_info = take_array(memory, c->n_context_pages > 0 ? c->n_tokens : 0, sizeof(batch_token));
}

static void lay_out_drafts(batch *b, bump_allocator *memory)
{
    int32_t n_steps = b->counts.max_drafts;
    bool commits = batch_has_commit(&b->counts);
    int64_t n_tokens = commits ? b->counts.n_tokens : 0, n_seqs = commits ? b->counts.n_seqs : 0;
    b->next_tokens = take_array(memory, n_tokens, sizeof *b->next_tokens);
    b->all_rows = take_array(memory, n_tokens, sizeof *b->all_rows);
    b->draft_tokens = take_array(memory, n_seqs, sizeof *b->draft_tokens);
    b->earlier_indices = take_array(memory, n_seqs, sizeof *b->earlier_indices);
    b->stop_positions = take_array(memory, n_seqs, sizeof *b->stop_positions);
    b->drafts.n_steps = n_steps;
    b->drafts.n_seqs = b->counts.n_seqs;
    b->drafts.last_rows = take_array(memory, n_seqs, sizeof *b->drafts.last_rows);
    b->drafts.seqs = take_array(memory, n_steps * n_seqs, sizeof *b->drafts.seqs);
    b->drafts.token_info = take_array(memory, n_steps * n_seqs, sizeof *b->drafts.token_info);
    b->drafts.requests = take_array(memory, n_steps * n_seqs, sizeof *b->drafts.requests);
}

batch batch_at(void *block, batch_counts counts)
{
    bump_allocator memory = {.base = block};
    batch b = {.counts = counts};
    b.token_info = take_array(&memory, counts.n_tokens, sizeof *b.token_info);
    b.requests = take_array(&memory, counts.n_outputs, sizeof *b.requests);
    b.output_rows = take_array(&memory, counts.n_outputs, sizeof *b.output_rows);
    b.seqs = take_array(&memory, counts.n_seqs, sizeof *b.seqs);
    b.tokens = take_array(&memory, counts.n_tokens, sizeof *b.tokens);
    lay_out_prefill(&b, &memory);
    lay_out_drafts(&b, &memory);
    b.n_bytes = memory.n_bytes;
    return b;
}

size_t batch_bytes(batch_counts counts)
{
    return batch_at(NULL, counts).n_bytes;
}

size_t batch_max_bytes(int32_t max_tokens, int32_t max_seqs, int32_t max_drafts, int32_t max_context_pages)
{
    return batch_bytes((batch_counts){.n_tokens = max_tokens,
                                      .n_seqs = max_seqs,
                                      .verify_width = max_drafts > 0 ? 1 + max_drafts : 0,
                                      .n_outputs = max_tokens,
                                      .n_inner_snapshots = max_seqs,
                                      .n_context_pages = max_context_pages,
                                      .max_drafts = max_drafts});
}

/* ---- Views for the model ---- */

batch_view batch_view_of(const batch *b)
{
    return (batch_view){
        .n_tokens = b->counts.n_tokens,
        .n_seqs = b->counts.n_seqs,
        .n_decode_tokens = b->counts.n_decode_tokens,
        .max_length = b->counts.max_length,
        .seqs = b->seqs,
        .token_info = b->token_info,
        .pages = b->page_tables,
        .verify_width = b->counts.verify_width,
    };
}

batch_view batch_unverified_view(const batch *b)
{
    if (b->counts.verify_width == 0)
        return batch_view_of(b);
    return (batch_view){
        .n_tokens = b->counts.n_tokens - count_verified_tokens(&b->counts),
        .n_seqs = b->counts.n_seqs - count_verified_seqs(&b->counts),
        .max_length = b->counts.max_length,
        .seqs = b->prefill_seqs,
        .token_info = b->prefill_token_info,
        .pages = b->page_tables,
    };
}

batch_view batch_draft_view(const batch *b, int32_t draft)
{
    int32_t n_seqs = b->counts.n_seqs;
    batch_view view = {.n_tokens = n_seqs,
                       .n_seqs = n_seqs,
                       .n_decode_tokens = n_seqs,
                       .max_length = b->counts.max_length,
                       .pages = b->page_tables};
    if (b->drafts.seqs) {
        view.seqs = b->drafts.seqs + (int64_t)draft * n_seqs;
        view.token_info = b->drafts.token_info + (int64_t)draft * n_seqs;
    }
    return view;
}

rewind_args batch_rewind_args(const batch *b, const batch_seq *earlier_seqs)
{
    /* Sequences that are not being verified are listed again beside the chunks that a snapshot cuts. */
    bool is_listed_twice = b->counts.verify_width == 0 && b->counts.n_inner_snapshots > 0;
    return (rewind_args){
        .n_tokens = b->counts.n_decode_tokens,
        .n_seqs = b->counts.n_decode_tokens / MAX(b->counts.verify_width, 1),
        .earlier_indices = b->earlier_indices,
        .earlier_seqs = earlier_seqs,
        .seqs = b->seqs,
        .second_seqs = is_listed_twice ? b->seqs_before_snapshots : NULL,
        .token_info = b->token_info,
        .requests = b->requests,
        .steps = b->drafts,
    };
}

mid_chunk_snapshot batch_mid_chunk_snapshot(const batch *b)
{
    return (mid_chunk_snapshot){
        .n_seqs = b->counts.n_inner_snapshots,
        .first_row = b->counts.first_resumed_row,
        .n_tokens = b->counts.n_resumed_rows,
        .before = b->seqs_before_snapshots,
        .after = b->seqs_after_snapshots,
        .copies = b->snapshot_copies,
    };
}

prefill_contexts batch_prefill_contexts(const batch *b)
{
    return (prefill_contexts){
        .n_pages = b->counts.n_context_pages,
        .pages = b->context_pages,
        .token_info = b->context_token_info,
        .page_tables = b->context_page_tables,
    };
}

/* ---- Counting ---- */

/* The length that an item reaches. Each draft but the first takes one more position. */
static int32_t reach_of(const scheduled_seq *item)
{
    return item->position + item->n_tokens + MAX(item->n_drafts - 1, 0);
}

batch_counts batch_count(const scheduler_output *step, batch_padding padding, int32_t max_drafts)
{
    INVARIANT(padding.n_seqs == 0 || step->n_prefill_tokens == 0);
    int32_t n_decode_tokens = (step->n_decodes + padding.n_seqs) * step_decode_width(step);
    batch_counts counts = {
        .n_tokens = n_decode_tokens + step->n_prefill_tokens + padding.n_tokens,
        .n_seqs = step->n_items + padding.n_seqs,
        .n_padding_tokens = padding.n_tokens,
        .n_decode_tokens = n_decode_tokens,
        .max_length = 1,
        .verify_width = step->verify_width,
        .n_outputs = n_decode_tokens,
        .max_drafts = max_drafts,
        .role = step->role,
    };
    int32_t end_row = n_decode_tokens - count_verified_tokens(&counts); /* in the unverified view */
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        counts.max_length = MAX(counts.max_length, reach_of(item));
        if (item->kind != SEQ_PREFILL)
            continue;
        counts.n_outputs += item->n_outputs;
        end_row += item->n_tokens;
        if (item->inner_snapshot == NO_SLOT)
            continue;
        if (counts.n_inner_snapshots++ == 0)
            counts.first_resumed_row = end_row - (item->position + item->n_tokens - item->inner_position);
        counts.n_resumed_rows = end_row - counts.first_resumed_row;
    }
    return counts;
}

int32_t batch_count_context_pages(const scheduler_output *step, int32_t max_pages)
{
    int64_t n_pages = 0;
    for (int32_t i = step->n_decodes; i < step->n_items; i++)
        n_pages += pages_for(step->items[i].position + step->items[i].n_tokens);
    return n_pages <= max_pages ? (int32_t)n_pages : 0;
}

/* ---- Writing ---- */

typedef struct {
    batch b;
    int32_t pages_per_slot;
    int32_t n_tokens, n_seqs, n_outputs; /* written so far */
} batch_writer;

static const sample_request IGNORED_SAMPLE = {
    .slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = NO_LOGPROBS, .top_p = 1};

/* What to do with the logits that predict `position`: score a token that is known, or sample a new one. */
static sample_request request_for(const scheduled_seq *item, int32_t position, int32_t mask)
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
    request.first_scored = request.first_bias + request.n_biases + seq->n_early_biases;
    if (position < seq->min_length) {
        request.first_bias += request.n_biases;
        request.n_biases = seq->n_early_biases;
    }
    return request;
}

static int32_t token_at(const sequence *seq, int32_t position)
{
    return position < seq->n_tokens ? seq->tokens[position] : TOKEN_FROM_SLOT;
}

static void write_token(batch_writer *w, batch_token info, int32_t token, int32_t next_token)
{
    int32_t row = w->n_tokens++;
    w->b.token_info[row] = info;
    w->b.tokens[row] = token;
    if (batch_has_commit(&w->b.counts)) {
        w->b.next_tokens[row] = next_token;
        w->b.all_rows[row] = row;
    }
}

/* Asks for the logits of the token that was written last. */
static void write_output(batch_writer *w, sample_request request)
{
    w->b.output_rows[w->n_outputs] = w->n_tokens - 1;
    w->b.requests[w->n_outputs++] = request;
}

static void write_padding_tokens(batch_writer *w, int32_t n_tokens)
{
    for (int32_t i = 0; i < n_tokens; i++) {
        write_token(w, (batch_token){.seq = w->n_seqs, .slot = NO_SLOT}, 0, 0);
        write_output(w, IGNORED_SAMPLE);
    }
}

/* A draft is sampled with the same noise as the token that it guesses, and its penalties count the drafts
 * before it. */
static sample_request draft_request(const scheduled_seq *item, int32_t draft)
{
    sample_request request = request_for(item, item->position + item->n_tokens + 1 + draft, 0);
    request.n_top = NO_LOGPROBS;
    request.record = RECORD_ONLY;
    if (has_penalties(&request)) {
        request.first_draft = item->slot;
        request.n_drafts = draft;
    }
    return request;
}

/* `item` is null for padding. */
static void write_draft_steps(const batch_writer *w, const scheduled_seq *item)
{
    const batch *b = &w->b;
    int32_t index = w->n_seqs;
    if (!batch_has_commit(&b->counts))
        return;
    b->draft_tokens[index] = TOKEN_FROM_SLOT;
    b->earlier_indices[index] = item && item->is_rewound ? item->earlier_index : NO_EARLIER_SEQ;
    b->stop_positions[index] = item ? item->stop_position : 0;
    b->drafts.last_rows[index] = w->n_tokens - 1;
    for (int32_t i = 0, at = index; i < b->counts.max_drafts; i++, at += b->counts.n_seqs) {
        bool is_made = item && i < item->n_drafts;
        int32_t position = is_made ? item->position + item->n_tokens - 1 + i : 0;
        int32_t slot = is_made ? item->slot : NO_SLOT;
        b->drafts.seqs[at] =
            (batch_seq){.first_row = index, .n_tokens = 1, .position = position, .slot = slot};
        b->drafts.token_info[at] = (batch_token){
            .seq = index, .position = position, .slot = slot, .first_page = MAX(slot, 0) * w->pages_per_slot};
        b->drafts.requests[at] = is_made ? draft_request(item, i) : IGNORED_SAMPLE;
    }
}

static void write_item(batch_writer *w, const scheduled_seq *item)
{
    const sequence *seq = item->seq;
    int32_t end = item->position + item->n_tokens;
    w->b.seqs[w->n_seqs] = (batch_seq){
        .first_row = w->n_tokens, .n_tokens = item->n_tokens, .position = item->position, .slot = item->slot};
    batch_token info = {.seq = w->n_seqs, .slot = item->slot, .first_page = item->slot * w->pages_per_slot};
    for (info.position = item->position; info.position < end; info.position++) {
        int32_t n_drafts_read = item->kind == SEQ_VERIFY ? info.position - item->position : 0;
        bool is_found = n_drafts_read > 0 && item->match_length > 0;
        write_token(w, info, is_found ? seq->drafts.found[n_drafts_read - 1] : token_at(seq, info.position),
                    token_at(seq, info.position + 1));
        if (info.position < end - item->n_outputs)
            continue;
        sample_request request =
            request_for(item, info.position + 1, item->mask > 0 ? item->mask + n_drafts_read : 0);
        if (item->kind != SEQ_PREFILL && w->b.counts.verify_width > 0)
            request.record = RECORD_NOTHING;
        if (has_penalties(&request)) {
            request.first_draft = w->n_tokens - n_drafts_read;
            request.n_drafts = n_drafts_read;
        }
        write_output(w, request);
    }
    write_draft_steps(w, item);
    if (item->kind != SEQ_PREFILL)
        write_padding_tokens(w, w->b.counts.verify_width - item->n_tokens);
    w->n_seqs++;
}

static void write_padding_sequence(batch_writer *w)
{
    w->b.seqs[w->n_seqs] = (batch_seq){.first_row = w->n_tokens, .n_tokens = 1, .slot = NO_SLOT};
    write_padding_tokens(w, MAX(w->b.counts.verify_width, 1));
    write_draft_steps(w, NULL);
    w->n_seqs++;
}

/* Repeats the prefill chunks, with their tokens and sequences counted from the first of them. */
static void write_prefill_view(const batch *b)
{
    int32_t first_seq = count_verified_seqs(&b->counts), first_row = count_verified_tokens(&b->counts);
    for (int32_t i = 0; first_seq + i < b->counts.n_seqs; i++) {
        b->prefill_seqs[i] = b->seqs[first_seq + i];
        b->prefill_seqs[i].first_row -= first_row;
    }
    for (int32_t i = 0; first_row + i < b->counts.n_tokens; i++) {
        b->prefill_token_info[i] = b->token_info[first_row + i];
        b->prefill_token_info[i].seq -= first_seq;
    }
}

/* Cuts each chunk that has an inner snapshot in two, at that snapshot. */
static void write_inner_snapshots(const batch *b, const scheduler_output *step)
{
    batch_view view = batch_unverified_view(b);
    const scheduled_seq *items = step->items + count_verified_seqs(&b->counts);
    memcpy(b->seqs_before_snapshots, view.seqs, (size_t)view.n_seqs * sizeof *view.seqs);
    for (int32_t i = 0, n_snapshots = 0; i < view.n_seqs; i++) {
        const scheduled_seq *item = &items[i];
        if (item->inner_snapshot == NO_SLOT)
            continue;
        int32_t n_before = item->inner_position - item->position;
        b->seqs_before_snapshots[i].n_tokens = n_before;
        b->seqs_after_snapshots[n_snapshots] =
            (batch_seq){.first_row = view.seqs[i].first_row + n_before - b->counts.first_resumed_row,
                        .n_tokens = item->n_tokens - n_before,
                        .position = item->inner_position,
                        .slot = item->slot};
        b->snapshot_copies[n_snapshots++] = (state_copy){.to = item->inner_snapshot, .from = item->slot};
    }
}

static void write_contexts(const batch *b, const scheduler_output *step)
{
    memcpy(b->context_token_info, b->token_info, (size_t)b->counts.n_tokens * sizeof *b->token_info);
    for (int32_t i = step->n_decodes, n_listed = 0; i < step->n_items; i++) {
        const scheduled_seq *item = &step->items[i];
        for (int32_t token = 0; token < item->n_tokens; token++)
            b->context_token_info[b->seqs[i].first_row + token].first_page = n_listed;
        for (int32_t page = 0; page < pages_for(item->position + item->n_tokens); page++, n_listed++) {
            b->context_pages[n_listed] = item->seq->pages[page];
            b->context_page_tables[n_listed] = n_listed;
        }
    }
}

void batch_write(void *block, const scheduler_output *step, batch_counts counts, int32_t pages_per_slot)
{
    INVARIANT(block != NULL);
    batch_writer w = {.b = batch_at(block, counts), .pages_per_slot = pages_per_slot};
    for (int32_t i = 0; i < step->n_items; i++)
        write_item(&w, &step->items[i]);
    while (w.n_seqs < counts.n_seqs)
        write_padding_sequence(&w);
    while (w.n_tokens < counts.n_tokens)
        write_token(&w, (batch_token){.seq = counts.n_seqs - 1, .slot = NO_SLOT}, 0, 0);
    if (counts.verify_width > 0)
        write_prefill_view(&w.b);
    if (counts.n_inner_snapshots > 0)
        write_inner_snapshots(&w.b, step);
    if (counts.n_context_pages > 0)
        write_contexts(&w.b, step);
}
