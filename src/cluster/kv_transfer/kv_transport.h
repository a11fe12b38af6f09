/* Moves packed state between two ranks. A transport is a device stream, two staging buffers and a UCX worker,
 * and serves one transfer at a time. The bytes go over UCX where that connects the two ranks, and otherwise
 * over the authenticated socket.
 *
 * The peer only ever writes to a staging buffer, so nothing can land in a page or a slot once a call here has
 * returned. */
#pragma once

#include "cluster/kv_transfer/kv_protocol.h"
#include "cluster/kv_transfer/ucx.h"

typedef struct kv_transport kv_transport;

typedef struct {
    ucx *ucx; /* borrowed; null if all transfers go over sockets */
    device_kind kind;
    bool uses_host_buffers; /* for UCX too; a socket always does */
    int32_t max_pages, n_layers;
} kv_transport_options;

/* One sequence's state on this rank. */
typedef struct {
    const state_memory *memory;
    const int32_t *pages;
    int32_t n_pages, slot;
    device_event *ready; /* once this has passed, no step uses the pages or the slot */
} kv_region;

int32_t kv_transport_chunk_bytes(device_kind kind);

kv_transport *kv_transport_open(const kv_transport_options *options, error *err);
/* Accepts null. */
void kv_transport_close(kv_transport *t);
device *kv_transport_device(const kv_transport *t);

/* The source's side, after it has read and checked a request. If the state goes over the socket,
 * `why_not_ucx` gets the reason. */
bool kv_transport_send(kv_transport *t, int socket, const kv_region *region, const kv_request *request,
                       span ucx_address, error *why_not_ucx, error *err);
/* The reader's side, from sending the request to sending the receipt. It fills in the request's tag and
 * address. */
bool kv_transport_receive(kv_transport *t, int socket, const kv_region *region, kv_request request,
                          error *err);
