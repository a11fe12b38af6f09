/* Shares a rank's few transports among the servers that it exchanges state with, so that a server which
 * freezes in the middle of its transfers cannot hold all of them. Any thread may call these. */
#pragma once

#include "cluster/kv_transfer/kv_transport.h"

typedef struct kv_transport_pool kv_transport_pool;

/* Allocates all device memory now, so that a transfer allocates none. */
kv_transport_pool *kv_transport_pool_open(const kv_transport_options *options, error *err);
/* What the staging buffers of one pool take on a GPU. */
int64_t kv_transport_pool_gpu_bytes(void);
/* No transport may be in use. Accepts null. */
void kv_transport_pool_close(kv_transport_pool *pool);
/* Frees an event that was recorded on another stream of the same device. */
void kv_transport_pool_free_event(kv_transport_pool *pool, device_event *event);

/* Waits for a transport, in order of arrival among the servers that are within their share. Meanwhile it
 * tells the peer on `socket` that the transfer is queued, and returns null if that peer stops answering. */
kv_transport *kv_transport_acquire(kv_transport_pool *pool, uint64_t server_id, int socket, error *err);
void kv_transport_release(kv_transport_pool *pool, kv_transport *transport);
