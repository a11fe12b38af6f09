/* The decode side of handovers on one rank. It fetches the rank's own heads from the sources that have them.
 */
#pragma once

#include "cluster/kv_transfer/local_kv.h"

typedef struct kv_reader kv_reader;

/* Borrows `local`, which must be complete by the first fetch. */
kv_reader *kv_reader_open(const local_kv *local, const kv_transport_options *transports, error *err);
/* Accepts null. */
void kv_reader_close(kv_reader *r);

/* See kv_connector_fetch(). */
void kv_reader_fetch(kv_reader *r, const kv_transfer *transfer, const int32_t *pages, device_event *ready);
