#include "state/copy.h"

static void *component_at(const state_memory *memory, int32_t layer, state_kind kind, int32_t id)
{
    if (!memory->layout->components[layer][kind].is_paged)
        return slot_state(state_slot_view(memory, layer, kind), id);
    return paged_row(state_paged_view(memory, layer, kind), &id, 0);
}

void state_copy_layer(device *dev, const state_memory *memory, state_copy copy, int32_t layer)
{
    for (int kind = 0; kind < N_STATE_KINDS; kind++) {
        const state_component *c = &memory->layout->components[layer][kind];
        if (c->is_paged != copy.is_page || c->bytes == 0)
            continue;
        if (copy.clears)
            device_set_bytes(dev, component_at(memory, layer, kind, copy.to), 0, (size_t)c->bytes);
        else
            device_copy(dev, component_at(memory, layer, kind, copy.to),
                        component_at(memory, layer, kind, copy.from), (size_t)c->bytes);
    }
}

void state_copy_run(device *dev, const state_memory *memory, state_copy copy)
{
    for (int32_t layer = 0; layer < memory->layout->n_layers; layer++)
        state_copy_layer(dev, memory, copy, layer);
}
