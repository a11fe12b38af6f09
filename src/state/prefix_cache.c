#include "state/prefix_cache.h"

#include <stdlib.h>

void cache_init(prefix_cache *c, cache_sizes sizes)
{
    /* In one step, a page can be spilled and then filled; a sequence restores its slot and spills for two
     * snapshots. */
    size_t most_copies = (sizes.n_host_pages > 0 ? 2 * (size_t)sizes.n_pages : 0) + 3 * (size_t)sizes.n_slots;
    *c = (prefix_cache){
        .pages.is_paged = true,
        .snapshots.first_id = sizes.n_slots,
        .is_provisional = xcalloc((size_t)sizes.n_snapshots, sizeof *c->is_provisional),
        .copies = xcalloc(most_copies, sizeof *c->copies),
    };
    pool_init(&c->pages.device, sizes.n_pages);
    pool_init(&c->pages.host, sizes.n_host_pages);
    pool_init(&c->snapshots.device, sizes.n_snapshots);
    pool_init(&c->snapshots.host, sizes.n_host_snapshots);
}

void cache_destroy(prefix_cache *c)
{
    pool_destroy(&c->pages.device);
    pool_destroy(&c->pages.host);
    pool_destroy(&c->snapshots.device);
    pool_destroy(&c->snapshots.host);
    free(c->is_provisional);
    free(c->copies);
}

/* ---- Either kind of item, numbered as its pools do ---- */

static void list_copy(prefix_cache *c, const cache_tiers *tiers, copy_route route, int32_t to, int32_t from)
{
    c->copies[c->n_copies++] = (state_copy){route, tiers->is_paged, to, from};
}

static bool is_cached(const cache_tiers *tiers, const prefix_key *key)
{
    return pool_find(&tiers->device, key) != NO_ITEM || pool_find(&tiers->host, key) != NO_ITEM;
}

/* Or NO_ITEM. */
static int32_t find_and_hold(pool *p, const prefix_key *key)
{
    int32_t id = pool_find(p, key);
    if (id != NO_ITEM)
        pool_hold(p, id);
    return id;
}

/* Copies between the tiers are published at once: only later work in the same stream can read them. */
static int32_t take(prefix_cache *c, cache_tiers *tiers)
{
    const prefix_key *evicted = pool_next_eviction(&tiers->device);
    int32_t on_host = evicted ? find_and_hold(&tiers->host, evicted) : NO_ITEM;
    bool spills = evicted && on_host == NO_ITEM && tiers->host.n_free > 0;
    if (spills) {
        on_host = pool_take(&tiers->host);
        pool_publish(&tiers->host, on_host, evicted);
    }
    int32_t id = pool_take(&tiers->device);
    if (spills)
        list_copy(c, tiers, COPY_TO_HOST, on_host, tiers->first_id + id);
    if (on_host != NO_ITEM)
        pool_release(&tiers->host, on_host);
    return id;
}

/* ---- Pages ---- */

int32_t cache_take_page(prefix_cache *c)
{
    return take(c, &c->pages);
}

int32_t cache_publish_page(prefix_cache *c, int32_t page, const prefix_key *key)
{
    int32_t existing = find_and_hold(&c->pages.device, key);
    if (existing == NO_ITEM) {
        pool_publish(&c->pages.device, page, key);
        return page;
    }
    cache_release_page(c, page);
    return existing;
}

void cache_release_page(prefix_cache *c, int32_t page)
{
    pool_release(&c->pages.device, page);
}

/* ---- Snapshots ---- */

static void set_provisional(prefix_cache *c, int32_t id, bool is_provisional)
{
    c->n_provisional += is_provisional - c->is_provisional[id];
    c->is_provisional[id] = is_provisional;
}

int32_t cache_take_snapshot(prefix_cache *c, bool is_provisional)
{
    const pool *snapshots = &c->snapshots.device;
    if (snapshots->n_free == 0 || (is_provisional && c->n_provisional >= snapshots->size / 2))
        return NO_SLOT;
    int32_t id = take(c, &c->snapshots);
    set_provisional(c, id, is_provisional);
    return c->snapshots.first_id + id;
}

int32_t cache_publish_snapshot(prefix_cache *c, int32_t snapshot, const prefix_key *key)
{
    int32_t existing = find_and_hold(&c->snapshots.device, key);
    if (existing == NO_ITEM) {
        pool_publish(&c->snapshots.device, snapshot - c->snapshots.first_id, key);
        return snapshot;
    }
    cache_release_snapshot(c, snapshot, false);
    return c->snapshots.first_id + existing;
}

void cache_release_snapshot(prefix_cache *c, int32_t snapshot, bool wants_it_kept)
{
    pool *snapshots = &c->snapshots.device;
    int32_t id = snapshot - c->snapshots.first_id;
    bool is_dropped = c->is_provisional[id] && !wants_it_kept && snapshots->items[id].n_holders == 1;
    if (is_dropped)
        pool_withdraw(snapshots, id);
    if (is_dropped || wants_it_kept)
        set_provisional(c, id, false);
    pool_release(snapshots, id);
}

/* ---- Reading ---- */

cache_match cache_look_up(const prefix_cache *c, const prefix_key *keys, int32_t n_keys)
{
    const pool *pages = &c->pages.device;
    cache_match match = {0};
    while (match.n_known < n_keys && is_cached(&c->pages, &keys[match.n_known]))
        match.n_known++;
    match.n_usable = match.n_known;
    while (c->snapshots.device.size > 0 && match.n_usable > 0 &&
           !is_cached(&c->snapshots, &keys[match.n_usable - 1]))
        match.n_usable--;
    for (int32_t i = 0; i < match.n_usable; i++) {
        int32_t page = pool_find(pages, &keys[i]);
        match.n_held += page != NO_ITEM && pages->items[page].n_holders > 0;
    }
    return match;
}

static void restore_slot(prefix_cache *c, const prefix_key *key, int32_t slot)
{
    cache_tiers *tiers = &c->snapshots;
    int32_t id = find_and_hold(&tiers->device, key);
    if (id != NO_ITEM) {
        list_copy(c, tiers, COPY_ON_DEVICE, slot, tiers->first_id + id);
        cache_release_snapshot(c, tiers->first_id + id, true);
    } else {
        id = find_and_hold(&tiers->host, key);
        list_copy(c, tiers, COPY_FROM_HOST, slot, id);
        pool_release(&tiers->host, id);
    }
}

/* Takes over the caller's hold on the host's page. */
static int32_t fetch_page(prefix_cache *c, const prefix_key *key)
{
    int32_t on_host = pool_find(&c->pages.host, key), page = cache_take_page(c);
    list_copy(c, &c->pages, COPY_FROM_HOST, page, on_host);
    pool_publish(&c->pages.device, page, key);
    pool_release(&c->pages.host, on_host);
    return page;
}

void cache_resume(prefix_cache *c, const prefix_key *keys, int32_t n_usable, int32_t *pages, int32_t slot)
{
    /* Everything is held before anything is fetched, which could evict it. */
    for (int32_t i = 0; i < n_usable; i++) {
        pages[i] = find_and_hold(&c->pages.device, &keys[i]);
        if (pages[i] == NO_ITEM)
            find_and_hold(&c->pages.host, &keys[i]);
    }
    /* From the last, so that the host evicts a prefix from its end. */
    for (int32_t i = n_usable - 1; i >= 0; i--)
        if (pages[i] == NO_ITEM)
            pages[i] = fetch_page(c, &keys[i]);
    if (n_usable > 0 && c->snapshots.device.size > 0)
        restore_slot(c, &keys[n_usable - 1], slot);
}
