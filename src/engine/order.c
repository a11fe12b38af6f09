#include "engine/order.h"

#include "ops/carver.h"
#include "ops/sampling.h"

static order order_at(void *bytes, const order_header *header)
{
    carver c = {bytes, 0};
    order o = {carve(&c, 1, sizeof *header), .header = *header};
    o.batch_block = carve(&c, 1, batch_bytes(header->counts));
    o.copies = carve(&c, header->n_copies, sizeof *o.copies);
    o.snapshots = carve(&c, header->n_snapshots, sizeof *o.snapshots);
    o.admissions = carve(&c, header->n_admissions, sizeof *o.admissions);
    o.picture_runs = carve(&c, header->n_picture_runs, sizeof *o.picture_runs);
    o.n_listed_bytes = c.n_bytes;
    return o;
}

order order_read(span bytes)
{
    return order_at((void *)bytes.data, (const order_header *)bytes.data);
}

/* The items are gone through twice: first without bytes, to count and measure. */
typedef struct {
    order order;
    order_header *done;
    carver parts;
    prefix_key latest_picture;
} scribe;

/* Its place among the parts, which follow the lists. */
static size_t next_part(const scribe *s)
{
    return s->order.n_listed_bytes + s->parts.n_bytes;
}

static void write_admission(scribe *s, const sequence *seq, int32_t vocab_size)
{
    admission entry = {seq->slot, seq->sampling.n_biases + seq->n_early_biases, next_part(s), 0};
    bool has_counts = has_penalties(&seq->sampling);
    if (entry.n_biases == 0 && !has_counts)
        return;
    logit_bias *biases = carve(&s->parts, entry.n_biases, sizeof *biases);
    entry.counts_at = has_counts ? next_part(s) : 0;
    token_count *counts = carve(&s->parts, has_counts ? vocab_size : 0, sizeof *counts);
    int32_t index = s->done->n_admissions++;
    if (!s->order.bytes)
        return;
    s->order.admissions[index] = entry;
    if (entry.n_biases > 0)
        memcpy(biases, seq->biases, (size_t)entry.n_biases * sizeof *biases);
    if (has_counts)
        count_tokens(counts, vocab_size, seq->tokens, seq->n_prompt, seq->n_known);
}

static void write_pictures(scribe *s, const step_item *item, int32_t first_row)
{
    const sequence *seq = item->seq;
    int32_t end = item->position + item->n_rows;
    for (int32_t i = sequence_picture_from(seq, item->position);
         i < seq->n_pictures && seq->pictures[i].position < end; i++) {
        const picture *original = seq->pictures[i].picture;
        int32_t start = seq->pictures[i].position, from = MAX(start, item->position);
        ordered_picture run = {from - start, MIN(start + grid_tokens(original->grid), end) - from,
                               first_row + from - item->position, next_part(s)};
        bool is_kept = memcmp(&original->digest, &s->latest_picture, sizeof s->latest_picture) == 0;
        size_t n_bytes = is_kept ? 0 : original->n_bytes;
        picture *copy = carve(&s->parts, 1, sizeof *copy + n_bytes);
        s->latest_picture = original->digest;
        int32_t index = s->done->n_picture_runs++;
        if (!s->order.bytes)
            continue;
        s->order.picture_runs[index] = run;
        copy->digest = original->digest, copy->grid = original->grid, copy->n_bytes = n_bytes;
        memcpy(copy->pixels, original->pixels, n_bytes);
    }
}

static void write_items(scribe *s, const step *planned, int32_t vocab_size)
{
    for (int32_t i = 0, first_row = planned->n_generating; i < planned->n_items; i++) {
        const step_item *item = &planned->items[i];
        if (item->end_snapshot != NO_SLOT && s->order.bytes)
            s->order.snapshots[s->done->n_snapshots] =
                (state_copy){.to = item->end_snapshot, .from = item->slot};
        s->done->n_snapshots += item->end_snapshot != NO_SLOT;
        if (i < planned->n_generating)
            continue;
        if (item->is_admission)
            write_admission(s, item->seq, vocab_size);
        write_pictures(s, item, first_row);
        first_row += item->n_rows;
    }
}

void order_write(buffer *out, const step *planned, step_fit fit, const model_config *config,
                 prefix_key *latest_picture)
{
    order_header header = {batch_count(planned, fit.n_padding, config->max_drafts),
                           fit.uses_graphs,
                           planned->round_rows,
                           fit.n_drafts,
                           planned->n_items,
                           planned->n_outputs,
                           .n_copies = planned->n_copies};
    header.counts.n_exchanged_rows = fit.n_exchanged_rows,
    header.counts.n_exchanged_seqs = fit.n_exchanged_seqs;
    scribe measuring = {.done = &header, .latest_picture = *latest_picture};
    write_items(&measuring, planned, config->vocab_size);

    buffer_truncate(out, 0);
    uint8_t *bytes = buffer_extend(out, order_at(NULL, &header).n_listed_bytes + measuring.parts.n_bytes);
    scribe writing = {order_at(memcpy(bytes, &header, sizeof header), &header),
                      .done = &(order_header){.n_admissions = 0}, .latest_picture = *latest_picture};
    writing.parts.base = bytes + writing.order.n_listed_bytes;
    batch_write(writing.order.batch_block, planned, header.counts);
    for (int32_t i = 0; i < planned->n_copies; i++)
        writing.order.copies[i] = planned->copies[i];
    write_items(&writing, planned, config->vocab_size);
    *latest_picture = writing.latest_picture;
}
