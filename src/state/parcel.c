#include "state/parcel.h"

#include <inttypes.h>

enum { VECTOR_BYTES = 16 };

static int32_t count_components(const state_layout *layout)
{
    return layout->n_layers * N_STATE_KINDS;
}

static const state_component *component_at(const state_layout *layout, int32_t index)
{
    return &layout->components[index / N_STATE_KINDS][index % N_STATE_KINDS];
}

head_shares layout_heads(const state_layout *layout)
{
    head_shares held = {0};
    for (int32_t i = 0; i < count_components(layout); i++)
        if (component_at(layout, i)->bytes > 0)
            held.of[i % N_STATE_KINDS] = component_at(layout, i)->heads;
    return held;
}

bool layout_check_movable(const state_layout *layout, error *err)
{
    for (int32_t i = 0; i < count_components(layout); i++)
        if (component_at(layout, i)->head_bytes % VECTOR_BYTES != 0)
            return fail(err, "state moves in pieces of %d bytes, and a head of layer %d has %" PRId64,
                        VECTOR_BYTES, i / N_STATE_KINDS, component_at(layout, i)->head_bytes);
    return true;
}

void layout_describe(const state_layout *layout, buffer *text)
{
    buffer_printf(text, "%d %d %d", PAGE_TOKENS, layout->type, layout->cache);
    for (int32_t i = 0; i < count_components(layout); i++) {
        const state_component *c = component_at(layout, i);
        buffer_printf(text, ";%d %d %d %" PRId64, c->is_paged, c->heads.n_whole, c->n_runs, c->head_bytes);
    }
}

static int64_t count_vectors(const parcel *p, int32_t index)
{
    const state_component *c = component_at(p->state->layout, index);
    return c->head_bytes / VECTOR_BYTES * p->heads.of[index % N_STATE_KINDS].count * c->n_runs *
           (c->is_paged ? p->n_pages : 1);
}

int64_t parcel_bytes(const parcel *p)
{
    int64_t n_vectors = 0;
    for (int32_t i = 0; i < count_components(p->state->layout); i++)
        n_vectors += count_vectors(p, i);
    return n_vectors * VECTOR_BYTES;
}

static pack_args packing_of(const parcel *p)
{
    int32_t layer = p->component / N_STATE_KINDS;
    state_kind kind = (state_kind)(p->component % N_STATE_KINDS);
    const state_component *c = &p->state->layout->components[layer][kind];
    head_share moved = p->heads.of[kind];
    uint8_t *base = c->is_paged ? state_paged_view(p->state, layer, kind).base
                                : state_slot_view(p->state, layer, kind).base;
    return (pack_args){
        .first_vector = p->vector,
        .base = base + (moved.first - c->heads.first) * c->head_bytes,
        .items = p->items + (c->is_paged ? 0 : p->n_pages),
        .item_bytes = c->bytes,
        .run_stride = c->heads.count * c->head_bytes,
        .item_runs = c->n_runs,
        .run_vectors = (int32_t)(moved.count * c->head_bytes / VECTOR_BYTES),
        .checksum = p->checksums + p->component,
    };
}

void parcel_move(parcel *p, dispatcher *ops, void *stage, int64_t n_bytes, bool unpacks)
{
    for (int64_t done = 0; done < n_bytes / VECTOR_BYTES;) {
        int64_t n_left = count_vectors(p, p->component) - p->vector;
        if (n_left == 0) {
            p->component++, p->vector = 0;
            continue;
        }
        pack_args args = packing_of(p);
        args.n_vectors = (int32_t)MIN(n_left, n_bytes / VECTOR_BYTES - done);
        args.packed = (uint8_t *)stage + done * VECTOR_BYTES;
        args.unpacks = unpacks;
        op_pack(ops, &args);
        done += args.n_vectors, p->vector += args.n_vectors;
    }
}
