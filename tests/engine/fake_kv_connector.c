#include "fake_kv_connector.h"

#include "state/copy.h"

#include <stdlib.h>

enum { MAX_TRANSFERS = 64, MAX_PAGES = 16 };

typedef struct {
    kv_transfer transfer;
    int32_t pages[MAX_PAGES];
    device_event *ready;
    bool is_offer, is_matched;
} pending_transfer;

struct kv_connector {
    cluster *ranks;
    device *cpu; /* whose copies are made at once */
    const state_memory *state;

    pending_transfer transfers[MAX_TRANSFERS];
    int32_t n_transfers;
};

kv_connector *kv_connector_open(const handover_options *options, const rank_context *context,
                                device_kind kind, const state_layout *layout, int32_t max_pages, error *err)
{
    (void)options, (void)kind, (void)err;
    (void)layout;
    INVARIANT(max_pages <= MAX_PAGES);
    kv_connector *c = xcalloc(1, sizeof *c);
    c->ranks = context->ranks;
    c->cpu = device_open_spare_cpu();
    return c;
}

bool kv_connector_start(kv_connector *c, const state_memory *state, const block_hash *model, error *err)
{
    (void)model, (void)err;
    c->state = state;
    return true;
}

void kv_connector_close(kv_connector *c)
{
    if (!c)
        return;
    INVARIANT(c->n_transfers == 0);
    device_close(c->cpu);
    free(c);
}

socket_address kv_connector_address(const kv_connector *c)
{
    (void)c;
    return (socket_address){"", 0};
}

static void add(kv_connector *c, const kv_transfer *transfer, const int32_t *pages, device_event *ready,
                bool is_offer)
{
    INVARIANT(c->n_transfers < MAX_TRANSFERS);
    pending_transfer *t = &c->transfers[c->n_transfers++];
    *t = (pending_transfer){*transfer, .ready = ready, .is_offer = is_offer};
    memcpy(t->pages, pages, (size_t)transfer->n_pages * sizeof *pages);
}

void kv_connector_offer(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready)
{
    add(c, transfer, pages, ready, true);
}

void kv_connector_fetch(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready)
{
    add(c, transfer, pages, ready, false);
}

void kv_connector_claim(kv_connector *c, const handover_ticket *ticket)
{
    (void)c, (void)ticket;
}

void kv_connector_end_claim(kv_connector *c, const handover_ticket *ticket, bool releases)
{
    (void)c, (void)ticket, (void)releases;
}

void kv_connector_set_pressure(kv_connector *c, kv_pressure pressure)
{
    (void)c, (void)pressure;
}

const kv_transfer *fake_kv_connector_fetch_at(const kv_connector *c, int32_t index)
{
    return c->transfers[index].is_offer ? NULL : &c->transfers[index].transfer;
}

int32_t fake_kv_connector_count(const kv_connector *c)
{
    return c->n_transfers;
}

static pending_transfer *offer_for(kv_connector *c, const pending_transfer *fetch)
{
    for (pending_transfer *t = c->transfers; t < c->transfers + c->n_transfers; t++)
        if (t->is_offer && !t->is_matched && t->transfer.ticket.id == fetch->transfer.ticket.id)
            return t;
    return NULL;
}

/* In every number format, the first makes NaN and the second a wrong but ordinary number. */
enum { BROKEN_BYTE = 0xFF, FORGED_BYTE = 0x3C };

/* A copy from NO_SLOT fills the block with `byte`. */
static void fill_block(const kv_connector *c, int byte, state_copy copy)
{
    if (copy.from != NO_SLOT) {
        state_copy_run(c->cpu, c->state, copy);
        return;
    }
    for (int32_t layer = 0; layer < c->state->layout->n_layers; layer++)
        for (int kind = 0; kind < N_STATE_KINDS; kind++) {
            const state_component *part = &c->state->layout->components[layer][kind];
            if (part->is_paged == copy.is_page && part->bytes > 0)
                memset(copy.is_page ? paged_row(state_paged_view(c->state, layer, kind), &copy.to, 0)
                                    : slot_state(state_slot_view(c->state, layer, kind), copy.to),
                       byte, (size_t)part->bytes);
        }
}

/* If `from` is null, the state is filled with `byte`. */
static void fill(const kv_connector *c, device *dev, const pending_transfer *to, const pending_transfer *from,
                 int byte)
{
    error err;
    INVARIANT(device_event_wait(dev, to->ready, &err) &&
              (!from || device_event_wait(dev, from->ready, &err)));
    INVARIANT(!from || memcmp(&from->transfer.prompt, &to->transfer.prompt, sizeof to->transfer.prompt) == 0);
    for (int32_t i = 0; i < to->transfer.n_pages; i++)
        fill_block(c, byte,
                   (state_copy){.is_page = true,
                                .to = to->pages[i],
                                .from = from ? from->pages[to->transfer.n_cached_pages + i] : NO_SLOT});
    fill_block(c, byte, (state_copy){.to = to->transfer.slot, .from = from ? from->transfer.slot : NO_SLOT});
}

bool fake_kv_connector_end(kv_connector *c, device *dev, int32_t index, fake_outcome outcome)
{
    pending_transfer *t = &c->transfers[index];
    bool fails = outcome == FAKE_FAILURE;
    if (t->is_offer && !t->is_matched && !fails)
        return false;
    bool has_arrived = t->is_matched;
    if (!t->is_offer) {
        pending_transfer *source = fails ? NULL : offer_for(c, t);
        bool is_forged = source && outcome == FAKE_FORGERY;
        fill(c, dev, t, is_forged ? NULL : source, is_forged ? FORGED_BYTE : BROKEN_BYTE);
        if (source)
            has_arrived = source->is_matched = true;
    }
    cluster_report_transfer(
        c->ranks, &(transfer_result){.request_id = t->transfer.request_id,
                                     .has_failed = !has_arrived,
                                     .is_trusted = outcome == FAKE_TRUSTED && t->transfer.uses_prefix_cache,
                                     .cause = "it was lost"});
    device_event_free(dev, t->ready);
    *t = c->transfers[--c->n_transfers];
    return has_arrived;
}
