/* Copies of a whole page or slot within the device's memory: every component that the layout lists, queued in
 * the device's stream. */
#pragma once

#include "ops/device.h"
#include "state/layout.h"

typedef struct {
    bool is_page; /* or else a slot */
    bool clears;  /* fills `to` with zeros, and ignores `from` */
    int32_t to, from;
} state_copy;

void state_copy_run(device *dev, const state_memory *memory, state_copy copy);
/* One layer's part of a copy. */
void state_copy_layer(device *dev, const state_memory *memory, state_copy copy, int32_t layer);
