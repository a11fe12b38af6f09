#include "toy_model.h"

#include "ops/random.h"
#include "ops/verify.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

int32_t toy_next_token(const int32_t *tokens, int32_t count)
{
    uint64_t hash = 0;
    for (int32_t i = 0; i < count; i++)
        hash = random_bits(hash, (uint64_t)tokens[i]);
    return (int32_t)(hash % TOY_VOCABULARY);
}

static void copy_block(toy_memory *to, const toy_memory *from, state_copy copy)
{
    if (copy.is_page) {
        memcpy(to->pages[copy.to], from->pages[copy.from], sizeof to->pages[0]);
        memcpy(to->draft_pages[copy.to], from->draft_pages[copy.from], sizeof to->pages[0]);
    } else {
        to->slots[copy.to] = from->slots[copy.from];
    }
}

void toy_run_copy(toy_model *m, state_copy copy)
{
    copy_block(&m->device, &m->device, copy);
    m->n_copied_pages += copy.is_page;
}

void toy_run_transfer(toy_model *m, const tier_transfer *transfer)
{
    transfer_route route = transfer->route;
    toy_memory *other = route == DEVICE_TO_HOST || route == HOST_TO_DEVICE ? &m->device : &m->disk;
    for (const transfer_block *b = transfer->blocks; b < transfer->blocks + transfer->n_blocks; b++) {
        if (route == DEVICE_TO_HOST || route == DISK_TO_HOST)
            copy_block(&m->host, other, (state_copy){.is_page = b->is_page, .to = b->host, .from = b->other});
        else
            copy_block(other, &m->host, (state_copy){.is_page = b->is_page, .to = b->other, .from = b->host});
        m->n_transferred[route][b->is_page]++;
    }
}

static int32_t *cached_at(const toy_model *m, int32_t (*pages)[PAGE_TOKENS], batch_token info,
                          int32_t position)
{
    int32_t page = m->page_tables[info.first_page + position / PAGE_TOKENS];
    assert_in_range(page, 0, TOY_PAGES - 1);
    return &pages[page][position % PAGE_TOKENS];
}

/* ---- The forward pass ---- */

/* Returns the hash of the token and all before it. */
static uint64_t run_token(toy_model *m, batch_token info, int32_t token)
{
    if (info.slot == NO_SLOT)
        return 0;
    const block_pool_item *written =
        &m->page_pool->items[m->page_tables[info.first_page + info.position / PAGE_TOKENS]];
    assert_true(written->n_holders == 1 && !written->has_key);
    *cached_at(m, m->device.pages, info, info.position) = token;
    uint64_t *slot = &m->device.slots[info.slot];
    *slot = random_bits(info.position == 0 ? 0 : *slot, (uint64_t)token);
    uint64_t hash = 0;
    for (int32_t p = 0; p <= info.position; p++)
        hash = random_bits(hash, (uint64_t)*cached_at(m, m->device.pages, info, p));
    assert_true(hash == *slot || !m->is_recurrent);
    return hash;
}

/* The rows of `seqs` are counted from first_row of the batch. */
static void run_seqs(toy_model *m, const batch *b, const batch_seq *seqs, int32_t n_seqs, int32_t first_row,
                     uint64_t *hashes)
{
    for (const batch_seq *seq = seqs; seq < seqs + n_seqs; seq++)
        for (int32_t i = 0, row = first_row + seq->first_row; i < seq->n_tokens; i++, row++) {
            assert_int_equal(b->token_info[row].position, seq->position + i);
            assert_int_equal(b->token_info[row].slot, seq->slot);
            /* A commit runs these again, when the slot has its next token. */
            if (b->tokens[row] == TOKEN_FROM_SLOT)
                b->tokens[row] = m->slot_tokens[0][seq->slot];
            hashes[row] = run_token(m, b->token_info[row], b->tokens[row]);
        }
}

/* What ops.h promises kernels about a batch. */
static void check_view(batch_view view)
{
    for (int32_t row = 0; row < view.n_tokens; row++) {
        batch_token info = view.token_info[row];
        batch_seq seq = view.seqs[info.seq];
        assert_true(row >= view.n_decode_tokens || info.seq == row / MAX(view.verify_width, 1));
        assert_true(info.position < view.max_length);
        assert_true(info.slot == NO_SLOT ||
                    (info.slot == seq.slot && info.position - seq.position == row - seq.first_row));
    }
}

static void run_unverified(toy_model *m, const batch *b, uint64_t *hashes)
{
    batch_view view = batch_unverified_view(b);
    int32_t first_row = b->counts.n_tokens - view.n_tokens;
    mid_chunk_snapshot cut = batch_mid_chunk_snapshot(b);
    check_view(view);
    run_seqs(m, b, cut.n_seqs > 0 ? cut.before : view.seqs, view.n_seqs, first_row, hashes);
    for (int32_t i = 0; i < cut.n_seqs; i++, m->n_inner_snapshots++)
        toy_run_copy(m, cut.copies[i]);
    run_seqs(m, b, cut.after, cut.n_seqs, first_row + cut.first_row, hashes);
}

/* ---- Speculative decoding ---- */

/* Verifying must leave the slots as they were. */
static void run_verified(toy_model *m, const batch *b, batch_view verified, uint64_t *hashes)
{
    toy_memory before = m->device;
    feed_args feed = {
        .batch = verified, .tokens = b->tokens, .drafts = m->slot_tokens[1], .n_slots = TOY_SLOTS};
    for (int32_t i = 0; i < verified.n_seqs; i++)
        feed_sequence(&feed, i);
    run_seqs(m, b, verified.seqs, verified.n_seqs, 0, hashes);
    memcpy(m->device.slots, before.slots, sizeof before.slots);
    m->n_mixed_steps += verified.n_seqs < b->counts.n_seqs;
}

static void commit_accepted(toy_model *m, const batch *b, batch_view verified, toy_output *output)
{
    static sample_result results[TOY_BATCH_TOKENS];
    static token_count counts[TOY_SLOTS * TOY_VOCABULARY];
    for (int32_t i = 0; i < verified.n_tokens; i++)
        results[i].token = output->tokens[i];
    accept_args accept = {.n_tokens = verified.n_tokens,
                          .n_seqs = verified.n_seqs,
                          .seqs = b->seqs,
                          .token_info = b->token_info,
                          .tokens = b->tokens,
                          .results = results,
                          .next_tokens = b->next_tokens,
                          .slot_tokens = m->slot_tokens[0],
                          .steps = b->drafts,
                          .requests = b->requests,
                          .token_counts = counts,
                          .vocab_size = TOY_VOCABULARY,
                          .stop_positions = b->stop_positions};
    for (int32_t i = 0; i < verified.n_seqs; i++) {
        int32_t n_offered = b->seqs[i].n_tokens;
        accept_sequence(&accept, i);
        output->n_verified[i] = b->seqs[i].n_tokens;
        m->n_accepted += output->n_verified[i] - 1;
        m->n_rejected += n_offered - output->n_verified[i];
        m->n_stopped += b->seqs[i].position + b->seqs[i].n_tokens == b->stop_positions[i] &&
                        b->seqs[i].n_tokens < n_offered;
        m->earlier_seqs[i] = b->seqs[i];
    }
    uint64_t ignored[TOY_BATCH_TOKENS];
    run_seqs(m, b, b->seqs, verified.n_seqs, 0, ignored);
}

/* Two drafts in three are right, provided that the MTP layer's KV cache is. */
static void make_drafts(toy_model *m, const batch *b, int32_t n_drafts, const uint64_t *hashes)
{
    for (int32_t i = 0; i < b->counts.n_tokens; i++) {
        batch_token info = b->token_info[i];
        if (info.slot != NO_SLOT)
            *cached_at(m, m->device.draft_pages, info, info.position) =
                b->next_tokens[i] == TOKEN_FROM_SLOT ? m->slot_tokens[0][info.slot] : b->next_tokens[i];
    }
    for (int32_t i = 0; i < b->counts.n_seqs && n_drafts > 0; i++) {
        uint64_t hash = hashes[b->drafts.last_rows[i]];
        batch_token last = batch_draft_view(b, 0).token_info[i];
        for (int32_t p = 0; p < last.position; p++)
            assert_int_equal(*cached_at(m, m->device.draft_pages, last, p),
                             *cached_at(m, m->device.pages, last, p + 1));
        for (int32_t j = 0; j < n_drafts && batch_draft_view(b, j).token_info[i].slot != NO_SLOT; j++) {
            batch_token info = batch_draft_view(b, j).token_info[i];
            assert_int_equal(info.position, b->token_info[b->drafts.last_rows[i]].position + j);
            assert_int_equal(b->drafts.requests[j * b->counts.n_seqs + i].position, info.position + 2);
            *cached_at(m, m->device.draft_pages, info, info.position) = m->slot_tokens[j][info.slot];
            hash = random_bits(hash, (uint64_t)m->slot_tokens[j][info.slot]);
            m->slot_tokens[j + 1][info.slot] =
                (int32_t)((hash + (hash / TOY_VOCABULARY % 3 == 0)) % TOY_VOCABULARY);
        }
    }
}

/* ---- A step ---- */

static void update_page_tables(toy_model *m, const step_message *message)
{
    const int32_t *page = message->new_pages;
    for (int32_t i = 0; i < message->header.n_page_updates; i++)
        for (int32_t j = 0; j < message->page_updates[i].count; j++, m->n_uploaded_pages++)
            m->page_tables[message->page_updates[i].first_entry + j] = *page++;
}

void toy_run_step(toy_model *m, const step_message *message, toy_output *output)
{
    const step_header *header = &message->header;
    batch b = batch_at(message->batch_block, header->counts);
    batch_view view = batch_view_of(&b);
    for (int32_t i = 0; i < header->n_copies; i++)
        toy_run_copy(m, message->copies[i]);
    update_page_tables(m, message);
    rewind_args rewinding = batch_rewind_args(&b, m->earlier_seqs);
    for (int32_t i = 0; header->rewinds && i < rewinding.n_seqs; i++)
        rewind_sequence(&rewinding, i);
    m->n_rewound_steps += header->rewinds;

    uint64_t hashes[TOY_BATCH_TOKENS] = {0};
    check_view(view);
    if (is_verify_step(&view))
        run_verified(m, &b, verified_part(&view), hashes);
    run_unverified(m, &b, hashes);
    for (int32_t i = 0; i < b.counts.n_outputs; i++) {
        batch_token input = b.token_info[b.output_rows[i]];
        assert_true(input.slot == NO_SLOT || b.requests[i].position == input.position + 1);
        output->tokens[i] = (int32_t)(hashes[b.output_rows[i]] % TOY_VOCABULARY);
        if (b.requests[i].slot != NO_SLOT && b.requests[i].record != RECORD_NOTHING)
            m->slot_tokens[0][b.requests[i].slot] = output->tokens[i];
    }
    if (is_verify_step(&view))
        commit_accepted(m, &b, verified_part(&view), output);
    if (b.counts.max_drafts > 0)
        make_drafts(m, &b, header->n_drafts, hashes);
    for (int32_t i = 0; i < header->n_snapshots; i++)
        toy_run_copy(m, message->snapshots[i]);
}
