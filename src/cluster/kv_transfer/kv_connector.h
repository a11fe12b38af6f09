/* The engine's interface to KV transfers, like vLLM's KV connector. Each rank has one. Transfers run on
 * threads of their own, beside the steps. Each offer or fetch ends in exactly one transfer_result to the
 * leader, after which nothing touches its pages or its slot. */
#pragma once

#include "cluster/kv_transfer/handover.h"
#include "cluster/launch.h"
#include "ops/device.h"
#include "state/layout.h"

typedef struct kv_connector kv_connector;

/* Starts listening, and allocates device memory, so it must come before the memory plan. Borrows the cluster.
 */
kv_connector *kv_connector_open(const handover_options *options, const rank_context *context,
                                device_kind kind, const state_layout *layout, int32_t max_pages, error *err);
/* All ranks call this together, once the state has memory. `model` identifies the weights and the layout of
 * the whole model's state. */
bool kv_connector_start(kv_connector *c, const state_memory *state, const block_hash *model, error *err);
/* Cuts off all transfers that are under way, without reporting results. Accepts null. */
void kv_connector_close(kv_connector *c);

/* Where readers find this rank. The host is empty unless it is a producer. */
socket_address kv_connector_address(const kv_connector *c);

/* Both copy their arguments and take ownership of the event, which marks the end of the last step that uses
 * the pages or the slot. */
void kv_connector_offer(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready);
void kv_connector_fetch(kv_connector *c, const kv_transfer *transfer, const int32_t *pages,
                        device_event *ready);

/* Evicts the oldest offer that holds what is lacking and that no decode server has claimed, as soon as there
 * is one that has waited for a couple of seconds. Each call evicts at most one, and replaces the call before
 * it. */
void kv_connector_set_pressure(kv_connector *c, kv_pressure pressure);

/* ---- For any thread of a consumer's leader ---- */

/* Keeps the ticket's state from expiring or being evicted, until the claim is ended. */
void kv_connector_claim(kv_connector *c, const handover_ticket *ticket);
/* With `releases`, the sources free the state at once. It does nothing if the claim has already ended. */
void kv_connector_end_claim(kv_connector *c, const handover_ticket *ticket, bool releases);
