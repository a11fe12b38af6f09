#include "state/kv_pack.h"

#include <inttypes.h>
#include <string.h>

enum { VECTOR_BYTES = 16 };

static int32_t count_components(const state_layout *layout)
{
    return layout->n_layers * N_STATE_KINDS;
}

static const state_component *component_at(const state_layout *layout, int32_t index)
{
    return &layout->components[index / N_STATE_KINDS][index % N_STATE_KINDS];
}

head_ranges state_layout_heads_within(const state_layout *layout, int32_t first_layer, int32_t end_layer)
{
    head_ranges held = {0};
    for (int32_t i = 0; i < count_components(layout); i++) {
        int32_t layer = i / N_STATE_KINDS;
        const state_component *c = component_at(layout, i);
        if (c->bytes == 0 || layer < first_layer || layer >= end_layer)
            continue;
        head_range *heads = &held.of[c->head_set];
        INVARIANT(heads->count == 0 || memcmp(heads, &c->heads, sizeof *heads) == 0);
        *heads = c->heads;
        held.first_layer = held.end_layer == 0 ? layer : held.first_layer;
        held.end_layer = layer + 1;
    }
    return held;
}

head_ranges state_layout_heads(const state_layout *layout)
{
    return state_layout_heads_within(layout, 0, layout->n_layers);
}

bool state_layout_check_movable(const state_layout *layout, error *err)
{
    for (int32_t i = 0; i < count_components(layout); i++)
        if (component_at(layout, i)->tail_bytes % VECTOR_BYTES != 0)
            return fail(err,
                        "KV transfer needs 4 of each page's FP8 index keys on every rank, and this "
                        "--decode-context-parallel-size leaves %d; lower it, or use another --kv-cache-dtype",
                        component_at(layout, i)->n_rows);
    for (int32_t i = 0; i < count_components(layout); i++)
        if (component_at(layout, i)->head_bytes % VECTOR_BYTES != 0)
            return fail(err, "state moves in pieces of %d bytes, and a head of layer %d has %" PRId64,
                        VECTOR_BYTES, i / N_STATE_KINDS, component_at(layout, i)->head_bytes);
    return true;
}

void state_layout_describe(const state_layout *layout, buffer *text)
{
    buffer_printf(text, "%d %d %d", PAGE_TOKENS, layout->type, layout->cache);
    for (int32_t i = 0; i < count_components(layout); i++) {
        const state_component *c = component_at(layout, i);
        buffer_printf(text, ";%d %d %d %" PRId64, c->is_paged, c->heads.n_whole, c->n_runs, c->head_bytes);
    }
}

/* The stream has a component's heads in all items, and then their tails. */
static int64_t count_vectors_of(const kv_pack *p, int32_t index, int64_t head_bytes)
{
    const state_component *c = component_at(p->state->layout, index);
    return head_bytes / VECTOR_BYTES * p->heads.of[c->head_set].count * c->n_runs *
           (c->is_paged ? p->n_pages : 1);
}

static int64_t count_vectors(const kv_pack *p, int32_t index)
{
    const state_component *c = component_at(p->state->layout, index);
    if (index / N_STATE_KINDS < p->heads.first_layer || index / N_STATE_KINDS >= p->heads.end_layer)
        return 0;
    return count_vectors_of(p, index, c->head_bytes + c->tail_bytes);
}

int64_t kv_pack_bytes(const kv_pack *p)
{
    int64_t n_vectors = 0;
    for (int32_t i = 0; i < count_components(p->state->layout); i++)
        n_vectors += count_vectors(p, i);
    return n_vectors * VECTOR_BYTES;
}

/* Describes up to max_vectors of the stream, as far as the end of the current heads or tails. */
static pack_args packing_of(const kv_pack *p, int64_t max_vectors)
{
    int32_t layer = p->component / N_STATE_KINDS;
    state_kind kind = (state_kind)(p->component % N_STATE_KINDS);
    const state_component *c = &p->state->layout->components[layer][kind];
    head_range moved = p->heads.of[c->head_set];
    uint8_t *base = c->is_paged ? state_paged_view(p->state, layer, kind).base
                                : state_slot_view(p->state, layer, kind).base;
    int64_t tails_start = count_vectors_of(p, p->component, c->head_bytes);
    bool is_tail = p->vector >= tails_start;
    int64_t head_bytes = is_tail ? c->tail_bytes : c->head_bytes;
    int64_t end = is_tail ? count_vectors(p, p->component) : tails_start;
    if (is_tail)
        base += c->heads.count * c->head_bytes;
    return (pack_args){
        .n_vectors = (int32_t)MIN(end - p->vector, max_vectors),
        .first_vector = is_tail ? p->vector - tails_start : p->vector,
        .base = base + (moved.first - c->heads.first) * head_bytes,
        .items = p->items + (c->is_paged ? 0 : p->n_pages),
        .item_bytes = c->bytes,
        .run_stride = c->heads.count * head_bytes,
        .item_runs = c->n_runs,
        .run_vectors = (int32_t)(moved.count * head_bytes / VECTOR_BYTES),
        .checksum = p->checksums + p->component,
    };
}

void kv_pack_move(kv_pack *p, dispatcher *ops, void *stage, int64_t n_bytes, bool unpacks)
{
    for (int64_t done = 0; done < n_bytes / VECTOR_BYTES;) {
        if (p->vector == count_vectors(p, p->component)) {
            p->component++, p->vector = 0;
            continue;
        }
        pack_args args = packing_of(p, n_bytes / VECTOR_BYTES - done);
        args.packed = (uint8_t *)stage + done * VECTOR_BYTES;
        args.unpacks = unpacks;
        op_pack(ops, &args);
        done += args.n_vectors, p->vector += args.n_vectors;
    }
}
