/* Packs a sequence's KV cache and recurrent state, for some of its heads, into one stream of bytes for a
 * transfer to another server. The stream has each component that the layout lists, in turn, with all of its
 * pages or its slot. The stream is the same whichever other heads a rank has. */
#pragma once

#include "base/buffer.h"
#include "ops/dispatch.h"
#include "state/layout.h"

/* A range of heads for each head set, in a range of layers. It is empty for a set that is left out. */
typedef struct {
    head_range of[N_HEAD_SETS];
    int32_t first_layer, end_layer;
} head_ranges;

/* What a rank holds: in all, or in the layers from first_layer up to end_layer, which may be any numbers. */
head_ranges state_layout_heads(const state_layout *layout);
head_ranges state_layout_heads_within(const state_layout *layout, int32_t first_layer, int32_t end_layer);
/* Fails if state of this layout cannot be packed. */
bool state_layout_check_movable(const state_layout *layout, error *err);
/* Appends a description of all that must be the same at both ends of a transfer. */
void state_layout_describe(const state_layout *layout, buffer *text);

typedef struct {
    const state_memory *state;
    head_ranges heads; /* among the rank's */
    int32_t n_pages;
    const int32_t *items; /* on the device: the pages, and then the slot */
    uint64_t *checksums;  /* on the device, [n_layers, N_STATE_KINDS]: zeros at first */

    int32_t component; /* with `vector`, how far the stream has come; both start at 0 */
    int64_t vector;
} kv_pack;

int64_t kv_pack_bytes(const kv_pack *p);
/* Queues the copy of the next bytes, a multiple of 16, to the staging buffer or from it. */
void kv_pack_move(kv_pack *p, dispatcher *ops, void *stage, int64_t n_bytes, bool unpacks);
