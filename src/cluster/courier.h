/* A rank's threads for handovers, which run beside its steps. Each consignment ends in one notice to the
 * leader, after which nothing touches its pages or its slot. */
#pragma once

#include "cluster/launch.h"
#include "cluster/porter.h"

typedef struct courier courier;

/* Listens, and takes its share of the device's memory, so it precedes the memory plan. Borrows the cluster.
 */
courier *courier_open(const handover_options *options, const rank_site *site, device_kind kind,
                      const state_layout *layout, int32_t max_pages, error *err);
/* Once the state has memory. `model` is as identity_of_model() gives it. */
bool courier_start(courier *c, const state_memory *state, const prefix_key *model, error *err);
/* Cuts off all that is under way, without notices. Accepts null. */
void courier_close(courier *c);

/* Where readers find it, if it gives. */
socket_address courier_address(const courier *c);

/* Both copy their arguments and take over the event, after which the device has done with the pages and the
 * slot. */
void courier_offer(courier *c, const consignment *goods, const int32_t *pages, device_event *ready);
void courier_fetch(courier *c, const consignment *goods, const int32_t *pages, device_event *ready);
