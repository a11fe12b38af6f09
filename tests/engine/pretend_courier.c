#include "pretend_courier.h"

#include "state/copy.h"

#include <stdlib.h>

enum { MAX_TRANSFERS = 64, MAX_PAGES = 16 };

typedef struct {
    consignment goods;
    int32_t pages[MAX_PAGES];
    device_event *ready;
    bool is_offer, is_claimed;
} transfer;

struct courier {
    cluster *ranks;
    device *cpu; /* whose copies are made at once */
    const state_memory *state;
    state_memory poison;
    transfer transfers[MAX_TRANSFERS];
    int32_t n_transfers;
};

static uint8_t *poisoned(int64_t n_bytes)
{
    return memset(xmalloc((size_t)n_bytes + 1), 0xFF, (size_t)n_bytes);
}

courier *courier_open(const handover_options *options, const rank_site *site, device_kind kind,
                      const state_layout *layout, int32_t max_pages, error *err)
{
    (void)options, (void)kind, (void)err;
    INVARIANT(max_pages <= MAX_PAGES);
    courier *c = xcalloc(1, sizeof *c);
    c->ranks = site->ranks;
    c->cpu = device_open_spare_cpu();
    c->poison = (state_memory){layout, poisoned(layout->page_bytes), poisoned(layout->slot_bytes), 1, 1};
    return c;
}

bool courier_start(courier *c, const state_memory *state, const prefix_key *model, error *err)
{
    (void)model, (void)err;
    c->state = state;
    c->poison.layout = state->layout;
    return true;
}

void courier_close(courier *c)
{
    if (!c)
        return;
    INVARIANT(c->n_transfers == 0);
    device_close(c->cpu);
    free(c->poison.pages);
    free(c->poison.slots);
    free(c);
}

socket_address courier_address(const courier *c)
{
    (void)c;
    return (socket_address){"", 0};
}

static void add(courier *c, const consignment *goods, const int32_t *pages, device_event *ready,
                bool is_offer)
{
    INVARIANT(c->n_transfers < MAX_TRANSFERS);
    transfer *t = &c->transfers[c->n_transfers++];
    *t = (transfer){*goods, .ready = ready, .is_offer = is_offer};
    memcpy(t->pages, pages, (size_t)goods->n_pages * sizeof *pages);
}

void courier_offer(courier *c, const consignment *goods, const int32_t *pages, device_event *ready)
{
    add(c, goods, pages, ready, true);
}

void courier_fetch(courier *c, const consignment *goods, const int32_t *pages, device_event *ready)
{
    add(c, goods, pages, ready, false);
}

int32_t pretend_courier_count(const courier *c)
{
    return c->n_transfers;
}

static transfer *offer_for(courier *c, const transfer *fetch)
{
    for (transfer *t = c->transfers; t < c->transfers + c->n_transfers; t++)
        if (t->is_offer && !t->is_claimed && t->goods.ticket.id == fetch->goods.ticket.id)
            return t;
    return NULL;
}

/* `from` is null for NaN. */
static void fill(const courier *c, device *dev, const transfer *to, const transfer *from)
{
    error err;
    INVARIANT(device_event_wait(dev, to->ready, &err) &&
              (!from || device_event_wait(dev, from->ready, &err)));
    INVARIANT(!from || memcmp(&from->goods.prompt, &to->goods.prompt, sizeof to->goods.prompt) == 0);
    copy_route route = from ? COPY_ON_DEVICE : COPY_FROM_HOST;
    for (int32_t i = 0; i < to->goods.n_pages; i++)
        state_copy_run(c->cpu, c->state, &c->poison,
                       (state_copy){route, true, to->pages[i], from ? from->pages[i] : 0});
    state_copy_run(c->cpu, c->state, &c->poison,
                   (state_copy){route, false, to->goods.slot, from ? from->goods.slot : 0});
}

void pretend_courier_end(courier *c, device *dev, int32_t index, bool fails)
{
    transfer *t = &c->transfers[index];
    if (t->is_offer && !t->is_claimed && !fails)
        return;
    bool has_arrived = t->is_claimed;
    if (!t->is_offer) {
        transfer *source = fails ? NULL : offer_for(c, t);
        fill(c, dev, t, source);
        if (source)
            has_arrived = source->is_claimed = true;
    }
    cluster_notify(c->ranks, &(rank_notice){t->goods.subject, !has_arrived, "it was lost"});
    device_event_free(dev, t->ready);
    *t = c->transfers[--c->n_transfers];
}
