#include "state/host_cache.h"

#include "ops/dispatch.h"

#include <stdlib.h>

/* The staging buffer comes out of the memory that the plan leaves to the driver. */
enum { STAGING_BYTES = 64 << 20 };

struct host_cache {
    const state_memory *state;
    device *dev; /* the same device as the steps', with another stream */
    dispatcher *ops;
    uint8_t *memory; /* the pages, and then the snapshots */
    size_t n_bytes, snapshots_at;

    /* On the device. */
    uint8_t *staging;
    int32_t *staged_ids;
    int64_t *component_offsets;
    int32_t n_components, max_staged;

    int32_t *ids;     /* [max_staged], for staged_ids */
    uint8_t **places; /* [max_staged]: where those pages are on the host */
};

static bool upload_component_offsets(host_cache *host, error *err)
{
    const state_layout *layout = host->state->layout;
    int64_t *offsets = xcalloc((size_t)layout->n_layers * N_STATE_KINDS + 1, sizeof *offsets);
    for (int32_t layer = 0; layer < layout->n_layers; layer++)
        for (const state_component *c = layout->components[layer];
             c < layout->components[layer] + N_STATE_KINDS; c++)
            if (c->is_paged && c->bytes > 0)
                offsets[host->n_components++] = c->offset;
    offsets[host->n_components] = layout->page_bytes;
    size_t n_bytes = ((size_t)host->n_components + 1) * sizeof *offsets;
    host->component_offsets = device_alloc(host->dev, n_bytes, err);
    if (host->component_offsets)
        device_upload(host->dev, host->component_offsets, offsets, n_bytes);
    free(offsets);
    return host->component_offsets != NULL;
}

static bool set_up_staging(host_cache *host, error *err)
{
    int64_t page_bytes = host->state->layout->page_bytes;
    if (page_bytes == 0)
        return true; /* a pipeline stage may have only linear attention */
    host->max_staged = (int32_t)MIN(MAX(STAGING_BYTES / MAX(page_bytes, 1), 1), host->state->n_pages);
    host->ids = xcalloc((size_t)host->max_staged, sizeof *host->ids);
    host->places = xcalloc((size_t)host->max_staged, sizeof *host->places);
    host->staging = device_alloc(host->dev, (size_t)(host->max_staged * page_bytes), err);
    host->staged_ids =
        host->staging ? device_alloc(host->dev, (size_t)host->max_staged * sizeof(int32_t), err) : NULL;
    if (!host->staged_ids || !upload_component_offsets(host, err))
        return false;
    host->ops = dispatcher_create(host->dev, host->state->layout->type);
    dispatcher_begin_planning(host->ops);
    op_copy_pages(host->ops,
                  &(copy_pages_args){.n_pages = host->max_staged, .n_components = host->n_components});
    return dispatcher_end_planning(host->ops, err) && dispatcher_allocate(host->ops, err) &&
           device_wait(host->dev, err);
}

host_cache *host_cache_create(device *dev, const state_memory *state, int32_t n_pages, int32_t n_snapshots,
                              error *err)
{
    host_cache *host = xcalloc(1, sizeof *host);
    host->state = state;
    host->snapshots_at = (size_t)(n_pages * state->layout->page_bytes);
    host->n_bytes = host->snapshots_at + (size_t)(n_snapshots * state->layout->slot_bytes);
    host->dev = device_open_sibling(dev, err);
    host->memory = host->dev ? device_alloc_host_huge(host->dev, host->n_bytes, err) : NULL;
    if (host->memory && set_up_staging(host, err))
        return host;
    error_prefix(err, "the prefix cache in host memory, which --kv-offloading-size 0 turns off");
    host_cache_free(host);
    return NULL;
}

void host_cache_free(host_cache *host)
{
    if (!host)
        return;
    if (host->dev) {
        dispatcher_free(host->ops);
        device_free(host->dev, host->staging);
        device_free(host->dev, host->staged_ids);
        device_free(host->dev, host->component_offsets);
        device_free_host_huge(host->dev, host->memory, host->n_bytes);
        device_close(host->dev);
    }
    free(host->ids);
    free(host->places);
    free(host);
}

void *host_cache_block(const host_cache *host, const transfer_block *block)
{
    const state_layout *layout = host->state->layout;
    return block->is_page ? host->memory + block->host * layout->page_bytes
                          : host->memory + host->snapshots_at + block->host * layout->slot_bytes;
}

/* ---- Transfers ---- */

/* A slot's components are large enough to be copied one by one. */
static void copy_snapshot(const host_cache *host, const transfer_block *block, bool to_device)
{
    const state_layout *layout = host->state->layout;
    uint8_t *on_host = host_cache_block(host, block);
    for (int32_t layer = 0; layer < layout->n_layers; layer++)
        for (int kind = 0; kind < N_STATE_KINDS; kind++) {
            const state_component *c = &layout->components[layer][kind];
            if (c->is_paged || c->bytes == 0)
                continue;
            void *on_device = slot_state(state_slot_view(host->state, layer, kind), block->other);
            if (to_device)
                device_upload(host->dev, on_device, on_host + c->offset, (size_t)c->bytes);
            else
                device_download(host->dev, on_host + c->offset, on_device, (size_t)c->bytes);
        }
}

/* Copies the first n_pages of `ids` and `places`. */
static void copy_staged_pages(const host_cache *host, int32_t n_pages, bool to_device)
{
    size_t page_bytes = (size_t)host->state->layout->page_bytes;
    device_upload(host->dev, host->staged_ids, host->ids, (size_t)n_pages * sizeof *host->ids);
    for (int32_t i = 0; i < n_pages && to_device; i++)
        device_upload(host->dev, host->staging + (size_t)i * page_bytes, host->places[i], page_bytes);
    op_copy_pages(host->ops, &(copy_pages_args){.n_pages = n_pages,
                                                .n_components = host->n_components,
                                                .pages = host->staged_ids,
                                                .offsets = host->component_offsets,
                                                .cache = host->state->pages,
                                                .staged = host->staging,
                                                .n_cache_pages = host->state->n_pages,
                                                .to_cache = to_device});
    for (int32_t i = 0; i < n_pages && !to_device; i++)
        device_download(host->dev, host->places[i], host->staging + (size_t)i * page_bytes, page_bytes);
}

bool host_cache_transfer(host_cache *host, const tier_transfer *transfer, device_event *ready, error *err)
{
    bool to_device = transfer->route == HOST_TO_DEVICE, is_ready = device_event_wait(host->dev, ready, err);
    device_event_free(host->dev, ready);
    if (!is_ready)
        return false;
    int32_t n_staged = 0;
    for (const transfer_block *b = transfer->blocks; b < transfer->blocks + transfer->n_blocks; b++) {
        if (!b->is_page) {
            copy_snapshot(host, b, to_device);
            continue;
        }
        if (host->max_staged == 0)
            continue;
        host->ids[n_staged] = b->other;
        host->places[n_staged++] = host_cache_block(host, b);
        if (n_staged == host->max_staged) {
            copy_staged_pages(host, n_staged, to_device);
            n_staged = 0;
        }
    }
    if (host->max_staged > 0)
        copy_staged_pages(host, n_staged, to_device);
    return device_wait(host->dev, err);
}
