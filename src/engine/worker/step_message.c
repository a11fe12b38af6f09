#include "engine/worker/step_message.h"

#include "ops/bump_allocator.h"
#include "ops/sampling.h"

static step_message step_message_at(void *bytes, const step_header *header)
{
    bump_allocator memory = {.base = bytes};
    step_message m = {.bytes = bump_alloc(&memory, 1, sizeof *header), .header = *header};
    m.batch_block = bump_alloc(&memory, 1, batch_bytes(header->counts));
    m.copies = bump_alloc(&memory, header->n_copies, sizeof *m.copies);
    m.snapshots = bump_alloc(&memory, header->n_snapshots, sizeof *m.snapshots);
    m.page_updates = bump_alloc(&memory, header->n_page_updates, sizeof *m.page_updates);
    m.new_pages = bump_alloc(&memory, header->n_new_pages, sizeof *m.new_pages);
    m.admissions = bump_alloc(&memory, header->n_admissions, sizeof *m.admissions);
    m.image_runs = bump_alloc(&memory, header->n_image_runs, sizeof *m.image_runs);
    m.n_listed_bytes = memory.n_bytes;
    return m;
}

step_message step_message_read(span bytes)
{
    return step_message_at((void *)bytes.data, (const step_header *)bytes.data);
}

/* One of two passes over a step's items. The first has no bytes, and only counts and measures. */
typedef struct {
    step_writer writer;
    step_message message;
    step_header counted;
    bump_allocator attachments; /* biases, counts and images, which follow the lists */
} message_pass;

static size_t next_attachment_offset(const message_pass *p)
{
    return p->message.n_listed_bytes + p->attachments.n_bytes;
}

static void write_snapshot(message_pass *p, const scheduled_seq *item)
{
    if (p->message.bytes)
        p->message.snapshots[p->counted.n_snapshots] =
            (state_copy){.to = item->end_snapshot, .from = item->slot};
    p->counted.n_snapshots++;
    p->counted.n_decode_snapshots += item->kind != SEQ_PREFILL;
}

static void write_page_update(message_pass *p, const scheduled_seq *item)
{
    if (p->message.bytes) {
        p->message.page_updates[p->counted.n_page_updates] =
            (page_table_update){.first_entry = item->slot * p->writer.pages_per_slot + item->first_new_page,
                                .count = item->n_new_pages};
        memcpy(p->message.new_pages + p->counted.n_new_pages, item->seq->pages + item->first_new_page,
               (size_t)item->n_new_pages * sizeof *p->message.new_pages);
    }
    p->counted.n_page_updates++;
    p->counted.n_new_pages += item->n_new_pages;
}

static void write_admission(message_pass *p, const sequence *seq)
{
    step_admission entry = {.slot = seq->slot,
                            .n_biases = seq->sampling.n_biases + seq->n_early_biases + seq->sampling.n_scored,
                            .biases_at = next_attachment_offset(p)};
    bool has_counts = has_penalties(&seq->sampling);
    if (entry.n_biases == 0 && !has_counts)
        return;
    logit_bias *biases = bump_alloc(&p->attachments, entry.n_biases, sizeof *biases);
    entry.counts_at = has_counts ? next_attachment_offset(p) : 0;
    token_count *counts = bump_alloc(&p->attachments, has_counts ? p->writer.vocab_size : 0, sizeof *counts);
    int32_t index = p->counted.n_admissions++;
    if (!p->message.bytes)
        return;
    p->message.admissions[index] = entry;
    if (entry.n_biases > 0)
        memcpy(biases, seq->biases, (size_t)entry.n_biases * sizeof *biases);
    if (has_counts)
        count_tokens(counts, p->writer.vocab_size, seq->tokens, seq->n_prompt, seq->n_tokens);
}

static void write_images(message_pass *p, const scheduled_seq *item, int32_t first_row)
{
    const sequence *seq = item->seq;
    int32_t end = item->position + item->n_tokens;
    for (int32_t i = sequence_image_from(seq, item->position);
         i < seq->n_images && seq->images[i].position < end; i++) {
        const vision_image *image = seq->images[i].picture;
        int32_t start = seq->images[i].position, from = MAX(start, item->position);
        step_image_run run = {.first_token = from - start,
                              .n_tokens = MIN(start + image_grid_tokens(image->grid), end) - from,
                              .first_row = first_row + from - item->position,
                              .image_at = next_attachment_offset(p)};
        bool is_kept = block_hash_equal(&image->digest, &p->writer.latest_image);
        size_t n_bytes = is_kept ? 0 : image->n_bytes;
        vision_image *copy = bump_alloc(&p->attachments, 1, sizeof *copy + n_bytes);
        p->writer.latest_image = image->digest;
        int32_t index = p->counted.n_image_runs++;
        if (!p->message.bytes)
            continue;
        p->message.image_runs[index] = run;
        copy->digest = image->digest;
        copy->grid = image->grid;
        copy->n_bytes = n_bytes;
        memcpy(copy->pixels, image->pixels, n_bytes);
    }
}

static void write_items(message_pass *p, const scheduler_output *step)
{
    int32_t first_row = step->n_decodes * step_decode_width(step);
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++) {
        if (item->end_snapshot != NO_SLOT)
            write_snapshot(p, item);
        if (item->n_new_pages > 0)
            write_page_update(p, item);
        if (item->is_admission)
            write_admission(p, item->seq);
        if (item->kind == SEQ_PREFILL) {
            write_images(p, item, first_row);
            first_row += item->n_tokens;
        }
    }
}

void step_message_write(step_writer *writer, buffer *out, const scheduler_output *step, step_launch launch)
{
    message_pass measuring = {.writer = *writer};
    write_items(&measuring, step);
    step_header header = measuring.counted;
    header.counts = batch_count(step, launch.padding, writer->max_drafts);
    header.counts.n_context_pages = batch_count_context_pages(step, writer->max_context_pages);
    header.counts.n_dp_tokens = launch.n_dp_tokens;
    header.counts.n_dp_seqs = launch.n_dp_seqs;
    header.counts.is_dp_prefill = launch.is_dp_prefill;
    header.graphs = launch.graphs;
    header.waits_for_masks = launch.waits_for_masks;
    header.rewinds = step->rewinds;
    header.n_drafts = launch.n_drafts;
    header.n_copies = step->n_copies;

    size_t n_listed_bytes = step_message_at(NULL, &header).n_listed_bytes;
    buffer_truncate(out, 0);
    uint8_t *bytes = buffer_extend(out, n_listed_bytes + measuring.attachments.n_bytes);
    memcpy(bytes, &header, sizeof header);
    message_pass writing = {.writer = *writer,
                            .message = step_message_at(bytes, &header),
                            .attachments.base = bytes + n_listed_bytes};
    batch_write(writing.message.batch_block, step, header.counts, writer->pages_per_slot);
    for (int32_t i = 0; i < step->n_copies; i++)
        writing.message.copies[i] = step->copies[i];
    write_items(&writing, step);
    *writer = writing.writer;
}
