#include "state/copy.h"

static void *component_at(const state_memory *memory, int32_t layer, state_kind kind, int32_t id)
{
    if (!memory->layout->components[layer][kind].is_paged)
        return slot_state(state_slot_view(memory, layer, kind), id);
    return paged_row(state_paged_view(memory, layer, kind), &id, 0);
}

static void copy_components(device *dev, const state_memory *to, const state_memory *from, state_copy copy,
                            int32_t layer)
{
    static void (*const by_route[])(device *, void *, const void *, size_t) = {
        [COPY_ON_DEVICE] = device_copy, [COPY_TO_HOST] = device_download, [COPY_FROM_HOST] = device_upload};
    for (int kind = 0; kind < N_STATE_KINDS; kind++) {
        const state_component *c = &from->layout->components[layer][kind];
        if (c->is_paged == copy.is_page && c->bytes > 0)
            by_route[copy.route](dev, component_at(to, layer, kind, copy.to),
                                 component_at(from, layer, kind, copy.from), (size_t)c->bytes);
    }
}

void state_copy_run(device *dev, const state_memory *on_device, const state_memory *on_host, state_copy copy)
{
    for (int32_t layer = 0; layer < on_device->layout->n_layers; layer++)
        copy_components(dev, copy.route == COPY_TO_HOST ? on_host : on_device,
                        copy.route == COPY_FROM_HOST ? on_host : on_device, copy, layer);
}

void state_copy_layer(device *dev, const state_memory *on_device, state_copy copy, int32_t layer)
{
    INVARIANT(copy.route == COPY_ON_DEVICE);
    copy_components(dev, on_device, on_device, copy, layer);
}
