/* The prefix cache's bookkeeping for transfers between its tiers.
 *
 * A block that is copied to the host or the disk is published there at once. Nobody reads it too early, since
 * the transfer holds its source, which is found first. A block that is read from the disk may turn out to be
 * damaged, and is published only when it has arrived. */
#include "state/prefix_cache.h"

#include <stdlib.h>

/* ---- Listing ---- */

/* The latest transfer of that route if it has not been started, and otherwise a new one. */
static pending_transfer *open_transfer(prefix_cache *c, transfer_route route)
{
    pending_transfer **end = &c->transfers, *open = NULL;
    for (; *end; end = &(*end)->next)
        if (!(*end)->is_started && (*end)->transfer->route == route)
            open = *end;
    if (!open) {
        open = *end = xcalloc(1, sizeof *open);
        open->transfer = xmalloc(tier_transfer_bytes(0));
        *open->transfer = (tier_transfer){.id = ++c->n_transfers, .route = route};
    }
    return open;
}

/* Returns the id of the transfer that the block joins. */
static uint64_t list_block(prefix_cache *c, transfer_route route, transfer_block block)
{
    pending_transfer *open = open_transfer(c, route);
    if (open->transfer->n_blocks == open->capacity) {
        open->capacity = MAX(2 * open->capacity, 8);
        open->transfer = xrealloc(open->transfer, 1, tier_transfer_bytes(open->capacity));
    }
    open->transfer->blocks[open->transfer->n_blocks++] = block;
    return open->transfer->id;
}

/* A slow disk may hold up to half of the host's blocks. Beyond that, blocks are left out for now. */
static void copy_to_disk(prefix_cache *c, cache_tiers *tiers, int32_t on_host)
{
    const block_pool_item *source = &tiers->host.items[on_host];
    if (tiers->disk.n_free == 0 || tiers->n_going_to_disk >= CEIL_DIV(tiers->host.size, 2) ||
        !prefix_cache_has_loaded(c, source->filled_by) ||
        block_pool_find(&tiers->disk, &source->key) != NO_ITEM)
        return;
    int32_t on_disk = block_pool_take(&tiers->disk);
    block_pool_publish(&tiers->disk, on_disk, &source->key);
    block_pool_hold(&tiers->host, on_host);
    tiers->n_going_to_disk++;
    list_block(
        c, HOST_TO_DISK,
        (transfer_block){.is_page = tiers->is_paged, .host = on_host, .other = on_disk, .key = source->key});
}

/* Snapshots are scarce on the device, so only half of them may be held up by their copies. */
static void copy_to_host(prefix_cache *c, cache_tiers *tiers, const block_hash *key)
{
    if (tiers->host.n_free == 0 ||
        (!tiers->is_paged && tiers->n_going_to_host >= CEIL_DIV(tiers->device.size, 2)))
        return;
    int32_t on_device = block_pool_find_and_hold(&tiers->device, key);
    if (on_device == NO_ITEM)
        return;
    int32_t on_host = block_pool_take(&tiers->host);
    block_pool_publish(&tiers->host, on_host, key);
    tiers->n_going_to_host++;
    transfer_block block = {
        .is_page = tiers->is_paged, .host = on_host, .other = tiers->first_id + on_device, .key = *key};
    tiers->host.items[on_host].filled_by = list_block(c, DEVICE_TO_HOST, block);
}

/* Makes them the most recently used, the first most of all, so that a prefix is evicted from its end. */
static void touch(block_pool *pool, const block_hash *keys, int32_t n_keys)
{
    for (int32_t i = n_keys - 1; i >= 0 && pool->size > 0; i--) {
        int32_t id = block_pool_find_and_hold(pool, &keys[i]);
        if (id != NO_ITEM)
            block_pool_release(pool, id);
    }
}

void prefix_cache_back_up(prefix_cache *c, cache_tiers *tiers, const block_hash *keys, int32_t n_keys)
{
    /* Backing up more than host memory holds would evict the start of the same prefix. */
    n_keys = MIN(n_keys, tiers->host.size);
    touch(&tiers->host, keys, n_keys);
    touch(&tiers->disk, keys, n_keys);
    for (int32_t i = 0; i < n_keys; i++) {
        int32_t on_host = block_pool_find(&tiers->host, &keys[i]);
        if (on_host == NO_ITEM)
            copy_to_host(c, tiers, &keys[i]);
        else
            copy_to_disk(c, tiers, on_host);
    }
}

uint64_t prefix_cache_load_from_host(prefix_cache *c, cache_tiers *tiers, int32_t on_host, int32_t to)
{
    block_pool *target = tiers->is_paged ? &tiers->device : &c->slots;
    block_pool_hold(target, to);
    c->n_host_hits += tiers->is_paged;
    transfer_block block = {.is_page = tiers->is_paged, .host = on_host, .other = to};
    return target->items[to].filled_by = list_block(c, HOST_TO_DEVICE, block);
}

static void load_block_from_disk(prefix_cache *c, cache_tiers *tiers, const block_hash *key)
{
    if (tiers->host.n_free == 0 || block_pool_find(&tiers->device, key) != NO_ITEM ||
        block_pool_find(&tiers->host, key) != NO_ITEM)
        return;
    int32_t on_disk = block_pool_find_and_hold(&tiers->disk, key);
    if (on_disk != NO_ITEM)
        list_block(c, DISK_TO_HOST,
                   (transfer_block){.is_page = tiers->is_paged,
                                    .host = block_pool_take(&tiers->host),
                                    .other = on_disk,
                                    .key = *key});
}

void prefix_cache_load_from_disk(prefix_cache *c, const block_hash *keys, int32_t n_with_disk)
{
    touch(&c->pages.host, keys, n_with_disk);
    for (int32_t i = 0; i < n_with_disk; i++)
        load_block_from_disk(c, &c->pages, &keys[i]);
    load_block_from_disk(c, &c->snapshots, &keys[n_with_disk - 1]);
}

uint64_t prefix_cache_disk_read(const prefix_cache *c)
{
    const pending_transfer *p = c->transfers;
    while (p && p->transfer->route != DISK_TO_HOST)
        p = p->next;
    return p ? p->transfer->id : 0;
}

void prefix_cache_erase_disk(prefix_cache *c)
{
    open_transfer(c, ERASE_DISK);
}

void prefix_cache_restore_disk(prefix_cache *c, const transfer_block *blocks, size_t n_blocks)
{
    for (const transfer_block *b = blocks; b < blocks + n_blocks; b++) {
        block_pool *disk = b->is_page ? &c->pages.disk : &c->snapshots.disk;
        if (b->other >= disk->size)
            continue;
        /* A block that failed to be read may have been written again elsewhere. The later copy counts. */
        int32_t earlier = block_pool_find_and_hold(disk, &b->key);
        if (earlier != NO_ITEM) {
            block_pool_withdraw(disk, earlier);
            block_pool_release(disk, earlier);
        }
        block_pool_hold(disk, b->other);
        block_pool_publish(disk, b->other, &b->key);
        block_pool_release(disk, b->other);
    }
}

/* ---- Starting and finishing ---- */

const tier_transfer *prefix_cache_start_transfer(prefix_cache *c)
{
    pending_transfer *p = c->transfers;
    while (p && p->is_started)
        p = p->next;
    if (p)
        p->is_started = true;
    return p ? p->transfer : NULL;
}

/* Releases the end of a block's transfer that is not the host. A failure between the device and the host has
 * failed the engine, so only the disk's need any repair. */
static void finish_block(prefix_cache *c, transfer_route route, const transfer_block *b, bool has_failed)
{
    cache_tiers *tiers = b->is_page ? &c->pages : &c->snapshots;
    if (route == DEVICE_TO_HOST) {
        tiers->n_going_to_host--;
        block_pool_release(&tiers->device, b->other - tiers->first_id);
        return;
    }
    if (route == HOST_TO_DEVICE) {
        block_pool_release(b->is_page ? &tiers->device : &c->slots, b->other);
        return;
    }
    tiers->n_going_to_disk -= route == HOST_TO_DISK;
    if (has_failed)
        block_pool_withdraw(&tiers->disk, b->other);
    block_pool_release(&tiers->disk, b->other);
    if (route == DISK_TO_HOST && !has_failed && block_pool_find(&tiers->host, &b->key) == NO_ITEM) {
        block_pool_publish(&tiers->host, b->host, &b->key);
        c->n_disk_hits += b->is_page;
    }
}

static void finish_transfer(prefix_cache *c, const tier_transfer *t, bool has_failed)
{
    if (t->route == DEVICE_TO_HOST || t->route == HOST_TO_DEVICE)
        c->finished_device_transfer = t->id;
    for (int32_t i = 0; i < t->n_blocks && t->route == DEVICE_TO_HOST && !has_failed; i++)
        copy_to_disk(c, t->blocks[i].is_page ? &c->pages : &c->snapshots, t->blocks[i].host);
    /* The last block is released first, so that a prefix is evicted from its end. */
    for (int32_t i = t->n_blocks - 1; i >= 0; i--) {
        const transfer_block *b = &t->blocks[i];
        finish_block(c, t->route, b, has_failed);
        block_pool_release(b->is_page ? &c->pages.host : &c->snapshots.host, b->host);
    }
}

void prefix_cache_report_transfer(prefix_cache *c, uint64_t id, bool has_failed, int32_t n_ranks)
{
    pending_transfer **link = &c->transfers;
    while (*link && (*link)->transfer->id != id)
        link = &(*link)->next;
    pending_transfer *p = *link;
    INVARIANT(p && p->is_started);
    p->has_failed |= has_failed;
    if (++p->n_reports < n_ranks)
        return;
    *link = p->next;
    finish_transfer(c, p->transfer, p->has_failed);
    free(p->transfer);
    free(p);
}

int32_t prefix_cache_count_draining(const prefix_cache *c, bool pages)
{
    const block_pool *pool = pages ? &c->pages.device : &c->slots;
    int32_t count = 0;
    for (const pending_transfer *p = c->transfers; p; p = p->next) {
        const tier_transfer *t = p->transfer;
        bool holds_them = t->route == HOST_TO_DEVICE || (t->route == DEVICE_TO_HOST && pages);
        for (const transfer_block *b = t->blocks; holds_them && b < t->blocks + t->n_blocks; b++)
            count += b->is_page == pages && pool->items[b->other].n_holders == 1;
    }
    return count;
}
