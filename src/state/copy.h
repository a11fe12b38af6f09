/* Copies of a whole page or slot: every component that the layout lists, queued in the device's stream. */
#pragma once

#include "ops/device.h"
#include "state/layout.h"

typedef enum { COPY_ON_DEVICE, COPY_TO_HOST, COPY_FROM_HOST } copy_route;

typedef struct {
    copy_route route;
    bool is_page; /* or else a slot */
    int32_t to, from;
} state_copy;

/* `on_host` has the same layout, in memory from device_alloc_host(). */
void state_copy_run(device *dev, const state_memory *on_device, const state_memory *on_host, state_copy copy);
/* One layer's part of a copy that stays on the device. */
void state_copy_layer(device *dev, const state_memory *on_device, state_copy copy, int32_t layer);
