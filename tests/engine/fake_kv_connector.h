/* Linked in place of kv_connector.c, for an engine that hands state over to itself. Transfers happen late,
 * outside the device's stream, and only when they are told to. */
#pragma once

#include "cluster/kv_transfer/kv_connector.h"

/* The transfers that have not reported a result yet. */
int32_t fake_kv_connector_count(const kv_connector *c);
/* Null if that one is an offer. */
const kv_transfer *fake_kv_connector_fetch_at(const kv_connector *c, int32_t index);

typedef enum {
    FAKE_FAILURE,
    FAKE_TRUSTED,   /* the source proves the cluster's key, if it is asked to */
    FAKE_UNTRUSTED, /* it does not, and sends the right state */
    FAKE_FORGERY,   /* it does not, and sends wrong numbers */
} fake_outcome;

/* Ends one of them, whose event belongs to `dev`. A fetch that is told to fail, or whose offer has ended,
 * first fills its pages and slot with NaN. An offer that nobody has fetched ends only if it is told to fail.
 * Returns whether the state has arrived.
 */
bool fake_kv_connector_end(kv_connector *c, device *dev, int32_t index, fake_outcome outcome);
