#include "state/prefix_cache.h"

#include <stdlib.h>

static void init_tiers(cache_tiers *tiers, int32_t n_on_device, int32_t n_on_host, int32_t n_on_disk)
{
    block_pool_init(&tiers->device, n_on_device);
    block_pool_init(&tiers->host, n_on_host);
    block_pool_init(&tiers->disk, n_on_disk);
}

static void destroy_tiers(cache_tiers *tiers)
{
    block_pool_destroy(&tiers->device);
    block_pool_destroy(&tiers->host);
    block_pool_destroy(&tiers->disk);
}

void prefix_cache_init(prefix_cache *c, cache_sizes sizes)
{
    /* Before one step, a sequence may get its slot and one page from a fork, and have another page cleared.
     */
    size_t max_copies = 3 * (size_t)sizes.n_slots;
    *c = (prefix_cache){
        .pages.is_paged = true,
        .snapshots.first_id = sizes.n_slots,
        .is_provisional = xcalloc((size_t)sizes.n_snapshots, sizeof *c->is_provisional),
        .copies = xcalloc(max_copies, sizeof *c->copies),
    };
    block_pool_init(&c->slots, sizes.n_slots);
    init_tiers(&c->pages, sizes.n_pages, sizes.n_host_pages, sizes.n_disk_pages);
    init_tiers(&c->snapshots, sizes.n_snapshots, sizes.n_host_snapshots, sizes.n_disk_snapshots);
}

void prefix_cache_destroy(prefix_cache *c)
{
    for (pending_transfer *p = c->transfers, *next; p; p = next) {
        next = p->next;
        free(p->transfer);
        free(p);
    }
    block_pool_destroy(&c->slots);
    destroy_tiers(&c->pages);
    destroy_tiers(&c->snapshots);
    free(c->is_provisional);
    free(c->copies);
    cache_events_truncate(&c->events, 0);
    buffer_free(&c->events);
}

void prefix_cache_list_copy(prefix_cache *c, state_copy copy)
{
    c->copies[c->n_copies++] = copy;
}

/* ---- Events, and clearing ---- */

static void log_events_of(prefix_cache *c, cache_tiers *tiers)
{
    block_pool *pools[N_CACHE_TIERS] = {
        [TIER_DEVICE] = &tiers->device, [TIER_HOST] = &tiers->host, [TIER_DISK] = &tiers->disk};
    for (int tier = 0; tier < N_CACHE_TIERS; tier++) {
        pools[tier]->events.log = &c->events;
        pools[tier]->events.tier = (cache_tier)tier;
        pools[tier]->events.is_page = tiers->is_paged;
    }
}

void prefix_cache_log_events(prefix_cache *c)
{
    log_events_of(c, &c->pages);
    log_events_of(c, &c->snapshots);
}

bool prefix_cache_is_unused(const prefix_cache *c)
{
    return !c->transfers && c->pages.device.n_free == c->pages.device.size &&
           c->snapshots.device.n_free == c->snapshots.device.size;
}

static void clear_tiers(cache_tiers *tiers, bool includes_disk)
{
    block_pool_withdraw_all(&tiers->device);
    block_pool_withdraw_all(&tiers->host);
    if (includes_disk)
        block_pool_withdraw_all(&tiers->disk);
}

void prefix_cache_clear(prefix_cache *c, bool includes_disk)
{
    INVARIANT(prefix_cache_is_unused(c));
    size_t n_earlier_events = cache_events_count(&c->events);
    clear_tiers(&c->pages, includes_disk);
    clear_tiers(&c->snapshots, includes_disk);
    /* If no tier keeps anything, one event says what all the removals do. */
    if (c->pages.device.events.log && (includes_disk || c->pages.disk.size == 0)) {
        cache_events_truncate(&c->events, n_earlier_events);
        buffer_append(&c->events, &(cache_event){.kind = CACHE_CLEARED}, sizeof(cache_event));
    }
}

/* ---- Pages ---- */

int32_t prefix_cache_publish_page(prefix_cache *c, int32_t page, const block_hash *key)
{
    block_pool *pages = &c->pages.device;
    int32_t existing = block_pool_find(pages, key);
    if (existing == NO_ITEM) {
        block_pool_publish(pages, page, key);
        return page;
    }
    /* A page that is still being loaded cannot stand in for the caller's, which then stays its own. */
    if (!prefix_cache_has_loaded(c, pages->items[existing].filled_by))
        return page;
    block_pool_hold(pages, existing);
    block_pool_release(pages, page);
    return existing;
}

/* ---- Snapshots ---- */

static void set_provisional(prefix_cache *c, int32_t id, bool is_provisional)
{
    c->n_provisional += is_provisional - c->is_provisional[id];
    c->is_provisional[id] = is_provisional;
}

int32_t prefix_cache_take_snapshot(prefix_cache *c, bool is_provisional)
{
    block_pool *snapshots = &c->snapshots.device;
    if (snapshots->n_free == 0 || (is_provisional && c->n_provisional >= snapshots->size / 2))
        return NO_SLOT;
    int32_t id = block_pool_take(snapshots);
    set_provisional(c, id, is_provisional);
    return c->snapshots.first_id + id;
}

int32_t prefix_cache_publish_snapshot(prefix_cache *c, int32_t snapshot, const block_hash *key)
{
    int32_t existing = block_pool_find_and_hold(&c->snapshots.device, key);
    if (existing == NO_ITEM) {
        block_pool_publish(&c->snapshots.device, snapshot - c->snapshots.first_id, key);
        return snapshot;
    }
    prefix_cache_release_snapshot(c, snapshot, false);
    return c->snapshots.first_id + existing;
}

void prefix_cache_release_snapshot(prefix_cache *c, int32_t snapshot, bool wants_it_kept)
{
    block_pool *snapshots = &c->snapshots.device;
    int32_t id = snapshot - c->snapshots.first_id;
    const block_pool_item *item = &snapshots->items[id];
    bool is_dropped = c->is_provisional[id] && !wants_it_kept && item->n_holders == 1;
    if (is_dropped)
        block_pool_withdraw(snapshots, id);
    if (is_dropped || wants_it_kept)
        set_provisional(c, id, false);
    if (wants_it_kept && item->has_key)
        prefix_cache_back_up(c, &c->snapshots, &item->key, 1);
    block_pool_release(snapshots, id);
}

/* ---- Reading ---- */

static bool is_cached(const cache_tiers *tiers, const block_hash *key, bool counts_disk)
{
    return block_pool_find(&tiers->device, key) != NO_ITEM || block_pool_find(&tiers->host, key) != NO_ITEM ||
           (counts_disk && block_pool_find(&tiers->disk, key) != NO_ITEM);
}

static int32_t count_cached(const prefix_cache *c, const block_hash *keys, int32_t n_cached, int32_t n_keys,
                            bool counts_disk)
{
    while (n_cached < n_keys && is_cached(&c->pages, &keys[n_cached], counts_disk))
        n_cached++;
    return n_cached;
}

static int32_t count_usable(const prefix_cache *c, const block_hash *keys, int32_t n_cached, bool counts_disk)
{
    while (c->snapshots.device.size > 0 && n_cached > 0 &&
           !is_cached(&c->snapshots, &keys[n_cached - 1], counts_disk))
        n_cached--;
    return n_cached;
}

static int32_t count_held(const prefix_cache *c, const block_hash *keys, int32_t n_keys)
{
    const block_pool *pages = &c->pages.device;
    int32_t n_held = 0;
    for (int32_t i = 0; i < n_keys; i++) {
        int32_t page = block_pool_find(pages, &keys[i]);
        n_held += page != NO_ITEM && pages->items[page].n_holders > 0;
    }
    return n_held;
}

cache_match prefix_cache_look_up(const prefix_cache *c, const block_hash *keys, int32_t n_keys)
{
    cache_match match = {.n_cached = count_cached(c, keys, 0, n_keys, false)};
    match.n_usable = count_usable(c, keys, match.n_cached, false);
    /* Pages come from the disk through host memory, so no more count than fit there. */
    int32_t max_with_disk = c->pages.disk.size > 0 ? MIN(n_keys, c->pages.host.size) : 0;
    match.n_with_disk = match.n_usable;
    if (max_with_disk > match.n_usable)
        match.n_with_disk =
            count_usable(c, keys, count_cached(c, keys, match.n_cached, max_with_disk, true), true);
    match.n_held = count_held(c, keys, match.n_usable);
    return match;
}

cache_match prefix_cache_look_up_pages(const prefix_cache *c, const block_hash *keys, int32_t n_keys)
{
    int32_t n_cached = count_cached(c, keys, 0, n_keys, false);
    return (cache_match){.n_cached = n_cached,
                         .n_usable = n_cached,
                         .n_held = count_held(c, keys, n_cached),
                         .n_with_disk = n_cached};
}

/* Returns the id of the transfer that must finish first, or 0. */
static uint64_t restore_slot(prefix_cache *c, const block_hash *key, int32_t slot)
{
    cache_tiers *tiers = &c->snapshots;
    int32_t id = block_pool_find_and_hold(&tiers->device, key);
    if (id == NO_ITEM)
        return prefix_cache_load_from_host(c, tiers, block_pool_find_and_hold(&tiers->host, key), slot);
    prefix_cache_list_copy(c, (state_copy){.to = slot, .from = tiers->first_id + id});
    prefix_cache_release_snapshot(c, tiers->first_id + id, true);
    return 0;
}

uint64_t prefix_cache_resume(prefix_cache *c, const block_hash *keys, int32_t n_usable, int32_t *pages,
                             int32_t slot)
{
    block_pool *on_device = &c->pages.device;
    /* All that is on the device is held first, since taking a page for the rest could evict it. */
    for (int32_t i = 0; i < n_usable; i++)
        pages[i] = block_pool_find_and_hold(on_device, &keys[i]);
    uint64_t awaited = 0;
    for (int32_t i = 0; i < n_usable; i++) {
        if (pages[i] == NO_ITEM) {
            /* It is published at once, so that others who want it wait for the same transfer. */
            pages[i] = block_pool_take(on_device);
            block_pool_publish(on_device, pages[i], &keys[i]);
            prefix_cache_load_from_host(c, &c->pages, block_pool_find_and_hold(&c->pages.host, &keys[i]),
                                        pages[i]);
        }
        awaited = MAX(awaited, on_device->items[pages[i]].filled_by);
    }
    bool has_snapshot = slot != NO_SLOT && n_usable > 0 && c->snapshots.device.size > 0;
    uint64_t of_slot = has_snapshot ? restore_slot(c, &keys[n_usable - 1], slot) : 0;
    return MAX(awaited, of_slot);
}
