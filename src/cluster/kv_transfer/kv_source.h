/* The prefill side of handovers on one rank. It holds offered state under a lease, and sends it to readers.
 */
#pragma once

#include "cluster/kv_transfer/local_kv.h"

typedef struct kv_source kv_source;

/* Borrows `local`, which must be complete by kv_source_start(). */
kv_source *kv_source_open(const local_kv *local, socket_address address, double lease_seconds,
                          const kv_transport_options *transports, error *err);
bool kv_source_start(kv_source *s, error *err);
/* Accepts null. */
void kv_source_close(kv_source *s);

/* kv_connector.h describes these. */
socket_address kv_source_address(const kv_source *s);
void kv_source_offer(kv_source *s, const kv_transfer *transfer, const int32_t *pages, device_event *ready);
void kv_source_set_pressure(kv_source *s, kv_pressure pressure);
