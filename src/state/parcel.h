/* Some heads' part of a sequence's state, as one stream of bytes: each component that the layout lists, in
 * turn, with all of its pages or its slot. The stream is the same whichever other heads a rank has. */
#pragma once

#include "base/buffer.h"
#include "ops/dispatch.h"
#include "state/layout.h"

/* For each kind, a run of heads; none of a kind that is left out. */
typedef struct {
    head_share of[N_STATE_KINDS];
} head_shares;

head_shares layout_heads(const state_layout *layout);
/* Whether parcels can be made of it. */
bool layout_check_movable(const state_layout *layout, error *err);
/* Appends what must be the same at both ends of a parcel. */
void layout_describe(const state_layout *layout, buffer *text);

typedef struct {
    const state_memory *state;
    head_shares heads; /* among the rank's */
    int32_t n_pages;
    const int32_t *items; /* on the device: the pages, and then the slot */
    uint64_t *checksums;  /* on the device, [n_layers, N_STATE_KINDS]: zeros at first */

    int32_t component; /* how far it has been moved; zeros at first */
    int64_t vector;
} parcel;

int64_t parcel_bytes(const parcel *p);
/* Queues the copy of the next bytes, a multiple of 16, to the stage or from it. */
void parcel_move(parcel *p, dispatcher *ops, void *stage, int64_t n_bytes, bool unpacks);
